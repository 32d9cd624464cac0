_target_: framework.ValueModel
average: sequences  # or tokens
loss: auto  # or bce, classes, regression, advantage
classes: null
positive_class: 1
roll_out_value: last  # or mean, min
windows: [1, 17, 65, 257]
overlong: error  # the default of data.overlong: a roll-out's ending carries its outcome
