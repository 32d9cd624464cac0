defaults:
  - constant
  - _self_

_target_: framework.optim.schedules.Cosine
floor: 0.1  # as a fraction of the peak learning rate
decay_steps: null
