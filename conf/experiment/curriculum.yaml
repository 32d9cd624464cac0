# @package _global_
# Pretraining on an endless mix that lowers the weight of sources whose loss has stopped falling.
defaults:
  - pretrain
  - override /curriculum: progress

trainer:
  max_steps: 1000
