# Muon from scratch, and AdamW for a pretrained model.
defaults:
  - adamw
  - _self_

_target_: framework.optim.optimizers.${model.pretrain_optimizer}
