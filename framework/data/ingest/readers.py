"""Streams the records of each file format as `ReaderItem` tuples, in bounded memory.

`read_file` selects the reader. The readers follow in this order: JSON and JSON Lines, Parquet and Arrow,
plain text, CSV and TSV. A new format needs a reader here and an extension in `listing.FORMATS_BY_EXTENSION`.
"""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import orjson
import pyarrow as pa

from framework.data.ingest.fields import BadRecordError, UnusableDataError, assign_roles

MAX_RECORD_BYTES = 64 << 20
TEXT_PART_CHARACTERS = 200_000
# Added to each part of a long text file. The value is (starts the file, ends the file).
DOCUMENT_BOUNDARIES_FIELD = "\0part"

# Exclusion reasons. They are stored in run.json and summary.json.
TITLE_REASON = "title above the header"
REPEATED_HEADER_REASON = "repeated header"

# (line, record, size in bytes). The record is a dict; the bytes of a JSON line, which the worker processes
# parse; a `BadRecordError`; or a `SkippedItem`.
ReaderItem = tuple[int, Any, int]
# Returns a new decompressed stream, positioned at the start of the file.
FileOpener = Callable[[], IO[bytes]]

_HEADER_SEARCH_LINES = 10
_TABLE_BATCH_ROWS = 256
_WHITESPACE_PATTERN = re.compile(r"\s*")
_LINE_END_PATTERN = re.compile(r"(?<=\S)\n")
_NESTED_TYPE_PATTERN = re.compile(r"struct<|arrow\.json")
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_NESTING_LIMIT_MESSAGE = "the record is nested too deeply (the limit is about 1,000 levels). Flatten it"


@dataclass
class SkippedItem:
    """A line that is not a record, and is reported as excluded."""

    reason: str


class MalformedFileError(Exception):
    """The file cannot be read from `line` onward. The handler adds the file name."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.line, self.message = line, message


def read_file(open_file: FileOpener, format: str, columns: dict[str, str]) -> Iterator[ReaderItem]:
    """Returns an iterator over the file's items. `columns` is used to recognise a CSV or TSV header."""
    if format in ("csv", "tsv"):
        return _read_delimited(open_file, "," if format == "csv" else "\t", columns)
    readers = {
        "jsonl": _read_jsonl,
        "json": _read_json,
        "parquet": _read_parquet,
        "arrow": _read_arrow,
        "text": _read_text,
    }
    return readers[format](open_file)


def _open_text(open_file: FileOpener) -> IO[str]:
    """Opens the file as UTF-8 text, without its BOM and with universal newlines."""
    return io.TextIOWrapper(open_file(), encoding="utf-8-sig")


def _make_size_limit_error(line: int) -> MalformedFileError:
    return MalformedFileError(
        line, f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB. Split it"
    )


# JSON and JSON Lines


def parse_json(line: bytes) -> Any:
    """Returns the value of one JSON text. Raises `BadRecordError` if it is invalid."""
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass  # Only `json` accepts the NaN that Python writes, and its error messages are clearer.
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadRecordError("the line is not UTF-8. Save the file as UTF-8") from None
    except RecursionError:
        raise BadRecordError(_NESTING_LIMIT_MESSAGE) from None
    except ValueError as error:
        cause = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecordError(f"invalid JSON ({cause}). Write one JSON object on each line") from None


def _read_jsonl(open_file: FileOpener) -> Iterator[ReaderItem]:
    """Yields each non-blank line, unparsed."""
    with open_file() as stream:
        for line_number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 1), b""), 1):
            if len(line) > MAX_RECORD_BYTES:
                raise _make_size_limit_error(line_number)
            if line[0] == ord("{") or line.removeprefix(codecs.BOM_UTF8).strip():
                yield line_number, line, len(line)


