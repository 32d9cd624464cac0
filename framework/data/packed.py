"""The packed layout: a micro-batch is one flat row of tokens, with no padding.

`pack_step` packs a planned step from the token store, and `pack_groups` sequences that are in memory.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch

from framework.data.sampling.mixture import Step, concatenate_ranges
from framework.data.sampling.placement import GroupShapes, Placement, PrefixGroups, RankAssignment
from framework.data.store.rows import find_common_prefix_length

# Returns the encoded tokens (`token_id << 1 | is_target`) of the sequences at the given indices.
Reader = Callable[[np.ndarray], list[np.ndarray]]


class MicroBatch:
    """A row of T tokens, N of them targets, in segments: documents, shared prefixes and their roll-outs.

    The other per-token tensors are four times the size of `input_ids`, so each is built on first use.
    """

    def __init__(
        self,
        encoded_tokens: np.ndarray,
        lengths: np.ndarray,
        parents: np.ndarray,
        sequence_indices: np.ndarray,
    ) -> None:
        self.input_ids = torch.from_numpy((encoded_tokens >> 1).astype(np.int64))  # [T]
        self.lengths = lengths  # per segment
        self.parents = parents  # per segment: the prefix segment that it attends to, or -1
        self._encoded_tokens, self._segment_sequence_indices = encoded_tokens, sequence_indices

    @cached_property
    def positions(self) -> torch.Tensor:
        """[T]: position ids. A roll-out continues from its prefix."""
        first_positions = np.where(self.parents >= 0, self.lengths[self.parents], 0)
        return torch.from_numpy(concatenate_ranges(first_positions, self.lengths))

    @cached_property
    def target_indices(self) -> torch.Tensor:
        """[N]: the index of each target token."""
        return torch.from_numpy(self._target_indices)

    @cached_property
    def context_indices(self) -> torch.Tensor:
        """[N]: the index of the token before each target, which may be the last of a prefix."""
        indices, starts = self._target_indices - 1, self._segment_bounds[:-1]
        segments = (self._encoded_tokens[starts] & 1).nonzero()[0]  # those that start with a target
        prefix_ends = self._segment_bounds[self.parents[segments] + 1]
        indices[self._target_indices.searchsorted(starts[segments])] = prefix_ends - 1
        return torch.from_numpy(indices)

    @cached_property
    def sequence_indices(self) -> torch.Tensor:
        """[N]: the index of each target's sequence. In a dummy batch, the number of sequences."""
        return torch.from_numpy(np.repeat(*self.count_targets()))

    def count_targets(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index and the target count of each sequence, in row order, as host arrays."""
        bounds = self._target_indices.searchsorted(self._segment_bounds)
        counts = bounds[1:] - bounds[:-1]
        has_targets = counts > 0  # a prefix has none
        return self._segment_sequence_indices[has_targets], counts[has_targets]

    def map_tensors(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "MicroBatch":
        """Returns a copy in which every tensor is built and passed through `function`."""
        mapped = copy(self)
        for name in ("input_ids", "positions", "target_indices", "context_indices", "sequence_indices"):
            setattr(mapped, name, function(getattr(self, name)))
        return mapped

    def to(self, device: torch.device, non_blocking: bool = True) -> "MicroBatch":
        if device.type == "cpu":
            return self
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    @cached_property
    def _target_indices(self) -> np.ndarray:
        return (self._encoded_tokens & 1).astype(bool).nonzero()[0]

    @cached_property
    def _segment_bounds(self) -> np.ndarray:
        return np.concatenate([[0], self.lengths.cumsum()])


@dataclass(frozen=True)
class PackedStep:
    """A Lightning batch: the plan of one optimizer step, and this rank's micro-batches."""

    step: Step
    micro_batches: list[MicroBatch]
    split_count: int = 0  # see RankAssignment

    def to(self, device: torch.device, non_blocking: bool = True) -> "PackedStep":
        return replace(self, micro_batches=[batch.to(device, non_blocking) for batch in self.micro_batches])

    def pin_memory(self, device: torch.device) -> "PackedStep":
        with torch.cuda.device(device):  # a new thread would otherwise open a context on device 0
            pinned = [batch.map_tensors(torch.Tensor.pin_memory) for batch in self.micro_batches]
        return replace(self, micro_batches=pinned)


def pack_step(step: Step, read: Reader, placement: Placement, rank: int) -> PackedStep:
    """Returns the micro-batches of `rank` for a planned step. Only that rank's sequences are read."""
    shapes = GroupShapes.from_step(step)
    assignment = placement.assign_to_rank(shapes, rank)
    return PackedStep(step, _build_micro_batches(shapes, assignment, read), assignment.split_count)


def pack_groups(
    groups: Sequence[Sequence[np.ndarray]], placement: Placement, rank: int = 0
) -> list[MicroBatch]:
    """Returns the micro-batches of `rank` for groups of encoded sequences, indexed in the order given."""
    sequences = [sequence for group in groups for sequence in group]
    shapes = GroupShapes(
        np.array([len(sequence) for sequence in sequences], np.int64),
        np.array([len(group) for group in groups], np.int64),
        np.array([find_common_prefix_length(group) for group in groups], np.int64),
    )
    assignment = placement.assign_to_rank(shapes, rank)
    return _build_micro_batches(shapes, assignment, lambda indices: [sequences[index] for index in indices])


def _build_micro_batches(shapes: GroupShapes, assignment: RankAssignment, read: Reader) -> list[MicroBatch]:
    """Returns the assignment's micro-batches. One read serves them all, because small reads are slow."""
    prefix_groups, bounds = assignment.prefix_groups, [0, *accumulate(assignment.counts)]
    starts, sizes, prefix_lengths = prefix_groups
    if prefix_lengths.any():
        segments, parents = _split_prefixes(read(concatenate_ranges(starts, sizes)), prefix_groups, bounds)
        lengths, has_prefix = np.array([len(segment) for segment in segments]), prefix_lengths > 0
        # A prefix has no targets, so its sequence index is never used.
        indices = concatenate_ranges(starts - has_prefix, sizes + has_prefix)
        bounds = np.append(0, np.cumsum(sizes + has_prefix))[bounds].tolist()
    else:
        segments, indices = read(starts), starts
        lengths, parents = shapes.lengths[indices], np.full(len(indices), -1)
    return [
        MicroBatch(
            np.concatenate(segments[start:end]), lengths[start:end], parents[start:end], indices[start:end]
        )
        if end > start
        else _create_dummy_batch(len(shapes.lengths))
        for start, end in pairwise(bounds)
    ]


def _split_prefixes(
    sequences: list[np.ndarray], prefix_groups: PrefixGroups, bounds: list[int]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the segments of `sequences`, and each segment's parent as an index within its micro-batch."""
    segments: list[np.ndarray] = []
    parents: list[int] = []
    _, sizes, prefix_lengths = prefix_groups
    groups = list(zip(sizes.cumsum().tolist(), sizes.tolist(), prefix_lengths.tolist(), strict=True))
    for first_group, end_group in pairwise(bounds):
        row_start = len(segments)
        for end, size, prefix_length in groups[first_group:end_group]:
            parent = len(segments) - row_start if prefix_length else -1
            if prefix_length:
                segments.append(sequences[end - size][:prefix_length])
                parents.append(-1)
            segments += [sequence[prefix_length:] for sequence in sequences[end - size : end]]
            parents += [parent] * size
    return segments, np.array(parents)


def _create_dummy_batch(sequence_count: int) -> MicroBatch:
    """Returns two tokens that belong to no sequence, for a rank that must run a pass without data."""
    return MicroBatch(np.array([0, 1]), np.array([2]), np.array([-1]), np.array([sequence_count]))
