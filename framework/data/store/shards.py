"""Shards: the encoded tokens and rows of one input, built once under a lock and shared between runs.

In order: reading a shard, the limit on bad records, and building the shards that are missing.
"""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from filelock import BaseFileLock, FileLock

from framework.data.ingest.inputs import Input
from framework.data.store.encoding import EncodedBatch, Encoder, RecordBatch
from framework.data.store.rows import (
    ROW_DTYPE,
    ExclusionCounter,
    RowBlock,
    TableWriter,
    append_array,
    concatenate_blocks,
    get_column_path,
)
from framework.data.store.workers import map_in_order
from framework.errors import UserError
from framework.files import read_json, write_atomically

BATCH_BYTES = 1 << 20
BATCH_RECORDS = 8192
BLOCK_ROWS = 1 << 18
BAD_RECORD_REASON = "bad record"

# The files in a shard's directory. Their names and keys are part of `cache.LAYOUT_VERSION`.
_TOKENS_FILE, _ROWS_FILE, _SUMMARY_FILE = "cells", "rows", "summary.json"


def create_entry_lock(entry_path: Path) -> BaseFileLock:
    """Returns the lock of a cache entry. The operating system releases it when its holder exits."""
    return FileLock(entry_path.with_suffix(".lock"))


@contextmanager
def write_entry_directory(directory: Path) -> Iterator[Path]:
    """Yields an empty directory that becomes `directory` on success. The caller holds the entry's lock."""
    with write_atomically(directory, sync=False) as partial_directory:
        partial_directory.mkdir()
        yield partial_directory


@dataclass
class Shard:
    """The cache entry of one input, which may not be built yet."""

    input: Input
    content_digest: str
    parsing_key: str  # a key of Encoder.parsing_configs
    directory: Path

    @cached_property
    def tokens_path(self) -> Path:
        return self.directory / _TOKENS_FILE

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The row count ("rows"), column names ("columns"), used roles ("roles") and exclusions ("notes")."""
        return read_json(self.directory / _SUMMARY_FILE)

    @property
    def exclusions(self) -> list[dict[str, Any]]:
        return self.summary["notes"]

    def is_built(self) -> bool:
        return self.tokens_path.exists()


def read_rows(shards: list[Shard], with_columns: bool = False) -> Iterator[RowBlock]:
    """Yields the rows of `shards` in blocks of bounded size, with each row's index into `shards` set."""
    blocks, row_count = [], 0
    for shard_index, shard in enumerate(shards):
        path = shard.directory / _ROWS_FILE
        for start in range(0, shard.summary["rows"], BLOCK_ROWS):
            size = min(BLOCK_ROWS, shard.summary["rows"] - start)
            rows = np.fromfile(path, ROW_DTYPE, size, offset=start * ROW_DTYPE.itemsize)
            rows["shard"] = shard_index
            columns = {
                name: np.fromfile(get_column_path(path, column_index), np.float64, size, offset=start * 8)
                for column_index, name in enumerate(shard.summary["columns"] if with_columns else [])
            }
            blocks.append((rows, columns))
            row_count += size
            if row_count >= BLOCK_ROWS:
                yield concatenate_blocks(blocks)
                blocks, row_count = [], 0
    if blocks:
        yield concatenate_blocks(blocks)


def check_bad_records(exclusions: list[dict[str, Any]], max_bad_records: int) -> None:
    """Raises UserError if all files together have more than `max_bad_records` bad records."""
    bad_records = [
        (exclusion["file"], line, cause)
        for exclusion in exclusions
        if exclusion["reason"] == BAD_RECORD_REASON
        for line, cause in zip(exclusion["lines"], exclusion["causes"], strict=True)
    ]
    if len(bad_records) > max_bad_records:
        raise _make_bad_record_error(*bad_records[max_bad_records], max_bad_records)


def _make_bad_record_error(file: str, line: int, cause: str, max_bad_records: int) -> UserError:
    if max_bad_records:
        hint = f"That makes more bad records than data.max_bad_records={max_bad_records} allows."
    else:
        hint = "To skip bad records, set data.max_bad_records."
    return UserError(f"{file}:{line}: {cause}. {hint}")


def build_missing_shards(
    shards: list[Shard], encoder: Encoder, worker_count: int | None, max_bad_records: int
) -> None:
    """Builds the missing shards. Processes that share the cache each take the next one that is not locked."""
    # Inputs with equal content have one directory, which is built from the first of them.
    missing = list({shard.directory: shard for shard in reversed(shards)}.values())[::-1]
    while missing := [shard for shard in missing if not shard.is_built()]:
        _build_unlocked_shards(missing, encoder, worker_count, max_bad_records)
        if locked_shard := next((shard for shard in missing if not shard.is_built()), None):
            with create_entry_lock(locked_shard.directory):
                pass  # Waiting only while holding no other lock rules out a deadlock.


