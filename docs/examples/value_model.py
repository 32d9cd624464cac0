"""Trimtab's ValueModel under a stock Trainer, without Hydra."""

import json
from pathlib import Path

from lightning.pytorch import Trainer
from transformers import LlamaConfig

from framework import MixtureDataModule, ValueModel

if __name__ == "__main__":
    records = [
        {"prompt": f"{a}+{b}=", "completions": [str(a + b), "no idea"], "rewards": [1, 0]}
        for a in range(12)
        for b in range(12)
    ]
    Path("rollouts.jsonl").write_text("\n".join(map(json.dumps, records)))

    data = MixtureDataModule(sources="rollouts.jsonl", tokenizer="bytes", batch_size=16)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    task = ValueModel(LlamaConfig(vocab_size=len(data.tokenizer), **shape))  # or a model, or its name
    trainer = Trainer(max_epochs=1, devices=1)
    trainer.fit(task, datamodule=data)
    print(f"AUROC on held-out prompts: {trainer.callback_metrics['val/auroc']:.2f}")
