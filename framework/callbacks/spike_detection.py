"""Selects each optimizer step's action from its loss and gradient norm, without Lightning or torch.

    LossBaselines, RollingStatistics   the expected loss and gradient norm, and their noise
    SpikePolicy                        the state machine, for a caller that can run trials (SpikeGuard)
    SpikeDetector                      the same policy for a plain loop, where a rollback replaces the trials

    a value far above the expected one ──► skip
    `patience` consecutive skips, or a loss drift ──► trials: every second step runs on older weights
        two trials are no better: the data changed ──► the new loss becomes the baseline
        two trials are better, and the current weights have not recovered ──► rollback

Only a trial can distinguish harder data from corrupted weights: both cause a persistent rise in loss.
The expected values are order statistics, which a spike does not shift.

The keys of the state dicts are stored in checkpoints, so some differ from the attribute names.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal, NamedTuple, Self

from framework.errors import check_number

type Action = Literal["none", "skip", "rollback"]

_BASELINE_WINDOW = 16
_NOISE_WINDOW = 128
_MIN_OBSERVATIONS = 3
_STALE_STEPS = 64  # the model may have forgotten a stratum that was absent for this many steps
_RECURRING_SPIKE_COUNT = 8  # this many separate spikes in the noise window are a property of the data

_MIN_STEPS, _WARMUP_STEPS = 6, 20  # between the two, the threshold is doubled
_MIN_LOSS_NOISE = 0.01  # as a fraction of the baseline
_MIN_LOG_NORM_NOISE = 0.25  # at 6 deviations, 4.5 times the median norm; less is common in healthy runs
_NEW_DATA_LOG_NORM_LIMIT = math.log(100)
_MAX_DRIFT = 0.2  # as a fraction of the baseline
_DRIFT_DECAY = 0.999  # per step, so that a harmless rise eventually stops counting
_REQUIRED_VOTES = 2
_RETRY_STEPS = 25  # between trials, while every step is non-finite
_MAX_OVERFLOW_STEPS = 25  # a GradScaler halves its scale from 2**16 to 1 in 16 steps


class StratumLoss(NamedTuple):
    """One stratum's mean loss in a step."""

    stratum_index: int
    loss: float
    step_fraction: float
    sampling_weight: float


def create_single_stratum(loss: float) -> list[StratumLoss]:
    """Returns a step's mean loss as one stratum, for a step without per-sequence losses."""
    return [StratumLoss(-1, loss, 1.0, 1.0)]


def _compute_mean_loss(strata: Sequence[StratumLoss]) -> float:
    return sum(stratum.step_fraction * stratum.loss for stratum in strata)


