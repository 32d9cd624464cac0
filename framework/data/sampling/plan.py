"""Which groups make up each optimizer step, as a pure function of a cursor.

1. `permute_indices` reads each stratum through a stateless permutation, new on every pass.
2. `Planner._order_block` interleaves the strata by fair queueing: a group is due when its stratum's weight
   has accrued as far as the group's midpoint, and groups are drawn in order of due time.
3. `Planner._split_into_steps` divides that order into steps, each with the `Cursor` after it.

Due times depend only on the cursor, so planning many steps in one vectorised block gives exactly the
steps that planning them one at a time would. The planner knows nothing of ranks, workers or micro-batches.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

_FEISTEL_ROUNDS = 4
_GROUPS_PER_BLOCK = 30_000
_STEPS_PER_BLOCK = 256
# In epoch mode, a stratum whose weight is currently 0 must still be drawn: after all the others.
_ZERO_WEIGHT_RATE = 1e-9


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Returns the SplitMix64 finaliser of a uint64 array."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


def derive_shuffle_keys(seed: int, *components: np.ndarray) -> np.ndarray:
    """Returns an elementwise hash of `seed` and the arrays in `components`, as keys for `permute_indices`."""
    keys = np.full(len(components[0]), seed, np.uint64)
    for component in components:
        keys = _mix_bits(keys + 0x9E3779B97F4A7C15) ^ component.astype(np.uint64)
    return _mix_bits(keys)


def permute_indices(indices: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns the image of each `indices[i]` under the permutation of `range(sizes[i])` with key `keys[i]`.

    A Feistel network permutes a near-square grid that covers the range. The few results that fall
    outside the range are permuted again (cycle walking), which keeps it a bijection.
    """
    width = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    height = (sizes.astype(np.uint64) + width - 1) // width
    row, column = np.divmod(indices.astype(np.uint64), width)
    for round_index in range(_FEISTEL_ROUNDS):
        column = (column + (_mix_bits(keys + (row << 4) + 2 * round_index) >> 1)) % width
        row = (row + (_mix_bits(keys + (column << 4) + 2 * round_index + 1) >> 1)) % height
    images = (row * width + column).astype(np.int64)
    outside = np.flatnonzero(images >= sizes)
    if len(outside):
        images[outside] = permute_indices(images[outside], sizes[outside], keys[outside])
    return images


@dataclass(frozen=True)
class Stratum:
    """A source, or the part of one that lies in a curriculum bucket."""

    groups: np.ndarray  # GROUP_DTYPE, of the entire source
    group_rows: np.ndarray | None  # the stratum's rows of `groups`; None for all
    totals: dict[str, int]  # those rows' sums of "tokens", "records" and "count"

    def __len__(self) -> int:
        return len(self.groups if self.group_rows is None else self.group_rows)


@dataclass(frozen=True)
class Cursor:
    """The position after `step` steps. Arrays have one entry per stratum. Field names are stored keys."""

    step: int
    filled: int  # batch units drawn; in epoch mode, in this pass
    clock: float  # due time of the last group drawn, counted from when `weights` took effect
    drawn: np.ndarray  # groups drawn
    served: np.ndarray  # mix units drawn
    accrued: np.ndarray  # mix units that had been due to the stratum when `weights` took effect
    weights: np.ndarray

    def to_dict(self) -> dict[str, Any]:
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in asdict(self).items()}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Cursor":
        values: dict[str, Any] = {k: np.array(v) if isinstance(v, list) else v for k, v in saved.items()}
        return cls(**values)


class Draw(NamedTuple):
    """One step's groups in the order drawn, and the cursor after them."""

    stratum_indices: np.ndarray
    rows: np.ndarray  # of each group, in its Stratum.groups
    groups: np.ndarray  # GROUP_DTYPE
    cursor: Cursor


class _Block(NamedTuple):
    """The groups of several steps, in order of due time."""

    stratum_indices: np.ndarray
    rows: np.ndarray
    groups: np.ndarray
    due_times: np.ndarray
    ends_pass: bool


