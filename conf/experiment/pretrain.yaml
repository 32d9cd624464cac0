# @package _global_
# Plain text: one epoch, or an endless mix with trainer.max_steps.
defaults:
  - override /optimizer: by_model
  - override /scheduler: wsd
  - override /stability: guard

model:
  max_length: ${model.pretrain_length}
