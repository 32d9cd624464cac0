"""Runs every GPU test, then times the main workloads beside transformers' Trainer and prints one table.

    python scripts/check_gpu.py [--rows tests sft lora] [--data DATA]

It needs no download: models have random weights and records are generated. With DATA it adds rows on real
data, which download a tokenizer, and times TRL too if that is installed. Without a GPU it rehearses the same
steps at toy size on the CPU. A failed test or row does not stop the others, but makes the exit status 1.
"""

import argparse
import gc
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, NamedTuple

# Trimtab need not be installed. The variable also reaches the processes that are started from here.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(sys.path))

import baselines
import torch
from figures import print_table
from lightning.pytorch import Callback
from measuring import (
    DEVICE,
    SMOLLM2,
    WARMUP_STEPS,
    Timing,
    load_step_records,
    run_in_new_process,
    should_use_bf16,
    time_trimtab,
)
from workloads import ROLLOUTS_PER_PROMPT, RecordGenerator, write_model, write_records

from framework.hardware import get_peak_flops

ROOT = Path(__file__).resolve().parents[1]
IS_REHEARSAL = DEVICE == "cpu"
STEP_COUNT = WARMUP_STEPS + (1 if IS_REHEARSAL else 6)
LENGTH_SCALE = 1 / 32 if IS_REHEARSAL else 1
# The peers' batch sizes are searched around these numbers of tokens.
PEER_BATCH_TOKENS = (256,) if IS_REHEARSAL else (8192, 16384)
SFT, VALUE = ("+experiment=sft",), ("+experiment=value",)
IN_GROUPS = (f"data.group_size={ROLLOUTS_PER_PROMPT}",)


@dataclass(frozen=True)
class Workload:
    title: str
    model: str  # a key of MODEL_SHAPES
    records: Callable[[RecordGenerator], dict[str, Any]] | str  # a generator, or a file in DATA
    sequences_per_step: int
    overrides: tuple[str, ...] = SFT


WORKLOADS = {
    "sft": Workload("SFT, short questions", "Llama 1B", RecordGenerator.generate_question, 128),
    "lora": Workload(
        "LoRA, short questions", "Llama 1B", RecordGenerator.generate_question, 128, (*SFT, "model.lora=true")
    ),
    "agent": Workload(
        "SFT, long chats", "Llama 1B", RecordGenerator.generate_agent_chat, 8, (*SFT, "data.max_length=8192")
    ),
    "value": Workload("Value, groups of 20", "Qwen3 0.6B", RecordGenerator.generate_rollouts, 160, VALUE),
    "pretrain": Workload(
        "Pretraining", "Llama 124M", RecordGenerator.generate_document, 128, ("+experiment=pretrain",)
    ),
    "gsm8k": Workload("SFT, GSM8K", "Llama 1B", "sft/gsm8k.jsonl", 128),
    "taskmaster": Workload("SFT, Taskmaster", "Llama 1B", "sft/taskmaster_chat.jsonl", 256),
    "game24": Workload(
        "SFT, Game24 in groups of 20", "Llama 1B", "rollouts/game24.jsonl", 160, (*SFT, *IN_GROUPS)
    ),
}


class Measurement(NamedTuple):
    label: str
    timing: Timing
    flops: float  # of the timed steps

    @property
    def seconds(self) -> float:
        return sum(self.timing.seconds[WARMUP_STEPS:])


class FlopCounter(Callback):
    """Records each step's FLOPs, as computed and as if no prefix were shared."""

    counts: ClassVar[list[tuple[float, float]]] = []

    def on_train_batch_end(self, trainer: Any, task: Any, outputs: Any, batch: Any, *_: Any) -> None:
        lengths, targets = (batch.step.sequences[name].astype(float) for name in ("length", "targets"))
        unshared_flops = task.cost.estimate_flops(lengths.sum(), targets.sum(), lengths @ lengths / 2)
        self.counts.append((task.count_flops(batch.step), unshared_flops))


def run_tests() -> bool:
    """Returns whether every GPU test passed."""
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "-rfEs", "--tb=short", "--disable-warnings"]
    if IS_REHEARSAL:
        command.append("--rehearse-gpu")
    elif find_spec("xdist"):  # the time goes into compiling kernels on the host
        command += ["--numprocesses", str(min(12, os.cpu_count() or 1)), "--dist", "worksteal"]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment).returncode == 0


