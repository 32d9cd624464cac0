"""Measures what must not grow with the run: resuming, placing a step on many ranks, and a very large store.

    python scripts/bench_planning.py DATA

DATA/text holds JSON Lines files with a `text` field. The memory figures read /proc, so they need Linux.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict, deque
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from figures import format_median_range, print_machine_info, print_table

from framework import MixtureDataModule
from framework.data.sampling.mixture import Step
from framework.data.sampling.placement import GroupShapes, Placement
from framework.data.store.index import describe_sources, open_prepared_sources
from framework.data.store.tables import map_shard

ROUND_COUNT = 7
STEP_TOKENS = 32_768
WORLD_SIZE = 256
MAX_LENGTH = 8192
# Of a 7B Llama: 32 layers of width 4096.
ATTENTION_COST = 32 * 4096 / 6.6e9


def create_datamodule(sources: Any, work_directory: Path, **settings: Any) -> MixtureDataModule:
    defaults: dict[str, Any] = {
        "batch_tokens": STEP_TOKENS,
        "max_steps": 10**9,
        "cache_dir": work_directory / "cache",
        "validation": 0,
    }
    return MixtureDataModule(sources, layout="packed", **defaults | settings)


def write_synthetic_file(path: Path, lengths: np.ndarray) -> Path:
    """Writes distinct records with these `lengths` in byte tokens, including EOS. Returns `path`."""
    texts = (f"{index:06}".ljust(length - 1, "x") for index, length in enumerate(lengths.tolist()))
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return path


def get_elapsed_ms(start: float) -> float:
    return 1000 * (time.perf_counter() - start)


def benchmark_resume(data_directory: Path, work_directory: Path) -> None:
    """Prints the time to the first batch after resuming at an early and at a late step."""
    files = sorted(map(str, (data_directory / "text").glob("*.jsonl")))
    data, saved = create_datamodule(files, work_directory), {}
    for step_number in (10, 1_000_000):
        last_draw, next_draw = islice(
            data.mixture.planner.iterate_steps(data.cursor), step_number - 1, step_number + 1
        )
        saved[step_number] = (
            data.state_dict() | {"cursor": last_draw.cursor.to_dict()},
            data.mixture.expand_draw(next_draw),
        )
    times = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for step_number, (state, expected) in saved.items():
            map_shard.cache_clear()
            start = time.perf_counter()
            data = create_datamodule(files, work_directory)
            assert data.sources
            times[step_number, "open"].append(get_elapsed_ms(start))
            start = time.perf_counter()
            data.load_state_dict(state)
            batches = iter(data.train_dataloader())
            batch = next(batches)
            times[step_number, "batch"].append(get_elapsed_ms(start))
            assert batch.step.digest == expected.digest
            del batches
    print_table(
        ["Resumed after step", "Opening the cached store, ms", "Restoring the cursor to first batch, ms"],
        [
            [
                f"{step_number:,}",
                *(format_median_range(times[step_number, part], ".1f") for part in ("open", "batch")),
            ]
            for step_number in saved
        ],
    )


def compute_imbalance(step: Step, rank_assignments: list[np.ndarray]) -> float:
    """Returns the percentage by which the highest rank cost exceeds its lower bound.

    The bound is the mean rank cost, or the cost of the longest sequence if that is higher.
    """
    lengths = step.sequences["length"].astype(float)
    costs = lengths + ATTENTION_COST * lengths**2
    loads = [costs[indices].sum() for indices in rank_assignments]
    return 100 * (max(loads) / max(np.mean(loads), costs.max()) - 1)


def benchmark_placement(data_directory: Path, work_directory: Path) -> None:
    """Prints the time to plan and place one step on `WORLD_SIZE` ranks, and the load imbalance."""
    rng, rows = np.random.default_rng(0), []
    shapes = {
        "log-normal": rng.lognormal(6, 1.3, 20_000),
        "Pareto": 40 * (1 + rng.pareto(1.2, 100_000)),
    }
    for shape, lengths in shapes.items():
        file = write_synthetic_file(
            work_directory / f"{shape}.jsonl", lengths.clip(8, MAX_LENGTH).astype(int)
        )
        data = create_datamodule(file, work_directory, batch_tokens=1 << 22, max_length=MAX_LENGTH)
        ddp = Placement(MAX_LENGTH, world_size=WORLD_SIZE, attention_cost=ATTENTION_COST)
        cursor, results = data.cursor, defaultdict(list)
        for _ in range(ROUND_COUNT):
            for name, placement in {"DDP": ddp, "FSDP": replace(ddp, lockstep=True)}.items():
                # Restart from a cursor, so that no step reuses what an earlier one planned ahead.
                start = time.perf_counter()
                step = next(data.mixture.iterate_steps(cursor))
                placement.assign_to_rank(GroupShapes.from_step(step), 0)
                results[name].append(get_elapsed_ms(start))
            rank_assignments = [
                ddp.assign_to_rank(GroupShapes.from_step(step), rank)[0].starts for rank in range(WORLD_SIZE)
            ]
            round_robin = [np.arange(rank, len(step), WORLD_SIZE) for rank in range(WORLD_SIZE)]
            results["balanced"].append(compute_imbalance(step, rank_assignments))
            results["round-robin"].append(compute_imbalance(step, round_robin))
            results["sequences"].append(len(step))
            assert step.cursor is not None
            cursor = step.cursor
        digits = {"sequences": 0, "DDP": 1, "FSDP": 1, "balanced": 2, "round-robin": 0}
        rows.append([shape, *(format_median_range(results[name], f".{digits[name]}f") for name in digits)])
    header = ["Sequences", "DDP, ms", "FSDP, ms", "Costliest rank over the mean, %", "Round-robin, %"]
    print_table([f"4M tokens on {WORLD_SIZE} ranks", *header], rows)


def create_synthetic_store(
    work_directory: Path, source_count: int, record_count: int
) -> list[dict[str, Any]]:
    """Returns descriptions of sources that are hard links to one source.

    Each is opened and mapped separately, but they share their pages in memory.
    """
    lengths = np.random.default_rng(0).lognormal(5, 0.8, record_count).clip(8, 1024).astype(int)
    (original,) = describe_sources(
        create_datamodule(
            write_synthetic_file(work_directory / f"{record_count}.jsonl", lengths), work_directory
        ).sources
    )
    descriptions = []
    for index in range(source_count):
        source_directory = work_directory / f"{source_count}x{record_count}" / str(index)
        shutil.copytree(original["folder"], source_directory, copy_function=os.link)
        os.link(original["shards"][0], source_directory / "encoded_tokens")
        descriptions.append(
            original
            | {
                "name": str(index),
                "folder": source_directory,
                "shards": [str(source_directory / "encoded_tokens")],
            }
        )
    return descriptions


def read_anonymous_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024 / 1e6


def benchmark_scale(data_directory: Path, work_directory: Path) -> None:
    """Prints the time to open very large stores, and the memory use over 10,000 steps."""
    stores = {
        shape: create_synthetic_store(work_directory, *shape)
        for shape in ((100, 100_000), (1000, 10_000), (1000, 100_000))
    }

    def iterate_batches(descriptions: list[dict[str, Any]]) -> Any:
        data = create_datamodule(descriptions[0]["files"], work_directory)
        data.sources = open_prepared_sources(descriptions)
        return iter(data.train_dataloader())

    times = defaultdict(list)
    for _ in range(ROUND_COUNT):
        for shape, descriptions in stores.items():
            map_shard.cache_clear()
            start = time.perf_counter()
            batches = iterate_batches(descriptions)
            next(batches)
            times[shape].append(get_elapsed_ms(start))
            del batches
    print_table(
        ["Records", "Sources", "Opening to first batch, ms", "Per source, µs"],
        [
            [
                f"{source_count * record_count:,}",
                source_count,
                format_median_range(ms, ".1f"),
                format_median_range([1000 * t / source_count for t in ms]),
            ]
            for (source_count, record_count), ms in times.items()
        ],
    )

    batches, step_numbers, memory = iterate_batches(stores[1000, 100_000]), range(1000, 10_001, 1000), []
    for _ in step_numbers:
        deque(islice(batches, step_numbers.step), maxlen=0)
        memory.append(f"{read_anonymous_megabytes():.1f}")
    print_table(["After step", *(f"{mark:,}" for mark in step_numbers)], [["Anonymous memory, MB", *memory]])


def main() -> None:
    parts = {"resume": benchmark_resume, "place": benchmark_placement, "scale": benchmark_scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    print_machine_info("numpy", "torch")
    print(f"Median (range) of {ROUND_COUNT}\n")
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as work_directory:
            parts[name](arguments.data, Path(work_directory))


if __name__ == "__main__":
    main()
