_target_: framework.optim.schedules.Constant
warmup_steps: null  # if set, instead of warmup_fraction
warmup_fraction: 0.05
