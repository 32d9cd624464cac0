"""Run by every rank of test_strategies.py: many cases in one launch, each under DDP and FSDP."""

import json
import math
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy

from docs.examples.ranking_loss import RankingLoss
from framework import CausalLM, MixtureDataModule, SpikeGuard, SpikeMonitor, TrainingModule, ValueModel
from framework.optim.optimizers import AdamW
from framework.optim.schedules import Constant
from framework.train.checkpoints import FSDP2Strategy
from tests.callbacks.faults import FaultInjector, RegressionModule, fit_with_history
from tests.reference import StepRecorder, assert_matches_plain_ranking, assert_matches_plain_transformers
from tests.support import create_small_config, create_trainer, read_jsonl

CONFIG = create_small_config(initializer_range=0.1, tie_word_embeddings=True)
TASKS = {
    "causal_lm": CausalLM,
    "value": ValueModel,
    "custom": partial(TrainingModule, objective=RankingLoss()),
}


def create_topology(strategy, world_size):
    sharded = {"fsdp": FSDP2Strategy, "stock fsdp": ModelParallelStrategy}.get(strategy)
    strategy = sharded(data_parallel_size=world_size, tensor_parallel_size=1) if sharded else strategy
    return {"strategy": strategy, "devices": world_size}


def list_sources(directory):
    return [str(directory / "many.jsonl"), str(directory / "seven.jsonl")]


def compute_validation_results(directory, task_class, **trainer):
    task = task_class(CONFIG)
    data = MixtureDataModule(
        str(directory / "train.jsonl"),
        validation=list_sources(directory),
        max_length=70,
        micro_batch_tokens=70,
    )
    create_trainer(directory, limit_val_batches=None, inference_mode=False, **trainer).validate(
        task, data, verbose=False
    )
    return task.validation["source_val_loss"] | task.validation["metrics"]


def check_gradients(directory, strategy, world_size):
    # A step of one token has a single group, which leaves ranks with nothing to do.
    for task_class in (CausalLM, ValueModel, partial(ValueModel, loss="advantage")):
        for share_prefix, batch_tokens in [(True, 900), (False, 900), (True, 1)]:
            settings = {"share_prefix": share_prefix, "batch_tokens": batch_tokens, "micro_batch_tokens": 100}
            data = MixtureDataModule(list_sources(directory), max_length=70, validation=0, **settings)
            task, recorder = task_class(CONFIG), StepRecorder()
            create_trainer(
                directory, max_steps=2, callbacks=[recorder], **create_topology(strategy, world_size)
            ).fit(task, datamodule=data)
            assert_matches_plain_transformers(recorder, data, task, CONFIG)


def check_custom_loss_gradients(directory, strategy, world_size):
    # Some groups exceed a micro-batch of 70 tokens. A step of one token leaves ranks without a group.
    for head, share_prefix, batch_tokens in [
        ("language", True, 1200),
        ("value", False, 1200),
        ("language", False, 1),
    ]:
        settings = {"share_prefix": share_prefix, "batch_tokens": batch_tokens, "micro_batch_tokens": 70}
        data = MixtureDataModule(str(directory / "many.jsonl"), max_length=70, validation=0, **settings)
        task, recorder = (
            TrainingModule(CONFIG, type("Loss", (RankingLoss,), {"head": head})()),
            StepRecorder(),
        )
        topology = create_topology(strategy, world_size)
        create_trainer(directory, max_steps=2, callbacks=[recorder], **topology).fit(task, datamodule=data)
        dist.all_reduce(split_count := torch.tensor(recorder.batch.split_count))
        assert split_count > 0 or batch_tokens == 1
        assert_matches_plain_ranking(recorder, data, task, CONFIG)


def assert_guard_actions(directory, history, world_size):
    dist.barrier()
    actions = {event["step"]: event["action"] for event in read_jsonl(directory / "spikes.jsonl")}
    skips = [25, 27, 39, 40, 41, 42, 43, 44]
    assert actions == dict.fromkeys(skips, "skip") | {45: "rollback"}, actions
    assert history.find_unchanged_steps() == skips
    assert torch.equal(history.states[45], history.states[21])
    states_by_rank = [None] * world_size
    dist.all_gather_object(states_by_rank, history.states[46])
    assert all(torch.equal(state, states_by_rank[0]) for state in states_by_rank)


def check_guard(directory, strategy, world_size, precision):
    output_directory = directory / f"guard {strategy} {precision}"
    callbacks = [
        FaultInjector({25: math.nan, 27: 1e4}, weights=[38], rank=1),
        SpikeMonitor(),
        SpikeGuard(dirpath=output_directory),
    ]
    if precision == "scaler":
        scaled = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))]
        history = fit_with_history(
            output_directory,
            RegressionModule(fused=True),
            callbacks,
            46,
            plugins=scaled,
            **create_topology(strategy, world_size),
        )
    else:
        task = CausalLM(
            create_small_config(num_hidden_layers=1),
            optimizer=lambda groups: AdamW(groups, 0.01),
            scheduler=Constant(0),
        )
        data = MixtureDataModule(list_sources(directory), max_length=70, validation=0, batch_tokens=600)
        history = fit_with_history(
            output_directory,
            task,
            callbacks,
            46,
            datamodule=data,
            precision=precision,
            **create_topology(strategy, world_size),
        )
    assert_guard_actions(output_directory, history, world_size)


def main(directory, world_size):
    results = {}
    for strategy in ("ddp", "fsdp"):
        check_gradients(directory, strategy, world_size)
        check_custom_loss_gradients(directory, strategy, world_size)
        for name, task_class in TASKS.items():
            results[f"{strategy} {name}"] = compute_validation_results(
                directory, task_class, **create_topology(strategy, world_size)
            )
    cases = [("ddp", "bf16-mixed"), ("ddp", "scaler"), ("fsdp", "bf16-mixed"), ("stock fsdp", "32-true")]
    for strategy, precision in cases if world_size == 2 else ():
        check_guard(directory, strategy, world_size, precision)
    if dist.get_rank() == 0:
        (directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
