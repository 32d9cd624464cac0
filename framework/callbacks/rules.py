"""Curriculum rules: functions from each bucket's loss history (`Evidence`) to the next sampling weights.

Softmax    favors the buckets with the highest loss
Progress   lowers the weight of the buckets whose loss has stopped falling
Stages     follows a fixed schedule
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from framework.errors import UserError, check_number


@dataclass(frozen=True)
class Evidence:
    """A rule's input for K buckets. The history has a row per interval, oldest first; old rows merge."""

    step: int  # the number of completed steps
    names: list[str]
    prior: np.ndarray  # [K], the configured weights
    weights: np.ndarray  # [K], the current weights
    passes: np.ndarray  # [K], the number of passes over each bucket so far
    times: np.ndarray  # [rows], the middle step of each interval
    losses: np.ndarray  # [rows, K], mean loss per target token; NaN where there was none
    tokens: np.ndarray  # [rows, K], target tokens


class Rule:
    """The optional base class of rules. A rule with state also defines `state_dict` and `load_state_dict`."""

    # An online rule is called at the end of each interval, and may not push a bucket past data.max_passes.
    # Any other rule is called before every step.
    online = True

    def __call__(self, evidence: Evidence) -> np.ndarray:
        """Returns K non-negative weights. They need not sum to 1."""
        raise NotImplementedError


def _add_floor(weights: np.ndarray, prior: np.ndarray, floor: float) -> np.ndarray:
    """Returns normalized weights: `floor` plus a proportional part, or 0 where the prior is 0."""
    is_active = prior > 0
    floor = min(floor, 1 / is_active.sum())
    return is_active * (floor + (1 - is_active.sum() * floor) * weights / weights[is_active].sum())


def compute_softmax_weights(
    losses: np.ndarray,
    prior: np.ndarray,
    temperature: float = 1.0,
    floor: float | None = None,
    grad_norms: np.ndarray | None = None,
) -> np.ndarray:
    """Returns `prior` times the softmax of the scores. A NaN loss (no targets) gets the median score."""
    scores = losses if grad_norms is None else losses + grad_norms
    scores = np.where(np.isnan(scores), np.nanmedian(scores), scores)
    terms = prior * np.exp((scores - scores[prior > 0].max()).clip(max=0) / temperature)
    return _add_floor(terms, prior, min(0.05, 0.25 / np.count_nonzero(prior)) if floor is None else floor)


@dataclass
class Softmax(Rule):
    """Favors the buckets with the highest loss (after Soup), including those that are noise."""

    temperature: float = 1.0
    floor: float | None = None

    def __post_init__(self) -> None:
        check_number("curriculum.rule.temperature", self.temperature, 1e-6)
        check_number("curriculum.rule.floor", self.floor or 0, 0, 1)

    def __call__(self, evidence: Evidence) -> np.ndarray:
        if np.isnan(evidence.losses[-1]).all():
            return evidence.weights
        return compute_softmax_weights(evidence.losses[-1], evidence.prior, self.temperature, self.floor)


@dataclass
class Progress(Rule):
    """Lowers the weight of the buckets whose loss has stopped falling.

    Progress is the fall in loss per e-fold of steps, α(L − e) in ADO's terms, fitted to the later part of
    the history. A bucket with at least `enough` of the typical progress keeps its prior, so on clean data
    the mix hardly moves; one with less loses weight in proportion, down to `floor`.
    """

    floor: float | None = None  # by default 0.1 / K
    enough: float = 0.5
    smoothing: float = 0.3  # the fraction of the old weights that is kept

    def __post_init__(self) -> None:
        check_number("curriculum.rule.floor", self.floor or 0, 0, 1)
        check_number("curriculum.rule.enough", self.enough, 1e-6)
        check_number("curriculum.rule.smoothing", self.smoothing, 0, 1)

    def __call__(self, evidence: Evidence) -> np.ndarray:
        estimates = [
            _estimate_progress(evidence.times[counts > 0], losses[counts > 0])
            for losses, counts in zip(evidence.losses.T, evidence.tokens.T, strict=True)
        ]
        progress, error = np.array(estimates).T
        # On repeated records a falling loss is mostly memorization.
        repeats = np.maximum(evidence.passes, 1)
        significant_progress = np.where(progress > 2 * error, progress / repeats, 0.0)
        if not (evidence.prior * significant_progress).any():
            return evidence.weights
        typical_progress = (evidence.prior @ significant_progress**2) / (
            evidence.prior @ significant_progress
        )
        # Use the upper bound of the estimate. A bucket without an estimate keeps its prior.
        upper_bound = (progress + error) / np.maximum(repeats / 2, 1) ** 2
        relative_progress = np.nan_to_num(upper_bound / (self.enough * typical_progress), nan=1.0).clip(0, 1)
        requested_weights = evidence.prior * relative_progress**2
        if not requested_weights.any():
            return evidence.weights
        floor = 0.1 / np.count_nonzero(evidence.prior) if self.floor is None else self.floor
        new_weights = _raise_to_floor(requested_weights, evidence.prior, floor)
        return self.smoothing * evidence.weights + (1 - self.smoothing) * new_weights


