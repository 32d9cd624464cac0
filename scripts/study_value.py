"""Measures how often a value model selects a correct roll-out for a held-out prompt.

    python scripts/study_value.py DATA [--workers 2] [--own "overrides for train.py"]

DATA/rollouts/gsm8k.jsonl is cut into thirds. For each, `+experiment=value` trains on the other two, and
`trimtab score` ranks its roll-outs. The settings below were chosen on the first third, so the other two are
also reported separately. Intervals are 95%, over prompts.
"""

import argparse
import json
import shlex
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from figures import print_row
from measuring import SMOLLM2, run_trimtab
from studies import run_in_parallel

FOLD_COUNT = 3
TINY_OVERRIDES = f"model.tokenizer={SMOLLM2} data.epochs=6 data.batch_tokens=4096 optimizer.lr=1e-3"
SIX_LAYER_OVERRIDES = (
    f"model=pretrained model.name_or_path={SMOLLM2} +model.config.num_hidden_layers=6 "
    "data.epochs=2 data.batch_tokens=4096 optimizer.lr=3e-4"
)
MODELS = {
    "SmolLM2-135M's first six layers, `advantage`": f"{SIX_LAYER_OVERRIDES} task.loss=advantage",
    "`tiny` on SmolLM2's tokens, `advantage`": f"{TINY_OVERRIDES} task.loss=advantage",
    "`tiny` on SmolLM2's tokens, `bce`": TINY_OVERRIDES,
    "The defaults: `tiny` on bytes, `bce`": "",
}


def select_best_rollouts(path: Path, overrides: str, fold: int) -> list[int]:
    """Trains on the other folds. Returns the index of the top-ranked roll-out for each prompt of `fold`."""
    lines = path.read_text().splitlines()
    with TemporaryDirectory() as work_directory:
        train_path, test_path, run_directory = (
            Path(work_directory, name) for name in ("seen.jsonl", "unseen.jsonl", "run")
        )
        train_path.write_text(
            "\n".join(line for index, line in enumerate(lines) if index % FOLD_COUNT != fold)
        )
        test_path.write_text("\n".join(lines[fold::FOLD_COUNT]))
        settings = [
            f"data.sources={train_path}",
            "data.validation=0",
            f"run_dir={run_directory}",
            *shlex.split(overrides),
        ]
        run_trimtab("train", "+experiment=value", *settings)
        return [
            json.loads(line)["best"] for line in run_trimtab("score", run_directory, test_path).splitlines()
        ]


def format_confidence_interval(values: np.ndarray, format_spec: str = ".1%") -> str:
    """Returns the mean of `values` and the half-width of its 95% confidence interval."""
    return f"{values.mean():{format_spec}} ± {1.96 * values.std(ddof=1) / len(values) ** 0.5:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--own", help="study this model instead")
    options = parser.parse_args()
    path = options.data / "rollouts" / "gsm8k.jsonl"
    models = MODELS if options.own is None else {"Your model": options.own}
    jobs = [(path, overrides, fold) for overrides in models.values() for fold in range(FOLD_COUNT)]
    results = run_in_parallel(select_best_rollouts, jobs, options.workers)

    rewards = np.array([json.loads(line)["rewards"] for line in path.read_text().splitlines()], float)
    prompt_indices, random_accuracy = np.arange(len(rewards)), rewards.mean(1)
    rows = {}
    for title, overrides in models.items():
        selected_indices = [
            results[path, overrides, index % FOLD_COUNT][index // FOLD_COUNT] for index in prompt_indices
        ]
        rows[title] = rewards[prompt_indices, selected_indices]
    rows |= {"Always the strongest solver": rewards[:, rewards.mean(0).argmax()], "An oracle": rewards.max(1)}
    columns = "Right", "Less a random pick", "The same, without the first third"
    print_row(f"Pick, on {len(prompt_indices):,} prompts", *columns, header=True)
    print_row("At random", format_confidence_interval(random_accuracy), "", "")
    for title, correct in rows.items():
        gains = correct - random_accuracy
        print_row(
            title,
            format_confidence_interval(correct),
            *(format_confidence_interval(g, "+.1%") for g in (gains, gains[prompt_indices % FOLD_COUNT > 0])),
        )


if __name__ == "__main__":
    main()
