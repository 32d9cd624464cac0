# A Llama of 13M parameters on bytes, or 32M with model.tokenizer=HuggingFaceTB/SmolLM2-135M.
defaults:
  - tiny
  - _self_

config:
  hidden_size: 384
  intermediate_size: 1024
  num_hidden_layers: 8
  num_attention_heads: 6
  num_key_value_heads: 2

lr: 1e-3
pretrain_length: 1024
