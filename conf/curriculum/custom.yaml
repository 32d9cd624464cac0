buckets: source  # or length, loss, perplexity, level, or a numeric field of the records
count: 4  # the number of quantile buckets
every_n_steps: 50
rule:
  _target_: ???  # your own rule; add its arguments with +curriculum.rule.NAME=VALUE
