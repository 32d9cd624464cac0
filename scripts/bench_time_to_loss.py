"""Measures the time to a fixed validation loss from scratch: `+experiment=pretrain` against Trainer.

    python scripts/bench_time_to_loss.py DATA

The target is the mean loss over three seeds of Trainer with AdamW, at its best learning rate. Both sides have
the same model, records, step size, precision, allocator and schedule shape. Each budget has a full schedule.
"""

import argparse
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from baselines import fit_with_trainer
from figures import format_median_range, print_row
from measuring import compose_settings, load_step_records, run_in_new_process, run_trimtab, should_use_bf16

from framework.app.build import build_data

STEP_COUNT, SEEDS, BUDGETS = 160, (0, 1, 2), (0.5, 0.6, 0.75, 1.0)
LEARNING_RATES = (7.5e-4, 1.5e-3, 3e-3, 6e-3, 1.2e-2, 2.4e-2, 4.8e-2)


def train_with_trainer(overrides: list[str], rate: float, seed: int) -> tuple[float, float]:
    """Returns Trainer's validation loss and training seconds."""
    model, steps = load_step_records([*overrides, f"seed={seed}"], STEP_COUNT)
    arguments: dict[str, Any] = {
        "learning_rate": rate,
        "adam_beta2": 0.95,
        "weight_decay": 0.1,
        "warmup_steps": STEP_COUNT // 20,
    }
    arguments["lr_scheduler_type"] = "warmup_stable_decay"
    arguments["lr_scheduler_kwargs"] = {"num_decay_steps": STEP_COUNT // 5, "decay_type": "linear"}
    model, timing = fit_with_trainer(
        model, steps, len(steps[0]), "padded", should_use_bf16(), seed=seed, **arguments
    )
    data, _ = build_data(compose_settings(overrides), [])
    data.layout, loss_sum, target_count = "padded", 0.0, 0
    with torch.no_grad():
        for batch in data.val_dataloader():
            batch_target_count = int((batch["labels"] >= 0).sum())
            loss_sum += (
                model.eval()(**{k: v.to(model.device) for k, v in batch.items()}).loss.item()
                * batch_target_count
            )
            target_count += batch_target_count
    return loss_sum / target_count, sum(timing.seconds)


def train_with_trimtab(overrides: list[str], rate: float, seed: int, step_count: int) -> tuple[float, float]:
    """Returns Trimtab's validation loss and training seconds."""
    with TemporaryDirectory() as run_directory:
        settings = [
            f"optimizer.lr={rate}",
            f"seed={seed}",
            f"trainer.max_steps={step_count}",
            f"run_dir={run_directory}",
        ]
        run_trimtab(
            "train",
            *overrides,
            *settings,
            "trainer.num_sanity_val_steps=0",
            f"trainer.val_check_interval={step_count}",
        )
        seconds = sum(
            json.loads(line)["seconds"]
            for line in Path(run_directory, "steps.jsonl").read_text().splitlines()
        )
        return json.loads(Path(run_directory, "summary.json").read_text())["val_loss"], seconds


def search_learning_rate(get_loss: Callable[[float], float], start: float) -> float:
    """Returns a local minimum of `get_loss` over `LEARNING_RATES`, by descent from `start`."""
    index = LEARNING_RATES.index(start)
    while (best := min(LEARNING_RATES[max(0, index - 1) : index + 2], key=get_loss)) != LEARNING_RATES[index]:
        index = LEARNING_RATES.index(best)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    source = (parser.parse_args().data / "text" / "tolstoy.jsonl").absolute()
    overrides = ["+experiment=pretrain", f"data.sources={source}", "data.global_batch_size=16"]
    get_trainer_result = cache(lambda *args: run_in_new_process(train_with_trainer, overrides, *args))
    get_trimtab_result = cache(lambda *args: run_in_new_process(train_with_trimtab, overrides, *args))

    def print_runs(
        title: str, rate: float, step_count: int, runs: list[tuple[float, float]]
    ) -> tuple[float, float]:
        losses, seconds = zip(*runs, strict=True)
        print_row(
            title,
            rate,
            step_count,
            f"{mean(losses):.3f}",
            format_median_range(losses, ".3f"),
            format_median_range(seconds, ".1f"),
        )
        return mean(losses), mean(seconds)

    print_row("Side", "Best rate", "Steps", "Mean loss", "Loss by seed", "Seconds", header=True)
    rate = search_learning_rate(lambda rate: get_trainer_result(rate, SEEDS[0])[0], 3e-3)
    target_loss, trainer_seconds = print_runs(
        "Trainer, AdamW", rate, STEP_COUNT, [get_trainer_result(rate, seed) for seed in SEEDS]
    )
    rate = search_learning_rate(
        lambda rate: get_trimtab_result(rate, SEEDS[0], int(STEP_COUNT * BUDGETS[0]))[0], 6e-3
    )
    for budget in BUDGETS:
        step_count = int(STEP_COUNT * budget)
        loss, seconds = print_runs(
            "Trimtab, Muon", rate, step_count, [get_trimtab_result(rate, seed, step_count) for seed in SEEDS]
        )
        if loss <= target_loss:
            speed_up = trainer_seconds / seconds
            print(f"\n{speed_up:.2f}× in time: {1 / budget:.2f}× from the optimizer", end=", ")
            print(f"{speed_up * budget:.2f}× from throughput")
            break


if __name__ == "__main__":
    main()
