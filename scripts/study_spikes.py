"""Injects faults into real training, and compares clipping alone, the plain 6σ skip and the guard.

    python scripts/study_spikes.py DATA [--seeds 0 1 2]

DATA holds text/{tolstoy,speeches,shakespeare,tang_poems}.jsonl. A faulty run has one kind of fault, three
times. The kind harms if the clipping-only run ends 2% above the clean run, or its training loss is 2%
above the clean run's over the 20 steps after one of them. A fault is caught if its step, or one of the
next 12, is skipped.
"""

import argparse
import json
import math
import random
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from figures import format_mean_std, print_row
from lightning.pytorch import Callback, Trainer
from studies import TEXT_SOURCES, run_in_parallel, train_small_model

from framework import Curriculum, SpikeGuard, SpikeMonitor

STEP_COUNT, FAULT_STEPS, DETECTION_WINDOW = 600, (170, 300, 430), 12
DATA_FAULTS = ("garbage records", "long repeats")
FAULTS = (*DATA_FAULTS, "NaN gradient", "huge gradient", "learning-rate burst", "corrupted weights")
METHODS = ("clipping", "6σ skip", "guard")
CORRUPTED_SEQUENCE_COUNT = 4  # of about 16 in a step


class FaultInjector(Callback):
    """Injects `fault` at each of `FAULT_STEPS`, and records the losses and the skipped steps."""

    def __init__(self, fault: str, seed: int) -> None:
        self.fault, self.rng = fault, random.Random(seed)
        self.corrupted_records: dict[int, set[tuple[str, int]]] = {}
        self.losses: list[float] = []
        self.skipped_steps: list[int] = []

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, _: int) -> None:
        """Applies a data fault by overwriting tokens in the batch, so that all runs have the same plan."""
        if (step_number := trainer.global_step + 1) not in FAULT_STEPS or self.fault not in DATA_FAULTS:
            return
        step, (micro_batch,) = batch.step, batch.micro_batches
        self.corrupted_records[step_number] = set()
        for index in self.rng.sample(
            np.flatnonzero(step.sequences["length"] > 100).tolist(), CORRUPTED_SEQUENCE_COUNT
        ):
            targets = micro_batch.target_indices[micro_batch.sequence_indices == index]
            period = len(targets) if self.fault == "garbage records" else self.rng.randint(1, 3)
            pattern = torch.tensor([self.rng.randrange(256) for _ in range(period)])
            micro_batch.input_ids[targets] = pattern.repeat(len(targets))[: len(targets)]
            source, sequence = task.data.sources[step.source_indices[index]], step.sequences[index]
            self.corrupted_records[step_number].add((source.files[sequence["shard"]], int(sequence["line"])))

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, task: Any, optimizer: Any) -> None:
        step_number = trainer.global_step + 1
        if self.fault == "learning-rate burst" and any(0 <= step_number - start < 5 for start in FAULT_STEPS):
            for group in optimizer.param_groups:
                group["lr"] *= 50
        if step_number in FAULT_STEPS and self.fault.endswith("gradient"):
            task.model.model.layers[0].mlp.up_proj.weight.grad.mul_(math.nan if "NaN" in self.fault else 1e4)

    @torch.no_grad()
    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        self.losses.append(task.outcome.loss)
        self.skipped_steps += [trainer.global_step] * task.outcome.skipped
        if trainer.global_step in FAULT_STEPS and self.fault == "corrupted weights":
            for weight in task.model.model.layers[0].parameters():
                weight.add_(torch.randn_like(weight), alpha=2 * weight.std().item())


class SixSigmaSkip(SpikeMonitor):
    """The baseline: skips each step that the spike score counts, or that is not finite."""

    def on_before_optimizer_step(self, trainer: Trainer, task: Any, optimizer: Any) -> None:
        super().on_before_optimizer_step(trainer, task, optimizer)
        if task.outcome.signals:
            self.observer.skip_update(trainer, optimizer)


