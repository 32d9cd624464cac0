"""Measures language-model training through `train.py` against transformers' Trainer and LitGPT.

    python scripts/bench_training.py DATA [--only gsm8k chats] [--repeats 3]

Both sides train the same model on the same records in the same steps, in bf16 where that is fast, each run
in a fresh process. The peer's collator and batch size are searched first. Out of the box, the Trainer has
fp32, padded batches of 8 and the default allocator; Trimtab has its defaults in both comparisons.
"""

import argparse
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import baselines
import numpy as np
import torch
from figures import format_median_range, format_median_ratio, print_row
from measuring import (
    BATCH_SCALE,
    DEVICE,
    LLAMA_30M,
    SMOLLM2,
    WARMUP_STEPS,
    Timing,
    load_step_records,
    run_in_new_process,
    should_use_bf16,
    time_trimtab,
)

from framework import CausalLM

SCRIPTS_DIRECTORY = Path(__file__).parent
PEERS_PYTHON = SCRIPTS_DIRECTORY.parent / ".venv-peers/bin/python"  # created by peers.sh
SFT, PRETRAIN = "+experiment=sft", "+experiment=pretrain optimizer=adamw"


@dataclass
class Workload:
    title: str
    file: str
    overrides: tuple[str, ...]
    sequences_per_step: int
    candidates: tuple[tuple[str, int], ...]  # the peer's collator and batch size
    timed_steps: int = 5
    bf16: bool = True  # where that is fast


PADDED_CANDIDATES = (("padded", 4), ("padded to 32s", 2), ("padded to 32s", 4))
SHORT_CANDIDATES = (*PADDED_CANDIDATES, ("flat", 2), ("flat", 4), ("flat", 8), ("flat", 16))
LONG_CANDIDATES = (("padded", 1), ("padded", 2), ("padded", 4))
WORKLOADS = {
    "gsm8k": Workload("SFT on GSM8K, 32M Llama", "sft/gsm8k.jsonl", (SFT, *LLAMA_30M), 16, SHORT_CANDIDATES),
    "gsm8k-fp32": Workload(
        "The same in fp32", "sft/gsm8k.jsonl", (SFT, *LLAMA_30M), 8, SHORT_CANDIDATES[:-1], 3, bf16=False
    ),
    "chats": Workload(
        "SFT on short chats, 32M Llama", "sft/taskmaster_chat.jsonl", (SFT, *LLAMA_30M), 32, SHORT_CANDIDATES
    ),
    "smol": Workload(
        "SFT on GSM8K, SmolLM2-135M",
        "sft/gsm8k.jsonl",
        (SFT, "model=pretrained", f"model.name_or_path={SMOLLM2}"),
        8,
        SHORT_CANDIDATES[:-1],
        3,
    ),
    "bytes": Workload(
        "Pretraining, 13M Llama, bytes",
        "text/speeches.jsonl",
        (*PRETRAIN.split(), "model=small"),
        4,
        LONG_CANDIDATES,
    ),
    "49k": Workload(
        "Pretraining, 32M Llama, 49k tokens",
        "text/speeches.jsonl",
        (*PRETRAIN.split(), *LLAMA_30M),
        4,
        LONG_CANDIDATES,
        3,
    ),
}


def estimate_flops(model: Any, steps: baselines.Steps) -> float:
    """Returns the FLOPs needed to train `model` on `steps`."""
    lengths = [len(record["input_ids"]) for step in steps for record in step]
    target_count = sum(label >= 0 for step in steps for record in step for label in record["labels"])
    return (
        CausalLM(model)
        .estimate_cost()
        .estimate_flops(sum(lengths), target_count, sum(n * n for n in lengths) / 2)
    )


def measure_litgpt(model: Any, steps: baselines.Steps, batch_size: int, precision: str) -> float:
    """Returns LitGPT's tokens per second. It cuts text into full rows, so it gets the tokens concatenated."""
    ids = [token for step in steps for record in step for token in record["input_ids"]]
    with TemporaryDirectory() as work_directory:
        np.save(
            tokens_path := f"{work_directory}/ids.npy", np.resize(ids, (len(steps) * len(steps[0]), 1024))
        )
        job = {"tokens": tokens_path, "vocab_size": model.vocab_size, "micro_batch_size": batch_size}
        job |= {"sequences_per_step": len(steps[0]), "steps": len(steps), "precision": precision}
        command: list[Any] = [PEERS_PYTHON, SCRIPTS_DIRECTORY / "litgpt_pretrain.py", json.dumps(job)]
        seconds = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["seconds"]
    return len(steps[0]) * 1024 / mean(seconds[min(WARMUP_STEPS, len(steps) - 2) :])


