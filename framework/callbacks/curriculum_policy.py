"""Accumulates each bucket's losses and calls a curriculum rule, without Lightning or torch.

    record_step:     a step's per-sequence losses ──► the current interval's row of the history
    select_weights:  the history ──► Evidence ──► the rule ──► validated, normalized and capped weights

`Curriculum` is its callback.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from framework.callbacks.rules import Evidence, Progress
from framework.data.sampling.mixture import cap_sampling_weights
from framework.errors import UserError, check_number

_MAX_HISTORY_ROWS = 128


class CurriculumPolicy:
    """Sampling weights for the buckets `names`. Call `select_weights` before a step, `record_step` after it.

    `prior` has the configured weights, by default uniform; the selected weights have the same sum. The rule
    controls the first `controlled_count` buckets, by default all, and the others keep their prior.
    `weight_limits` has each bucket's maximum weight.
    """

    def __init__(
        self,
        names: Sequence[str],
        rule: Callable[[Evidence], Any] | None = None,
        *,
        prior: ArrayLike | None = None,
        every_n_steps: int = 50,
        controlled_count: int | None = None,
        weight_limits: ArrayLike | None = None,
    ) -> None:
        check_number("every_n_steps", every_n_steps, 1, integer=True)
        self.names, self.every_n_steps = list(names), every_n_steps
        self.rule: Any = rule or Progress()
        self.online: bool = getattr(self.rule, "online", True)
        bucket_count = len(self.names)
        self.prior = np.ones(bucket_count) / bucket_count if prior is None else np.array(prior, float)
        if not _are_valid_weights(self.prior, np.ones(bucket_count)):
            raise UserError(
                f"prior is {self.prior.tolist()} for the buckets {self.names}. Give one weight for each, "
                "none negative and at least one positive."
            )
        if controlled_count is not None:
            check_number("controlled_count", controlled_count, 1, bucket_count, integer=True)
        if weight_limits is not None and np.shape(weight_limits) != (bucket_count,):
            raise UserError(f"weight_limits is {weight_limits!r}; give one limit for each of {self.names}.")
        self._controlled = slice(controlled_count)
        self._weight_limits = None if weight_limits is None else np.array(weight_limits, float)
        self.weights = self.prior
        self.step = 0  # the number of completed steps
        # A row per interval: [step count, sum of the step numbers, each bucket's loss sum, each bucket's
        # target count]. The last row is the current interval.
        self.history = np.zeros((1, 2 + 2 * bucket_count))

    @property
    def is_interval_complete(self) -> bool:
        """Whether the last recorded step ended an interval that `select_weights` has not yet closed."""
        return self.step % self.every_n_steps == 0 and bool(self.history[-1, 0])

    def record_step(
        self,
        bucket_indices: ArrayLike = (),
        losses: ArrayLike = (),
        target_counts: ArrayLike | None = None,
        *,
        step: int | None = None,
    ) -> None:
        """Records each sequence's bucket, mean loss and target count (by default 1) for one step.

        Non-finite losses are ignored. For a skipped step, pass no sequences. `step` is the number of
        completed steps including this one, by default one more than before.
        """
        indices, values = np.asarray(bucket_indices, int), np.asarray(losses, float)
        counts = np.ones(values.shape) if target_counts is None else np.asarray(target_counts)
        bucket_count = len(self.names)
        if not indices.shape == values.shape == counts.shape:
            raise UserError(
                f"bucket_indices, losses and target_counts have the shapes {indices.shape}, {values.shape} "
                f"and {counts.shape}; give one value of each per sequence."
            )
        if indices.size and not 0 <= indices.min() <= indices.max() < bucket_count:
            raise UserError(
                f"bucket_indices range from {indices.min()} to {indices.max()}; "
                f"they must be from 0 to {bucket_count - 1}."
            )
        is_finite = np.isfinite(values)
        indices, values, counts = indices[is_finite], values[is_finite], counts[is_finite]
        self.step = self.step + 1 if step is None else step
        self.history[-1, :2] += (1, self.step)
        self.history[-1, 2 : 2 + bucket_count] += np.bincount(indices, values * counts, bucket_count)
        self.history[-1, 2 + bucket_count :] += np.bincount(indices, counts, bucket_count)

    def select_weights(
        self, passes: ArrayLike | None = None, broadcast: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> np.ndarray:
        """Returns the next step's weights. Calls an online rule after each interval, and any other always.

        `passes` has the number of passes over each bucket so far, by default 0. With several ranks,
        `broadcast` returns rank 0's array: an online rule may be random, or depend on the machine.
        """
        if self.is_interval_complete or not self.online:
            requested_weights = self._call_rule(passes)
            if broadcast is not None and self.online:
                requested_weights = broadcast(requested_weights)
            self.weights = self._normalize_weights(requested_weights)
        if self.is_interval_complete:
            self._start_interval()
        return self.weights.copy()

    def summarize_interval(self) -> dict[str, list[float]]:
        """Returns each bucket's mean loss ("losses") and target count ("tokens") in the current interval."""
        losses, target_counts = _compute_mean_losses(self.history[-1:])
        return {"losses": losses[0].tolist(), "tokens": target_counts[0].tolist()}

    def _call_rule(self, passes: ArrayLike | None) -> np.ndarray:
        controlled, (losses, target_counts) = self._controlled, _compute_mean_losses(self.history)
        total = self.prior[controlled].sum()
        evidence = Evidence(
            step=self.step,
            names=self.names[controlled],
            prior=self.prior[controlled] / total,
            weights=self.weights[controlled] / total,
            passes=(np.zeros(len(self.names)) if passes is None else np.asarray(passes, float))[controlled],
            times=self.history[:, 1] / np.maximum(self.history[:, 0], 1),
            losses=losses[:, controlled],
            tokens=target_counts[:, controlled],
        )
        weights = np.asarray(self.rule(evidence), float)
        if not _are_valid_weights(weights, evidence.prior):
            raise UserError(
                f"The curriculum's rule returned the weights {weights.tolist()} for the buckets "
                f"{evidence.names}. It must return one for each, none negative, and a positive weight for a "
                "bucket that has records."
            )
        return weights

    def _normalize_weights(self, requested_weights: np.ndarray) -> np.ndarray:
        """Returns weights for all buckets: the controlled ones keep their total, and a prior of 0 stays 0."""
        controlled, weights = self._controlled, self.prior.copy()
        requested_weights = requested_weights[controlled] * (self.prior[controlled] > 0)
        weights[controlled] = requested_weights * self.prior[controlled].sum() / requested_weights.sum()
        if self._weight_limits is not None:
            weights[controlled] = cap_sampling_weights(weights[controlled], self._weight_limits[controlled])
        return weights

    def _start_interval(self) -> None:
        """Appends an empty row. If the history is full, first merges the rows of its older half in pairs."""
        history, half = self.history, _MAX_HISTORY_ROWS // 2
        if len(history) >= _MAX_HISTORY_ROWS:
            history = np.vstack([history[0:half:2] + history[1:half:2], history[half:]])
        self.history = np.vstack([history, np.zeros(history.shape[1])])

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "history": self.history.tolist(),
            "weights": self.weights.tolist(),
            "prior": self.prior.tolist(),
            "rule": self.rule.state_dict() if hasattr(self.rule, "state_dict") else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the state. If the prior has changed, applies the rule's last factors to the new prior."""
        if len(state["prior"]) != len(self.names):
            raise UserError(
                f"Cannot resume: the curriculum had {len(state['prior'])} buckets and now has "
                f"{len(self.names)}. Undo the change, or start a new run."
            )
        self.step, self.history = state["step"], np.array(state["history"])
        self.weights = np.array(state["weights"])
        if state["prior"] != self.prior.tolist():
            self.weights = self._normalize_weights(
                self.weights * self.prior / np.maximum(state["prior"], 1e-300)
            )
        if state["rule"] is not None and hasattr(self.rule, "load_state_dict"):
            self.rule.load_state_dict(state["rule"])


def _compute_mean_losses(history: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean losses (NaN without targets) and the target counts, both of shape [rows, buckets]."""
    loss_sums, target_counts = np.hsplit(history[:, 2:], 2)
    return np.where(target_counts > 0, loss_sums / np.maximum(target_counts, 1), np.nan), target_counts


def _are_valid_weights(weights: np.ndarray, prior: np.ndarray) -> bool:
    """Returns whether all weights are finite and non-negative, and one is positive where `prior` is."""
    return weights.shape == prior.shape and bool(
        np.isfinite(weights).all() and (weights >= 0).all() and weights @ prior
    )