@dataclass
class LossBaselines:
    """Each stratum's rolling median loss, so that a step's expected loss depends on its composition."""

    recent_losses: dict[int, list[float]] = field(default_factory=dict)
    last_observed_step: dict[int, int] = field(default_factory=dict)
    step: int = 0
    loss_drift: float = 0.0  # the rise of the weighted baselines from their minimum

    def has_baseline(self, stratum: StratumLoss) -> bool:
        return len(self._get_recent_losses(stratum)) >= _MIN_OBSERVATIONS

    def compute_expected_loss(self, strata: Sequence[StratumLoss]) -> float:
        """Returns the step's expected loss. A stratum without a baseline contributes its actual loss."""
        return sum(
            stratum.step_fraction
            * (median(self._get_recent_losses(stratum)) if self.has_baseline(stratum) else stratum.loss)
            for stratum in strata
        )

    def record_step(self, strata: Sequence[StratumLoss]) -> None:
        for stratum in strata:
            before = self._get_recent_losses(stratum)
            after = [*before[1 - _BASELINE_WINDOW :], stratum.loss]
            self.recent_losses[stratum.stratum_index] = after
            self.last_observed_step[stratum.stratum_index] = self.step
            if len(before) >= _MIN_OBSERVATIONS:
                self.loss_drift += stratum.sampling_weight * (median(after) - median(before))
        self.loss_drift = max(self.loss_drift, 0.0) * _DRIFT_DECAY
        self.step += 1

    def _get_recent_losses(self, stratum: StratumLoss) -> list[float]:
        is_stale = self.step - self.last_observed_step.get(stratum.stratum_index, 0) >= _STALE_STEPS
        return [] if is_stale else self.recent_losses.get(stratum.stratum_index, [])

    def state_dict(self) -> dict[str, Any]:
        return {
            "recent": {index: list(losses) for index, losses in self.recent_losses.items()},
            "seen": dict(self.last_observed_step),
            "step": self.step,
            "creep": self.loss_drift,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        # JSON turns the integer keys into strings.
        recent_losses = {int(index): list(losses) for index, losses in state["recent"].items()}
        last_observed_step = {int(index): step for index, step in state["seen"].items()}
        return cls(recent_losses, last_observed_step, state["step"], state["creep"])


@dataclass
class RollingStatistics:
    """A metric's recent values, and its residuals (actual minus expected)."""

    values: list[float] = field(default_factory=list)
    absolute_residuals: list[float] = field(default_factory=list)
    spike_heights: list[float] = field(default_factory=list)  # each step's residual if it began a spike, or 0

    @property
    def baseline(self) -> float:
        return median(self.values[-_BASELINE_WINDOW:] or [0.0])

    @property
    def long_term_baseline(self) -> float:
        """The baseline with the same window and quantile as `noise`."""
        return _compute_upper_quartile(self.values)

    @property
    def noise(self) -> float:
        """The standard deviation, assuming normally distributed residuals."""
        return _compute_upper_quartile(self.absolute_residuals) / 1.15

    @property
    def recurring_spike_height(self) -> float:
        heights = [height for height in self.spike_heights if height]
        return median(heights) if len(heights) >= _RECURRING_SPIKE_COUNT else 0.0

    def record_step(self, value: float | None, residual: float | None, is_spike: bool) -> None:
        if value is not None:
            self.values = [*self.values[1 - _NOISE_WINDOW :], value]
        if residual is not None:
            self.absolute_residuals = [*self.absolute_residuals[1 - _NOISE_WINDOW :], abs(residual)]
            self.spike_heights = [*self.spike_heights[1 - _NOISE_WINDOW :], residual if is_spike else 0.0]

    def state_dict(self) -> dict[str, Any]:
        return {
            "recent": list(self.values),
            "misses": list(self.absolute_residuals),
            "spikes": list(self.spike_heights),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(list(state["recent"]), list(state["misses"]), list(state["spikes"]))


def _compute_upper_quartile(values: Sequence[float]) -> float:
    return sorted(values)[len(values) * 3 // 4] if values else 0.0


class SpikePolicy:
    """The state machine. While `trial_is_next`, pass the step to `record_trial`, else to `select_action`."""

    def __init__(self, threshold: float, patience: int) -> None:
        check_number("threshold", threshold, 1)
        check_number("patience", patience, 1, integer=True)
        self.threshold, self.patience = threshold, patience
        self.baselines = LossBaselines()
        self.loss_statistics = RollingStatistics()  # its values are the expected losses
        self.log_norm_statistics = RollingStatistics()
        self.streak: list[float] = []  # the loss residuals of the consecutive skips; inf if non-finite
        self.votes: list[bool] = []  # one per trial; True is for a rollback
        self.trial_is_next = False
        self.next_trial_at = 0  # a length of `streak`
        self.is_healthy = False  # whether the last step had no spike, no elevated loss and no drift

    def reset_baselines(self, baselines: LossBaselines) -> None:
        """Replaces the baselines, and ends the current streak and its trials."""
        self.baselines, self.streak, self.votes, self.trial_is_next = baselines, [], [], False

    def select_action(self, strata: Sequence[StratumLoss], grad_norm: float) -> tuple[Action, list[str]]:
        """Returns the action and the names of the signals for a step on the current weights."""
        loss, expected = _compute_mean_loss(strata), self.baselines.compute_expected_loss(strata)
        residual = loss - expected
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        signals = self._detect_spikes(strata, residual, expected, grad_norm) if is_finite else ["non_finite"]
        if signals:
            self.streak.append(residual if is_finite else math.inf)
        else:
            self.streak, self.next_trial_at = [], 0

        drift, noise = self.baselines.loss_drift, self._estimate_loss_noise(expected)
        tolerance = self.threshold * noise / 2
        drift_limit = max(_MAX_DRIFT * abs(expected - drift), tolerance)
        self.is_healthy = not signals and residual <= tolerance and drift <= max(drift_limit / 5, 2 * noise)
        persists = len(self.streak) >= max(self.patience, self.next_trial_at) and signals != ["grad_norm"]
        has_drifted = not signals and drift > drift_limit
        if not persists and not has_drifted:
            self.votes = []
        elif sum(self.votes) >= _REQUIRED_VOTES:
            return "rollback", signals or ["divergence"]
        else:
            self.trial_is_next = True
        return "skip" if signals else "none", signals

    def record_trial(
        self, strata: Sequence[StratumLoss], grad_norm: float, old_baselines: LossBaselines | None
    ) -> None:
        """Records a step on older weights, which had `old_baselines`; None if there are no older weights."""
        self.trial_is_next = self.is_healthy = False
        loss, expected = _compute_mean_loss(strata), self.baselines.compute_expected_loss(strata)
        is_finite = old_baselines is not None and math.isfinite(loss) and math.isfinite(grad_norm)
        # Both rises are relative to the baseline before the streak or the drift.
        current_rise = median(self.streak) if self.streak else self.baselines.loss_drift
        trial_rise = loss - expected + (0 if self.streak else self.baselines.loss_drift)
        if current_rise == math.inf and not is_finite:
            self.votes, self.next_trial_at = [], len(self.streak) + _RETRY_STEPS
            return
        is_better = is_finite and trial_rise < current_rise - 2 * self._estimate_loss_noise(expected)
        # Much older weights have a higher loss anyway; they pass if they match their own baselines.
        matches_old_baselines = (
            old_baselines is not None
            and loss - old_baselines.compute_expected_loss(strata) < current_rise / 4
        )
        self.votes.append(is_better and (trial_rise < current_rise / 3 or matches_old_baselines))
        if self.votes.count(False) >= _REQUIRED_VOTES:
            self.reset_baselines(LossBaselines())

    def _detect_spikes(
        self, strata: Sequence[StratumLoss], residual: float, expected: float, grad_norm: float
    ) -> list[str]:
        """Returns the names of the metrics that spike in a finite step, and updates the statistics."""
        losses, log_norms = self.loss_statistics, self.log_norm_statistics
        log_norm, noise = math.log(max(grad_norm, 1e-30)), self._estimate_loss_noise(expected)
        step_count = len(log_norms.absolute_residuals)
        threshold = (
            math.inf if step_count < _MIN_STEPS else self.threshold * (1 + (step_count < _WARMUP_STEPS))
        )
        norm_limit = threshold * max(log_norms.noise, _MIN_LOG_NORM_NOISE)
        new_fractions = [
            stratum.step_fraction for stratum in strata if not self.baselines.has_baseline(stratum)
        ]
        # Different data has different gradient norms.
        if sum(new_fractions) > 0.01 or abs(expected - losses.baseline) > 3 * noise:
            norm_limit = max(norm_limit, _NEW_DATA_LOG_NORM_LIMIT)
        norm_residual = log_norm - log_norms.baseline if log_norms.values else 0.0
        loss_is_high, norm_is_high = residual > threshold * noise, norm_residual > norm_limit

        signals = []
        if loss_is_high and residual > 2 * losses.recurring_spike_height:
            signals.append("loss")
        if norm_is_high and norm_residual > 2 * log_norms.recurring_spike_height:
            signals.append("grad_norm")
        if signals == ["grad_norm"] and len(self.streak) >= self.patience:
            log_norms.values, signals = [], []  # larger gradients at the expected loss are harmless

        in_streak = bool(self.streak)
        if not in_streak:  # the later steps of a streak must not widen the noise that they are compared with
            losses.record_step(expected, residual if len(new_fractions) < len(strata) else None, loss_is_high)
        log_norms.record_step(
            None if signals else log_norm, None if in_streak else norm_residual, norm_is_high
        )
        # A median ignores a single spike, and follows a stratum whose loss is high every time.
        if not in_streak or not signals:
            self.baselines.record_step(strata)
        return signals

    def _estimate_loss_noise(self, expected: float) -> float:
        baseline, noise = self.loss_statistics.long_term_baseline, self.loss_statistics.noise
        growth = max(1.0, expected / baseline) if baseline > noise else 1.0  # a higher loss is noisier too
        return max(noise * growth, _MIN_LOSS_NOISE * abs(expected))

    def state_dict(self) -> dict[str, Any]:
        return {
            "levels": self.baselines.state_dict(),
            "loss": self.loss_statistics.state_dict(),
            "log_norm": self.log_norm_statistics.state_dict(),
            "streak": list(self.streak),
            "votes": list(self.votes),
            "trial_is_next": self.trial_is_next,
            "next_trial_at": self.next_trial_at,
            "healthy": self.is_healthy,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.baselines = LossBaselines.from_state_dict(state["levels"])
        self.loss_statistics = RollingStatistics.from_state_dict(state["loss"])
        self.log_norm_statistics = RollingStatistics.from_state_dict(state["log_norm"])
        self.streak, self.votes = list(state["streak"]), list(state["votes"])
        self.trial_is_next, self.next_trial_at = state["trial_is_next"], state["next_trial_at"]
        self.is_healthy = state["healthy"]


class SpikeDetector:
    """Spike detection for Fabric and plain PyTorch loops, with the settings and the skips of `SpikeGuard`.

    Such a loop cannot run a trial, so the rollback is the trial: where the guard would start one, the
    detector returns "rollback". If the loss is still high on the restored weights, the data is the cause,
    and the new loss becomes the baseline. The detector never stops a run; the loop limits its rollbacks.

    After `select_action`, `signals` names the reasons for the action, and `is_healthy` says whether the
    weights that produced the step (before its update) are safe to keep as a rollback point.
    """

    def __init__(self, threshold: float = 6.0, patience: int = 3) -> None:
        self._policy = SpikePolicy(threshold, patience)
        self.signals: list[str] = []
        self._update_count = 0  # since the start or the last rollback
        self._overflow_count = 0  # consecutive steps with a finite loss and a non-finite gradient norm

    @property
    def is_healthy(self) -> bool:
        return self._policy.is_healthy and not self.signals

    def select_action(self, loss: float, grad_norm: float) -> Action:
        """Returns "none" (apply the update), "skip" (discard it) or "rollback" (restore earlier weights).

        Call it once per optimizer step, with the gradient norm before clipping, and with the same values
        on every rank. One-element tensors are accepted.
        """
        loss, grad_norm, policy = _convert_to_float(loss), _convert_to_float(grad_norm), self._policy
        is_overflow = math.isfinite(loss) and not math.isfinite(grad_norm)
        self._overflow_count = self._overflow_count + 1 if is_overflow else 0
        if 0 < self._overflow_count <= _MAX_OVERFLOW_STEPS:  # a loss scaler may be lowering its scale
            self.signals = ["non_finite"]
            return "skip"
        action, self.signals = policy.select_action(create_single_stratum(loss), grad_norm)
        needs_trial, policy.trial_is_next = policy.trial_is_next, False
        # Until the baseline's window has refilled, it moves to the loss of the restored weights.
        if self._update_count < _BASELINE_WINDOW:
            policy.baselines.loss_drift = 0.0
        if needs_trial and self._needs_rollback():
            self.signals, self._update_count = self.signals or ["divergence"], 0
            policy.reset_baselines(policy.baselines)
            return "rollback"
        if not self._update_count and sum(map(math.isfinite, policy.streak)) >= policy.patience:
            policy.reset_baselines(LossBaselines())  # the loss is high on the restored weights too
        self._update_count += action == "none"
        return action

    def _needs_rollback(self) -> bool:
        """Returns whether to roll back on a step after which the policy requests a trial."""
        streak = self._policy.streak
        if not streak:  # the cause is a loss drift
            return self._update_count >= _BASELINE_WINDOW
        if self._update_count:
            return len(streak) > self._policy.patience
        # No update has changed the restored weights, so another rollback helps only a loop that has older
        # ones. Repeating it on non-finite steps also lets a limit on rollbacks end the run.
        return streak[-1] == math.inf and len(streak) >= _RETRY_STEPS

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy": self._policy.state_dict(),
            "signals": list(self.signals),
            "update_count": self._update_count,
            "overflow_count": self._overflow_count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._policy.load_state_dict(state["policy"])
        self.signals = list(state["signals"])
        self._update_count, self._overflow_count = state["update_count"], state["overflow_count"]


def _convert_to_float(value: Any) -> float:
    # `float` of a tensor that requires a gradient warns, and `item` does not.
    return float(value.item() if hasattr(value, "item") else value)
