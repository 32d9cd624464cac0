"""Carries out the decisions of `spike_detection.SpikePolicy` under a Trainer.

RollbackPoints   saves, restores and prunes the checkpoints that trials and rollbacks use
SpikeGuard       skips updates, swaps older weights in for a trial, rolls back, and stops a diverged run
"""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from framework.callbacks.observer import resolve_output_directory
from framework.callbacks.spike_detection import LossBaselines, SpikePolicy, StratumLoss, create_single_stratum
from framework.callbacks.spike_monitor import attach_spike_log
from framework.data.loaders import get_mixture_data
from framework.errors import UserError, check_number
from framework.files import remove_atomically
from framework.step_metrics import StepOutcome

# A divergence is detected some steps after it starts, so a point is verified by this many healthy steps.
_VERIFICATION_STEPS = 4
_PINNED_CHECKPOINT_COUNT = 2  # a run that is killed while saving resumes from the previous checkpoint
_MIN_INTERVAL, _MAX_INTERVAL = 20, 1000
_POINTS_PER_RUN = 40  # by default, so that a rollback costs between 1% and 2% of a long run

_MIXTURE_CHANGE_THRESHOLD = 0.05  # the total variation distance at which the baselines are reset
_MAX_CONSECUTIVE_SKIPS = 200


class RollbackPoints:
    """Checkpoints saved at deterministic steps, unlike the run's own, whose timing depends on the clock."""

    def __init__(self, directory: Path, interval: int | None) -> None:
        self.directory, self.interval = directory, interval
        # Oldest first, in their stored form: "step", the loss baselines at that step as "levels", and the
        # number of healthy steps since then as "proof".
        self.points: list[dict[str, Any]] = []
        self.next_save_step = 0
        self._pinned_steps: list[list[int]] = []  # the points that the run's last checkpoints refer to
        self._is_saving = False

    @property
    def target_path(self) -> Path | None:
        """The checkpoint that a trial or a rollback restores."""
        return self.get_path(self.points[0]["step"]) if self.points else None

    def get_path(self, step: int) -> Path:
        return self.directory / f"step-{step:08d}.ckpt"

    def load_target_baselines(self) -> LossBaselines | None:
        return LossBaselines.from_state_dict(self.points[0]["levels"]) if self.points else None

    def record_healthy_step(self, trainer: Trainer, baselines: LossBaselines) -> bool:
        """Saves a point if one is due. Returns whether a newer point was verified and became the target."""
        step = trainer.global_step
        for point in self.points[1:]:
            point["proof"] += 1
        if is_verified := len(self.points) > 1 and self.points[1]["proof"] >= _VERIFICATION_STEPS:
            self.points.pop(0)
            self._remove_unused_files(trainer)
        if step >= self.next_save_step or not self.points:
            default = min(
                max(trainer.estimated_stepping_batches / _POINTS_PER_RUN, _MIN_INTERVAL), _MAX_INTERVAL
            )
            # Early points are more frequent, because the model changes fastest then.
            self.next_save_step = step + int(min(self.interval or default, max(step, _MIN_INTERVAL)))
            self.points.append({"step": step, "levels": baselines.state_dict(), "proof": 0})
            self.save_checkpoint(trainer, self.get_path(step))
        return is_verified

    def schedule_early_save(self, step: int) -> None:
        self.next_save_step = min(self.next_save_step, step + _MIN_INTERVAL)

    def discard_unverified_points(self) -> None:
        del self.points[1:]

    def pin_points(self) -> None:
        """Protects the current points from removal: a run that resumes from this state will need them."""
        if not self._is_saving:
            steps = [point["step"] for point in self.points]
            self._pinned_steps = [*self._pinned_steps[1 - _PINNED_CHECKPOINT_COUNT :], steps]

    def save_checkpoint(self, trainer: Trainer, path: Path) -> None:
        self._is_saving = True
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._is_saving = False

    def _remove_unused_files(self, trainer: Trainer) -> None:
        steps = {point["step"] for point in self.points}.union(*self._pinned_steps)
        if trainer.is_global_zero:
            for path in set(self.directory.glob("step-*.ckpt")) - {self.get_path(step) for step in steps}:
                remove_atomically(path)


