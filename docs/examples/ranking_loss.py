"""A custom loss that ranks the roll-outs of a prompt against each other.

python docs/examples/ranking_loss.py
PYTHONPATH=docs/examples python train.py task=custom task._target_=ranking_loss.RankingLoss data.sources=FILE
"""

import json
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from transformers import LlamaConfig

from framework import Group, MixtureDataModule, Objective, TrainingModule


class RankingLoss(Objective):
    """The mean of -log σ(scale × (score of i - score of j)) over pairs in which i has the higher reward.

    A roll-out's score is the mean log-probability of its tokens.
    """

    requires_rewards = True

    def __init__(self, scale: float = 2.0) -> None:
        self.scale = scale

    def compute_loss(self, group: Group) -> torch.Tensor:
        scores = torch.stack([log_probs.mean() for log_probs in group.outputs])
        is_better = group.rewards[:, None] > group.rewards
        losses = -torch.nn.functional.logsigmoid(self.scale * (scores[:, None] - scores))
        return (losses * is_better).sum() / is_better.sum().clamp(min=1)


if __name__ == "__main__":
    records = [
        {"prompt": f"{a}+{b}=", "completions": [str(a + b), "no idea", "many"], "rewards": [1, 0, 0]}
        for a in range(12)
        for b in range(12)
    ]
    Path("rollouts.jsonl").write_text("\n".join(map(json.dumps, records)))

    data = MixtureDataModule(sources="rollouts.jsonl", tokenizer="bytes", batch_size=16)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    module = TrainingModule(LlamaConfig(vocab_size=len(data.tokenizer), **shape), RankingLoss())
    trainer = Trainer(max_epochs=1, devices=1)
    trainer.fit(module, datamodule=data)
    print(f"Ranking loss on held-out prompts: {trainer.callback_metrics['val/loss']:.3f}")
