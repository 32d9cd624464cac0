"""Kills a run with SIGKILL at random times, and checks that it ends like an uninterrupted run.

    python scripts/kill_test.py                     # 50 kills
    python scripts/kill_test.py --kills 6 trainer=fsdp

Kills cycle through three phases: while the cache is being filled, while a checkpoint is being written, and at
any time. Each trial starts with an empty cache, is killed up to six times, and then runs to its end. Its
steps.jsonl (except `seconds`) and its exported weights must equal those of an uninterrupted run.
"""

import argparse
import glob
import json
import multiprocessing
import os
import random
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from framework.app import cli

OVERRIDES = [
    *("data.sources=[../a,../b]", "data.cache_dir=cache", "run_dir=run", "data.max_length=128"),
    *("data.batch_tokens=1024", "trainer.max_steps=24", "callbacks.checkpoint.every_n_train_steps=3"),
    *("model.config.hidden_size=32", "model.config.intermediate_size=48", "model.config.num_hidden_layers=2"),
    *("+model.config.attention_dropout=0.1", "curriculum=softmax", "curriculum.every_n_steps=4"),
    *("stability=guard", "data.validation_max_tokens=2000"),
]
PARTIAL_PATTERNS = {"preparing": "cache/*/*.partial", "saving": "run/*/.step-*.partial"}
KILL_PHASES = ("preparing", "saving", "any", "saving", "any", "any")
# Each run is forked from this process, so that the kills fall in its work and not in its imports.
PRELOADED_MODULES = (
    "framework.app.entry",
    "framework.app.training",
    "transformers.models.llama.modeling_llama",
)


def write_corpus(directory: Path, rng: random.Random) -> None:
    for source, letters in (("a", "abcdefgh "), ("b", "0123456789+= ")):
        (directory / source).mkdir()
        for part in range(6):
            texts = ("".join(rng.choices(letters, k=rng.randint(10, 200))) for _ in range(300))
            lines = (json.dumps({"text": text}) + "\n" for text in texts)
            (directory / source / f"{part}.jsonl").write_text("".join(lines))


def run_training(directory: Path, overrides: list[str]) -> None:
    os.chdir(directory)
    with Path("output.txt").open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    cli.main(["train", *OVERRIDES, *overrides])


def run_until_killed(
    directory: Path, overrides: list[str], should_kill: Callable[[], bool] | None = None
) -> bool:
    """Trains in a child process until it ends or `should_kill()` is true. Returns whether it was killed."""
    directory.mkdir(exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=run_training, args=(directory, overrides))
    process.start()
    while should_kill and process.is_alive():
        if should_kill():
            process.kill()
        time.sleep(0.001)
    process.join()
    if process.exitcode not in (0, -9):
        sys.exit(f"The run failed:\n{(directory / 'output.txt').read_text()}")
    return process.exitcode == -9


def create_kill_condition(
    directory: Path, phase: str, rng: random.Random, run_seconds: float
) -> Callable[[], bool]:
    """Returns a predicate that becomes true at a random time in `phase`."""
    if phase == "any":
        deadline = time.monotonic() + rng.uniform(0, run_seconds)
        return lambda: time.monotonic() > deadline

    def list_partial_paths() -> list[str]:
        # Unlike Path.glob, this tolerates a directory that is renamed during the scan.
        return glob.glob(PARTIAL_PATTERNS[phase], root_dir=directory, include_hidden=True)  # noqa: PTH207

    existing_paths, seen_paths, target_count = set(list_partial_paths()), set(), rng.randint(1, 3)

    def has_reached_target_count() -> bool:
        seen_paths.update(list_partial_paths())
        return len(seen_paths - existing_paths) >= target_count

    return has_reached_target_count


def read_results(directory: Path) -> tuple[list[dict[str, object]], bytes]:
    """Returns the step log without its timings, and the bytes of the exported weights."""
    lines = (directory / "run/steps.jsonl").read_text().splitlines()
    weights = (directory / "run/export/model.safetensors").read_bytes()
    return [json.loads(line) | {"seconds": None} for line in lines], weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", help="more settings, such as trainer=ddp")
    options = parser.parse_args()
    for name in PRELOADED_MODULES:
        import_module(name)

    rng, kill_counts, trial_count = random.Random(options.seed), Counter[str](), 0
    with TemporaryDirectory(prefix="trimtab-kill-") as work_directory:
        root, start_time = Path(work_directory), time.monotonic()
        write_corpus(root, rng)
        run_until_killed(root / "uninterrupted", options.overrides)
        run_seconds, expected, directory = (
            time.monotonic() - start_time,
            read_results(root / "uninterrupted"),
            root / "trial",
        )
        while (remaining_kills := options.kills - kill_counts.total()) > 0:
            for phase in KILL_PHASES[:remaining_kills]:
                if not run_until_killed(
                    directory, options.overrides, create_kill_condition(directory, phase, rng, run_seconds)
                ):
                    break
                kill_counts[phase] += 1
            run_until_killed(directory, options.overrides)
            trial_count += 1
            if read_results(directory) != expected:
                sys.exit(f"Trial {trial_count} ended differently:\n{(directory / 'output.txt').read_text()}")
            shutil.rmtree(directory)
    counts_text = ", ".join(f"{phase} {count}" for phase, count in kill_counts.items())
    print(
        f"{kill_counts.total()} kills ({counts_text}) in {trial_count} trials: "
        "all ended like the uninterrupted run."
    )


if __name__ == "__main__":
    main()
