"""A source's index: the tables of its two splits, written once and then only memory-mapped.

In order: resolving `data.exclude_records`, writing the index, and opening it from a source description.
"""

import errno
import re
from collections import defaultdict
from dataclasses import dataclass
from os.path import commonprefix, realpath
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from framework.data.ingest.fields import BadRecordError
from framework.data.ingest.readers import parse_json
from framework.data.store.rows import (
    ROW_DTYPE,
    Columns,
    ExclusionCounter,
    RowBlock,
    TableWriter,
    TokenLookup,
    append_array,
    build_group_table,
    compute_group_order,
    concatenate_blocks,
    get_column_path,
    is_in_sorted,
    select_rows,
    split_group_sizes,
)
from framework.data.store.shards import Shard, read_rows
from framework.data.store.tables import (
    GROUP_DTYPE,
    SEQUENCE_DTYPE,
    RewardStatistics,
    Source,
    Split,
    map_array,
    map_shard,
)
from framework.data.store.validation_split import Holdout
from framework.errors import UserError
from framework.files import read_json

EXCLUDE_RECORDS_REASON = "in data.exclude_records"
VALIDATION_COPY_REASON = "copy of a validation record"

_EXCLUDE_RECORDS_FORMS = 'a spikes.jsonl, or a list of "FILE:LINE" or {file: FILE, line: LINE}'
_LINE_BITS = 40  # a shard index and a line are packed into one integer, with the line in the low bits
_SPLIT_NAMES = ("train", "validation")
_SUMMARY_FILE = "index.json"

# Each key of a source description, with its attribute of `Source`. The keys are stored in run.json.
_DESCRIPTION_ATTRIBUTES = {
    "name": "name",
    "weight": "weight",
    "files": "files",
    "shards": "shards",
    "cell_type": "token_dtype",
    "fingerprint": "fingerprint",
    "excluded": "excluded",
}


def resolve_excluded_lines(exclude_records: Any, files: list[str]) -> dict[str, list[int]]:
    """Returns the sorted lines that `data.exclude_records` names, for each of `files` that has any."""
    if exclude_records is None:
        return {}
    requested_lines = defaultdict(set)
    for value in exclude_records if isinstance(exclude_records, list) else [exclude_records]:
        for file, line in _parse_record_locations(value):
            requested_lines[file].add(line)
    files_by_real_path = {realpath(file): file for file in files} if requested_lines else {}
    excluded_lines: dict[str, set[int]] = defaultdict(set)
    for file, lines in requested_lines.items():
        source_file = files_by_real_path.get(realpath(Path(file).expanduser()))
        excluded_lines[source_file or _find_moved_file(file, files)] |= lines
    return {file: sorted(lines) for file, lines in excluded_lines.items()}


def _parse_record_locations(value: Any) -> list[tuple[str, int]]:
    """Returns the file and line of each record that one element of `data.exclude_records` names."""
    if isinstance(value, str):
        match = re.fullmatch(r"(.+):(\d+)", value)
        if not match:
            return _read_record_locations(Path(value).expanduser())
        value = {"file": match[1], "line": int(match[2])}
    if isinstance(value, dict) and isinstance(value.get("suspects"), list):
        return [location for suspect in value["suspects"] for location in _parse_record_locations(suspect)]
    if isinstance(value, dict) and isinstance(value.get("file"), str):
        line = value.get("line")
        if type(line) is int and 0 < line < 1 << _LINE_BITS:
            return [(value["file"], line)]
    raise UserError(
        f"data.exclude_records has {value!r:.80}; set it to {_EXCLUDE_RECORDS_FORMS}, with lines from 1."
    )


def _read_record_locations(path: Path) -> list[tuple[str, int]]:
    if not path.is_file():
        raise UserError(f"data.exclude_records: there is no file {path}. Set it to {_EXCLUDE_RECORDS_FORMS}.")
    locations = []
    for line, text in enumerate(path.read_bytes().splitlines(), 1):
        try:
            locations += _parse_record_locations(parse_json(text)) if text.strip() else []
        except BadRecordError as error:
            raise UserError(f"{path}:{line}: {error}.") from None
    return locations


def _find_moved_file(file: str, files: list[str]) -> str:
    """Returns the one of `files` with the longest path suffix in common, in case the data has moved."""
    parts = file.split("/")[::-1]
    suffix_lengths = {name: len(commonprefix([name.split("/")[::-1], parts])) for name in files}  # noqa: RUF071
    max_length = max(suffix_lengths.values(), default=0)
    matches = [name for name, length in suffix_lengths.items() if length == max_length]
    if not max_length or Path(file).exists():
        raise UserError(f"data.exclude_records names {file}, which no source reads. Correct or remove it.")
    if len(matches) > 1:
        raise UserError(
            f"data.exclude_records: {file} could be {matches[0]} or {matches[1]}. Give its full path."
        )
    return matches[0]


