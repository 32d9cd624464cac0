buckets: source  # or length, loss, perplexity, level, or a numeric field of the records
count: 4  # the number of quantile buckets
every_n_steps: 50
rule:
  _target_: framework.callbacks.rules.Softmax
  floor: null  # min(0.05, 0.25 / buckets)
  temperature: 1.0
