_target_: framework.optim.optimizers.AdamW
lr: ${model.lr}
betas: [0.9, 0.95]
eps: 1e-8
weight_decay: ${model.weight_decay}