@dataclass
class RowSelection:
    """Determines the split and the group of each row of a source."""

    training_shard_count: int  # the shards after these are validation files
    holdout: Holdout
    excluded_lines: dict[int, list[int]]  # by shard index
    group_size: int | None


def write_index(
    directory: Path, shards: list[Shard], selection: RowSelection, token_dtype: str, keep_columns: list[str]
) -> None:
    """Writes the tables of both splits, and their summary, to the new directory of an index."""

    def get_shard_tokens(shard_index: int) -> np.ndarray:
        return map_shard(str(shards[shard_index].tokens_path), token_dtype)

    existing_columns = {name for shard in shards for name in shard.summary["columns"]}
    column_names = sorted({*keep_columns, *existing_columns})
    train, validation = (
        _SplitWriter(directory / name, column_names, get_shard_tokens) for name in _SPLIT_NAMES
    )
    rewards = _RewardAccumulator()
    has_groups = False
    counters: dict[tuple[int, str], ExclusionCounter] = {}  # by shard index and reason
    unmatched_locations = excluded_locations = np.sort(
        [index << _LINE_BITS | line for index, lines in selection.excluded_lines.items() for line in lines]
    )
    for rows, columns in read_rows(shards, with_columns=True):
        is_validation = rows["shard"] >= selection.training_shard_count
        is_validation |= is_in_sorted(rows["problem"], selection.holdout.validation)
        locations = rows["shard"].astype(np.int64) << _LINE_BITS | rows["line"]
        is_excluded = is_in_sorted(locations, excluded_locations)
        unmatched_locations = np.setdiff1d(unmatched_locations, locations[is_excluded])
        is_copy = is_in_sorted(rows["problem"], selection.holdout.withheld) & ~is_validation & ~is_excluded
        is_training = ~(is_validation | is_excluded | is_copy)
        has_groups |= bool(rows["group"].any())
        _count_exclusions(counters, EXCLUDE_RECORDS_REASON, rows[is_excluded])
        _count_exclusions(counters, VALIDATION_COPY_REASON, rows[is_copy])
        train.add_rows(*select_rows(rows, columns, is_training))
        validation.add_rows(*select_rows(rows, columns, is_validation & ~is_excluded))
        rewards.add_rows(rows[is_training & ~np.isnan(rows["reward"])])
    for index, line in (divmod(location, 1 << _LINE_BITS) for location in unmatched_locations.tolist()):
        if not shards[index].exclusions:  # otherwise the record may have been excluded during encoding
            raise UserError(
                f"data.exclude_records names {shards[index].input.name}:{line}, where no record starts. "
                "Correct the line."
            )
    exclusions = [
        exclusion | {"shard": index} for index, shard in enumerate(shards) for exclusion in shard.exclusions
    ]
    exclusions += [counter.to_dict() | {"shard": index} for (index, _), counter in counters.items()]
    summary = {
        "columns": column_names,
        "columns_found": sorted(existing_columns),
        "roles_found": sorted({role for shard in shards for role in shard.summary["roles"]}),
        "has_groups": has_groups,
        "train": train.finish_split(selection.group_size),
        "validation": validation.finish_split(selection.group_size),
        "rewards": rewards.statistics,
        "notes": exclusions,
    }
    (directory / _SUMMARY_FILE).write_bytes(orjson.dumps(summary))


class _SplitWriter:
    """Writes the sequence table, the columns and the group table of one split."""

    def __init__(self, path_stem: Path, column_names: list[str], get_shard_tokens: TokenLookup) -> None:
        self.sequences = TableWriter(path_stem.with_suffix(".sequences"))
        self.sequences.append(np.zeros(0, SEQUENCE_DTYPE), dict.fromkeys(column_names, np.zeros(0)))
        self.groups_path = path_stem.with_suffix(".groups")
        self.groups_path.touch()
        self.get_shard_tokens = get_shard_tokens
        self.totals = {"tokens": 0, "records": 0, "longest": 0}
        # The rows of a group may be anywhere in the source, so they are buffered until all have been read.
        self.grouped_blocks: list[RowBlock] = [(np.zeros(0, ROW_DTYPE), {})]

    def add_rows(self, rows: np.ndarray, columns: Columns) -> None:
        is_ungrouped = rows["group"] == 0
        self._write_groups(*select_rows(rows, columns, is_ungrouped), np.ones(is_ungrouped.sum(), np.int64))
        self.grouped_blocks.append(select_rows(rows, columns, ~is_ungrouped))

    def finish_split(self, group_size: int | None) -> dict[str, int]:
        """Writes the buffered groups, and returns the totals that `Split` holds."""
        rows, columns = concatenate_blocks(self.grouped_blocks)
        self.grouped_blocks.clear()
        order, group_sizes = compute_group_order(rows["group"])
        self._write_groups(*select_rows(rows, columns, order), split_group_sizes(group_sizes, group_size))
        return self.totals

    def _write_groups(self, rows: np.ndarray, columns: Columns, group_sizes: np.ndarray) -> None:
        if not len(rows):
            return
        groups = build_group_table(rows, group_sizes, self.get_shard_tokens)
        groups["first"] += self.sequences.row_count
        append_array(self.groups_path, groups)
        self.sequences.append(rows[list(SEQUENCE_DTYPE.names or ())].astype(SEQUENCE_DTYPE), columns)
        self.totals["tokens"] += int(groups["tokens"].sum())
        self.totals["records"] += int(groups["records"].sum())
        self.totals["longest"] = max(self.totals["longest"], int(rows["length"].max()))