def _estimate_progress(times: np.ndarray, losses: np.ndarray) -> tuple[float, float]:
    """Returns the negated slope of the later half of `losses` over log time, and its standard error."""
    if len(times) < 3:
        return np.nan, np.nan
    start = min(int(times.searchsorted(times[-1] / 2)), len(times) - 3)
    x, y = np.log(times[start:]), losses[start:]
    x = x - x.mean()
    slope = x @ y / (x @ x)
    error = np.sqrt(np.square(y - y.mean() - slope * x).sum() / (len(x) - 2) / (x @ x))
    current_loss, progress = y.mean() + slope * x[-1], -slope
    if start >= 2:
        # Relearning what was forgotten at a low weight does not count as progress.
        earlier_minimum = np.convolve(losses[: start + 1], np.full(3, 1 / 3), "valid").min()
        progress = min(progress, (earlier_minimum - current_loss) / (x[-1] - x[0]))
    # A loss near 0 cannot fall much further, however fast it fell.
    limit = abs(losses[-1]) / 5
    return (limit, 0.0) if progress > limit else (progress, min(error, limit - progress))


def _raise_to_floor(weights: np.ndarray, prior: np.ndarray, floor: float) -> np.ndarray:
    """Returns normalized weights, raising only those below `floor` (or their prior, if that is lower)."""
    minimums = np.minimum(floor, prior)
    excess = np.maximum(weights / weights.sum() - minimums, 0)
    return minimums + excess * (1 - minimums.sum()) / (excess.sum() or 1.0)


@dataclass
class Stages(Rule):
    """Samples only the first bucket for `warmup_steps`, then adds one bucket every `stage_steps`.

    Alternatively, `schedule` lists [step, weights] pairs, each applying once `step` steps are complete.
    The weights are a list, or a mapping from bucket names.
    """

    warmup_steps: int = 100
    stage_steps: int = 100
    schedule: Sequence[Sequence] | None = None
    online = False

    def __post_init__(self) -> None:
        check_number("curriculum.rule.warmup_steps", self.warmup_steps, integer=True)
        check_number("curriculum.rule.stage_steps", self.stage_steps, 1, integer=True)
        for stage in self.schedule or ():
            if not isinstance(stage, Sequence) or len(stage) != 2 or not isinstance(stage[0], int):
                raise UserError(
                    f"curriculum.rule.schedule has {stage!r}; write each stage as [step, weights]."
                )

    def __call__(self, evidence: Evidence) -> np.ndarray:
        if self.schedule is None:
            active_count = 1 + max(0, (evidence.step - self.warmup_steps) // self.stage_steps + 1)
            return evidence.prior * (np.cumsum(evidence.prior > 0) <= active_count)
        # Every stage is parsed on each call, so that an invalid late stage raises before training.
        stages = sorted(
            ((step, _parse_stage_weights(weights, evidence.names)) for step, weights in self.schedule),
            key=lambda stage: stage[0],
        )
        return [evidence.prior, *(weights for step, weights in stages if step <= evidence.step)][-1]


def _parse_stage_weights(weights: Sequence[float] | Mapping[str, float], names: list[str]) -> np.ndarray:
    if isinstance(weights, Mapping) and set(map(str, weights)) <= set(names):
        by_name = {str(name): weight for name, weight in weights.items()}
        return np.array([by_name.get(name, 0) for name in names], float)
    if isinstance(weights, Sequence) and len(weights) == len(names):
        return np.array(weights, float)
    raise UserError(f"curriculum.rule.schedule has the weights {weights}, but the buckets are {names}.")
