"""Each source's sampling weight, and the run's steps, sequence by sequence, from lengths alone.

1. `compute_sampling_weights` turns sizes, explicit weights and a temperature into fractions that sum to 1.
2. `Mixture` divides the sources into strata, and gives the planner those and their default weights.
3. `Mixture.expand_draw` turns the groups that the planner drew into a `Step` of sequences.

`iterate_steps_in_order` makes the same kind of steps without sampling, for validation and scoring.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash

from framework.data.sampling.plan import Cursor, Draw, Planner, Stratum, take_rows
from framework.data.store.tables import SEQUENCE_DTYPE, Source, Split, read_encoded_tokens
from framework.errors import UserError

DEFAULT_TEMPERATURE = 0.5
_EMPTY_MIXTURE_MESSAGE = "Every source has weight 0 or no training records; give one a positive weight."


def compute_sampling_weights(
    sizes: np.ndarray,
    weights: Sequence[float | None],
    temperature: float,
    limits: np.ndarray | None = None,
) -> np.ndarray:
    """Returns each source's fraction of the mixture.

    Explicit `weights` are kept. Sources whose weight is None divide the remainder in proportion to
    size^temperature, within `limits`.
    """
    sizes = np.asarray(sizes, float)
    is_automatic = np.array([weight is None for weight in weights]) & (sizes > 0)
    fractions = np.array([weight or 0.0 for weight in weights]) * (sizes > 0)
    if not is_automatic.any():
        if not fractions.any():
            raise UserError(_EMPTY_MIXTURE_MESSAGE)
        return fractions / fractions.sum()
    remainder = 1 - fractions.sum()
    if remainder < 1e-9:
        raise UserError(
            f"The explicit weights sum to {fractions.sum():g}, which leaves nothing for the sources without "
            "a weight. Give every source a weight, or use fractions that sum to less than 1."
        )
    uncapped = sizes[is_automatic] ** temperature
    uncapped *= remainder / uncapped.sum()
    fractions[is_automatic] = (
        uncapped if limits is None else cap_sampling_weights(uncapped, limits[is_automatic])
    )
    return fractions


def cap_sampling_weights(weights: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Returns `weights` with any excess over `limits` moved to the other entries, in proportion.

    Limits that sum to less than the weights are scaled up first.
    """
    total = weights.sum()
    limits = limits * max(1.0, total / limits[weights > 0].sum())
    is_capped = np.zeros(len(weights), bool)
    while (exceeds_limit := weights > limits * (1 + 1e-12)).any():
        is_capped |= exceeds_limit
        uncapped_sum = weights[~is_capped].sum()
        rescaled = weights * (total - limits[is_capped].sum()) / (uncapped_sum or 1.0)
        weights = np.where(is_capped, limits, rescaled)
    return weights


def compute_weight_limits(sizes: np.ndarray, budget: float, max_passes: float | None) -> np.ndarray:
    """Returns the largest fractions of `budget` that repeat no source more than `max_passes` times.

    If `budget` needs more passes than that on average, the average is the limit.
    """
    if max_passes is None:
        return np.ones(len(sizes))
    return sizes * max(max_passes / budget, 1 / sizes.sum())


@dataclass(frozen=True)
class SamplingConfig:
    """All that determines the order of the data, besides the sources. Field names are keys in run.json."""

    batch: int  # the size of a step, in `batch_unit`
    batch_unit: str  # "tokens", or "count" for sequences
    mix_by: str
    temperature: float
    max_passes: float | None
    epochs: int | None  # None: endless
    max_steps: int | None
    seed: int


@dataclass(frozen=True)
class Step:
    """The sequences of one optimizer step (or one validation batch), the same on every rank.

    All arrays but `groups` have an entry per sequence, and a group's members are adjacent.
    """

    groups: np.ndarray  # GROUP_DTYPE
    sequences: np.ndarray  # SEQUENCE_DTYPE
    rows: np.ndarray  # in the source's table of sequences
    source_indices: np.ndarray
    stratum_indices: np.ndarray
    cursor: Cursor | None = None  # after this step; None outside training

    def __len__(self) -> int:
        return len(self.rows)

    def read_encoded_tokens(
        self, sources: Sequence[Source], sequence_indices: np.ndarray
    ) -> list[np.ndarray]:
        """Returns the encoded tokens of the step's sequences at `sequence_indices`."""
        sequences = self.sequences.take(sequence_indices)
        return read_encoded_tokens(sources, self.source_indices[sequence_indices], sequences)

    @property
    def problem_ids(self) -> np.ndarray:
        return compute_problem_ids(self.groups, self.source_indices)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(np.stack([self.source_indices, self.rows]).astype("<i8").tobytes())


