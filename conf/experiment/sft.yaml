# @package _global_
# Chats, or prompts with completions: one epoch unless data.epochs or trainer.max_steps is set.
model:
  max_length: 4096
