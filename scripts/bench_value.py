"""Measures value training through `train.py`, and `trimtab score`, against a plain loop over padded batches.

    python scripts/bench_value.py DATA [--only GSM8K] [--repeats 3]

The model is the 32M Llama, in bf16 where that is fast. The loop gets the same roll-outs in the same order,
so members of a group share a batch and pad little, and its batch size and pad multiple are searched first.
Scoring is timed from loading the model to the last value.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import baselines
import numpy as np
from figures import format_median_range, format_median_ratio, print_row
from measuring import (
    BATCH_SCALE,
    LLAMA_30M,
    WARMUP_STEPS,
    load_step_records,
    run_in_new_process,
    run_trimtab,
    time_trimtab,
)

TIMED_STEPS = 4
# The file, its group size, roll-outs per step, steps for each trial of the search, and prompts to score.
DATASETS = {"Game24": ("game24.jsonl", 20, 60, 2, 5), "GSM8K": ("gsm8k.jsonl", 4, 32, 5, 200)}


def time_call(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Returns the seconds that `function` took, and its result."""
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


class BatchConfig(NamedTuple):
    batch_size: int
    pad_multiple: int

    def __str__(self) -> str:
        return f"{self.batch_size}" + f", padded to {self.pad_multiple}s" * (self.pad_multiple > 1)


def search_batch_config(
    measure_speed: Callable[[BatchConfig], float], batch_sizes: tuple[int, ...]
) -> BatchConfig:
    """Returns the fastest config. A pad multiple adds tokens, but leaves a CPU fewer shapes to compile."""
    return max(
        (BatchConfig(n * BATCH_SCALE, pad_multiple) for n in batch_sizes for pad_multiple in (1, 32)),
        key=measure_speed,
    )


def compare_speeds(
    title: str,
    measure_trimtab: Callable[[], float],
    measure_peer: Callable[[Any], float],
    peer_config: Any,
    repeat_count: int,
) -> None:
    """Measures both sides in turn `repeat_count` times, and prints their table row."""
    trimtab_speeds, peer_speeds = zip(
        *((measure_trimtab(), measure_peer(peer_config)) for _ in range(repeat_count)), strict=True
    )
    print_row(
        title,
        format_median_range(trimtab_speeds, ".1f"),
        f"{format_median_range(peer_speeds, '.1f')}, {peer_config}",
        format_median_ratio(trimtab_speeds, peer_speeds),
    )


def benchmark_training(
    title: str,
    overrides: list[str],
    step_size: int,
    search_steps: int,
    repeat_count: int,
    compare_unshared: bool,
) -> None:
    """Prints training roll-outs per second. `compare_unshared` adds a row against `share_prefix=false`."""
    model, steps = run_in_new_process(load_step_records, overrides, WARMUP_STEPS + TIMED_STEPS)

    def measure_trimtab(*extra_overrides: str) -> float:
        return (
            step_size
            * TIMED_STEPS
            / sum(
                run_in_new_process(time_trimtab, [*overrides, *extra_overrides], len(steps)).seconds[
                    WARMUP_STEPS:
                ]
            )
        )

    def measure_peer(
        batch_config: BatchConfig, step_count: int = len(steps), warmup_steps: int = WARMUP_STEPS
    ) -> float:
        timing = run_in_new_process(
            baselines.time_padded_value_loop, model, steps[:step_count], *batch_config
        )
        return step_size * (step_count - warmup_steps) / sum(timing.seconds[warmup_steps:])

    peer_config = search_batch_config(
        lambda batch_config: measure_peer(batch_config, search_steps, search_steps // 2), (1, 2, 4, 8, 16)
    )
    compare_speeds(f"Training, {title}", measure_trimtab, measure_peer, peer_config, repeat_count)
    if compare_unshared:
        group_override = "data.group_size=1"
        compare_speeds(
            "Training, groups of one",
            lambda: measure_trimtab(group_override),
            lambda override: measure_trimtab(group_override, override),
            "data.share_prefix=false",
            repeat_count,
        )


def benchmark_scoring(title: str, overrides: list[str], lines: list[str], repeat_count: int) -> None:
    """Prints scored roll-outs per second, and checks that both sides give the same values."""
    with TemporaryDirectory() as work_directory:
        run_directory, file, sample = (
            Path(work_directory, "run"),
            Path(work_directory, "all.jsonl"),
            Path(work_directory, "sample.jsonl"),
        )
        file.write_text("\n".join(lines))
        sample.write_text("\n".join(lines[: len(lines) // 4]))
        run_in_new_process(
            run_trimtab, "train", *overrides, "trainer.max_steps=1", f"run_dir={run_directory}"
        )
        trimtab_values: list[float] = []

        def measure_trimtab() -> float:
            seconds, output = run_in_new_process(time_call, run_trimtab, "score", run_directory, file)
            trimtab_values[:] = [
                value for line in output.splitlines() for value in json.loads(line)["values"]
            ]
            return len(trimtab_values) / seconds

        def measure_peer(batch_config: BatchConfig, path: Path = file) -> float:
            seconds, values = run_in_new_process(
                time_call, baselines.score_padded_batches, run_directory / "export", path, *batch_config
            )
            assert not trimtab_values or np.allclose(values, trimtab_values, atol=0.01), (
                "the padded loop and Trimtab give different values"
            )
            return len(values) / seconds

        peer_config = search_batch_config(
            lambda batch_config: measure_peer(batch_config, sample), (1, 2, 4, 8, 16)
        )
        compare_speeds(f"Scoring, {title}", measure_trimtab, measure_peer, peer_config, repeat_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=DATASETS)
    options = parser.parse_args()
    print_row("Work", "Trimtab, roll-outs/s", "Padded loop at its best", "Ratio", header=True)
    for title, (name, group_size, rollouts_per_step, search_steps, prompt_count) in DATASETS.items():
        if options.only not in (None, title):
            continue
        path, step_size = (options.data / "rollouts" / name).absolute(), rollouts_per_step * BATCH_SCALE
        overrides = ["+experiment=value", *LLAMA_30M, f"data.sources={path}", "data.validation=0"]
        overrides += [f"data.group_size={group_size}", f"data.global_batch_size={step_size}"]
        benchmark_training(
            title, overrides, step_size, search_steps, options.repeats, compare_unshared=title == "GSM8K"
        )
        benchmark_scoring(
            title, overrides, path.read_text().splitlines()[: prompt_count * BATCH_SCALE], options.repeats
        )


if __name__ == "__main__":
    main()