def _read_json(open_file: FileOpener) -> Iterator[ReaderItem]:
    """Yields the records of JSON Lines, of a JSON array, or of concatenated multi-line objects."""
    with _open_text(open_file) as text:
        lines = iter(lambda: text.readline(1 << 20), "")
        first_line = next((line.strip() for line in lines if line.strip()), "")
    if first_line.startswith("{") and (first_line.endswith("}") or len(first_line) > 1 << 19):
        yield from _read_jsonl(open_file)
    else:
        with _open_text(open_file) as text:
            yield from _JsonStreamReader(text)


class _JsonStreamReader:
    """Iterates over the elements of a top-level array, or else the top-level values, numbered from 1.

    It uses the `json` decoder so that values parse as in JSON Lines. ijson's C parser rejects NaN and
    Infinity, replaces an unpaired surrogate with "?" without an error, and reports no line numbers.
    """

    def __init__(self, text: IO[str]) -> None:
        self.text = text
        self.decoder = json.JSONDecoder()
        self.buffer = ""
        self.position = 0  # of the next unread character in `buffer`
        self.row = 1  # the number of the next value
        self.lines_before_buffer = 0

    def __iter__(self) -> Iterator[ReaderItem]:
        if not self._consume_character("["):
            while self._peek_character():
                yield self._read_value()
            return
        while not self._consume_character("]"):
            if not self._peek_character():
                raise MalformedFileError(self.row, "the JSON array is never closed. Is the file truncated?")
            if self.row > 1 and not self._consume_character(","):
                raise MalformedFileError(self.row, "invalid JSON: a comma is missing before this row. Add it")
            yield self._read_value()
        if self._peek_character():
            raise MalformedFileError(
                self.row, "text follows the JSON array. Keep one array, or use JSON Lines"
            )

    def _fill_buffer(self) -> bool:
        """Drops the consumed text and appends more. Returns False at the end of the file."""
        unread_length = len(self.buffer) - self.position
        if unread_length > MAX_RECORD_BYTES:
            raise _make_size_limit_error(self.row)
        # Doubling the buffer keeps the repeated attempts to decode a large value linear in its size.
        if chunk := self.text.read(max(1 << 20, min(unread_length, MAX_RECORD_BYTES + 1 - unread_length))):
            self.lines_before_buffer += self.buffer.count("\n", 0, self.position)
            self.buffer, self.position = self.buffer[self.position :] + chunk, 0
        return bool(chunk)

    def _peek_character(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the file."""
        while True:
            self.position = _WHITESPACE_PATTERN.match(self.buffer, self.position).end()  # type: ignore[union-attr]
            if self.position < len(self.buffer) or not self._fill_buffer():
                return self.buffer[self.position : self.position + 1]

    def _consume_character(self, expected: str) -> bool:
        """Advances past the next character if it is `expected`, and returns whether it was."""
        is_match = self._peek_character() == expected
        self.position += is_match
        return is_match

    def _read_value(self) -> ReaderItem:
        self._peek_character()
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.position)
                break
            except RecursionError:
                raise MalformedFileError(self.row, _NESTING_LIMIT_MESSAGE) from None
            except json.JSONDecodeError as error:
                may_be_incomplete = error.pos > len(self.buffer) - 16 or error.msg.startswith("Unterminated")
                if not (may_be_incomplete and self._fill_buffer()):
                    location = f"line {self.lines_before_buffer + error.lineno} of the file"
                    raise MalformedFileError(
                        self.row, f"invalid JSON ({error.msg}, {location}). Correct it"
                    ) from None
        size, self.position, self.row = end - self.position, end, self.row + 1
        return self.row - 1, value, size


# Parquet and Arrow


def _read_parquet(open_file: FileOpener) -> Iterator[ReaderItem]:
    import pyarrow.parquet as pq

    with open_file() as stream:
        # Without these two options, an entire row group is held in memory.
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        yield from read_table_rows(file.iter_batches(batch_size=_TABLE_BATCH_ROWS, use_threads=False))


def _read_arrow(open_file: FileOpener) -> Iterator[ReaderItem]:
    """Yields the rows of Arrow's IPC file format or IPC stream format."""
    with open_file() as stream:
        is_file_format = stream.read(6) == b"ARROW1"
    with open_file() as stream:
        if is_file_format:
            file = pa.ipc.open_file(stream)
            yield from read_table_rows(map(file.get_batch, range(file.num_record_batches)))
        else:
            yield from read_table_rows(pa.ipc.open_stream(stream))


def read_table_rows(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[ReaderItem]:
    """Yields the rows of Arrow batches as dicts, numbered from 1."""
    row = 0
    for batch in batches:
        nested_fields = [
            (field.name, field.type) for field in batch.schema if _NESTED_TYPE_PATTERN.search(str(field.type))
        ]
        for start in range(0, batch.num_rows, _TABLE_BATCH_ROWS):
            chunk = batch.slice(start, _TABLE_BATCH_ROWS)
            mean_row_bytes = chunk.nbytes // chunk.num_rows
            for record in chunk.to_pylist():
                row += 1
                nested_values = {
                    name: _restore_nested_value(record[name], data_type) for name, data_type in nested_fields
                }
                yield row, record | nested_values, mean_row_bytes


def _restore_nested_value(value: Any, data_type: pa.DataType) -> Any:
    """Returns `value` as it was before conversion to Arrow: null struct fields dropped, and JSON parsed.

    A struct has nulls for the keys of other rows, which a chat template would print as a tool's arguments.
    `datasets` stores values of mixed type as JSON text.
    """
    if value is None:
        return None
    if isinstance(data_type, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(data_type):
        non_null_fields = (field for field in data_type if value[field.name] is not None)
        return {field.name: _restore_nested_value(value[field.name], field.type) for field in non_null_fields}
    if isinstance(data_type, _LIST_TYPES):
        return [_restore_nested_value(item, data_type.value_type) for item in value]
    return value


# Plain text


def _read_text(open_file: FileOpener) -> Iterator[ReaderItem]:
    """Yields the file as one document. A long file is yielded in parts."""
    with _open_text(open_file) as text:
        line, buffer, starts_file = 1, "", True
        while True:
            buffer += text.read(2 * TEXT_PART_CHARACTERS - len(buffer))
            ends_file = len(buffer) < 2 * TEXT_PART_CHARACTERS
            split_index = len(buffer) if ends_file else _find_split_index(buffer)
            part, buffer = buffer[:split_index], buffer[split_index:]
            if "\0" in part:
                raise MalformedFileError(
                    line, "the file has NUL bytes, so it is not UTF-8 text. Save it as UTF-8"
                )
            record: dict[str, Any] = {"text": part}
            if not (starts_file and ends_file):
                record[DOCUMENT_BOUNDARIES_FIELD] = starts_file, ends_file
            yield line + (not starts_file and part.startswith("\n")), record, len(part)
            if ends_file:
                return
            line, starts_file = line + part.count("\n"), False


def _find_split_index(buffer: str) -> int:
    """Returns where the next part ends: at a line end or else a space if possible, so no word is split."""
    if line_end := _LINE_END_PATTERN.search(buffer, TEXT_PART_CHARACTERS, 3 * TEXT_PART_CHARACTERS // 2):
        return line_end.start()
    return max(buffer.rfind(" ", 0, TEXT_PART_CHARACTERS), 0) or TEXT_PART_CHARACTERS


# CSV and TSV


class _HeaderCandidate(NamedTuple):
    line_index: int
    delimiter: str
    names: tuple[str, ...]


def _read_delimited(
    open_file: FileOpener, default_delimiter: str, columns: dict[str, str]
) -> Iterator[ReaderItem]:
    """Yields a `SkippedItem` for each title line above the header, and then the non-blank rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    with _open_text(open_file) as text:
        lines = _iterate_lines(text)
        first_lines = list(islice(lines, _HEADER_SEARCH_LINES))
        if not "".join(first_lines).strip():
            return
        header_index, delimiter, _ = _find_header(first_lines, default_delimiter, columns)
        for line, title in enumerate(first_lines[:header_index], 1):
            if title.strip(delimiter + " \n"):
                yield line, SkippedItem(TITLE_REASON), 0
        rows = csv.reader(
            chain(first_lines[header_index:], lines),
            delimiter=delimiter,
            strict=True,
            skipinitialspace=_has_space_after_delimiter(first_lines[header_index], delimiter),
        )
        line = header_index + 1
        try:
            header = [name.strip() for name in next(rows)]
            if duplicates := [name for name in header if name and header.count(name) > 1]:
                raise MalformedFileError(line, f"the header has {duplicates[0]!r} twice. Rename one of them")
            line = header_index + rows.line_num + 1
            for row in rows:
                if any(value.strip() for value in row):
                    yield line, _parse_row(header, row, delimiter), sum(map(len, row))
                line = header_index + rows.line_num + 1
        except csv.Error as error:
            hint = "Put the cell in quotes, and double the quotes inside it"
            raise MalformedFileError(line, f"invalid CSV ({error}). {hint}") from None


def _iterate_lines(text: IO[str]) -> Iterator[str]:
    """Yields each line, and raises `MalformedFileError` at one longer than `MAX_RECORD_BYTES`."""
    for line_number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise _make_size_limit_error(line_number)
        yield line


def _parse_row(
    header: list[str], row: list[str], delimiter: str
) -> dict[str, str] | BadRecordError | SkippedItem:
    if [value.strip().lstrip("\ufeff") for value in row] == header:
        return SkippedItem(REPEATED_HEADER_REASON)
    min_length = max((position for position, name in enumerate(header, 1) if name), default=0)
    if len(row) < min_length or any(row[len(header) :]):
        return BadRecordError(
            f"the row has {len(row)} cells and the header has {len(header)}. "
            f"Complete or remove the row, and quote cells that hold {delimiter!r} or a line break"
        )
    return dict(zip(header, row, strict=False))


def _find_header(lines: list[str], default_delimiter: str, columns: dict[str, str]) -> _HeaderCandidate:
    """Returns the first line whose names match a record form, with the delimiter that gives most names."""
    candidates = [
        _HeaderCandidate(
            index, delimiter, tuple(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        )
        for index, line in enumerate(lines)
        if line.strip()
        for delimiter in dict.fromkeys(default_delimiter + ",\t;|")
    ]
    # A data row may contain the value `text`. Unlike a header under a title, it has the same shape as an
    # earlier line.
    earlier_shapes, matches = set(), []
    for candidate in candidates:
        index, delimiter, names = candidate
        name_count = sum(bool(name.strip()) for name in names)
        shape = delimiter, name_count, _has_space_after_delimiter(lines[index], delimiter)
        if (name_count == 1 or shape not in earlier_shapes) and _matches_record_form(names, columns):
            matches.append(candidate)
        earlier_shapes.add(shape)
    # If no line matches, as when a transform reads the fields, the header is the first line.
    candidates = matches or candidates
    on_first_line = [item for item in candidates if item.line_index == candidates[0].line_index]
    return max(on_first_line, key=lambda candidate: len(candidate.names))


def _has_space_after_delimiter(line: str, delimiter: str) -> bool:
    """Returns whether a space follows a delimiter outside quotes."""
    return delimiter + " " in "".join(line.split('"')[::2])


def _matches_record_form(names: tuple[str, ...], columns: dict[str, str]) -> bool:
    """Returns whether fields with these names fit at least one record form."""
    try:
        assign_roles(names, columns)
    except BadRecordError as error:
        return isinstance(error, UnusableDataError)
    return True
