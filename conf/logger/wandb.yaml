_target_: lightning.pytorch.loggers.WandbLogger
save_dir: ${run_dir}
project: trimtab
name: ${basename:${run_dir}}
offline: false