def measure_trimtab(overrides: list[str]) -> tuple[Measurement, float]:
    """Returns Trimtab's measurement, and the FLOPs that a peer needs for the same steps."""
    timing = time_trimtab([*overrides, f"+callbacks.flops._target_={__name__}.FlopCounter"], STEP_COUNT)
    computed_flops, unshared_flops = map(sum, zip(*FlopCounter.counts[WARMUP_STEPS:], strict=True))
    return Measurement("Trimtab", timing, computed_flops), unshared_flops


def list_peer_settings(peer: str, workload: Workload) -> Iterator[tuple[str, Callable[..., Timing]]]:
    """Yields a label and a function of (model, steps, batch size) for each setting to try."""
    if peer == "Padded loop":
        yield "bf16", partial(baselines.time_padded_value_loop, pad_multiple=32)
        return
    fit = partial(
        baselines.time_trainer, bf16=should_use_bf16(), lora="model.lora=true" in workload.overrides
    )
    if peer == "TRL at its defaults":
        yield "padded", partial(fit, collator="trl defaults")
        return
    if peer == "Trainer":
        yield "padded", partial(fit, collator="padded to 32s")
    collator = "flat" if peer == "Trainer" else "trl"
    if IS_REHEARSAL:  # variable-length attention and Liger have no CPU kernels
        yield "flat", partial(fit, collator=collator)
        return
    yield "flat, compiled", partial(fit, collator=collator, varlen=True, compile_layers=True)
    if peer == "TRL" and find_spec("liger_kernel"):
        yield "flat, Liger", partial(fit, collator=collator, varlen=True, use_liger_kernel=True)


