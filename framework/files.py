"""File operations that survive a killed process or a full disk.

In order: atomic replacement of files and directories, JSON files and cache keys, and JSON Lines logs.
"""

import errno
import mmap
import os
import uuid
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import rmtree
from typing import Any

import orjson
import xxhash


def get_partial_path(path: Path, tag: str = "") -> Path:
    """Returns the hidden sibling of `path` that holds its content while that is incomplete."""
    return path.with_name(f".{path.name}{tag}.partial")


def remove_path(path: Path) -> None:
    """Removes a file or directory, if it exists."""
    if path.is_dir():
        rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    """Calls `fsync` on a file or directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_partial_path(partial: Path, path: Path, *, sync: bool = True) -> None:
    """Renames the complete file or directory `partial` to `path`, replacing whatever is there."""
    is_directory = partial.is_dir()
    if sync:
        for written_path in list(partial.iterdir()) if is_directory else [partial]:
            sync_to_disk(written_path)
    if is_directory or path.is_dir():
        remove_atomically(path)
    partial.replace(path)
    if sync:
        sync_to_disk(path.parent)


def remove_atomically(path: Path) -> None:
    """Removes a file or directory without ever leaving part of it at `path`."""
    if path.exists():
        renamed_path = get_partial_path(path, ".old")
        remove_path(renamed_path)
        remove_path(path.replace(renamed_path))


@contextmanager
def write_atomically(path: Path, *, sync: bool = True, concurrent: bool = False) -> Iterator[Path]:
    """Yields a temporary path for the file or directory that becomes `path` unless the block raises.

    `sync=False` skips `fsync`, for data that can be rebuilt. By default the temporary path is fixed, so that
    the next writer removes what a killed one left. `concurrent=True` makes it unique, for a file that
    several processes may write without a lock.
    """
    partial = get_partial_path(path, f".{uuid.uuid4().hex}" if concurrent else "")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(partial)
    try:
        yield partial
        commit_partial_path(partial, path, sync=sync)
    except BaseException:
        remove_path(partial)
        raise


def read_json(path: Path) -> Any:
    return orjson.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    """Writes indented JSON atomically, and syncs it to disk."""
    with write_atomically(path) as partial:
        partial.write_bytes(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def write_cache_json(path: Path, value: Any) -> None:
    """Writes compact JSON atomically, without `fsync`. Several processes may write `path` at once."""
    with write_atomically(path, sync=False, concurrent=True) as partial:
        partial.write_bytes(orjson.dumps(value))


def compute_digest(*values: Any) -> str:
    """Returns a 128-bit hexadecimal hash of JSON values, independent of the order of dictionary keys."""
    return xxhash.xxh3_128_hexdigest(orjson.dumps(values, option=orjson.OPT_SORT_KEYS))


class JsonlLog:
    """A JSON Lines file whose entries are ordered by `step`. A non-finite number is written as null."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, entry: dict[str, Any]) -> None:
        """Appends one line. On a full disk, removes the incomplete line and raises OSError."""
        line = orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)
        with self.path.open("ab", buffering=0) as file:
            if (written_bytes := file.write(line)) < len(line):
                file.truncate(file.tell() - written_bytes)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))

    def truncate_after(self, step: int) -> None:
        """Removes the entries after `step`, and an incomplete last line. Reads only what it removes."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            ends = (end for entry_step, end in self._iterate_backwards() if entry_step <= step)
            file.truncate(next(ends, 0))

    def get_last_step(self) -> int:
        """Returns the step of the last complete line, or 0 if there is none."""
        return next(self._iterate_backwards(), (0, 0))[0]

    def read_since(self, step: int) -> Iterator[dict[str, Any]]:
        """Returns the entries from the last one at or before `step`, which must exist. Uses bisection."""
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:

            def read_step_at(offset: int) -> int:
                return orjson.loads(text[text.rfind(b"\n", 0, offset) + 1 : text.find(b"\n", offset)])["step"]

            end = bisect_right(range(text.rfind(b"\n") + 1), step, key=read_step_at)
            return map(orjson.loads, self.read_lines(text.rfind(b"\n", 0, end - 1) + 1))

    def read_lines(self, offset: int = 0) -> Iterator[bytes]:
        """Yields the complete lines from byte `offset` on, unparsed."""
        if self.path.exists():
            with self.path.open("rb", buffering=1 << 18) as file:
                file.seek(offset)
                yield from (line for line in file if line.endswith(b"\n"))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(orjson.loads, self.read_lines())

    def _iterate_backwards(self) -> Iterator[tuple[int, int]]:
        """Yields the step and the end offset of each complete line, last line first."""
        if self.path.exists() and self.path.stat().st_size:
            with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                end = text.rfind(b"\n") + 1
                while end:
                    start = text.rfind(b"\n", 0, end - 1) + 1
                    yield orjson.loads(text[start:end])["step"], end
                    end = start
