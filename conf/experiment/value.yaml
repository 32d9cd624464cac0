# @package _global_
# Prompts with roll-outs and rewards: one epoch unless data.epochs or trainer.max_steps is set.
defaults:
  - override /task: value

data:
  validation: 0.05  # best-of-N needs more prompts than a loss does
model:
  max_length: 4096
