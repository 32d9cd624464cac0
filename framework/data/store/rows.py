"""The row tables that exist while the store is built. A row describes one sequence.

In order: writing and selecting rows, joining them into groups, and counting excluded records.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.data.store.tables import GROUP_DTYPE, SEQUENCE_DTYPE

ROW_DTYPE = np.dtype(
    [
        *SEQUENCE_DTYPE.descr,
        ("records", "<i8"),  # its fraction of a record, in units of 1 / UNITS_PER_RECORD
        ("key", "<u8"),  # equal for copies of a text or prompt
        ("problem", "<u8"),  # equal for rows that stay on one side of the validation split
        ("group", "<u8"),  # equal for rows that form a group; 0 for an ungrouped row
    ]
)

Columns = dict[str, np.ndarray]  # numeric record fields, one value per row
RowBlock = tuple[np.ndarray, Columns]
TokenLookup = Callable[[int], np.ndarray]  # from a shard index to that shard's encoded tokens

MAX_LISTED_LINES = 20


class TableWriter:
    """Appends rows to one file, and each numeric column to its own. A missing value is written as NaN."""

    def __init__(self, path: Path) -> None:
        self.path, self.row_count = path, 0
        self.column_names: list[str] = []
        path.touch()

    def append(self, rows: np.ndarray, columns: Columns) -> None:
        append_array(self.path, rows)
        for name in columns:
            if name not in self.column_names:
                column_path = get_column_path(self.path, len(self.column_names))
                append_array(column_path, np.full(self.row_count, np.nan))
                self.column_names.append(name)
        for column_index, name in enumerate(self.column_names):
            values = columns[name] if name in columns else np.full(len(rows), np.nan)
            append_array(get_column_path(self.path, column_index), values)
        self.row_count += len(rows)


def append_array(path: Path, array: np.ndarray) -> None:
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(array).data)


def get_column_path(table_path: Path, column_index: int) -> Path:
    return table_path.with_suffix(f".column{column_index}")


def concatenate_blocks(blocks: list[RowBlock]) -> RowBlock:
    """Returns the blocks as one. A column is NaN in the rows of a block that lacks it."""
    names = dict.fromkeys(name for _, columns in blocks for name in columns)
    return np.concatenate([rows for rows, _ in blocks], dtype=ROW_DTYPE), {
        name: np.concatenate([columns.get(name, np.full(len(rows), np.nan)) for rows, columns in blocks])
        for name in names
    }


def select_rows(rows: np.ndarray, columns: Columns, selector: np.ndarray) -> RowBlock:
    """Returns the rows and column values that `selector`, a mask or an index array, selects."""
    return rows[selector], {name: values[selector] for name, values in columns.items()}


def is_in_sorted(values: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Returns `np.isin(values, sorted_values)`, without sorting the second array on every call."""
    if not len(sorted_values):
        return np.zeros(len(values), bool)
    return sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values


def compute_group_order(group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the permutation that makes equal ids adjacent, by first appearance, and each group's size."""
    _, first_indices, inverse, sizes = np.unique(
        group_ids, return_index=True, return_inverse=True, return_counts=True
    )
    return np.argsort(first_indices[inverse], kind="stable"), sizes[np.argsort(first_indices)]


def split_group_sizes(group_sizes: np.ndarray, max_size: int | None) -> np.ndarray:
    """Returns the sizes after each group is split into parts of `max_size`, followed by the remainder."""
    if max_size is None:
        return group_sizes
    part_counts = -(-group_sizes // max_size)
    part_sizes = np.full(part_counts.sum(), max_size)
    part_sizes[np.cumsum(part_counts) - 1] = group_sizes - (part_counts - 1) * max_size
    return part_sizes


def build_group_table(rows: np.ndarray, group_sizes: np.ndarray, get_shard_tokens: TokenLookup) -> np.ndarray:
    """Returns the GROUP_DTYPE table in which group i consists of the next `group_sizes[i]` rows."""
    groups = np.zeros(len(group_sizes), GROUP_DTYPE)
    starts = groups["first"] = np.cumsum(group_sizes) - group_sizes
    groups["count"] = group_sizes
    groups["tokens"] = np.add.reduceat(rows["length"], starts, dtype=np.int64)
    groups["records"] = np.add.reduceat(rows["records"], starts)
    groups["problem"] = rows["problem"][starts] >> np.uint64(1)
    for index in np.flatnonzero(group_sizes > 1):
        members = rows[starts[index] : starts[index] + group_sizes[index]]
        groups["prefix"][index] = find_common_prefix_length(slice_row_tokens(members, get_shard_tokens))
    return groups


def slice_row_tokens(rows: np.ndarray, get_shard_tokens: TokenLookup) -> list[np.ndarray]:
    """Returns the encoded tokens of each row."""
    ranges = zip(rows["shard"].tolist(), rows["offset"].tolist(), rows["length"].tolist(), strict=True)
    return [get_shard_tokens(shard_index)[offset : offset + length] for shard_index, offset, length in ranges]


def find_common_prefix_length(sequences: Sequence[np.ndarray]) -> int:
    """Returns the number of leading non-target tokens common to all encoded sequences; 0 for a single one."""
    if len(sequences) < 2:
        return 0
    first = sequences[0]
    length = min(map(len, sequences))
    length = _find_first_true(first[:length] & 1 > 0)
    for sequence in sequences[1:]:
        length = _find_first_true(sequence[:length] != first[:length])
    return length


def _find_first_true(mask: np.ndarray) -> int:
    """Returns the index of the first true element, or `len(mask)` if there is none."""
    return int(mask.argmax()) if mask.any() else len(mask)


class ExclusionCounter:
    """Counts the records of one file that are excluded for one reason.

    A record counts once, however many of its pieces or roll-outs the reason applies to.
    """

    def __init__(self, reason: str) -> None:
        self.reason, self.record_count, self.last_line = reason, 0, 0
        self.first_lines: list[int] = []

    def add_lines(self, lines: Iterable[int]) -> None:
        """Counts the records at `lines`. Successive calls must follow the order of the file."""
        if new_lines := sorted(set(lines) - {self.last_line}):
            self.record_count += len(new_lines)
            self.first_lines = (self.first_lines + new_lines)[:MAX_LISTED_LINES]
            self.last_line = new_lines[-1]

    def to_dict(self) -> dict[str, Any]:
        return {"reason": self.reason, "records": self.record_count, "lines": self.first_lines}
