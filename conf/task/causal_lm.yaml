_target_: framework.CausalLM
average: tokens  # or sequences
overlong: truncate  # the default of data.overlong