def _build_unlocked_shards(
    shards: list[Shard], encoder: Encoder, worker_count: int | None, max_bad_records: int
) -> None:
    from tqdm import tqdm

    # Batches of several files are in flight at once, so that small files keep the workers busy too.
    # For each: its writer, its size in bytes, and whether it is the last batch of its shard.
    in_flight: deque[tuple[_ShardWriter, int, bool]] = deque()
    open_writers: set[_ShardWriter] = set()

    def read_batches() -> Iterator[RecordBatch]:
        for shard in shards:
            if writer := _ShardWriter.try_open(shard, max_bad_records):
                open_writers.add(writer)
                items, size = [], 0
                for item in shard.input.read_items(encoder.parsing_configs[shard.parsing_key].parser.columns):
                    items.append(item)
                    size += item[2]
                    if size >= BATCH_BYTES or len(items) >= BATCH_RECORDS:
                        in_flight.append((writer, size, False))
                        yield RecordBatch(shard.input.name, shard.content_digest, shard.parsing_key, items)
                        items, size = [], 0
                in_flight.append((writer, size, True))
                yield RecordBatch(shard.input.name, shard.content_digest, shard.parsing_key, items)

    def discard_unfinished_shards() -> None:
        for writer in open_writers:
            writer.discard_shard()

    input_sizes = [shard.input.size for shard in shards]
    with ExitStack() as stack:
        stack.callback(discard_unfinished_shards)
        progress = tqdm(
            desc="Preparing data",
            total=sum(input_sizes) if all(input_sizes) else None,
            unit="B",
            unit_scale=True,
            delay=2,
            leave=False,
            mininterval=0.2 if sys.stderr.isatty() else 30,
        )
        stack.enter_context(progress)
        batches = map_in_order(encoder.encode_batch, read_batches(), worker_count)
        for batch in stack.enter_context(closing(batches)):
            writer, size, is_last = in_flight.popleft()
            writer.append_batch(batch)
            progress.update(size)
            if is_last:
                writer.commit_shard()
                open_writers.remove(writer)


class _ShardWriter:
    """Writes one shard to a temporary directory. It holds the shard's lock until it commits or discards."""

    def __init__(self, shard: Shard, exit_stack: ExitStack, max_bad_records: int) -> None:
        self.shard, self.exit_stack, self.max_bad_records = shard, exit_stack, max_bad_records
        self.partial_directory = exit_stack.enter_context(write_entry_directory(shard.directory))
        self.table = TableWriter(self.partial_directory / _ROWS_FILE)
        self.token_count = 0
        self.exclusion_counters: dict[str, ExclusionCounter] = {}
        self.roles: set[str] = set()
        self.reward_fields: dict[str, tuple[str, int]] = {}  # name and first line, by normalized name
        self.bad_records: list[tuple[int, str]] = []

    @classmethod
    def try_open(cls, shard: Shard, max_bad_records: int) -> "_ShardWriter | None":
        """Returns a writer, or None if another process holds the shard's lock or has built it."""
        with ExitStack() as stack:
            try:
                stack.enter_context(create_entry_lock(shard.directory).acquire(blocking=False))
            except TimeoutError:
                return None
            return None if shard.is_built() else cls(shard, stack.pop_all(), max_bad_records)

    def append_batch(self, batch: EncodedBatch) -> None:
        self.bad_records += sorted(batch.bad_records)
        if len(self.bad_records) > (limit := self.max_bad_records):
            raise _make_bad_record_error(self.shard.input.name, *self.bad_records[limit], limit)
        self._check_reward_fields(batch.reward_fields)
        batch.rows["offset"] += self.token_count
        self.token_count += len(batch.encoded_tokens)
        append_array(self.partial_directory / _TOKENS_FILE, batch.encoded_tokens)
        self.table.append(batch.rows, batch.columns)
        self.roles |= batch.roles
        for reason, lines in batch.excluded_lines.items():
            self.exclusion_counters.setdefault(reason, ExclusionCounter(reason)).add_lines(lines)

    def _check_reward_fields(self, first_lines: dict[str, int]) -> None:
        """Raises UserError if the file takes rewards from two fields.

        Falling back on `score` wherever `correct` is missing would mix two scales.
        """
        for name, line in first_lines.items():
            self.reward_fields.setdefault(name.strip().lower().removesuffix("s"), (name, line))
        if len(self.reward_fields) > 1:
            (first_name, first_line), (name, line), *_ = self.reward_fields.values()
            raise UserError(
                f"{self.shard.input.name}:{line}: the reward would be {name!r} here, but is {first_name!r} "
                f"in line {first_line}. Choose one with 'data.columns={{reward:FIELD}}'."
            )

    def commit_shard(self) -> None:
        exclusions = [counter.to_dict() for counter in self.exclusion_counters.values()]
        if self.bad_records:
            lines, causes = zip(*self.bad_records, strict=True)
            exclusions.append(
                {"reason": BAD_RECORD_REASON, "records": len(lines), "lines": lines, "causes": causes}
            )
        summary = {
            "rows": self.table.row_count,
            "columns": self.table.column_names,
            "roles": sorted(self.roles),
            "notes": exclusions,
        }
        (self.partial_directory / _SUMMARY_FILE).write_bytes(orjson.dumps(summary))
        self.exit_stack.close()

    def discard_shard(self) -> None:
        # `write_entry_directory` commits its directory unless it exits with an exception.
        self.exit_stack.__exit__(GeneratorExit, GeneratorExit(), None)
