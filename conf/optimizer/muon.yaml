# Muon for the layers' matrices, and AdamW for the rest.
defaults:
  - adamw
  - _self_

_target_: framework.optim.optimizers.Muon
momentum: 0.95
