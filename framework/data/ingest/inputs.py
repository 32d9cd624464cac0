"""Defines the inputs that records come from: a file, a `datasets.Dataset` or a generator.

Each `Input` becomes one shard of the cache. It computes a digest of its content for the shard's key, and
streams its items. `load_records` then converts an item to records, in a worker process if there is one, by
parsing it or calling the user's generator, and applying the user's transform.
"""

import io
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import xxhash

from framework.data.ingest.entries import GeneratorConfig
from framework.data.ingest.fields import BadRecordError
from framework.data.ingest.listing import get_compression
from framework.data.ingest.readers import (
    MalformedFileError,
    ReaderItem,
    parse_json,
    read_file,
    read_table_rows,
)
from framework.data.ingest.user_code import compute_code_digest, resolve_function
from framework.errors import UserError
from framework.files import compute_digest, read_json, write_cache_json

# Keys of fsspec's `info` that change when a remote file does.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "Last-Modified", "mtime", "created")
_TIMESTAMP_RESOLUTION_SECONDS = 0.02


class Input:
    """A stream of items with a content digest."""

    name: str  # reported to the user as a record's `file`
    format: str = ""
    size: int = 0  # the sum of the sizes that `read_items` yields, or 0 if unknown

    def compute_content_digest(self, cache_directory: Path) -> str:
        """Returns a hash of the content that does not depend on its path."""
        raise NotImplementedError

    def read_items(self, columns: dict[str, str]) -> Iterator[ReaderItem]:
        """Yields the items in order. `columns` is the source's mapping from role to field."""
        raise NotImplementedError


