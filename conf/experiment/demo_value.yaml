# @package _global_
# A value model on generated roll-outs.
defaults:
  - value

data:
  sources:
    arithmetic: {_target_: framework.data.ingest.arithmetic.arithmetic_rollouts, count: 3000}
  validation: 0.05
  batch_tokens: 4096
