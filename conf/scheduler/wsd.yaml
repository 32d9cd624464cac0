defaults:
  - constant
  - _self_

_target_: framework.optim.schedules.WarmupStableDecay
floor: 0.0  # as a fraction of the peak learning rate
decay_fraction: 0.2
