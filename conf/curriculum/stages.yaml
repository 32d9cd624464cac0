buckets: source  # or length, loss, perplexity, level, or a numeric field of the records
count: 4  # the number of quantile buckets
every_n_steps: 50
rule:
  _target_: framework.callbacks.rules.Stages
  warmup_steps: 100
  stage_steps: 100
  schedule: null  # or [[step, weights], ...]
