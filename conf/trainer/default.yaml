# Lightning's other arguments can be added, as in +trainer.deterministic=true.
strategy: auto  # or ddp, fsdp
accelerator: auto
devices: 1
num_nodes: 1
precision: auto  # bf16-mixed where the hardware is faster with it, else 32-true
max_steps: -1
max_epochs: null  # the same as data.epochs
gradient_clip_val: 1.0
val_check_interval: null  # in steps: a fifth of the run, 1000 at most
num_sanity_val_steps: -1  # a full validation before step 1
limit_val_batches: null
log_every_n_steps: 10
accumulate_grad_batches: 1  # stays 1; see data.batch_tokens and data.micro_batch_tokens
enable_progress_bar: true
