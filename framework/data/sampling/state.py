"""The resumable position of a run in its data.

An optimizer step is a transaction: `begin_step` notes the cursor after it, and `commit_step` makes that
the position. Only committed cursors are saved, so steps that were planned ahead never reach a checkpoint.

- `SamplingState` is the position in a `Mixture`. MixtureDataModule is its adapter for Lightning.
- `IndexSamplingState` is the position in an `IndexMixture`. MixtureBatchSampler is its adapter.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.data.sampling.fingerprint import check_fingerprint, compute_fingerprint
from framework.data.sampling.mixture import Mixture, Step
from framework.data.sampling.plan import Cursor, Planner
from framework.errors import UserError, check_format

_FORMAT = 1


def _resume_cursor(planner: Planner, cursor: Cursor, saved_prior: np.ndarray, prior: np.ndarray) -> Cursor:
    """Returns the cursor to resume from. Configured weights that changed since the save replace its own."""
    return cursor if np.array_equal(saved_prior, prior) else planner.reweight(cursor, prior)


class SamplingState:
    """The committed cursor in a mixture, and changes to its weights.

    `get_mixture` returns the current mixture. It is a function because the mixture may be replaced until
    the cursor is first read: a curriculum sets its buckets after `load_state_dict`.

        state = SamplingState(lambda: mixture)
        step = next(mixture.iterate_steps(state.cursor))
        state.begin_step(step)
        state.commit_step()

    Steps planned ahead from `step.cursor` stay valid for as long as `state.cursor is step.cursor`.
    """

    def __init__(self, get_mixture: Callable[[], Mixture]) -> None:
        self._get_mixture = get_mixture
        self.initial_weights: np.ndarray | None = None  # if set, replaces the mixture's prior at step 0
        self._cursor: Cursor | None = None  # None until first read
        self._loaded_state: dict[str, Any] | None = None  # applied when the cursor is next read
        self._pending_cursor: Cursor | None = None  # after the step in progress
        self._pending_weights: np.ndarray | None = None  # from a `reweight` during that step

    @property
    def cursor(self) -> Cursor:
        """The position after the last committed step."""
        if self._loaded_state is not None:
            self._cursor, self._loaded_state = self._restore_cursor(self._loaded_state), None
        elif self._cursor is None:
            mixture = self._get_mixture()
            weights = mixture.prior if self.initial_weights is None else self.initial_weights
            self._cursor = mixture.planner.create_initial_cursor(weights)
        return self._cursor

    def begin_step(self, step: Step) -> None:
        """Marks `step`, the one after `cursor`, as in progress. It replaces any uncommitted step."""
        self._pending_cursor = step.cursor

    def commit_step(self) -> None:
        """Moves the cursor past the step in progress, if any, and applies weights set during it."""
        if self._pending_cursor is None:
            return
        self._cursor, weights = self._pending_cursor, self._pending_weights
        self.abort_step()
        if weights is not None:
            self.reweight(weights)

    def abort_step(self) -> None:
        """Discards the step in progress, if any, and weights set during it."""
        self._pending_cursor = self._pending_weights = None

    def reweight(self, weights: Sequence[float] | np.ndarray) -> None:
        """Sets new weights, one per stratum, from the next step that has not begun."""
        weights, stratum_count = np.array(weights, float), len(self.cursor.weights)
        if (
            weights.shape != (stratum_count,)
            or not np.isfinite(weights).all()
            or weights.min() < 0
            or not weights.any()
        ):
            raise UserError(
                f"reweight got {weights.tolist()}; give {stratum_count} weights, one for each source (or "
                "bucket) in the mixture, none negative and not all 0."
            )
        if self._pending_cursor is not None:
            self._pending_weights = weights
        elif not np.array_equal(weights, self.cursor.weights):
            self._cursor = self._get_mixture().planner.reweight(self.cursor, weights)

    def reset_cursor(self) -> None:
        """Returns to step 0, or to a loaded state that has not been applied yet."""
        self._cursor = None
        self.abort_step()

    def invalidate_initial_cursor(self) -> None:
        """Discards a cursor that is still at step 0. Call it when the mixture's strata change."""
        if self._cursor is not None and not self._cursor.step:
            self._cursor = None

    def state_dict(self) -> dict[str, Any]:
        if self._loaded_state is not None:
            return self._loaded_state
        mixture = self._get_mixture()
        return {
            "format": _FORMAT,
            "fingerprint": compute_fingerprint(mixture.sources, mixture.sampling_config),
            "cursor": self.cursor.to_dict(),
            "prior": mixture.prior.tolist(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks the format and fingerprint now, and the strata when the cursor is next read."""
        self.check_state_format(state_dict)
        mixture = self._get_mixture()
        fingerprint = compute_fingerprint(mixture.sources, mixture.sampling_config)
        check_fingerprint(state_dict["fingerprint"], fingerprint)
        self._loaded_state = state_dict
        self.abort_step()

    @staticmethod
    def check_state_format(state_dict: dict[str, Any]) -> None:
        check_format("The checkpoint's data state", state_dict["format"], _FORMAT)

    def _restore_cursor(self, state_dict: dict[str, Any]) -> Cursor:
        cursor, mixture = Cursor.from_dict(state_dict["cursor"]), self._get_mixture()
        if len(cursor.drawn) != len(mixture.prior):
            raise UserError(
                "Cannot resume: the curriculum's buckets changed. Undo the change, or start a new run."
            )
        return _resume_cursor(mixture.planner, cursor, state_dict["prior"], mixture.prior)


class IndexSamplingState:
    """The committed cursor of one iteration over an `IndexMixture`.

    Several steps can be in progress, because a DataLoader draws indices ahead of the batches that it
    yields. They are committed in order.
    """

    def __init__(self, fingerprint: dict[str, Any], cursor: Cursor | None = None, step_size: int = 0) -> None:
        self.fingerprint = fingerprint
        self.cursor = cursor  # None before the first commit
        self.step_size = step_size  # in items; 0 before the first iteration
        self._pending_cursors: deque[Cursor] = deque()
        self._committed_count = 0

    def copy_committed(self) -> "IndexSamplingState":
        """Returns a state at the same position with no step in progress, for another iteration."""
        return IndexSamplingState(self.fingerprint, self.cursor, self.step_size)

    def begin_iteration(self, planner: Planner, prior: np.ndarray) -> Cursor:
        """Returns the cursor to plan from. The step size is checked here, because it depends on the ranks."""
        cursor = self.cursor or planner.create_initial_cursor(prior)
        if cursor.step and self.step_size != planner.step_size:
            raise UserError(
                f"Cannot resume: a step had {self.step_size} items and now has {planner.step_size}. Keep the "
                "product of batch_size, devices and accumulate_grad_batches the same."
            )
        self.step_size = planner.step_size
        return _resume_cursor(planner, cursor, cursor.weights, prior)

    def begin_step(self, cursor: Cursor) -> None:
        """Adds a step in progress. `cursor` is the position after it."""
        self._pending_cursors.append(cursor)

    def commit_step(self) -> None:
        """Moves the cursor past the oldest step in progress."""
        self.cursor = self._pending_cursors.popleft()
        self._committed_count += 1

    def commit_consumed_steps(self, consumed_count: int | None = None) -> None:
        """Commits steps until `consumed_count` are committed in this iteration; by default, all."""
        while self._pending_cursors and (consumed_count is None or self._committed_count < consumed_count):
            self.commit_step()

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "fingerprint": self.fingerprint,
            "step_size": self.step_size,
            "cursor": self.cursor and self.cursor.to_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_format("The sampler's state", state_dict["format"], _FORMAT)
        check_fingerprint(state_dict["fingerprint"], self.fingerprint)
        self.cursor = state_dict["cursor"] and Cursor.from_dict(state_dict["cursor"])
        self.step_size = state_dict["step_size"]
        self._pending_cursors.clear()
        self._committed_count = 0
