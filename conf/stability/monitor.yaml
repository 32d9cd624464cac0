monitor:
  window_size: 128
  rolling_window: 10000
  threshold_std: 6.0
  metrics: [loss, grad_norm]
