"""Assigns sequences to ranks and micro-batches, from their lengths alone.

    groups ─► prefix groups ─► ranks, balanced by cost ─► micro-batches of similar size

Every rank computes the same assignment, without communication.
"""

from dataclasses import dataclass
from heapq import heappush, heapreplace
from itertools import accumulate, chain
from typing import NamedTuple, Self

import numpy as np

from framework.data.sampling.mixture import Step, concatenate_ranges

# A prefix shorter than this fraction of the members' mean length saves less than attending to it costs.
_MIN_PREFIX_FRACTION = 1 / 16


class GroupShapes(NamedTuple):
    """All that placement needs to know of a list of groups. A group's sequences are adjacent."""

    lengths: np.ndarray  # per sequence
    group_sizes: np.ndarray  # per group: its number of sequences
    prefix_lengths: np.ndarray  # per group: leading tokens common to its sequences, none of them a target

    @classmethod
    def from_step(cls, step: Step) -> Self:
        return cls(step.sequences["length"].astype(np.int64), step.groups["count"], step.groups["prefix"])

    @property
    def group_starts(self) -> np.ndarray:
        return self.group_sizes.cumsum() - self.group_sizes


class PrefixGroups(NamedTuple):
    """Ranges of sequences that stay in one micro-batch because they share a prefix."""

    starts: np.ndarray
    sizes: np.ndarray
    prefix_lengths: np.ndarray

    def select(self, indices: np.ndarray | slice) -> "PrefixGroups":
        return PrefixGroups(self.starts[indices], self.sizes[indices], self.prefix_lengths[indices])


class RankAssignment(NamedTuple):
    """One rank's micro-batches."""

    prefix_groups: PrefixGroups  # of all the micro-batches, concatenated
    counts: list[int]  # per micro-batch: its number of prefix groups; 0 for a dummy batch
    split_count: int  # the first `split_count` micro-batches hold the groups that exceed a micro-batch


@dataclass(frozen=True)
class Placement:
    micro_batch_tokens: int
    share_prefix: bool = True
    world_size: int = 1
    attention_cost: float = 0.0  # b / a, where a sequence of length L costs aL + bL²
    lockstep: bool = False  # FSDP: every rank must run the same number of micro-batches
    keep_groups: bool = False  # each group stays on one rank, and in one micro-batch if it fits

    def assign_to_rank(self, shapes: GroupShapes, rank: int) -> RankAssignment:
        """Returns the micro-batches of `rank`: at least one, and none over `micro_batch_tokens`."""
        prefix_groups, limit = self.build_prefix_groups(shapes), self.micro_batch_tokens
        tokens, squares = measure_prefix_groups(shapes, prefix_groups)
        costs = tokens + self.attention_cost * squares
        if self.keep_groups:
            firsts = prefix_groups.starts.searchsorted(shapes.group_starts)  # each group's first prefix group
            sizes, group_tokens = np.diff(firsts, append=len(tokens)), np.add.reduceat(tokens, firsts)
            costs = np.add.reduceat(costs, firsts)

        def fill_rank(indices: np.ndarray) -> tuple[np.ndarray, list[int], list[int]]:
            """Returns the prefix groups in order, and the counts of the split and other micro-batches."""
            if not self.keep_groups:
                order, counts = fill_micro_batches(indices, tokens, limit)
                return order, [], counts
            is_split = group_tokens[indices] > limit
            split_members = concatenate_ranges(firsts[indices[is_split]], sizes[indices[is_split]])
            split_order, split_counts = fill_micro_batches(split_members, tokens, limit)
            groups, group_counts = fill_micro_batches(indices[~is_split], group_tokens, limit)
            bounds = np.append(0, sizes[groups].cumsum())[[0, *accumulate(group_counts)]]
            order = np.concatenate([split_order, concatenate_ranges(firsts[groups], sizes[groups])])
            return order, split_counts, np.diff(bounds).tolist()

        rank_indices = balance_ranks(costs, self.world_size)
        order, split_counts, counts = fill_rank(rank_indices[rank])
        if self.lockstep:
            _, all_split_counts, all_counts = zip(*map(fill_rank, rank_indices), strict=True)
            split_counts += [0] * (max(map(len, all_split_counts)) - len(split_counts))
            counts += [0] * (max(map(len, all_counts)) - len(counts))
        return RankAssignment(prefix_groups.select(order), split_counts + counts or [0], len(split_counts))

    def build_prefix_groups(self, shapes: GroupShapes) -> PrefixGroups:
        """Returns the prefix groups in sequence order. A sequence that shares nothing is a group of one."""
        lengths, group_sizes, prefix_lengths = shapes
        if len(group_sizes) == len(lengths):
            zeros = np.zeros(len(lengths), np.int64)
            return PrefixGroups(np.arange(len(lengths)), zeros + 1, zeros)
        group_starts = shapes.group_starts
        min_shared_tokens = np.maximum(np.add.reduceat(lengths, group_starts) * _MIN_PREFIX_FRACTION, 1)
        is_shared = (prefix_lengths * group_sizes >= min_shared_tokens) & self.share_prefix
        shared_lengths = np.repeat(prefix_lengths * is_shared, group_sizes)
        is_start, suffix_lengths = shared_lengths == 0, (lengths - shared_lengths).tolist()
        for start, size in zip(
            group_starts[is_shared].tolist(), group_sizes[is_shared].tolist(), strict=True
        ):
            capacity = 0  # a group that exceeds a micro-batch repeats its prefix in the next
            for index in range(start, start + size):
                if suffix_lengths[index] > capacity:
                    is_start[index], capacity = True, self.micro_batch_tokens - int(shared_lengths[index])
                capacity -= suffix_lengths[index]
        starts = np.flatnonzero(is_start)
        sizes = np.diff(starts, append=len(lengths))
        return PrefixGroups(starts, sizes, shared_lengths[starts] * (sizes > 1))