def run_trial(sources: tuple[str, ...], fault: str, method: str, seed: int) -> dict[str, Any]:
    """Trains once. Returns the losses, the skipped steps, and whether each top suspect was corrupted."""
    with TemporaryDirectory() as work_directory:
        directory, injector = Path(work_directory), FaultInjector(fault, seed)
        method_callbacks = {
            "clipping": [],
            "6σ skip": [SixSigmaSkip(dirpath=directory)],
            "guard": [SpikeGuard(dirpath=directory)],
        }
        curriculum_callbacks = [Curriculum(every_n_steps=20, dirpath=directory)] * (
            fault == "none, with a curriculum"
        )
        losses = train_small_model(
            directory,
            list(sources),
            STEP_COUNT,
            seed,
            [injector, *method_callbacks[method], *curriculum_callbacks],
        )
        lines = (directory / "spikes.jsonl").read_text().splitlines() if method_callbacks[method] else []
    top_suspects = {event["step"]: event["suspects"][0] for event in map(json.loads, lines)}
    suspect_hits = [
        (top_suspects[step_number]["file"], top_suspects[step_number]["line"]) in records
        for step_number, records in injector.corrupted_records.items()
        if step_number in top_suspects
    ]
    return {
        "final_loss": mean(losses.values()),
        "losses": injector.losses,
        "skipped_steps": injector.skipped_steps,
        "suspect_hits": suspect_hits,
    }


def find_harmful_faults(faulty: dict[str, Any], clean: dict[str, Any]) -> list[int]:
    """Returns the steps of the faults that harmed a clipping-only run."""

    def is_loss_worse(start: int) -> bool:
        return not mean(faulty["losses"][start : start + 20]) <= 1.02 * mean(
            clean["losses"][start : start + 20]
        )

    return [
        start
        for start in FAULT_STEPS
        if is_loss_worse(start) or not faulty["final_loss"] <= 1.02 * clean["final_loss"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    sources, seeds = (
        tuple(str(options.data / "text" / f"{name}.jsonl") for name in TEXT_SOURCES),
        options.seeds,
    )
    rows = [("none", method) for method in METHODS] + [("none, with a curriculum", "guard")]
    rows += [(fault, method) for fault in FAULTS for method in METHODS]
    results = run_in_parallel(
        run_trial, [(sources, *row, seed) for row in rows for seed in seeds], options.workers
    )

    def get_trials(fault: str, method: str) -> list[dict[str, Any]]:
        return [results[sources, fault, method, seed] for seed in seeds]

    def format_final_loss(fault: str, method: str) -> str:
        losses = [trial["final_loss"] for trial in get_trials(fault, method)]
        change = mean(losses) / mean(trial["final_loss"] for trial in get_trials("none", "clipping")) - 1
        return f"{format_mean_std(losses)} ({change:+.1%})" if math.isfinite(change) else "NaN"

    def count_caught_faults(fault: str, method: str, starts: list[list[int]]) -> int:
        pairs = [
            (trial, start)
            for trial, trial_starts in zip(get_trials(fault, method), starts, strict=True)
            for start in trial_starts
        ]
        return sum(
            any(0 <= step - start <= DETECTION_WINDOW for step in trial["skipped_steps"])
            for trial, start in pairs
        )

    print_row("Fault", *METHODS, "Harmful", "Caught by 6σ", "Caught by the guard", header=True)
    for fault in ("none", *FAULTS):
        harmful = list(
            map(find_harmful_faults, get_trials(fault, "clipping"), get_trials("none", "clipping"))
        )
        counts = [
            sum(map(len, harmful)),
            *(count_caught_faults(fault, method, harmful) for method in METHODS[1:]),
        ]
        print_row(fault, *(format_final_loss(fault, method) for method in METHODS), *counts)
    for fault, method in rows[1:4]:
        skip_count = sum(len(trial["skipped_steps"]) for trial in get_trials(fault, method))
        print(
            f"False skips by the {method} (fault: {fault}): {skip_count} in {STEP_COUNT * len(seeds)} steps"
        )
    for fault in DATA_FAULTS:
        suspect_hits = [is_hit for trial in get_trials(fault, "guard") for is_hit in trial["suspect_hits"]]
        print(f"Of {len(suspect_hits)} events for {fault}, {sum(suspect_hits)} name a planted record first")


if __name__ == "__main__":
    main()