class Planner:
    """Draws steps of `step_size` from `strata`.

    `batch_unit` and `mix_unit` name the GROUP_DTYPE fields in which `step_size` and the sampling weights
    are counted. In `epoch_mode` every pass has each group once, and the weights only set the order.
    """

    def __init__(
        self,
        strata: Sequence[Stratum],
        *,
        step_size: int,
        batch_unit: str,
        mix_unit: str,
        epoch_mode: bool,
        seed: int,
    ) -> None:
        self.strata, self.seed, self.epoch_mode = strata, seed, epoch_mode
        self.step_size, self.batch_unit, self.mix_unit = step_size, batch_unit, mix_unit
        self.counts = np.array([len(stratum) for stratum in strata])  # in groups
        self.sizes = np.array([stratum.totals[mix_unit] for stratum in strata])  # in mix units
        self.batch_unit_totals = np.array([stratum.totals[batch_unit] for stratum in strata])
        self.steps_per_pass = int(min(-(-self.batch_unit_totals.sum() // step_size), self.counts.sum()))

    def create_initial_cursor(self, weights: np.ndarray) -> Cursor:
        zeros = np.zeros(len(self.strata), np.int64)
        return Cursor(0, 0, 0.0, zeros, zeros, zeros.astype(float), np.asarray(weights, float))

    def reweight(self, cursor: Cursor, weights: np.ndarray) -> Cursor:
        """Returns the same position under new weights. Each stratum's deficit or surplus carries over."""
        accrued = cursor.accrued + self._get_rates(cursor) * cursor.clock
        return replace(cursor, clock=0.0, accrued=accrued, weights=np.asarray(weights, float))

    def compute_sampling_weights(self, cursor: Cursor) -> np.ndarray:
        """Returns the normalized weights of the next draws: 0 for strata that have finished this pass."""
        rates = self._get_rates(cursor) * (self._count_remaining_groups(cursor) > 0 if self.epoch_mode else 1)
        return rates / rates.sum()

    def iterate_steps(self, cursor: Cursor) -> Iterator[Draw]:
        """Yields the steps after `cursor`, without end."""
        block_steps = 1.0
        while True:
            previous_step = cursor.step
            block = self._order_block(cursor, block_steps)
            cursor = yield from self._split_into_steps(cursor, block)
            is_small = block_steps < _STEPS_PER_BLOCK and len(block.rows) < _GROUPS_PER_BLOCK
            if cursor.step == previous_step or is_small:
                block_steps *= 2

    def _get_rates(self, cursor: Cursor) -> np.ndarray:
        if self.epoch_mode:
            lowest_rates = _ZERO_WEIGHT_RATE * self.sizes / self.sizes.sum()
            return np.where(cursor.weights > 0, cursor.weights, lowest_rates)
        return cursor.weights

    def _count_remaining_groups(self, cursor: Cursor) -> np.ndarray:
        """Returns how many groups of each stratum the current pass has yet to draw, in epoch mode."""
        return self.counts * (cursor.step // self.steps_per_pass + 1) - cursor.drawn

    def _order_block(self, cursor: Cursor, step_count: float) -> _Block:
        """Returns the groups of about `step_count` steps after `cursor`."""
        rates = self._get_rates(cursor)
        remaining = (
            self._count_remaining_groups(cursor) if self.epoch_mode else np.where(rates > 0, 1 << 62, 0)
        )
        pass_rates = np.where(remaining > 0, rates / self.sizes, 0.0)  # passes per unit of time
        duration = 1.25 * step_count * self.step_size / (pass_rates @ self.batch_unit_totals)
        draw_counts = np.minimum((duration * pass_rates * self.counts).astype(np.int64) + 4, remaining)
        ends = np.cumsum(draw_counts)

        stratum_indices = np.repeat(np.arange(len(draw_counts)), draw_counts)
        counts = self.counts[stratum_indices]
        positions = np.arange(ends[-1]) + (cursor.drawn - ends + draw_counts)[stratum_indices]
        pass_indices, indices_in_pass = np.divmod(positions, counts)
        keys = derive_shuffle_keys(self.seed, stratum_indices, pass_indices)
        rows = permute_indices(indices_in_pass, counts, keys)
        groups = np.empty(len(rows), self.strata[0].groups.dtype)
        for stratum, end, draw_count in zip(self.strata, ends.tolist(), draw_counts.tolist(), strict=True):
            span = slice(end - draw_count, end)
            if stratum.group_rows is not None:
                rows[span] = stratum.group_rows[rows[span]]
            groups[span] = take_rows(stratum.groups, rows[span])

        sizes = groups[self.mix_unit]
        cumulative = np.concatenate([[0], np.cumsum(sizes)])
        served = cumulative[:-1] + (cursor.served - cumulative[ends - draw_counts])[stratum_indices]
        due_times = (served - cursor.accrued[stratum_indices] + sizes / 2) / rates[stratum_indices]
        # Past the last candidate of a stratum that has more groups, the order is not known yet.
        horizon = due_times[ends[draw_counts < remaining] - 1].min(initial=np.inf)
        order = np.argsort(due_times, kind="stable")[: np.count_nonzero(due_times <= horizon)]
        ends_pass = horizon == np.inf
        return _Block(stratum_indices[order], rows[order], groups.take(order), due_times[order], ends_pass)

    def _split_into_steps(self, cursor: Cursor, block: _Block) -> Generator[Draw, None, Cursor]:
        """Yields the complete steps in `block`, and returns the cursor after the last."""
        stratum_indices, rows, groups, due_times, ends_pass = block
        filled = cursor.filled + np.cumsum(groups[self.batch_unit], dtype=np.int64)
        start = 0
        while start < len(rows):
            step_number = (cursor.step % self.steps_per_pass if self.epoch_mode else cursor.step) + 1
            end = max(int(filled.searchsorted(step_number * self.step_size)), start) + 1
            if self.epoch_mode:
                # A group is reserved for every later step of the pass, so all passes have the same length.
                later_steps = self.steps_per_pass - step_number
                max_end = start + int(self._count_remaining_groups(cursor).sum()) - later_steps
                end = min(end, max_end) if later_steps else max_end
            if end > len(rows):
                assert not ends_pass
                break
            span = slice(start, end)
            served = np.bincount(stratum_indices[span], groups[self.mix_unit][span], len(self.counts))
            cursor = Cursor(
                cursor.step + 1,
                int(filled[end - 1]),
                float(due_times[end - 1]),
                cursor.drawn + np.bincount(stratum_indices[span], minlength=len(self.counts)),
                cursor.served + served.astype(np.int64),
                cursor.accrued,
                cursor.weights,
            )
            if self.epoch_mode and step_number == self.steps_per_pass:
                cursor = replace(cursor, filled=0, clock=0.0, accrued=cursor.served.astype(float))
            yield Draw(stratum_indices[span], rows[span], groups[span], cursor)
            start = end
        return cursor


def take_rows(table: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns `table[rows]`.

    On structured arrays `take` is several times faster, but it copies a strided table.
    """
    return table.take(rows) if table.flags.c_contiguous and table.flags.aligned else table[rows]
