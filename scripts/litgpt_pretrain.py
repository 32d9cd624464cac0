"""Times LitGPT's own pretraining loop, `litgpt.pretrain.fit`, on the CPU.

    .venv-peers/bin/python scripts/litgpt_pretrain.py '{"tokens": "ids.npy", "vocab_size": 49152,
        "sequences_per_step": 8, "micro_batch_size": 4, "steps": 6}'

The argument holds a `Job`. The output is one line of JSON: each step's `seconds` and `losses`.
The set-up follows `litgpt.pretrain.main`, without torch.compile and the final checkpoint.
"""

import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import Fabric
from lightning.fabric.loggers import Logger
from litgpt import GPT, Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.app.process import keep_freed_memory


@dataclass
class Job:
    tokens: str  # a .npy file of ids, [sequences, sequence_length]
    vocab_size: int
    sequences_per_step: int
    micro_batch_size: int
    steps: int
    precision: str = "bf16-mixed"  # or "32-true"
    hidden_size: int = 384
    intermediate_size: int = 1024
    layers: int = 8
    heads: int = 6
    kv_heads: int = 2
    tie_embeddings: bool = True
    sequence_length: int = 1024
    lr: float = 1e-3
    fused_adamw: bool = True  # LitGPT fuses only on CUDA, but the CPU gains too
    keep_freed_memory: bool = True


class StepTimeLogger(Logger):
    """Records the time and loss of each optimizer step. The first step's time includes the loop's set-up."""

    name, version = "step_times", 0

    def __init__(self) -> None:
        self.times: list[float] = []
        self.losses: list[float] = []

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.times.append(time.perf_counter())
        self.losses.append(metrics["loss"])

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass


def create_llama_config(job: Job) -> Config:
    return Config(
        block_size=job.sequence_length,
        vocab_size=job.vocab_size,
        padded_vocab_size=job.vocab_size,
        n_embd=job.hidden_size,
        intermediate_size=job.intermediate_size,
        n_layer=job.layers,
        n_head=job.heads,
        n_query_groups=job.kv_heads,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )


def time_pretraining(job: Job, output_directory: Path) -> dict[str, Any]:
    """Runs `job` and returns each step's seconds and loss."""
    logger = StepTimeLogger()
    fabric = Fabric(accelerator="cpu", devices=1, precision=job.precision, loggers=[logger])
    fabric.seed_everything(0)
    with fabric.init_module(empty_init=True):
        model = GPT(create_llama_config(job))
    pretrain.initialize_weights(fabric, model, n_layer=job.layers, n_embd=job.hidden_size)
    if job.tie_embeddings:
        model.transformer.wte.weight = model.lm_head.weight
    model = fabric.setup(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.lr, fused=job.fused_adamw)

    # LitGPT's rows carry the last position's target as an extra token. Ignored, it leaves the usual loss.
    ids = torch.from_numpy(np.load(job.tokens).astype(np.int64))
    rows = torch.nn.functional.pad(ids, (0, 1), value=-100)
    batches = fabric.setup_dataloaders(DataLoader(rows, job.micro_batch_size, drop_last=True))
    settings = TrainArgs(
        save_interval=None,
        log_interval=1,
        global_batch_size=job.sequences_per_step,
        micro_batch_size=job.micro_batch_size,
        max_tokens=job.steps * job.sequences_per_step * job.sequence_length,
        lr_warmup_steps=0,
        max_norm=1.0,
    )
    state = {"model": model, "optimizer": fabric.setup_optimizers(optimizer), "iter_num": 0, "step_count": 0}
    no_validation = EvalArgs(interval=job.steps + 1, final_validation=False)
    sanity_check = [rows[:1].clamp(min=0)]
    logger.times.append(time.perf_counter())
    pretrain.fit(fabric, 1, state, batches, sanity_check, output_directory, None, settings, no_validation)
    return {
        "seconds": np.diff(logger.times).tolist(),
        "losses": logger.losses,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "litgpt": version("litgpt"),
    }


def main() -> None:
    if len(sys.argv) != 2 or not sys.argv[1].lstrip().startswith("{"):
        sys.exit(__doc__)
    job = Job(**json.loads(sys.argv[1]))
    if job.keep_freed_memory:
        keep_freed_memory()
    with tempfile.TemporaryDirectory() as output_directory, redirect_stdout(sys.stderr):
        result = time_pretraining(job, Path(output_directory))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
