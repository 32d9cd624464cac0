# A Llama of 0.9M parameters on bytes. Needs no download.
name_or_path: null
tokenizer: bytes
config:  # of any transformers architecture; the vocabulary comes from the tokenizer
  model_type: llama
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 4
  max_position_embeddings: 8192
  tie_word_embeddings: true
lora: null
activation_checkpointing: false
compile: false

# Defaults of other settings for this model.
lr: 3e-3
weight_decay: 0.1
max_length: 2048
pretrain_length: 256
pretrain_optimizer: Muon
