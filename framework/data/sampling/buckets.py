"""Curriculum buckets: assigning each training group to one, and storing the assignment."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from framework.data.store.tables import Source, Split
from framework.errors import UserError
from framework.files import write_atomically

BUCKETS_FILE = "buckets.npz"


@dataclass(frozen=True)
class Buckets:
    """The curriculum bucket of every training group."""

    names: list[str]  # easiest first
    group_bucket_indices: list[np.ndarray | None]  # per source; None for one that lies outside the buckets
    origin: str = ""  # identifies the settings and data that they were created from

    def save(self, path: Path) -> None:
        arrays = {
            str(source_index): np.zeros(0) if indices is None else indices
            for source_index, indices in enumerate(self.group_bucket_indices)
        }
        with write_atomically(path) as partial_path, partial_path.open("wb") as file:
            np.savez(file, allow_pickle=False, names=np.array(self.names), origin=self.origin, **arrays)

    @classmethod
    def load(cls, path: Path) -> "Buckets":
        with np.load(path) as saved:
            arrays = [saved[str(index)] for index in range(len(saved) - 2)]
            bucket_indices = [array if len(array) else None for array in arrays]
            return cls(saved["names"].tolist(), bucket_indices, saved["origin"].item())


def create_quantile_buckets(label: str, values: Sequence[np.ndarray | None], count: int) -> Buckets:
    """Returns K = `count` buckets: a value v is in bucket min(K − 1, ⌊K × fraction of values ≤ v⌋)."""
    sorted_values = np.sort(np.concatenate([part for part in values if part is not None]))

    def assign_buckets(part: np.ndarray) -> np.ndarray:
        quantile_indices = count * sorted_values.searchsorted(part, "right") // len(sorted_values)
        return np.minimum(count - 1, quantile_indices).astype(np.int16)

    bucket_indices = [None if part is None else assign_buckets(part) for part in values]
    return Buckets([f"{label}_{index}" for index in range(count)], bucket_indices)


def create_value_buckets(label: str, values: Sequence[np.ndarray | None], distinct: np.ndarray) -> Buckets:
    """Returns one bucket for each value in the sorted array `distinct`."""
    bucket_indices = [
        None if part is None else distinct.searchsorted(part).astype(np.int16) for part in values
    ]
    return Buckets([f"{label}_{value:g}" for value in distinct], bucket_indices)


def compute_group_means(split: Split, sequence_values: np.ndarray) -> np.ndarray:
    """Returns the mean of `sequence_values` over each group of `split`."""
    return np.add.reduceat(sequence_values, split.groups["first"]) / split.groups["count"]


def compute_column_means(sources: Sequence[Source | None], column: str) -> list[np.ndarray | None]:
    """Returns each group's mean of the numeric field `column`; None for a source without that field."""
    values: list[np.ndarray | None] = []
    for source in sources:
        if source is None:
            values.append(None)
            continue
        missing = np.isnan(source.train.columns.get(column, np.zeros(0)))
        if missing.any() and not missing.all():
            raise UserError(
                f"{source.format_location(source.train.sequences[missing.argmax()])}: no number in the field "
                f"{column!r}, which curriculum.buckets names. Add it, or choose other buckets."
            )
        values.append(
            None if missing.all() else compute_group_means(source.train, source.train.columns[column])
        )
    if all(part is None for part in values):
        raise UserError(
            f"curriculum.buckets is {column!r}, but no record has such a numeric field. "
            "Set it to source, length, loss, perplexity, level or the name of a field."
        )
    return values