class Mixture:
    """The strata of `sources`, their planner, and their configured weights (`prior`).

    `buckets`, if given, has for each source the curriculum bucket of each training group, or None.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        sampling_config: SamplingConfig,
        buckets: Sequence[np.ndarray | None] | None = None,
    ) -> None:
        self.sources, self.sampling_config, self.buckets = sources, sampling_config, buckets
        source_bucket_pairs, strata = [], []
        for index, source in enumerate(sources):
            if len(source.train.groups) and source.weight != 0:
                for bucket, stratum in _iterate_strata(source.train, buckets[index] if buckets else None):
                    source_bucket_pairs.append((index, bucket))
                    strata.append(stratum)
        if not strata:
            raise UserError(_EMPTY_MIXTURE_MESSAGE)
        # A stratum outside the buckets has bucket -1.
        self.stratum_source, self.stratum_bucket = np.array(source_bucket_pairs).T
        self.planner = Planner(
            strata,
            step_size=sampling_config.batch,
            batch_unit=sampling_config.batch_unit,
            mix_unit=sampling_config.mix_by,
            epoch_mode=sampling_config.epochs is not None,
            seed=sampling_config.seed,
        )
        epoch_steps = sampling_config.epochs and sampling_config.epochs * self.planner.steps_per_pass
        self.total_steps: int = min(steps for steps in (epoch_steps, sampling_config.max_steps) if steps)
        self.sizes = self._sum_by_source(self.planner.sizes)
        self.sampling_weights = self._compute_source_weights()
        self.prior = (
            self.sampling_weights[self.stratum_source] * self.planner.sizes / self.sizes[self.stratum_source]
        )

    def compute_budget(self, sampling_weights: np.ndarray) -> float:
        """Returns the number of mix units in the run, if the sources keep `sampling_weights`."""
        batch_units_per_mix_unit = self._sum_by_source(self.planner.batch_unit_totals) / np.maximum(
            self.sizes, 1
        )
        return (
            self.total_steps * self.sampling_config.batch / float(sampling_weights @ batch_units_per_mix_unit)
        )

    def iterate_steps(self, cursor: Cursor) -> Iterator[Step]:
        """Yields the steps after `cursor`, without end."""
        return (self.expand_draw(draw) for draw in self.planner.iterate_steps(cursor))

    def expand_draw(self, draw: Draw) -> Step:
        """Returns the step that holds every sequence of the groups in `draw`."""
        stratum_indices, rows, counts = (
            draw.stratum_indices,
            draw.groups["first"].copy(),
            draw.groups["count"],
        )
        if counts.max() > 1:
            stratum_indices, rows = stratum_indices.repeat(counts), concatenate_ranges(rows, counts)
        source_indices = self.stratum_source[stratum_indices]
        sequences = np.empty(len(rows), SEQUENCE_DTYPE)
        for source_index, indices in group_indices_by_value(source_indices):
            sequences.put(indices, take_rows(self.sources[source_index].train.sequences, rows[indices]))
        return Step(draw.groups, sequences, rows, source_indices, stratum_indices, draw.cursor)

    def _sum_by_source(self, stratum_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.stratum_source, stratum_values, len(self.sources))

    def _compute_source_weights(self) -> np.ndarray:
        config, explicit_weights = self.sampling_config, [source.weight for source in self.sources]
        if config.epochs is not None:
            # In epoch mode the sources end together, unless a temperature was chosen to set the order.
            temperature = 1.0 if config.temperature == DEFAULT_TEMPERATURE else config.temperature
            return compute_sampling_weights(self.sizes, explicit_weights, temperature)
        weights = compute_sampling_weights(self.sizes, explicit_weights, config.temperature)
        # Where weights and steps are counted in different units, the budget depends on the weights.
        for _ in range(1 if config.mix_by == config.batch_unit else 30):
            limits = compute_weight_limits(self.sizes, self.compute_budget(weights), config.max_passes)
            weights = compute_sampling_weights(self.sizes, explicit_weights, config.temperature, limits)
        return weights


def _iterate_strata(split: Split, buckets: np.ndarray | None) -> Iterator[tuple[int, Stratum]]:
    """Yields (bucket index, stratum) for each non-empty bucket, or one stratum with index -1."""
    if buckets is None:
        totals = {"tokens": split.tokens, "records": split.records, "count": len(split.sequences)}
        yield -1, Stratum(split.groups, None, totals)
        return
    for bucket, group_rows in group_indices_by_value(buckets):
        totals = {unit: int(split.groups[unit][group_rows].sum()) for unit in ("tokens", "records", "count")}
        yield bucket, Stratum(split.groups, group_rows, totals)


def iterate_steps_in_order(splits: Sequence[Split], tokens_per_step: int) -> Iterator[Step]:
    """Yields every group once, source by source, in steps of about `tokens_per_step` tokens."""
    for index, split in enumerate(splits):
        step_indices = (np.cumsum(split.groups["tokens"]) - split.groups["tokens"]) // tokens_per_step
        starts = np.flatnonzero(np.diff(step_indices, prepend=-1)).tolist()
        for start, end in pairwise([*starts, len(step_indices)]):
            groups = split.groups[start:end]
            rows = concatenate_ranges(groups["first"], groups["count"])
            source_indices = np.full(len(rows), index)
            yield Step(groups, take_rows(split.sequences, rows), rows, source_indices, source_indices)


def compute_problem_ids(groups: np.ndarray, source_indices: np.ndarray | int) -> np.ndarray:
    """Returns an id for each member of `groups`, equal for the roll-outs of one prompt in one source."""
    return np.repeat(groups["problem"], groups["count"]) + source_indices


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the concatenation of every `range(start, start + count)`."""
    values = (starts - counts.cumsum() + counts).repeat(counts)
    values += np.arange(len(values))
    return values


def group_indices_by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each distinct value, in ascending order, with the indices at which it occurs."""
    order = values.argsort(kind="stable")
    sorted_values = values[order]
    starts = (sorted_values[1:] != sorted_values[:-1]).nonzero()[0] + 1
    for start, end in pairwise([0, *starts.tolist(), len(order)]):
        yield int(sorted_values[start]), order[start:end]
