# docs/data.md and docs/mixing.md explain these.
sources: null  # a path or glob, a list of them, or {name: path} or {name: {path: ..., weight: ...}}

temperature: 0.5
mix_by: tokens
max_passes: 4
epochs: null  # 1 by default; with only trainer.max_steps set, sources are sampled without epochs

batch_tokens: null  # per optimizer step, over all ranks: 8192 unless global_batch_size is set
global_batch_size: null
micro_batch_tokens: null  # 4096, or max_length if that is more
max_length: null  # model.max_length, or the model's context if that is less
overlong: ${task.overlong}
share_prefix: true
prefetch: 2

validation: 0.01
validation_min_groups: 8
validation_max_tokens: 262144

columns:  # from role to field; every role is listed, so that none needs a `+`
  {text: null, prompt: null, completion: null, input: null, messages: null, system: null, tools: null,
   history: null, input_ids: null, labels: null, loss_mask: null, attention_mask: null, reward: null,
   question: null, instruction: null, answer: null, output: null, completions: null, rewards: null,
   roll_in_ids: null, roll_outs_ids: null}
keep_columns: []
group_by: null
group_size: null
chat_template: null
transform: null
max_bad_records: 0

decontaminate: null
decontaminate_words: 13
exclude_sources: []
exclude_files: []
exclude_records: null

cache_dir: null  # $TRIMTAB_CACHE, or ~/.cache/trimtab
workers: null
fast_tokenizer: true
