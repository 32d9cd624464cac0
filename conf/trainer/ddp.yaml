defaults:
  - default
  - _self_

strategy: ddp
devices: auto  # every GPU, or two processes on a CPU
