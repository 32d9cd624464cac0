"""Writes steps.jsonl, validation.jsonl, and cursors.jsonl, from which any step can be replanned."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, Trainer

from framework.data.loaders import get_mixture_data
from framework.files import JsonlLog, sync_to_disk


class StepLog(Callback):
    """Logs each step of Trimtab's LightningModule. It must run after Curriculum and before Checkpoints."""

    def __init__(self, dirpath: str | Path) -> None:
        self.run_directory = Path(dirpath)
        self.step_log, self.validation_log, self.cursor_log = (
            JsonlLog(self.run_directory / f"{name}.jsonl") for name in ("steps", "validation", "cursors")
        )
        self.source_tokens: np.ndarray | int = 0
        self.skipped_step_count = 0
        self.last_validation_step: int | None = None
        self._logged_weights: np.ndarray | None = None

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:
            for log in (self.step_log, self.validation_log, self.cursor_log):
                log.truncate_after(trainer.global_step)
            self._log_cursor(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        data, outcome = get_mixture_data(trainer), pl_module.outcome
        assert data is not None and data.step is not None
        sources = data.mixture.sources
        lengths = data.step.sequences["length"]
        token_counts = np.bincount(data.step.source_indices, lengths, len(sources)).astype(int)
        self.source_tokens += token_counts
        self.skipped_step_count += outcome.skipped
        if not trainer.is_global_zero:
            return
        self.step_log.append(
            {
                "step": trainer.global_step,
                "loss": outcome.loss,
                "grad_norm": outcome.grad_norm,
                "lr": trainer.optimizers[0].param_groups[0]["lr"],
                "tokens": token_counts.sum(),
                "source_tokens": {
                    source.name: count
                    for source, count in zip(sources, token_counts, strict=True)
                    if len(source.train.groups)
                },
                "digest": data.step.digest,
                "skipped": outcome.skipped,
                "seconds": round(time.perf_counter() - pl_module.step_started, 6),
            }
        )
        if data.cursor.weights is not self._logged_weights:
            self._log_cursor(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.last_validation_step = trainer.global_step
        if trainer.is_global_zero:
            self.validation_log.truncate_after(trainer.global_step - 1)
            self.validation_log.append({"step": trainer.global_step, **pl_module.validation})

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:
            self._log_cursor(trainer)
            # A checkpoint must never be ahead of the logs, even after a power failure.
            for path in self.run_directory.glob("*.jsonl"):
                sync_to_disk(path)

    def _log_cursor(self, trainer: Trainer) -> None:
        data = get_mixture_data(trainer)
        assert data is not None
        self._logged_weights = data.cursor.weights
        self.cursor_log.append(data.cursor.to_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"source_tokens": np.array(self.source_tokens).tolist(), "skipped": self.skipped_step_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.source_tokens, self.skipped_step_count = (
            np.array(state_dict["source_tokens"]),
            state_dict["skipped"],
        )