class FileInput(Input):
    """A local or remote file, which may be compressed."""

    def __init__(self, filesystem: Any, path: str, format: str) -> None:
        self.filesystem, self.path, self.format = filesystem, path, format
        self.is_local = "file" in filesystem.protocol
        self.name = path if self.is_local else filesystem.unstrip_protocol(path)
        self._digest: str | None = None
        self._digest_version: Any = None  # the file's version when `_digest` was computed

    def compute_content_digest(self, cache_directory: Path) -> str:
        """Returns a hash of the file's bytes. It is cached on disk by the file's name and version."""
        if self._digest is None:
            with self._translate_read_errors():
                version = self._read_version()
                digest_path = cache_directory / "stamps" / f"{compute_digest(ascii(self.name), version)}.json"
                is_cached = version is not None and digest_path.exists()
                digest: str = read_json(digest_path) if is_cached else self._hash_content(version)
            self._digest, self._digest_version = digest, version
            if version is not None and not is_cached:
                write_cache_json(digest_path, digest)
        return self._digest

    def read_items(self, columns: dict[str, str]) -> Iterator[ReaderItem]:
        with self._translate_read_errors(), ExitStack() as open_streams:

            def open_file() -> IO[bytes]:
                stream = open_streams.enter_context(self._open_file())
                if compression := get_compression(self.path):
                    # Unlike `zstandard`, pyarrow raises an error for a truncated stream.
                    return io.BufferedReader(pa.CompressedInputStream(stream, compression), 1 << 20)
                return stream if self.is_local else io.BufferedReader(stream, 1 << 20)

            yield from read_file(open_file, self.format, columns)
            if self._digest is not None and self._digest_version != self._read_version():
                raise UserError(f"{self.name} changed while it was read. Run again once it is complete.")

    def _open_file(self) -> Any:
        return Path(self.path).open("rb", 1 << 18) if self.is_local else self.filesystem.open(self.path, "rb")

    def _read_version(self) -> Any:
        """Returns metadata that changes whenever the content does, or None if the file system has none.

        Also sets `size`, which comes from the same request.
        """
        version: list[Any]
        if self.is_local:
            status = os.stat(self.path)  # noqa: PTH116
            size, version = status.st_size, [status.st_ctime_ns, status.st_mtime_ns, str(status.st_ino)]
        else:
            info = self.filesystem.info(self.path)
            size = info.get("size") or 0
            version = [str(info[key]) for key in _VERSION_KEYS if info.get(key)][:1]
        self.size = 0 if get_compression(self.path) or self.format == "parquet" else size
        return [*version, size] if version else None

    def _hash_content(self, version: Any) -> str:
        # A second write within the timestamp resolution would not change the version, so wait it out.
        if self.is_local and abs(time.time() - version[0] / 1e9) < _TIMESTAMP_RESOLUTION_SECONDS:
            time.sleep(_TIMESTAMP_RESOLUTION_SECONDS)
        hasher = xxhash.xxh3_128()
        with self._open_file() as stream:
            while block := stream.read(1 << 20):
                hasher.update(block)
        return hasher.hexdigest()

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        """Re-raises parse, decoding and I/O errors as a `UserError` that names the file."""
        try:
            yield
        except MalformedFileError as error:
            raise UserError(f"{self.name}:{error.line}: {error.message.rstrip('.')}.") from None
        except UnicodeDecodeError as error:
            raise UserError(f"{self.name} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
        except (OSError, pa.ArrowException) as error:
            hint = "If it is truncated or corrupt, copy it again"
            raise UserError(f"{self.name} cannot be read: {str(error).rstrip('.')}. {hint}.") from error


class DatasetInput(Input):
    """A `datasets.Dataset`, restricted to the columns and with the transform of its current format."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.name = name
        self.dataset = dataset
        self.fingerprint = dataset._fingerprint

    def compute_content_digest(self, cache_directory: Path) -> str:
        dataset_format = self.dataset.format
        transform_digest = compute_code_digest(dataset_format["format_kwargs"].get("transform"))
        return compute_digest(self.fingerprint, sorted(dataset_format["columns"]), transform_digest)

    def read_items(self, columns: dict[str, str]) -> Iterator[ReaderItem]:
        if self.dataset.format["type"] == "custom":
            mean_row_bytes = self.dataset.data.nbytes // max(self.dataset.data.num_rows, 1)
            return ((row, record, mean_row_bytes) for row, record in enumerate(self.dataset, 1))
        selected_columns = self.dataset.format["columns"]
        tables = self.dataset.with_format("arrow").iter(256)
        return read_table_rows(table.select(selected_columns) for table in tables)


@dataclass
class GeneratorCall:
    """A deferred call of a generator. The worker process that receives it generates the record."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    index: int
    seed: int
    level: int


class SyntheticInput(Input):
    """The records of a generator function, which cycle through the configured levels."""

    format = "synthetic"
    NOMINAL_RECORD_BYTES = 4096  # determines the number of records in a worker's batch

    def __init__(self, name: str, config: GeneratorConfig) -> None:
        self.name, self.config = f"synthetic:{name}", config
        self.function = resolve_function(f"data.sources.{name}._target_", config.function)
        self.size = config.count * self.NOMINAL_RECORD_BYTES
        self._digest = compute_code_digest(
            self.function, config.count, config.levels, config.seed, config.arguments
        )

    def compute_content_digest(self, cache_directory: Path) -> str:
        return self._digest

    def read_items(self, columns: dict[str, str]) -> Iterator[ReaderItem]:
        config = self.config
        for index in range(config.count):
            level = config.levels[index % len(config.levels)]
            call = GeneratorCall(self.function, config.arguments, index, config.seed, level)
            yield index + 1, call, self.NOMINAL_RECORD_BYTES


def load_records(raw: Any, transform: Callable[..., Any] | None, file: str, line: int) -> list[Any]:
    """Returns the zero or more records of one item, where `raw` is the second element of its `ReaderItem`.

    An exception in the user's generator or transform is re-raised as a `UserError` with `file` and `line`.
    """
    if isinstance(raw, BadRecordError):
        raise raw
    record = parse_json(raw) if isinstance(raw, bytes) else raw
    if transform is None and not isinstance(raw, GeneratorCall):
        return [record]
    function_label = "the generator"
    try:
        if isinstance(raw, GeneratorCall):
            record = _normalize_record(raw.function(raw.index, raw.seed, raw.level, **raw.arguments))
        function_label = "data.transform"
        records = _normalize_transform_result(transform(record)) if transform else [record]
    except Exception as error:
        raise UserError(f"{file}:{line}: {function_label} raised {error!r}.") from error
    if isinstance(raw, GeneratorCall):
        return [{**item, "level": raw.level} if isinstance(item, Mapping) else item for item in records]
    return records


def _normalize_transform_result(result: Any) -> list[Any]:
    """Returns a list of records, given None, one record, or an iterable of records."""
    items = [] if result is None else [result] if isinstance(result, Mapping | str) else result
    return [_normalize_record(item) for item in items]


def _normalize_record(item: Any) -> Any:
    """Returns a string as a text record, and a mapping with NumPy and torch values as built-in types."""
    if isinstance(item, Mapping):
        return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in item.items()}
    return {"text": item} if isinstance(item, str) else item
