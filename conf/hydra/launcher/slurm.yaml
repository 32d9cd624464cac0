# @package hydra.launcher
# One SLURM job for each job of a sweep, with one task for each GPU. Needs the submitit extra.
# No real SLURM cluster has run this.
defaults:
  - submitit_slurm
  - _self_

nodes: ${trainer.num_nodes}
tasks_per_node: ${trainer.devices}
gpus_per_node: ${trainer.devices}
cpus_per_task: 8
timeout_min: 240
signal_delay_s: 300
max_num_timeout: 20
