_target_: ???  # your subclass of framework.Objective; add its arguments with +task.NAME=VALUE
overlong: null  # the default of data.overlong: an error for roll-outs with rewards, else truncate