class _RewardAccumulator:
    """Computes the stored form of `RewardStatistics`, block by block. A location is (shard, line)."""

    def __init__(self) -> None:
        self.statistics: dict[str, Any] | None = None

    def add_rows(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        values = rows["reward"].astype(np.float64)
        locations = rows[["shard", "line"]]
        total: dict[str, Any] = self.statistics or {
            "count": 0,
            "mean": 0.0,
            "variance": 0.0,
            "low": np.inf,
            "high": -np.inf,
            "fraction_at": None,
        }
        self.statistics = total
        weight = len(values) / (total["count"] + len(values))
        delta = float(values.mean()) - total["mean"]
        variance = float(values.var())
        total["variance"] = (1 - weight) * (total["variance"] + weight * delta**2) + weight * variance
        total["mean"] += weight * delta
        total["count"] += len(values)
        if values.min() < total["low"]:
            total["low"], total["low_at"] = float(values.min()), locations[values.argmin()].item()
        if values.max() > total["high"]:
            total["high"], total["high_at"] = float(values.max()), locations[values.argmax()].item()
        if total["fraction_at"] is None and (is_fractional := values % 1 != 0).any():
            total["fraction_at"] = locations[is_fractional.argmax()].item()
        total["whole"] = total["fraction_at"] is None


def _count_exclusions(
    counters: dict[tuple[int, str], ExclusionCounter], reason: str, rows: np.ndarray
) -> None:
    shard_indices, starts = np.unique(rows["shard"], return_index=True)
    for index, lines in zip(shard_indices.tolist(), np.split(rows["line"], starts[1:]), strict=False):
        counters.setdefault((index, reason), ExclusionCounter(reason)).add_lines(lines.tolist())


def is_index_built(directory: Path) -> bool:
    return (directory / _SUMMARY_FILE).exists()


def read_index_summary(directory: Path) -> dict[str, Any]:
    return read_json(directory / _SUMMARY_FILE)


def describe_sources(sources: list[Source]) -> list[dict[str, Any]]:
    """Returns what `open_prepared_sources` needs, as JSON values."""
    return [
        {key: getattr(source, attribute) for key, attribute in _DESCRIPTION_ATTRIBUTES.items()}
        | {"folder": str(source.index_directory)}
        for source in sources
    ]


def open_prepared_sources(descriptions: list[dict[str, Any]]) -> list[Source]:
    """Returns the described sources. Raises FileNotFoundError if the cache no longer has their files."""
    sources = []
    for description in descriptions:
        for path in description["shards"]:
            if not Path(path).exists():
                raise FileNotFoundError(errno.ENOENT, "No longer in the data cache", path)
        directory = Path(description["folder"])
        attributes = {attribute: description[key] for key, attribute in _DESCRIPTION_ATTRIBUTES.items()}
        sources.append(open_source(directory, read_index_summary(directory), **attributes))
    return sources


def open_source(directory: Path, summary: dict[str, Any], files: list[str], **attributes: Any) -> Source:
    """Returns the source whose index is in `directory`. `attributes` are its other fields."""
    train, validation = (
        _open_split(directory / name, summary["columns"], summary[name]) for name in _SPLIT_NAMES
    )
    rewards = None
    if statistics := dict(summary["rewards"] or {}):
        statistics["all_integers"] = statistics.pop("whole")
        for key in ("low_at", "high_at", "fraction_at"):
            if statistics[key]:
                shard_index, line = statistics[key]
                statistics[key] = f"{files[shard_index]}:{line}"
        rewards = RewardStatistics(**statistics)
    return Source(
        files=files,
        train=train,
        validation=validation,
        index_directory=directory,
        rewards=rewards,
        **attributes,
    )


def _open_split(path_stem: Path, column_names: list[str], totals: dict[str, int]) -> Split:
    sequences_path = path_stem.with_suffix(".sequences")
    columns = {
        name: map_array(get_column_path(sequences_path, column_index), np.float64)
        for column_index, name in enumerate(column_names)
    }
    groups = map_array(path_stem.with_suffix(".groups"), GROUP_DTYPE)
    return Split(groups, map_array(sequences_path, SEQUENCE_DTYPE), columns, **totals)
