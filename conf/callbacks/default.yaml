# Add your own beside this one, as in +callbacks.NAME._target_=my_module.MyCallback.
checkpoint:
  every_n_train_steps: 1000
  every_minutes: 30
  keep: 3
