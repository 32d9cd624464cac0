"""No text: a classifier on a common and a rare class, mixed evenly, stopped and resumed."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from framework import MixtureBatchSampler, SpikeGuard


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return cross_entropy(self.layer(features), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train_classifier(max_steps, ckpt_path=None):
    torch.manual_seed(0)
    datasets = {
        "common": TensorDataset(torch.randn(950, 4) - 1, torch.zeros(950, dtype=torch.long)),
        "rare": TensorDataset(torch.randn(50, 4) + 1, torch.ones(50, dtype=torch.long)),
    }
    sampler = MixtureBatchSampler(datasets, batch_size=16, weights={"common": 1, "rare": 1})
    loader = DataLoader(ConcatDataset(datasets.values()), batch_sampler=sampler, num_workers=2)
    trainer = Trainer(max_steps=max_steps, devices=1, callbacks=[SpikeGuard()])
    trainer.fit(Classifier(), loader, ckpt_path=ckpt_path)
    return trainer


if __name__ == "__main__":
    stopped = train_classifier(max_steps=10)
    resumed = train_classifier(max_steps=30, ckpt_path=stopped.checkpoint_callback.best_model_path)
    uninterrupted = train_classifier(max_steps=30)
    assert torch.equal(resumed.lightning_module.layer.weight, uninterrupted.lightning_module.layer.weight)