def _restore_model_and_optimizer(trainer: Trainer, path: Path) -> None:
    """Loads weights and optimizer state. The step count, the cursor and the learning rate are unchanged."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    group_settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    for optimizer in trainer.optimizers:
        optimizer.zero_grad()  # FSDP loads no optimizer state while there are gradients
    checkpoint = trainer.strategy.load_checkpoint(path, weights_only=False)
    trainer.strategy.load_model_state_dict(checkpoint)
    trainer.strategy.load_optimizer_state_dict(checkpoint)
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    for group, settings in zip(groups, group_settings, strict=True):
        group.update(settings)
    trainer.strategy.barrier()


class DivergenceError(UserError):
    """Training did not recover through skips and rollbacks."""


class SpikeGuard(Callback):
    """Skips a step whose loss or gradient norm is `threshold` robust deviations above its baseline.

    After `patience` consecutive skips, the guard tests whether the weights or the data are the cause. It
    saves a rollback point every `rollback_every` steps (by default 2.5% of the run, from 20 to 1,000)
    under `dirpath`, which all ranks must be able to read. It stops the run when `max_rollbacks`
    consecutive rollbacks have failed. It needs only the loss that `training_step` returns.
    """

    def __init__(
        self,
        threshold: float = 6.0,
        patience: int = 3,
        rollback_every: int | None = None,
        max_rollbacks: int = 5,
        dirpath: str | Path | None = None,
    ) -> None:
        self.policy = SpikePolicy(threshold, patience)
        if rollback_every is not None:
            check_number("rollback_every", rollback_every, 1, integer=True)
        check_number("max_rollbacks", max_rollbacks, integer=True)
        self.rollback_points = RollbackPoints(Path(), rollback_every)
        self.max_rollbacks, self.dirpath = max_rollbacks, dirpath
        self.rollback_count = 0  # since a rollback point was last verified
        self._baseline_sampling_weights: list[float] = []  # those under which the baselines were measured
        self._in_trial = False

    @property
    def _pre_trial_path(self) -> Path:
        """The checkpoint that holds the current weights during a trial."""
        return self.rollback_points.directory / "on-trial.ckpt"

    @property
    def _has_diverged(self) -> bool:
        max_skips = max(_MAX_CONSECUTIVE_SKIPS, 2 * self.policy.patience)
        return self.rollback_count > self.max_rollbacks or len(self.policy.streak) >= max_skips

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.observer = attach_spike_log(trainer, self, self.dirpath)
        if stage == "fit":
            # Several runs may use the same log directory.
            name = "rollback" if self.dirpath else trainer.strategy.broadcast(f"rollback-{uuid4().hex[:8]}")
            self.rollback_points.directory = resolve_output_directory(trainer, self.dirpath).absolute() / name

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self.policy.trial_is_next and not self._in_trial and (path := self.rollback_points.target_path):
            self.rollback_points.save_checkpoint(trainer, self._pre_trial_path)
            _restore_model_and_optimizer(trainer, path)
            self._in_trial = True

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        if (outcome := self.observer.measure_step(trainer, optimizer)) is None:
            return
        strata = self._compute_stratum_losses(trainer, outcome)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if self.policy.trial_is_next:
            action, signals = "skip", ["trial"]
            self.policy.record_trial(strata, outcome.grad_norm, self.rollback_points.load_target_baselines())
            self.rollback_points.schedule_early_save(trainer.global_step)
        elif not outcome.finite and math.isfinite(outcome.loss) and scaler and scaler.get_scale() > 1:
            action, signals = "skip", ["non_finite"]  # an overflow, after which the scaler lowers its scale
        else:
            action, signals = self.policy.select_action(strata, outcome.grad_norm)
        outcome.add_signals(*signals)
        if action != "none":
            self.observer.skip_update(trainer, optimizer, action)

    def _compute_stratum_losses(self, trainer: Trainer, outcome: StepOutcome) -> list[StratumLoss]:
        """Returns the step's loss by stratum, or as a single stratum if there are no per-sequence losses."""
        if (data := get_mixture_data(trainer)) is None or data.step is None:
            return create_single_stratum(outcome.loss)
        sampling_weights = data.mixture.planner.compute_sampling_weights(data.cursor)
        if outcome.sequence_losses is None:
            self._reset_baselines_if_mixture_changed(sampling_weights)
            return create_single_stratum(outcome.loss)
        weights = (
            data.step.sequences["targets"] if outcome.sequence_weights is None else outcome.sequence_weights
        )
        weight_sums = np.bincount(data.step.stratum_indices, weights)
        loss_sums = np.bincount(data.step.stratum_indices, outcome.sequence_losses * weights)
        present = weight_sums.nonzero()[0]
        mean_losses = loss_sums[present] / weight_sums[present]
        columns = present, mean_losses, weight_sums[present] / weights.sum(), sampling_weights[present]
        return list(map(StratumLoss, *(column.tolist() for column in columns)))

    def _reset_baselines_if_mixture_changed(self, sampling_weights: np.ndarray) -> None:
        """Resets the baseline of the mean loss, which holds for one mixture only."""
        previous = self._baseline_sampling_weights
        has_changed = (
            len(sampling_weights) != len(previous)
            or np.abs(sampling_weights - previous).sum() / 2 > _MIXTURE_CHANGE_THRESHOLD
        )
        if has_changed and not self.policy.streak:
            self.policy.baselines, self._baseline_sampling_weights = (
                LossBaselines(),
                sampling_weights.tolist(),
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self.observer.step_ended:
            return
        outcome = self.observer.outcome
        if self._in_trial:
            self._end_trial(trainer)
        elif outcome and outcome.action == "rollback":
            self._roll_back(trainer)
        elif outcome and self.policy.is_healthy and not outcome.skipped:
            is_verified = self.rollback_points.record_healthy_step(trainer, self.policy.baselines)
            self.rollback_count = 0 if is_verified else self.rollback_count
        if self._has_diverged:
            trainer.should_stop = True

    def _end_trial(self, trainer: Trainer) -> None:
        self._in_trial = False
        _restore_model_and_optimizer(trainer, self._pre_trial_path)
        if trainer.is_global_zero:
            remove_atomically(self._pre_trial_path)

    def _roll_back(self, trainer: Trainer) -> None:
        path, baselines = self.rollback_points.target_path, self.rollback_points.load_target_baselines()
        assert path is not None and baselines is not None
        self.rollback_count += 1
        _restore_model_and_optimizer(trainer, path)
        self.rollback_points.discard_unverified_points()
        self.policy.reset_baselines(baselines)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if self._has_diverged:
            cause = (
                f"it still diverges after {self.max_rollbacks} rollbacks. Lower the learning rate, or check"
                if self.rollback_count > self.max_rollbacks
                else f"{_MAX_CONSECUTIVE_SKIPS} steps in a row were not finite, even on older weights. Check"
            )
            path = self.rollback_points.target_path
            raise DivergenceError(
                f"Training stopped at step {trainer.global_step}: {cause} the suspects in spikes.jsonl."
                + (f" The last good checkpoint is {path}." if path else "")
            )
        if not self.dirpath and not trainer.should_stop and trainer.is_global_zero:
            remove_atomically(self.rollback_points.directory)  # its random name identifies no run

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Puts the current weights in a checkpoint that is saved during a trial, as on an exception."""
        if self._in_trial and self._pre_trial_path.is_file():
            current = trainer.strategy.checkpoint_io.load_checkpoint(self._pre_trial_path, weights_only=False)
            checkpoint.update(
                {key: current[key] for key in ("state_dict", "optimizer_states") if key in checkpoint}
            )

    def state_dict(self) -> dict[str, Any]:
        self.rollback_points.pin_points()
        policy_state, rollback_count = self.policy.state_dict(), self.rollback_count
        if self._has_diverged:  # a user who resumes has presumably changed a setting, so the limits restart
            policy_state, rollback_count = policy_state | {"streak": [], "next_trial_at": 0}, 0
        return {
            "judge": policy_state,
            "failures": rollback_count,
            "mix": self._baseline_sampling_weights,
            "due": self.rollback_points.next_save_step,
            "points": deepcopy(self.rollback_points.points),
            "folder": str(self.rollback_points.directory),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.policy.load_state_dict(state_dict["judge"])
        self.rollback_count, self._baseline_sampling_weights = state_dict["failures"], state_dict["mix"]
        rollback_points = self.rollback_points
        rollback_points.next_save_step = state_dict["due"]
        if not self.dirpath:
            rollback_points.directory = Path(state_dict["folder"])
        rollback_points.points = [
            point for point in state_dict["points"] if rollback_points.get_path(point["step"]).exists()
        ]
        rollback_points.pin_points()
        if not rollback_points.points:
            self.policy.votes = []
