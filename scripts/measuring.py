"""Benchmark helpers: process isolation, timing `trimtab train`, and loading its records for peers."""

import gc
import io
import json
import multiprocessing
import resource
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from hydra import compose, initialize_config_dir
from lightning.pytorch import Callback, Trainer

from framework.app.build import build_data
from framework.app.cli import main
from framework.app.entry import CONFIG_DIRECTORY, resolve_settings
from framework.data.store.tables import read_encoded_tokens
from framework.hardware import is_bf16_fast

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
WARMUP_STEPS = 2  # steps that are not timed
BATCH_SCALE = 16 if DEVICE == "cuda" else 1  # multiplies the step size and the batch sizes
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
LLAMA_30M = ("model=small", f"model.tokenizer={SMOLLM2}-Instruct")


@dataclass
class Timing:
    seconds: list[float]  # of each step
    peak_bytes: int


def should_use_bf16() -> bool:
    """Returns Trimtab's default. Not a constant, because CUDA must not start in a process that forks."""
    return is_bf16_fast(DEVICE)


def run_in_new_process(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns the result of calling `function` in a new process.

    The process is forked from one that has only done the imports, so no contender warms a cache for another.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["framework.app.training", "transformers.trainer", "measuring"])
    with ProcessPoolExecutor(1, context, gc.freeze) as pool:
        return pool.submit(function, *args, **kwargs).result()


def get_peak_bytes() -> int:
    """Returns this process's peak memory: allocated on the GPU, or else resident."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


class StopTraining(BaseException):
    """Ends a run without validation or export. `except Exception` does not catch it."""


class StopBeforeSaving(Callback):
    """Stops the run before its last step, so that no final checkpoint or export is written."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step + 1 == trainer.max_steps:
            raise StopTraining


def run_trimtab(*arguments: Any) -> str:
    """Runs the `trimtab` command in this process and returns its stdout."""
    with redirect_stdout(output := io.TextIOWrapper(io.BytesIO())), suppress(StopTraining):
        main([str(argument) for argument in arguments])
    output.seek(0)
    return output.read()


def time_trimtab(overrides: Sequence[str], step_count: int) -> Timing:
    """Trains for `step_count` steps and returns the logged `seconds`, which include waiting for data."""
    with TemporaryDirectory() as run_directory:
        stop_override = "+callbacks.stop._target_=measuring.StopBeforeSaving"
        run_trimtab(
            "train",
            *overrides,
            f"trainer.max_steps={step_count + 1}",
            f"run_dir={run_directory}",
            stop_override,
        )
        lines = Path(run_directory, "steps.jsonl").read_text().splitlines()
    return Timing([json.loads(line)["seconds"] for line in lines], get_peak_bytes())


def compose_settings(overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the resolved settings for these Hydra `overrides`."""
    with initialize_config_dir(str(CONFIG_DIRECTORY)):
        return resolve_settings(compose("config", list(overrides)), "benchmark")


def load_step_records(overrides: Sequence[str], step_count: int) -> tuple[Any, list[list[dict[str, Any]]]]:
    """Returns the model (a name or a config) and each step's records, so that a peer can train on them."""
    settings = compose_settings([*overrides, f"trainer.max_steps={step_count + 1}"])
    data, config = build_data(settings, [])
    step_records = []
    for step in islice(data.mixture.iterate_steps(data.cursor), step_count):
        rows = zip(
            read_encoded_tokens(data.sources, step.source_indices, step.sequences),
            step.sequences["reward"],
            strict=True,
        )
        step_records.append([create_record(encoded_tokens, reward) for encoded_tokens, reward in rows])
    return settings["model"]["name_or_path"] or config, step_records


def create_record(encoded_tokens: np.ndarray, reward: float = 0.0) -> dict[str, Any]:
    """Returns one sequence as transformers' `input_ids` and `labels`, with its `reward`."""
    input_ids = encoded_tokens.astype(np.int64) >> 1
    return {
        "input_ids": input_ids.tolist(),
        "labels": np.where(encoded_tokens & 1, input_ids, -100).tolist(),
        "reward": float(reward),
    }
