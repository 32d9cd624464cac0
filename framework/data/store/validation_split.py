"""Chooses the validation split, from content hashes alone.

Each source proposes its problems with the lowest hashes as candidates. The candidates of any source are
then withheld from the training split of every source. Rows are streamed, so memory is proportional to the
validation split and not to the data.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framework.data.store.rows import is_in_sorted
from framework.data.store.shards import Shard, read_rows

_NO_HASHES = np.zeros(0, np.uint64)


class ValidationSize(NamedTuple):
    """How much of each source to hold out, if there are no validation files."""

    fraction: float
    min_groups: int
    max_tokens: int


@dataclass
class Holdout:
    """The problem hashes that one source does not train on, sorted."""

    validation: np.ndarray
    withheld: np.ndarray  # its validation split, and its copies of any source's validation records


@dataclass
class _Overlap:
    """The part of a source that matches a set of held-out hashes."""

    problems: np.ndarray  # those with at least one matching row
    complete_problems: np.ndarray  # those in which every row matches
    hashes: np.ndarray  # `problems`, and the keys of all their rows
    complete_tokens: int  # in `complete_problems`
    is_majority: bool  # `problems` have more than half of the source's tokens


def choose_holdouts(
    source_shards: list[list[Shard]], validation_shards: list[Shard], size: ValidationSize
) -> list[Holdout]:
    """Returns the holdout of each source. Given `validation_shards`, it withholds only their copies."""
    if validation_shards:
        held_out = _merge_hashes(
            [np.union1d(rows["key"], rows["problem"]) for rows, _ in read_rows(validation_shards)]
        )
        return [Holdout(_NO_HASHES, _find_overlap(shards, held_out).problems) for shards in source_shards]
    if not size.fraction:
        return [Holdout(_NO_HASHES, _NO_HASHES) for _ in source_shards]
    candidates = [_choose_candidates(shards, size) for shards in source_shards]
    candidate_hashes = [
        _find_overlap(shards, problems).hashes
        for shards, problems in zip(source_shards, candidates, strict=True)
    ]
    held_out = _merge_hashes(candidate_hashes)
    overlaps = [_find_overlap(shards, held_out) for shards in source_shards]
    if any(overlap.is_majority for overlap in overlaps):
        # A small source that overlaps others must keep data to train on.
        for shards, overlap, hashes in zip(source_shards, overlaps, candidate_hashes, strict=True):
            if overlap.is_majority:
                still_held_out = _NO_HASHES if _find_overlap(shards, hashes).is_majority else hashes
                held_out = np.setdiff1d(held_out, np.setdiff1d(overlap.hashes, still_held_out))
        overlaps = [_find_overlap(shards, held_out) for shards in source_shards]
    holdouts = []
    for problems, overlap in zip(candidates, overlaps, strict=True):
        validation = overlap.complete_problems
        if overlap.complete_tokens > size.max_tokens:
            validation = np.intersect1d(validation, problems)
        holdouts.append(Holdout(validation, overlap.problems))
    return holdouts


def _choose_candidates(shards: list[Shard], size: ValidationSize) -> np.ndarray:
    """Returns the problems that a source would hold out if it were the only source."""
    max_problems = max(size.max_tokens // 2, 4 * size.min_groups, 4)  # a sequence has two tokens or more
    problems, token_counts, total_tokens = _NO_HASHES, np.zeros(0, np.int64), 0
    for rows, _ in read_rows(shards):
        total_tokens += int(rows["length"].sum())
        if len(problems) == max_problems:
            rows = rows[rows["problem"] <= problems[-1]]
        problems, inverse = np.unique(np.concatenate([problems, rows["problem"]]), return_inverse=True)
        token_counts = np.bincount(inverse, np.concatenate([token_counts, rows["length"]])).astype(np.int64)
        problems, token_counts = problems[:max_problems], token_counts[:max_problems]
    target_count = int((problems < np.uint64(size.fraction * 2**64)).sum())
    if len(problems) < max_problems:
        target_count = min(target_count, len(problems) // 2)
    target_count = max(target_count, min(size.min_groups, len(problems) // 4))
    chosen_indices: list[int] = []
    remaining_tokens = min(size.max_tokens, total_tokens // 2)
    for index, token_count in enumerate(token_counts.tolist()):
        if len(chosen_indices) == target_count:
            break
        if token_count <= remaining_tokens:
            chosen_indices.append(index)
            remaining_tokens -= token_count
    if target_count and not chosen_indices and token_counts.min() <= total_tokens // 2:
        chosen_indices = [int(token_counts.argmin())]  # every problem exceeds `max_tokens` by itself
    return problems[chosen_indices]


def _find_overlap(shards: list[Shard], held_out: np.ndarray) -> _Overlap:
    """Returns the problems of a source that have a row whose key or problem hash is in `held_out`."""
    problems = _merge_hashes(
        [
            rows["problem"][is_in_sorted(rows["key"], held_out) | is_in_sorted(rows["problem"], held_out)]
            for rows, _ in read_rows(shards)
        ]
    )
    matching_blocks, total_tokens = [], 0
    for rows, _ in read_rows(shards) if len(problems) else ():
        total_tokens += int(rows["length"].sum())
        matching_blocks.append(rows[is_in_sorted(rows["problem"], problems)])
    if not matching_blocks:
        return _Overlap(_NO_HASHES, _NO_HASHES, _NO_HASHES, complete_tokens=0, is_majority=False)
    rows = np.concatenate(matching_blocks)
    complete_problems = np.setdiff1d(problems, rows["problem"][~is_in_sorted(rows["key"], held_out)])
    return _Overlap(
        problems,
        complete_problems,
        hashes=_merge_hashes([problems, rows["key"]]),
        complete_tokens=int(rows["length"][is_in_sorted(rows["problem"], complete_problems)].sum()),
        is_majority=2 * int(rows["length"].sum()) > total_tokens,
    )


def _merge_hashes(arrays: list[np.ndarray]) -> np.ndarray:
    """Returns the sorted union of `arrays`."""
    return np.unique(np.concatenate([_NO_HASHES, *arrays]))
