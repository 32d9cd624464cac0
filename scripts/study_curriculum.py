"""Compares the curriculum rules with static mixes.

    python scripts/study_curriculum.py DATA           # the sources and seeds that the docs report
    python scripts/study_curriculum.py DATA --tuning  # those that the rule was tuned on

DATA holds text/{tolstoy,speeches,shakespeare,tang_poems}.jsonl. The score is the plain mean of the real
sources' validation losses. Every budget has its own full learning-rate schedule.
"""

import argparse
import json
import random
import string
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

from figures import format_mean_std, print_row
from studies import OPTIMIZERS, TEXT_SOURCES, run_in_parallel, train_small_model

from framework import Curriculum
from framework.callbacks.rules import Progress, Softmax, Stages

STEP_COUNT, UPDATE_INTERVAL = 800, 20
STATIC_TEMPERATURES = {"uniform": 0.0, "temperature 0.5": 0.5, "proportional": 1.0}
# Each rule's factory, and the temperature of its prior.
RULES: dict[str, tuple[Callable[[], Any], float]] = {
    "softmax": (Softmax, 0.0),
    "stages": (lambda: Stages(STEP_COUNT // 20, STEP_COUNT // 20), 0.0),
    "progress": (Progress, 0.0),
    "progress, prior at temperature 0.5": (Progress, 0.5),
}


def write_useless_sources(directory: Path, target_characters: int) -> list[str]:
    """Writes a source of random characters and a trivially predictable one. Returns their paths."""
    rng, characters = random.Random(0), string.ascii_letters + string.digits + string.punctuation + " "
    generators = {
        "random": lambda: "".join(rng.choices(characters, k=500)),
        "trivial": lambda: f"The committee will meet again in room {rng.randrange(10**6)} after lunch. " * 8,
    }
    for name, generate in generators.items():
        with (directory / f"{name}.jsonl").open("w") as file:
            character_count = 0
            while character_count < target_characters:
                character_count += len(text := generate())
                print(json.dumps({"text": text}), file=file)
    return [str(directory / f"{name}.jsonl") for name in generators]


def run_trial(
    sources: tuple[str, ...], method: str, step_count: int, seed: int, optimizer: str
) -> tuple[float, float]:
    """Returns the score, and the random source's mean weight over the second half of the run."""
    with TemporaryDirectory() as work_directory:
        directory = Path(work_directory)
        rule, temperature = RULES.get(method, (None, STATIC_TEMPERATURES.get(method)))
        callbacks = [Curriculum(rule(), every_n_steps=UPDATE_INTERVAL, dirpath=directory)] if rule else []
        losses = train_small_model(
            directory, list(sources), step_count, seed, callbacks, optimizer, temperature=temperature
        )
        lines = (directory / "curriculum_history.jsonl").read_text().splitlines() if rule else []
    second_half = [entry for entry in map(json.loads, lines) if entry["step"] >= step_count / 2]
    random_weights = [
        dict(zip(entry["buckets"], entry["weights"], strict=True)).get("random", 0) for entry in second_half
    ]
    return mean(loss for name, loss in losses.items() if name in TEXT_SOURCES), mean(random_weights or [0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="muon")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    names, seeds = (
        (("tolstoy", "shakespeare", "tang_poems"), [100]) if options.tuning else (TEXT_SOURCES, [0, 1, 2])
    )
    real_sources = tuple(str(options.data / "text" / f"{name}.jsonl") for name in names)
    with TemporaryDirectory() as work_directory:
        mixed_sources = (
            *real_sources,
            *write_useless_sources(
                Path(work_directory), max(Path(path).stat().st_size for path in real_sources)
            ),
        )
        rows = [(method, STEP_COUNT) for method in (*STATIC_TEMPERATURES, *RULES)]
        shorter_rows = [("progress", round(STEP_COUNT / factor)) for factor in (1.25, 1.4)]
        jobs = [(mixed_sources, *row) for row in rows + shorter_rows] + [(real_sources, *row) for row in rows]
        results = run_in_parallel(
            partial(run_trial, optimizer=options.optimizer),
            [(*job, seed) for job in jobs for seed in seeds],
            options.workers,
        )

    print_row("Mix", "Steps", "With useless sources", "Weight of the random one", "Clean", header=True)
    for row in rows + shorter_rows:
        scores, random_weights = zip(*(results[mixed_sources, *row, seed] for seed in seeds), strict=True)
        clean_score = (
            format_mean_std([results[real_sources, *row, seed][0] for seed in seeds]) if row in rows else ""
        )
        print_row(
            *row,
            format_mean_std(scores),
            f"{mean(random_weights):.3f}" if any(random_weights) else "",
            clean_score,
        )


if __name__ == "__main__":
    main()