def compare_workload(workload: Workload, data_directory: Path, repeat_count: int, peak_flops: float) -> None:
    """Searches the peers' settings, times each side in turn, and prints the workload's table rows."""
    bf16 = workload.bf16 and should_use_bf16()
    precision = "bf16-mixed" if bf16 else "32-true"
    overrides = [
        *workload.overrides,
        f"data.sources={data_directory / workload.file}",
        f"trainer.precision={precision}",
    ]
    overrides += [f"data.global_batch_size={workload.sequences_per_step * BATCH_SCALE}", "data.validation=0"]
    overrides += [f"data.micro_batch_tokens={2048 * BATCH_SCALE}"] * (DEVICE == "cuda")
    model, steps = run_in_new_process(load_step_records, overrides, WARMUP_STEPS + workload.timed_steps)
    token_counts = [sum(len(record["input_ids"]) for record in step) for step in steps]

    def compute_throughput(timing: Timing, warmup_steps: int = WARMUP_STEPS) -> float:
        return sum(token_counts[warmup_steps : len(timing.seconds)]) / sum(timing.seconds[warmup_steps:])

    def time_peer(collator: str, batch_size: int, step_count: int | None = None, **settings: Any) -> Timing:
        settings = {"bf16": bf16} | settings
        return run_in_new_process(
            baselines.time_trainer, model, steps[:step_count], batch_size, collator, **settings
        )

    candidates = [(collator, batch_size * BATCH_SCALE) for collator, batch_size in workload.candidates]
    best_candidate = max(
        candidates,
        key=lambda candidate: compute_throughput(time_peer(candidate[0], candidate[1], 3), warmup_steps=1),
    )
    litgpt_batch_sizes = [batch_size for _, batch_size in LONG_CANDIDATES] * (
        workload.candidates == LONG_CANDIDATES and PEERS_PYTHON.exists() and DEVICE == "cpu"
    )
    litgpt_batch_size = max(
        litgpt_batch_sizes,
        key=lambda batch_size: measure_litgpt(model, steps[:3], batch_size, precision),
        default=None,
    )
    rounds, litgpt_speeds = [], []
    for _ in range(repeat_count):
        rounds.append((run_in_new_process(time_trimtab, overrides, len(steps)), time_peer(*best_candidate)))
        litgpt_speeds += (
            [measure_litgpt(model, steps, litgpt_batch_size, precision)] if litgpt_batch_size else []
        )
    trimtab_speeds, peer_speeds = (
        [compute_throughput(timing) for timing in side] for side in zip(*rounds, strict=True)
    )
    memory = " / ".join(
        f"{median(t.peak_bytes for t in side) / 2**30:.1f}" for side in zip(*rounds, strict=True)
    )
    default_peer_speed = workload.bf16 and compute_throughput(
        time_peer("padded", min(8, len(steps[0])), 3, bf16=False, tune_allocator=False), warmup_steps=1
    )
    utilisation = (
        run_in_new_process(estimate_flops, model, steps[WARMUP_STEPS:])
        / sum(token_counts[WARMUP_STEPS:])
        * median(trimtab_speeds)
        / peak_flops
    )
    print_row(
        workload.title,
        format_median_range(trimtab_speeds),
        f"{format_median_range(peer_speeds)}, {best_candidate[0]} × {best_candidate[1]}",
        format_median_ratio(trimtab_speeds, peer_speeds),
        f"{median(trimtab_speeds) / default_peer_speed:.1f}×" if default_peer_speed else "",
        memory,
        f"{utilisation:.0%}" if workload.bf16 else "",
    )
    if litgpt_speeds:
        print_row(
            "The same, against LitGPT",
            "",
            f"{format_median_range(litgpt_speeds)}, × {litgpt_batch_size}",
            format_median_ratio(trimtab_speeds, litgpt_speeds),
            "",
            "",
            "",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    dtype = torch.bfloat16 if should_use_bf16() else torch.float32
    peak_flops = run_in_new_process(baselines.measure_matmul_peak, dtype, (1024, 2048, 4096))
    print(f"Matrix-product peak in {dtype}: {peak_flops / 1e9:,.0f} GFLOP/s\n")
    columns = ("Trimtab, tokens/s", "Peer at its best", "Ratio", "Out of the box", "Peak GiB, ours / peer's")
    print_row("Work", *columns, "Share of peak", header=True)
    for name in options.only:
        if WORKLOADS[name].bf16 or should_use_bf16():  # without bf16, the fp32 workload is a duplicate
            compare_workload(WORKLOADS[name], options.data.absolute(), options.repeats, peak_flops)


if __name__ == "__main__":
    main()
