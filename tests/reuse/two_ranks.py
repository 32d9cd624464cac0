"""Every two-rank case, in one launch: `python -m tests.reuse.two_ranks DIRECTORY`."""

import pickle
import sys
from functools import partial
from pathlib import Path

import torch.distributed as dist

from framework import MixtureBatchSampler
from framework.errors import UserError
from tests.reuse.support import (
    SIZES,
    RecordingModule,
    assert_resumes_from_every_checkpoint,
    fit_module,
    fit_with_callbacks,
    make_datamodule_arguments,
    make_sampler_arguments,
)

DDP = {"devices": 2, "strategy": "ddp"}


class LoaderHookModule(RecordingModule):
    def train_dataloader(self):
        return make_sampler_arguments(1, workers=1, rank=self.global_rank, world_size=2)["train_dataloaders"]


def run_cases(directory):
    sources = {name: str(directory / f"{name}.jsonl") for name in SIZES}
    arguments = DDP | {"max_epochs": 2, "accumulate_grad_batches": 2}
    for name, make_data in {
        "datamodule": partial(make_datamodule_arguments, sources),
        "sampler": make_sampler_arguments,
    }.items():
        uninterrupted = assert_resumes_from_every_checkpoint(
            directory / name, partial(make_data, batch_size=1), stride=3, limit_val_batches=1.0, **arguments
        )
        yield name, uninterrupted.trained_batches
        yield f"{name} validated", uninterrupted.validated_ids
        yield (
            f"{name} resumed",
            fit_module(
                directory, make_data(batch_size=2), ckpt_path=directory / f"{name}.ckpt", max_epochs=2, **DDP
            ).trained_batches,
        )
    yield "made in a hook", fit_module(directory, {}, LoaderHookModule(), **arguments).trained_batches
    yield (
        "no sampler injection",
        fit_module(
            directory, make_sampler_arguments(1), use_distributed_sampler=False, **arguments
        ).trained_batches,
    )
    yield "no trainer", list(MixtureBatchSampler([9, 4], 2))
    yield (
        "one record",
        fit_module(
            directory,
            make_datamodule_arguments(sources, sources=sources["single"], validation=0),
            **arguments,
        ).trained_batches,
    )
    yield (
        "callbacks",
        fit_with_callbacks(directory / "callbacks", sources, 1, accumulate_grad_batches=2, **DDP),
    )
    try:
        fit_module(directory, make_sampler_arguments(rank=0, world_size=1), **arguments)
    except UserError as error:
        yield "contradiction", str(error)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    results = dict(run_cases(directory))
    (directory / f"rank{dist.get_rank()}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()
