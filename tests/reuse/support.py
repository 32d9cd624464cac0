"""Modules as a user would write them, and a helper that resumes a run from every checkpoint."""

from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy
from torch.utils.data import ConcatDataset, DataLoader

from framework import Curriculum, MixtureBatchSampler, MixtureDataModule, SpikeGuard, SpikeMonitor
from tests.support import create_trainer, write_jsonl

SIZES = {"a": 9, "b": 4, "held": 7, "single": 1}  # the last two are for validation


def write_numbered_sources(directory):
    """Writes the sources in SIZES. Each record starts with a unique character, whose code gives its id."""
    codes = iter(range(33, 127))
    return {
        name: write_jsonl(
            Path(directory, f"{name}.jsonl"),
            [{"text": chr(next(codes)) + "x" * (1 + index % 5)} for index in range(size)],
        )
        for name, size in SIZES.items()
    }


def get_record_ids(batch):
    if not isinstance(batch, dict):
        return batch.tolist()
    has_targets = (batch["labels"] != -100).any(1)
    return [next(code for code in row if code < 256) - 33 for row in batch["input_ids"][has_targets].tolist()]


def make_datamodule_arguments(sources, /, datamodule_class=MixtureDataModule, **settings):
    named_paths = list(sources.items())
    defaults = {"sources": dict(named_paths[:2]), "validation": dict(named_paths[2:]), "batch_size": 2}
    return {"datamodule": datamodule_class(**defaults | settings)}


def make_sampler_arguments(batch_size=2, workers=0, **settings):
    datasets = [range(9), range(9, 13)]
    sampler = MixtureBatchSampler(datasets, batch_size, **settings)
    return {
        "train_dataloaders": DataLoader(ConcatDataset(datasets), batch_sampler=sampler, num_workers=workers),
        "val_dataloaders": DataLoader(range(2)),
    }


class RecordingModule(LightningModule):
    """Records its batches. Its weight depends on every batch, on their order and on the learning rate."""

    def __init__(self, estimate_steps=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.estimate_steps, self.trained_batches, self.validated_ids, self.validation_batch_indices = (
            estimate_steps,
            [],
            [],
            [],
        )

    def training_step(self, batch, batch_idx):
        self.trained_batches.append((self.global_step, self.current_epoch, batch_idx, get_record_ids(batch)))
        return (self.weight - sum(get_record_ids(batch))) ** 2

    def validation_step(self, batch, batch_idx):
        self.validated_ids += get_record_ids(batch)

    def on_validation_end(self):
        self.validation_batch_indices.append(self.trainer.fit_loop.total_batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)
        total = self.trainer.estimated_stepping_batches if self.estimate_steps else 20
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (total + 1))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def get_records_by_step(self):
        steps = {}
        for step, _, _, record_ids in self.trained_batches:
            steps.setdefault(step, []).extend(record_ids)
        return steps


def fit_module(directory, data, module=None, ckpt_path=None, **arguments):
    module = module or RecordingModule()
    create_trainer(directory, **arguments).fit(module, **data, ckpt_path=ckpt_path, weights_only=True)
    return module


class SaveAtEveryHook(Callback):
    def __init__(self, directory):
        self.directory, self.saved = Path(directory), []

    def save_checkpoint(self, trainer, *_):
        self.saved.append((self.directory / f"{len(self.saved)}.ckpt", trainer.global_step))
        trainer.save_checkpoint(self.saved[-1][0])

    on_train_start = on_train_batch_end = on_validation_end = on_train_epoch_end = on_train_end = (
        save_checkpoint
    )


def assert_continues(resumed, uninterrupted, step):
    assert resumed.trained_batches == [entry for entry in uninterrupted.trained_batches if entry[0] >= step]
    assert resumed.weight.item() == uninterrupted.weight.item()
    assert resumed.global_step == uninterrupted.global_step


def assert_resumes_from_every_checkpoint(directory, make_data, estimate_steps=False, stride=1, **arguments):
    saver = SaveAtEveryHook(directory)
    uninterrupted = fit_module(
        directory, make_data(), RecordingModule(estimate_steps), callbacks=[saver], **arguments
    )
    for path, step in saver.saved[::stride]:
        resumed = fit_module(directory, make_data(), RecordingModule(estimate_steps), path, **arguments)
        assert_continues(resumed, uninterrupted, step)
        resumed_at = len(uninterrupted.trained_batches) - len(resumed.trained_batches)
        assert resumed.validation_batch_indices == [
            batch for batch in uninterrupted.validation_batch_indices if batch >= resumed_at
        ]
    return uninterrupted


def split_into_passes(module, size=13):
    record_ids = [record_id for step_ids in module.get_records_by_step().values() for record_id in step_ids]
    assert len(record_ids) % size == 0
    return np.reshape(record_ids, (-1, size)).tolist()


# Lightning's warnings about any run this small.
ignore_small_run_warnings = pytest.mark.filterwarnings(
    "ignore:.*(many workers|smaller than the logging interval|LeafSpec|have no `val|Total length of)"
)


class Bigram(RecordingModule):
    """A language model that reports each row's loss. At `nan_step` its loss is NaN, on the last rank."""

    def __init__(self, nan_step=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(260, 260, generator=torch.Generator().manual_seed(0)))
        self.nan_step, self.weight_sums = nan_step, []

    def measure_step(self):
        """A user's method that has the same name as a method of Trimtab's tasks."""

    def sequence_losses(self, batch):
        labels = batch["labels"][:, 1:]
        losses = cross_entropy(self.weight[batch["input_ids"][:, :-1]].mT, labels, reduction="none")
        return losses.sum(1) / (labels != -100).sum(1).clamp(min=1)

    def training_step(self, batch, batch_idx):
        self.trained_batches.append((self.global_step, self.current_epoch, batch_idx, get_record_ids(batch)))
        losses = self.sequence_losses(batch)
        if self.global_step == self.nan_step and self.global_rank == self.trainer.world_size - 1:
            losses = losses * torch.nan
        return {"loss": losses.mean(), "sequence_losses": losses}

    def on_train_batch_end(self, *_):
        self.weight_sums.append((self.global_step, self.weight.double().sum().item()))


def fit_with_callbacks(directory, sources, batch_size, ckpt_path=None, **arguments):
    """Runs eight steps of four sequences, the fourth with a NaN loss, and returns what was recorded."""
    monitor, saver = (
        SpikeMonitor(dirpath=directory),
        ModelCheckpoint(directory, "{step}", every_n_train_steps=5),
    )
    curriculum = Curriculum(buckets="loss", count=2, every_n_steps=2, dirpath=directory)
    callbacks = [monitor, SpikeGuard(dirpath=directory), curriculum, saver]
    data = make_datamodule_arguments(sources, batch_size=batch_size)
    arguments = arguments | {"enable_checkpointing": True}
    module = fit_module(
        directory, data, Bigram(nan_step=3), ckpt_path, callbacks=callbacks, max_steps=8, **arguments
    )
    return {
        "steps": module.get_records_by_step(),
        "weight_sums": dict(module.weight_sums),
        "measured": [list(window.values) for window in monitor.windows.values()],
        "history": curriculum.history.tolist(),
        "weights": curriculum.weights.tolist(),
    }
