"""Your own LightningModule, with Trimtab's data, curriculum and spike handling."""

import json
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM

from framework import Curriculum, MixtureDataModule, SpikeGuard, SpikeMonitor


class MyModule(LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, **shape))

    def training_step(self, batch, batch_idx):
        output, labels = self.model(**batch), batch["labels"][:, 1:]
        # Only Curriculum needs these; the spike callbacks need only the loss.
        token_losses = cross_entropy(output.logits.detach()[:, :-1].mT, labels, reduction="none")
        sequence_losses = token_losses.sum(1) / (labels != -100).sum(1).clamp(min=1)
        return {"loss": output.loss, "sequence_losses": sequence_losses}

    def validation_step(self, batch, batch_idx):
        # Weighted by target tokens, so that a dummy batch has weight 0.
        target_count = int((batch["labels"] != -100).sum())
        self.log("val_loss", self.model(**batch).loss, batch_size=target_count, sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def write_sources():
    for name, sign, operation in (("sums", "+", int.__add__), ("products", "*", int.__mul__)):
        records = [{"text": f"{a}{sign}{b}={operation(a, b)}"} for a in range(20) for b in range(20)]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return ["sums.jsonl", "products.jsonl"]


if __name__ == "__main__":
    data = MixtureDataModule(sources=write_sources(), tokenizer="bytes", batch_size=8)
    callbacks = [Curriculum(every_n_steps=5), SpikeMonitor(), SpikeGuard()]
    trainer = Trainer(max_steps=20, accumulate_grad_batches=2, devices=1, callbacks=callbacks)
    trainer.fit(MyModule(len(data.tokenizer)), datamodule=data)
