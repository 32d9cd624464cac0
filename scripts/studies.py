"""Helpers of the studies: training a small model, and running jobs in parallel on one thread each."""

import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from transformers import LlamaConfig

from framework import CausalLM, MixtureDataModule
from framework.app.process import keep_freed_memory
from framework.hardware import is_bf16_fast
from framework.optim.optimizers import AdamW, Muon
from framework.optim.schedules import WarmupStableDecay

TEXT_SOURCES = ("tolstoy", "speeches", "shakespeare", "tang_poems")
OPTIMIZERS = {"adamw": partial(AdamW, lr=6e-3), "muon": partial(Muon, lr=1e-2)}
DATA_SETTINGS: dict[str, Any] = {
    "max_length": 128,
    "batch_tokens": 2048,
    "validation": 0.03,
    "validation_max_tokens": 65_536,
}


def train_small_model(
    output_directory: Path,
    sources: Any,
    step_count: int,
    seed: int,
    callbacks: Sequence[Callback],
    optimizer: str = "adamw",
    **settings: Any,
) -> dict[str, float]:
    """Trains a Llama of 120k parameters on bytes. Returns each source's final validation loss."""
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=320, tie_word_embeddings=True, **shape)
    task = CausalLM(config, optimizer=OPTIMIZERS[optimizer], scheduler=WarmupStableDecay(), seed=seed)
    Trainer(
        accelerator="cpu",
        precision="bf16-mixed" if is_bf16_fast("cpu") else "32-true",
        max_steps=step_count,
        gradient_clip_val=1.0,
        callbacks=list(callbacks),
        default_root_dir=output_directory,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(task, datamodule=MixtureDataModule(sources, seed=seed, prefetch=0, **DATA_SETTINGS | settings))
    return task.validation["source_val_loss"]


def run_in_parallel(
    function: Callable[..., Any], jobs: Iterable[tuple], worker_count: int | None
) -> dict[tuple, Any]:
    """Returns `function(*job)` for each job, keyed by the job."""
    jobs, context = list(jobs), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(worker_count or os.cpu_count(), context, _initialize_worker) as pool:
        return dict(zip(jobs, pool.map(function, *zip(*jobs, strict=True)), strict=True))


def _initialize_worker() -> None:
    sys.stdout = sys.stderr  # only the tables go to stdout
    keep_freed_memory()
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
