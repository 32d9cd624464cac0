buckets: source  # or length, loss, perplexity, level, or a numeric field of the records
count: 4  # the number of quantile buckets
every_n_steps: 50
rule:
  _target_: framework.callbacks.rules.Progress
  floor: null  # 0.1 / buckets
  enough: 0.5
  smoothing: 0.3