def measure_peer_setting(
    label: str, fit: Callable[..., Timing], model: str, steps: baselines.Steps, batch_sizes: list[int]
) -> list[tuple[str, Timing]]:
    """Returns a timing for each of `batch_sizes`. If the first does not fit in memory, it is halved."""
    # cuDNN builds a graph for each padded shape, so padded batches are timed on their second pass.
    repeated_steps = steps[WARMUP_STEPS:] if "padded" in label.lower() and not IS_REHEARSAL else []
    timings, pending_sizes = [], sorted(batch_sizes)
    while pending_sizes:
        size = pending_sizes.pop(0)
        gc.collect()
        if not IS_REHEARSAL:
            torch.cuda.reset_peak_memory_stats()
        try:
            timing = fit(model, steps + repeated_steps, size)
        except torch.OutOfMemoryError:
            if timings:
                break
            if size == 1:
                raise
            pending_sizes = [max(n for n in range(1, size // 2 + 1) if len(steps[0]) % n == 0)]
            continue
        timings.append((f"{label} × {size}", replace(timing, seconds=timing.seconds[len(repeated_steps) :])))
    return timings


def choose_batch_sizes(peer: str, steps: baselines.Steps) -> list[int]:
    """Returns the divisors of the step size that come nearest to PEER_BATCH_TOKENS."""
    if peer == "TRL at its defaults":
        return [min(8, len(steps[0]))]
    mean_length = mean(len(record["input_ids"]) for step in steps for record in step)
    divisors = [size for size in range(1, len(steps[0]) + 1) if len(steps[0]) % size == 0]
    return [*{min(divisors, key=lambda size: abs(size * mean_length - n)) for n in PEER_BATCH_TOKENS}]


@contextmanager
def record_failure(name: str, failures: list[str]) -> Iterator[None]:
    """Prints an exception and appends `name` to `failures`, so that the remaining work still runs."""
    try:
        yield
    except (Exception, SystemExit):  # `trimtab train` reports an error by exiting
        traceback.print_exc()
        failures.append(name)


def measure_workload(
    name: str, options: argparse.Namespace, work_directory: Path, failures: list[str]
) -> Iterator[list[str]]:
    """Yields the table's lines for one workload: Trimtab's, then each peer's at its fastest setting."""
    workload = WORKLOADS[name]
    if IS_REHEARSAL:
        step_size = 2 * ROLLOUTS_PER_PROMPT if workload.sequences_per_step % ROLLOUTS_PER_PROMPT == 0 else 4
        workload = replace(workload, model="Toy Llama", sequences_per_step=step_size)
    model = work_directory / workload.model.replace(" ", "-")
    if not model.exists():
        run_in_new_process(write_model, workload.model, model, DEVICE)
    peers = ["Padded loop" if workload.overrides == VALUE else "Trainer"]
    if isinstance(workload.records, str):
        source, tokenizer = options.data.absolute() / workload.records, options.tokenizer
        peers += ["TRL", "TRL at its defaults"] if find_spec("trl") else []
    else:
        source, tokenizer = work_directory / f"{name}.jsonl", "bytes"
        write_records(workload.records, workload.sequences_per_step * (STEP_COUNT + 1), LENGTH_SCALE, source)
    overrides = [*workload.overrides, "model=pretrained", f"model.name_or_path={model}"]
    overrides += [f"model.tokenizer={tokenizer}", f"data.sources={source}", "data.validation=0"]
    overrides += [f"data.global_batch_size={workload.sequences_per_step}", f"data.cache_dir={work_directory}"]

    _, steps = run_in_new_process(load_step_records, overrides, STEP_COUNT)
    token_count = sum(len(record["input_ids"]) for step in steps[WARMUP_STEPS:] for record in step)

    def format_line(title: str, measurement: Measurement, speed_up: str) -> list[str]:
        return [
            title,
            measurement.label,
            f"{token_count / measurement.seconds:,.0f}",
            f"{measurement.flops / measurement.seconds / options.peak_flops:.0%}",
            f"{measurement.timing.peak_bytes / 2**30:.1f}",
            speed_up,
        ]

    def print_progress(measurement: Measurement) -> None:
        print(
            "  {1}: {2} tokens/s, {3} of peak, {4} GiB".format(*format_line("", measurement, "")), flush=True
        )

    reference, peer_flops = run_in_new_process(measure_trimtab, [*overrides, *options.overrides])
    reference = reference._replace(label=" ".join(["Trimtab", *options.overrides]))
    print_progress(reference)
    yield format_line(f"{workload.title}, {workload.model}", reference, "")
    for peer in peers:
        measurements = []
        for setting, fit in list_peer_settings(peer, workload):
            with record_failure(f"{name} ({peer}: {setting})", failures):
                arguments = f"{peer}: {setting}", fit, str(model), steps, choose_batch_sizes(peer, steps)
                for label, timing in run_in_new_process(measure_peer_setting, *arguments):
                    measurements.append(Measurement(label, timing, peer_flops))
                    print_progress(measurements[-1])
        if fastest := min(measurements, key=lambda measurement: measurement.seconds, default=None):
            yield format_line("", fastest, f"{fastest.seconds / reference.seconds:.2f}×")


def describe_device() -> tuple[str, float]:
    """Returns the device's name and peak FLOP/s: the data sheet's if known, else a measured product's."""
    name = "the CPU" if IS_REHEARSAL else torch.cuda.get_device_name()
    sizes = (512,) if IS_REHEARSAL else (4096, 8192)
    dtype = torch.bfloat16 if should_use_bf16() else torch.float32
    return name, get_peak_flops(torch.device(DEVICE)) or baselines.measure_matmul_peak(dtype, sizes)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--rows", nargs="+", choices=["tests", *WORKLOADS], help="by default, all that can run"
    )
    parser.add_argument("--data", type=Path, help="the data directory of docs/performance.md")
    parser.add_argument("--tokenizer", default=f"{SMOLLM2}-Instruct", help="for the rows on real data")
    parser.add_argument("--overrides", nargs="+", default=[], help="for Trimtab, as in model.compile=true")
    options = parser.parse_args()
    files = {
        name: workload.records for name, workload in WORKLOADS.items() if isinstance(workload.records, str)
    }
    options.rows = options.rows or [
        "tests",
        *(name for name in WORKLOADS if options.data or name not in files),
    ]
    for name in files.keys() & options.rows:
        if not options.data or not (options.data / files[name]).is_file():
            parser.error(f"Row {name} needs {files[name]} in the data directory; set DATA (--data) to it.")
    return options


def main() -> None:
    options, start_time = parse_options(), time.monotonic()
    device_name, options.peak_flops = run_in_new_process(describe_device)
    heading = f"{device_name} ({options.peak_flops / 1e12:.3g} TFLOP/s), torch {torch.__version__}"
    if IS_REHEARSAL:
        heading = f"No GPU: a rehearsal at toy size on {heading}. Its figures say nothing about a GPU."
    print(heading, flush=True)
    lines: list[list[str]] = []
    failures: list[str] = []
    with TemporaryDirectory(prefix="trimtab-") as work_directory:
        for name in options.rows:
            print(f"[{time.monotonic() - start_time:.0f} s] {name}", flush=True)
            if name == "tests":
                failures += [] if run_tests() else [name]
                continue
            with record_failure(name, failures):
                lines.extend(measure_workload(name, options, Path(work_directory), failures))
    print(f"\n{heading}")
    print_table(["Work", "Side", "Tokens/s", "Share of peak", "Peak GiB", "Trimtab's speed-up"], lines)
    outcome = f"Failed: {', '.join(failures)}" if failures else f"Passed: {', '.join(options.rows)}"
    print(f"\n{outcome}, in {time.monotonic() - start_time:.0f} s")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
