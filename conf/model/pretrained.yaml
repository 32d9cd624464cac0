name_or_path: ???  # a Hugging Face name or a directory
tokenizer: ${.name_or_path}
config: {}  # overrides, as in +model.config.attention_dropout=0.1
lora: null  # true, a rank, or the arguments of peft.LoraConfig
activation_checkpointing: false
compile: false

# Defaults of other settings for this model: fine-tuning, under every experiment.
lr: ${if:${.lora},2e-4,2e-5}
weight_decay: 0.0
max_length: 2048
pretrain_length: 2048
pretrain_optimizer: AdamW
