"""The token store, as training reads it.

A *shard* holds the *encoded tokens* of one input file: `token_id << 1 | is_target`. A *source* indexes the
shards of its files in two splits, training and validation. A split is a table of *groups*, which are what
is shuffled and mixed, over a table of *sequences*. A document, a piece of one or a chat is a group of one
sequence, and a prompt with its roll-outs is a group of several.

Everything is memory-mapped, so the time to open a source does not depend on its size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

# GROUP_DTYPE["records"] is a fixed-point number, because a piece of a document is a fraction of a record.
UNITS_PER_RECORD = 1 << 16

SEQUENCE_DTYPE = np.dtype(
    [
        ("offset", "<i8"),  # index of its first token in the shard
        ("line", "<i8"),  # 1-based
        ("shard", "<i4"),  # index into Source.shards and Source.files
        ("length", "<i4"),
        ("targets", "<i4"),  # at least 1; a sequence's first token is never a target
        ("reward", "<f4"),  # NaN if the record has none
    ]
)
GROUP_DTYPE = np.dtype(
    [
        ("first", "<i8"),  # its sequences are rows first .. first + count - 1
        ("tokens", "<i8"),  # summed over its sequences
        ("records", "<i8"),  # in units of 1 / UNITS_PER_RECORD, at least 1
        ("problem", "<i8"),  # equal for all groups made from the roll-outs of one prompt
        ("count", "<i4"),
        ("prefix", "<i4"),  # leading non-target tokens common to all its sequences; 0 for a group of one
    ]
)


def map_array(path: Path | str, dtype: Any) -> np.ndarray:
    """Returns a raw file as a read-only array. Unlike `np.memmap`, this keeps no file descriptor open."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)


# Linux allows a process about 65,000 mappings.
map_shard = lru_cache(maxsize=16_384)(map_array)


@dataclass
class Split:
    """The training or validation tables of one source."""

    groups: np.ndarray  # GROUP_DTYPE
    sequences: np.ndarray  # SEQUENCE_DTYPE
    columns: dict[str, np.ndarray]  # numeric fields kept from the records: float64 per sequence, or NaN
    tokens: int
    records: int  # the sum of groups["records"]
    longest: int  # token count of the longest sequence


@dataclass
class RewardStatistics:
    """A summary of the rewards in a source's training split, from which a value loss is selected."""

    count: int
    mean: float
    variance: float
    low: float
    high: float
    all_integers: bool
    low_at: str  # "FILE:LINE" of the lowest, highest and first non-integer reward, for error messages
    high_at: str
    fraction_at: str | None


@dataclass
class Source:
    """A prepared source: its shards, and its two splits."""

    name: str
    weight: float | None
    files: list[str]  # the current name of each input
    shards: list[str]  # the path of each input's encoded tokens
    token_dtype: str  # of the encoded tokens: "<u2" or "<u4"
    train: Split
    validation: Split
    index_directory: Path  # in the cache
    fingerprint: dict[str, str]  # "content", "tokenizer", "encoding", "selection"; independent of paths
    rewards: RewardStatistics | None = None
    excluded: list[dict[str, Any]] = field(default_factory=list)  # each: "reason", "records", "file", ...

    def map_encoded_tokens(self, shard_index: int) -> np.ndarray:
        """Returns all encoded tokens of one shard, memory-mapped."""
        return map_shard(self.shards[shard_index], self.token_dtype)

    def format_location(self, sequence: np.void) -> str:
        """Returns "FILE:LINE" for a row of a sequence table."""
        return f"{self.files[sequence['shard']]}:{sequence['line']}"


def read_encoded_tokens(
    sources: Sequence[Source], source_indices: np.ndarray, sequences: np.ndarray
) -> list[np.ndarray]:
    """Returns the encoded tokens of each row of `sequences`. Row i is from `sources[source_indices[i]]`."""
    # One integer per (source, shard), which hashes faster than a tuple.
    keys = (source_indices.astype(np.int64) << 32 | sequences["shard"]).tolist()
    shards = {key: sources[key >> 32].map_encoded_tokens(key & 0xFFFFFFFF) for key in set(keys)}
    starts, ends = sequences["offset"].tolist(), (sequences["offset"] + sequences["length"]).tolist()
    return [shards[key][start:end] for key, start, end in zip(keys, starts, ends, strict=True)]
