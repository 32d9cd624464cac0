defaults:
  - monitor
  - _self_

guard:
  threshold: 6.0
  patience: 3
  rollback_every: null  # 2.5% of the run, from 20 to 1000 steps
  max_rollbacks: 5
