# @package _global_
# Text that every Python installation has, and generated arithmetic.
defaults:
  - pretrain
  - override /curriculum: progress

data:
  sources:
    help: {_target_: framework.app.demo.help_text, count: 800}
    code: {_target_: framework.app.demo.library_code, count: 3000}
    arithmetic: {_target_: framework.data.ingest.arithmetic.arithmetic, count: 8000, levels: 2}
  batch_tokens: 4096
curriculum:
  every_n_steps: 20
trainer:
  max_steps: 250