def measure_prefix_groups(shapes: GroupShapes, prefix_groups: PrefixGroups) -> tuple[np.ndarray, np.ndarray]:
    """Returns each prefix group's sum of L and sum of L² over its sequences, with the prefix counted once."""
    lengths, (starts, sizes, prefix_lengths) = shapes.lengths, prefix_groups
    if len(starts) == len(lengths):
        return lengths, lengths**2
    prefix_lengths = prefix_lengths.astype(np.int64)
    tokens = np.add.reduceat(lengths, starts) - (sizes - 1) * prefix_lengths
    squares = np.add.reduceat(lengths**2, starts) - (sizes - 1) * prefix_lengths**2
    return tokens, squares


def balance_ranks(costs: np.ndarray, world_size: int) -> list[np.ndarray]:
    """Returns each rank's indices into `costs`. In descending cost, each goes to the least loaded rank."""
    order = (-costs).argsort(kind="stable")
    if world_size == 1:
        return [order]
    rank_indices: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0.0, rank) for rank in range(world_size)]
    for index, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, rank = loads[0]
        rank_indices[rank].append(index)
        heapreplace(loads, (load + cost, rank))
    return [np.array(indices, np.int64) for indices in rank_indices]


def fill_micro_batches(indices: np.ndarray, tokens: np.ndarray, limit: int) -> tuple[np.ndarray, list[int]]:
    """Returns `indices` ordered into few micro-batches of at most `limit` tokens, and each one's count."""
    sizes = tokens[indices]
    batch_count = -(-int(sizes.sum()) // limit)
    if batch_count <= 1:
        return indices, [len(indices)] * batch_count
    batches: list[list[int]] = [[] for _ in range(batch_count)]
    loads = [(0, batch_index) for batch_index in range(batch_count)]
    for index, size in zip(indices.tolist(), sizes.tolist(), strict=True):
        load, batch_index = loads[0]
        if load and load + size > limit:
            heappush(loads, (size, len(batches)))
            batches.append([index])
        else:
            batches[batch_index].append(index)
            heapreplace(loads, (load + size, batch_index))
    return np.fromiter(chain(*batches), np.int64, len(indices)), [len(batch) for batch in batches if batch]
