"""Measures the overhead of the framework and its callbacks in `+experiment=curriculum`, with the guard on.

    python scripts/bench_overhead.py DATA

Framework: on `model=small`, each step is followed by a bare loop's step over the same micro-batches on a
second model. Callbacks: on `model=tiny`, where steps are shortest, by Lightning's profiler; the guard's
time includes saving its rollback points.
"""

import argparse
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
from baselines import read_clock
from figures import format_median_range, print_row
from lightning.pytorch import Callback, Trainer
from measuring import WARMUP_STEPS, run_in_new_process, time_trimtab

from framework import CausalLM

CALLBACK_CLASS_NAMES = {
    "Curriculum": ("Curriculum",),
    "SpikeMonitor and SpikeGuard": ("SpikeMonitor", "SpikeGuard", "SpikeLog", "StepObserver"),
}


class BareLoop(Callback):
    """Times a plain PyTorch step on a second model beside each framework step, and prints the overhead."""

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.reference_task = CausalLM(task.model.config, optimizer=task.make_optimizer)
        self.reference_task.configure_model()
        self.optimizer = self.reference_task.to(task.device).configure_optimizers()
        self.bare_seconds: list[float] = []
        self.framework_seconds: list[float] = []
        self.resume_time = read_clock()

    def on_train_batch_start(self, trainer: Trainer, task: Any, batch: Any, _: int) -> None:
        start = read_clock()
        self.framework_seconds.append(start - self.resume_time)  # the previous step and this step's loading
        for micro_batch in batch.micro_batches:
            with trainer.precision_plugin.forward_context():
                loss, _ = self.reference_task(
                    micro_batch, torch.ones(len(micro_batch.sequence_indices), device=task.device)
                )
            (loss / batch.step.sequences["targets"].sum()).backward()
        torch.nn.utils.clip_grad_norm_(self.reference_task.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.resume_time = read_clock()
        self.bare_seconds.append(self.resume_time - start)
        if trainer.global_step + 1 == trainer.max_steps:
            pairs = list(zip(self.framework_seconds[1:], self.bare_seconds, strict=False))[WARMUP_STEPS:]
            overheads = [framework / bare - 1 for framework, bare in pairs]
            print_row(
                "Framework, model=small",
                f"{median(self.bare_seconds) * 1e3:.0f}",
                format_median_range(overheads, "+.1%"),
            )


class CallbackTimer(Callback):
    """Prints the fraction of the training time that the profiler attributes to each group of callbacks."""

    def on_train_start(self, *_: Any) -> None:
        self.start_time = time.perf_counter()

    def on_before_optimizer_step(self, trainer: Trainer, task: Any, optimizer: Any) -> None:
        task.measure_step(optimizer)  # clipping needs this with or without the callbacks

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if trainer.global_step + 1 == trainer.max_steps:
            total_seconds, durations = (
                time.perf_counter() - self.start_time,
                trainer.profiler.recorded_durations,
            )
            for title, names in CALLBACK_CLASS_NAMES.items():
                prefixes = tuple(f"[Callback]{name}." for name in names)
                callback_seconds = sum(
                    sum(times) for hook, times in durations.items() if hook.startswith(prefixes)
                )
                print_row(
                    f"{title}, model=tiny",
                    f"{total_seconds / trainer.global_step * 1e3:.0f}",
                    f"{callback_seconds / total_seconds:.2%}",
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    files = ",".join(map(str, sorted((parser.parse_args().data / "text").absolute().glob("*.jsonl"))))
    overrides = ["+experiment=curriculum", f"data.sources=[{files}]", "data.validation=0"]
    print_row("Cost of", "Step, ms", "Share of the step", header=True)
    small_overrides = [
        "model=small",
        "data.batch_tokens=4096",
        "+callbacks.bare._target_=bench_overhead.BareLoop",
    ]
    run_in_new_process(time_trimtab, [*overrides, *small_overrides], 22)
    tiny_overrides = ["+trainer.profiler=simple", "+callbacks.times._target_=bench_overhead.CallbackTimer"]
    run_in_new_process(time_trimtab, [*overrides, *tiny_overrides], 200)


if __name__ == "__main__":
    main()
