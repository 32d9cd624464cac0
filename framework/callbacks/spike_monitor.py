"""The callbacks that report spikes.

SpikeLog       writes each spike and its suspect records to spikes.jsonl, for the monitor and the guard
SpikeMonitor   logs the scores of `spike_score`, and skips non-finite steps
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from framework.callbacks.observer import StepObserver, ensure_callback, resolve_output_directory
from framework.callbacks.spike_score import RollingWindow, SpikeScore
from framework.data.loaders import get_mixture_data
from framework.data.sampling.mixture import Step
from framework.data.store.tables import Source
from framework.errors import UserError
from framework.files import JsonlLog
from framework.step_metrics import StepOutcome

_MAX_SUSPECTS = 5
_SUSPECT_THRESHOLD = 5.0  # in mean absolute deviations; the record with the highest score is always listed
_SUM_DECAY = 0.9  # per step in which a source appears
_MAX_EFFECTIVE_TARGETS = 256  # a longer sequence's mean loss is hardly less noisy


def attach_spike_log(trainer: Trainer, callback: Callback, dirpath: str | Path | None) -> StepObserver:
    """Ensures that one StepObserver and one SpikeLog run before `callback`, and returns the observer."""
    observer = ensure_callback(trainer, StepObserver, StepObserver, callback)
    event_log = JsonlLog(resolve_output_directory(trainer, dirpath) / "spikes.jsonl")
    ensure_callback(trainer, SpikeLog, lambda: SpikeLog(observer, event_log), callback)
    return observer


class SpikeLog(Callback):
    """Logs and prints each step that has signals, with the records whose loss deviates most."""

    def __init__(self, observer: StepObserver, event_log: JsonlLog) -> None:
        self.observer, self.event_log = observer, event_log
        # [3, sources] of exponentially decayed sums: sequence count, loss, deviation from the mean loss.
        self.source_sums = np.zeros((3, 0))

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.is_global_zero:
            self.event_log.truncate_after(trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        outcome, data = self.observer.outcome, get_mixture_data(trainer)
        if not self.observer.step_ended or outcome is None:
            return
        suspects = []
        if data and data.step and outcome.sequence_losses is not None:
            if not self.source_sums.size:
                self.source_sums = np.zeros((3, len(data.mixture.sources)))
            if outcome.signals:
                suspects = self._find_suspects(data.mixture.sources, data.step, outcome.sequence_losses)
            elif outcome.finite:
                self._update_sums(data.step, outcome.sequence_losses)
        if outcome.signals and trainer.is_global_zero:
            event = {"step": trainer.global_step, "signals": outcome.signals, "action": outcome.action}
            self.event_log.append(
                event | {"loss": outcome.loss, "grad_norm": outcome.grad_norm, "suspects": suspects}
            )
            location = f"; first suspect: {suspects[0]['file']}:{suspects[0]['line']}" if suspects else ""
            pl_module.print(
                f"Spike at step {trainer.global_step} ({', '.join(outcome.signals)}): "
                f"loss {outcome.loss:.3g}, gradient norm {outcome.grad_norm:.3g}, "
                f"action: {outcome.action}{location}"
            )

    def _compute_deviations(self, step: Step, losses: np.ndarray) -> np.ndarray:
        """Returns each sequence's absolute deviation from its source's mean loss, scaled for its length."""
        counts, loss_sums, _ = self.source_sums[:, step.source_indices]
        expected = np.where(counts > 0, loss_sums / np.maximum(counts, 1e-30), losses)
        return np.abs(losses - expected) * np.sqrt(
            np.minimum(step.sequences["targets"], _MAX_EFFECTIVE_TARGETS)
        )

    def _update_sums(self, step: Step, losses: np.ndarray) -> None:
        columns, source_count = (
            (None, losses, self._compute_deviations(step, losses)),
            self.source_sums.shape[1],
        )
        step_sums = np.stack([np.bincount(step.source_indices, column, source_count) for column in columns])
        self.source_sums = np.where(
            step_sums[0] > 0, self.source_sums * _SUM_DECAY + step_sums, self.source_sums
        )

    def _find_suspects(
        self, sources: Sequence[Source], step: Step, losses: np.ndarray
    ) -> list[dict[str, Any]]:
        """Returns the records whose loss deviates most from their source's mean, largest deviation first."""
        counts, _, deviation_sums = self.source_sums[:, step.source_indices]
        with np.errstate(all="ignore"):
            relative_deviations = self._compute_deviations(step, losses) * counts / deviation_sums
            # The sequences of a source without statistics are ranked by loss alone.
            scores = np.where(deviation_sums > 0, relative_deviations, losses * 1e-6)
        scores[~np.isfinite(losses)] = np.inf
        suspects: dict[tuple[str, int], dict[str, Any]] = {}
        for index in np.argsort(-scores, kind="stable"):
            if len(suspects) == _MAX_SUSPECTS or (suspects and scores[index] < _SUSPECT_THRESHOLD):
                break
            source, sequence = sources[step.source_indices[index]], step.sequences[index]
            file, line = source.files[sequence["shard"]], int(sequence["line"])
            suspect = {"source": source.name, "file": file, "line": line, "loss": float(losses[index])}
            suspects.setdefault((file, line), suspect)
        return list(suspects.values())

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self.source_sums.tolist()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.source_sums = np.array(state_dict["sums"])


class SpikeMonitor(Callback):
    """Logs spikes and the spike score, and skips non-finite steps.

    A value spikes when it exceeds the mean of the `window_size` values before it by `threshold_std`
    standard deviations. `metrics` are "loss", "grad_norm" (before clipping), or names that `training_step`
    logs. Events go to spikes.jsonl in `dirpath`, by default the Trainer's log directory.
    """

    def __init__(
        self,
        window_size: int = 128,
        rolling_window: int = 10_000,
        threshold_std: float = 6.0,
        metrics: Sequence[str] = ("loss", "grad_norm"),
        dirpath: str | Path | None = None,
    ) -> None:
        self.score = SpikeScore(window_size, rolling_window, threshold_std, metrics)
        self.dirpath = dirpath

    @property
    def windows(self) -> dict[str, RollingWindow]:
        return self.score.windows

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.observer = attach_spike_log(trainer, self, self.dirpath)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        if (outcome := self.observer.measure_step(trainer, optimizer)) is None:
            return
        values = {name: _read_metric(name, outcome, trainer) for name in self.windows}
        outcome.add_signals(*self.score.record_step(values))
        if not outcome.finite:
            outcome.add_signals("non_finite")
            if not outcome.skipped:
                self.observer.skip_update(trainer, optimizer)
        # Lightning leaves a tensor on the host; it would copy a float to the device, and synchronize.
        scores = {name: torch.tensor(score) for name, score in self.score.compute_scores().items()}
        pl_module.log_dict(scores, batch_size=1)

    def state_dict(self) -> dict[str, Any]:
        return self.score.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.score.load_state_dict(state_dict)


def _read_metric(name: str, outcome: StepOutcome, trainer: Trainer) -> float:
    if name in ("loss", "grad_norm"):
        return getattr(outcome, name)
    if name not in trainer.callback_metrics:
        raise UserError(
            f"SpikeMonitor's metrics include {name!r}, which training_step does not log; "
            "log it, or use loss or grad_norm."
        )
    return float(trainer.strategy.reduce(trainer.callback_metrics[name].clone()))
