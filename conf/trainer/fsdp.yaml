defaults:
  - default
  - _self_

strategy: fsdp
devices: auto  # every GPU, or two processes on a CPU
