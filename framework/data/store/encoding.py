"""Encodes a batch of raw records as tokens and rows. Worker processes run this stage.

`Encoder.encode_batch` parses the records into examples, tokenizes each distinct text once, assembles each
sequence, fits it to `data.max_length`, and builds the row table. Every excluded record is counted under one
of the reasons below.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from framework.data.ingest.chat import Chat
from framework.data.ingest.contents import Completion, RecordContent, TokenSequence, extract_texts
from framework.data.ingest.fields import BadRecordError, UnusableDataError
from framework.data.ingest.inputs import load_records
from framework.data.ingest.listing import is_evaluation_name
from framework.data.ingest.readers import ReaderItem, SkippedItem
from framework.data.ingest.records import Example, RecordParser
from framework.data.store.chat_template import ChatEncoder
from framework.data.store.decontamination import BenchmarkNgrams
from framework.data.store.rows import ROW_DTYPE, Columns
from framework.data.store.tables import UNITS_PER_RECORD
from framework.data.store.tokenizer import Codec
from framework.errors import UserError

# These values are stored in the cache and in run.json.
EMPTY_REASON = "empty"
NO_TARGET_REASON = "no token to learn from"
TRUNCATED_REASON = "truncated to data.max_length"
TOO_LONG_REASON = "longer than data.max_length"
TRUNCATED_BEFORE_TARGET_REASON = "no target within data.max_length"
CONTAMINATED_REASON = "overlaps a benchmark"
EVALUATION_SPLIT_REASON = "its split field names evaluation data"
DROPPED_BY_TRANSFORM_REASON = "dropped by the transform"

OVERLONG_HINT = "Raise data.max_length, or set data.overlong to drop or truncate"

# orjson raises TypeError for what it cannot write: deep nesting, invalid Unicode, objects that are not JSON.
_RECORD_ERRORS = (BadRecordError, UnicodeEncodeError, RecursionError, TypeError)

_TextLookup = Callable[[str, bool], bytes]  # from a text, and whether it is a target, to its encoded tokens
# An example after its line, and its index among the examples that a transform made from that line.
_LocatedExample = tuple[int, int, Example]


@dataclass
class ParsingConfig:
    """How the raw records of an input become examples."""

    parser: RecordParser
    transform: Callable[..., Any] | None = None
    decontaminate: bool = False
    drop_evaluation: bool = False


@dataclass
class RecordBatch:
    """Consecutive raw records of one input."""

    file: str
    content_digest: str
    parsing_key: str  # a key of Encoder.parsing_configs, which each worker receives only once
    items: list[ReaderItem]


@dataclass
class EncodedBatch:
    encoded_tokens: np.ndarray = field(default_factory=lambda: np.zeros(0))
    rows: np.ndarray = field(default_factory=lambda: np.zeros(0, ROW_DTYPE))  # offsets are within this batch
    columns: Columns = field(default_factory=dict)
    excluded_lines: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))  # by reason
    roles: set[str] = field(default_factory=set)
    reward_fields: dict[str, int] = field(default_factory=dict)  # the first line that uses each field
    bad_records: list[tuple[int, str]] = field(default_factory=list)  # line and cause


class Encoder:
    """Encodes record batches. It is pickled once for each worker."""

    def __init__(self, codec: Codec, template: str | dict[str, str], max_length: int, overlong: str) -> None:
        self.codec, self.max_length, self.overlong = codec, max_length, overlong
        self.chat_encoder = ChatEncoder(codec, template)
        self.parsing_configs: dict[str, ParsingConfig] = {}
        self.benchmark_ngrams: BenchmarkNgrams | None = None
        # Sequences are assembled as bytes, which slice and join far faster than small arrays.
        self.bytes_per_token = np.dtype(codec.token_dtype).itemsize
        self.leading_tokens = self._encode_ids(codec.leading_ids, is_target=False)
        self.leading_target_tokens = self._encode_ids(codec.leading_ids, is_target=True)
        self.eos_token = self._encode_ids([codec.eos_id], is_target=True)

    def encode_batch(self, batch: RecordBatch) -> EncodedBatch:
        """Returns the tokens and rows of a batch, with the lines that were excluded or could not be read."""
        # A batch's many short-lived objects would trigger full collections, each slow once torch is imported.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return self._encode_records(batch)
        finally:
            if was_enabled:
                gc.enable()

    def _encode_records(self, batch: RecordBatch) -> EncodedBatch:
        result = EncodedBatch()
        examples = self._parse_examples(batch, result)
        get_text_tokens = self._tokenize_texts(examples)
        pieces: list[bytes] = []
        rows: list[tuple[Any, ...]] = []
        columns: dict[str, dict[int, float]] = defaultdict(dict)
        for line, example_index, example in examples:
            try:
                sequences = [
                    self._build_sequence(content, example, get_text_tokens) for content in example.contents
                ]
                pieces_by_sequence = [
                    self._fit_to_max_length(*pair, example, result, line)
                    for pair in zip(sequences, example.contents, strict=False)
                ]
            except _RECORD_ERRORS as error:
                _add_bad_record(error, batch, line, result)
                continue
            group_id = example.problem if example.joins_group else 0
            if len(sequences) > 1 and not group_id:
                group_id = xxh3_64_intdigest(f"{batch.content_digest} {line} {example_index}".encode())
            for index, sequence_pieces in enumerate(pieces_by_sequence):
                reward = example.rewards[index] if example.rewards else math.nan
                for piece in sequence_pieces:
                    for name, values in (example.columns or {}).items():
                        columns[name][len(rows)] = values[index]
                    length = len(piece) // self.bytes_per_token
                    # In the order of ROW_DTYPE. The zeros are filled in later, for all rows at once.
                    rows.append(
                        (0, line, 0, length, 0, reward, 0, example.keys[index], example.problem, group_id)
                    )
                    pieces.append(piece)
        self._build_tables(result, pieces, rows, columns)
        return result

    def _parse_examples(self, batch: RecordBatch, result: EncodedBatch) -> list[_LocatedExample]:
        """Returns the examples to encode, and adds the excluded and bad records to `result`."""
        config, examples = self.parsing_configs[batch.parsing_key], []
        for line, raw, _ in batch.items:
            if isinstance(raw, SkippedItem):
                result.excluded_lines[raw.reason].append(line)
                continue
            try:
                records = load_records(raw, config.transform, batch.file, line)
                if config.drop_evaluation and any(map(_is_evaluation_record, records)):
                    result.excluded_lines[EVALUATION_SPLIT_REASON].append(line)
                    continue
                line_examples = [config.parser.parse_record(record) for record in records]
            except _RECORD_ERRORS as error:
                _add_bad_record(error, batch, line, result)
                continue
            if not line_examples:
                result.excluded_lines[DROPPED_BY_TRANSFORM_REASON].append(line)
            for example_index, example in enumerate(line_examples):
                result.roles.update(example.roles)
                if example.reward_field:
                    result.reward_fields.setdefault(example.reward_field, line)
                if not example.contents:
                    result.excluded_lines[EMPTY_REASON].append(line)
                elif config.decontaminate and self._is_contaminated(example):
                    result.excluded_lines[CONTAMINATED_REASON].append(line)
                else:
                    examples.append((line, example_index, example))
        return examples

    def _is_contaminated(self, example: Example) -> bool:
        assert self.benchmark_ngrams is not None
        texts = (text for content in example.contents for text in extract_texts(content, self.codec.decode))
        return self.benchmark_ngrams.has_overlap(list(dict.fromkeys(texts)))

    def _tokenize_texts(self, examples: list[_LocatedExample]) -> _TextLookup:
        """Tokenizes each distinct text once, and returns a function that looks up a text's encoded tokens."""
        text_indices: dict[str, int] = {}
        has_prompts = False
        for _, _, example in examples:
            for content in example.contents:
                if isinstance(content, str):
                    text_indices.setdefault(content, len(text_indices))
                elif isinstance(content, Completion) and not self._needs_offsets(content):
                    has_prompts = True
                    for part in (content.prompt, content.completion):
                        if isinstance(part, str):
                            text_indices.setdefault(part, len(text_indices))
        ids, bounds = self.codec.encode(list(text_indices))
        prompt_tokens = self._encode_ids(ids, is_target=False) if has_prompts else b""
        target_tokens = self._encode_ids(ids, is_target=True)
        bytes_per_token = self.bytes_per_token

        def get_text_tokens(text: str, is_target: bool) -> bytes:
            index = text_indices[text]
            tokens = target_tokens if is_target else prompt_tokens
            return tokens[bounds[index] * bytes_per_token : bounds[index + 1] * bytes_per_token]

        return get_text_tokens

    def _needs_offsets(self, content: Completion) -> bool:
        """Returns whether prompt and completion must be tokenized as one text, and split by offset."""
        return (
            not self.codec.joins_verbatim
            and isinstance(content.prompt, str)
            and isinstance(content.completion, str)
        )

    def _build_sequence(
        self, content: RecordContent, example: Example, get_text_tokens: _TextLookup
    ) -> bytes:
        """Returns the encoded tokens of one sequence, of any length."""
        if isinstance(content, str):
            return self._add_special_tokens(get_text_tokens(content, True), *example.document_boundaries)
        if isinstance(content, Chat):
            return self.chat_encoder.encode_chat(content).astype(self.codec.token_dtype).tobytes()
        if isinstance(content, TokenSequence):
            return self._encode_ids(content.ids, content.is_target)
        prompt, completion = content.prompt, content.completion
        if self._needs_offsets(content):
            text = f"{prompt}{completion}"
            tokens = self.codec.encode_spans(text, [(len(prompt), len(text))] if completion else [])
            return self._add_special_tokens(tokens.astype(self.codec.token_dtype).tobytes(), True, True)
        if isinstance(prompt, str):
            prompt_tokens = get_text_tokens(prompt, False)
        else:
            prompt_tokens = self._encode_ids(prompt, is_target=False)
        if isinstance(completion, str):
            completion_tokens = get_text_tokens(completion, True)
        else:
            completion_tokens = self._encode_ids(completion, content.is_target)
        # A part that is given as token ids gets no special tokens.
        return self._add_special_tokens(
            prompt_tokens + completion_tokens, isinstance(prompt, str), isinstance(completion, str)
        )

    def _add_special_tokens(self, tokens: bytes, add_leading: bool, add_eos: bool) -> bytes:
        """Returns `tokens` with the requested special tokens, unless it has them already."""
        if add_leading and not tokens.startswith((self.leading_tokens, self.leading_target_tokens)):
            tokens = self.leading_tokens + tokens
        return tokens + self.eos_token if add_eos and not tokens.endswith(self.eos_token) else tokens

    def _fit_to_max_length(
        self, tokens: bytes, content: RecordContent, example: Example, result: EncodedBatch, line: int
    ) -> list[bytes]:
        """Returns the pieces to store for a sequence. A document is split; `overlong` governs the rest."""
        max_bytes = self.max_length * self.bytes_per_token
        if len(tokens) <= max_bytes:
            if tokens:
                return [tokens]
            result.excluded_lines[EMPTY_REASON].append(line)
            return []
        if not example.is_rollout and (
            isinstance(content, str) or (isinstance(content, TokenSequence) and not content.is_target)
        ):
            bounds = [*range(0, len(tokens), max_bytes), len(tokens)]
            # A piece of one token would have nothing to predict.
            bounds[-2] = min(bounds[-2], len(tokens) - 2 * self.bytes_per_token)
            return [tokens[start:end] for start, end in pairwise(bounds)]
        if self.overlong == "error":
            token_count = len(tokens) // self.bytes_per_token
            raise UnusableDataError(
                f"the sequence has {token_count} tokens; data.max_length is {self.max_length}. "
                + OVERLONG_HINT
            )
        if self.overlong == "drop":
            result.excluded_lines[TOO_LONG_REASON].append(line)
            return []
        has_target = (np.frombuffer(tokens, self.codec.token_dtype)[1 : self.max_length] & 1).any()
        result.excluded_lines[TRUNCATED_REASON if has_target else TRUNCATED_BEFORE_TARGET_REASON].append(line)
        return [tokens[:max_bytes]] if has_target else []

    def _build_tables(
        self, result: EncodedBatch, pieces: list[bytes], rows: list[Any], columns: dict[str, dict[int, float]]
    ) -> None:
        """Sets the tokens, rows and columns of `result`. Rows without a target are excluded."""
        if not rows:
            return
        tokens = result.encoded_tokens = np.frombuffer(bytearray().join(pieces), self.codec.token_dtype)
        table = np.array(rows, ROW_DTYPE)
        starts = table["offset"] = np.cumsum(table["length"], dtype=np.int64) - table["length"]
        tokens[starts] -= tokens[starts] & 1  # nothing predicts a first token
        table["targets"] = np.add.reduceat(tokens & 1, starts, dtype=np.uint32)
        has_target = table["targets"] > 0
        if not has_target.all():
            result.excluded_lines[NO_TARGET_REASON] += table["line"][~has_target].tolist()
        result.rows = table[has_target]
        result.rows["records"] = _compute_record_fractions(result.rows)
        for name, values in columns.items():
            column = np.full(len(table), np.nan)
            column[list(values)] = list(values.values())
            result.columns[name] = column[has_target]

    def _encode_ids(self, ids: Any, is_target: bool | list[bool] | None) -> bytes:
        """Returns `ids` as encoded tokens. `is_target` is one flag or one per id; None means True."""
        flags = np.array(True if is_target is None else is_target, bool)
        return (np.asarray(ids, self.codec.token_dtype) << 1 | flags).tobytes()


def _add_bad_record(error: Exception, batch: RecordBatch, line: int, result: EncodedBatch) -> None:
    """Adds the record to `result.bad_records`, or raises UserError if it may not be skipped."""
    if isinstance(error, UnusableDataError):
        raise UserError(f"{batch.file}:{line}: {error}.") from None
    cause = (
        str(error)
        if isinstance(error, BadRecordError)
        else f"the record cannot be encoded ({error}). Correct it"
    )
    result.bad_records.append((line, cause.encode(errors="backslashreplace").decode()))


def _compute_record_fractions(rows: np.ndarray) -> np.ndarray:
    """Returns each row's part of UNITS_PER_RECORD. The rows of one line divide it in proportion to length."""
    _, first_rows, row_counts = np.unique(rows["line"], return_index=True, return_counts=True)
    lengths = rows["length"].astype(np.int64)
    starts = np.cumsum(lengths) - lengths
    starts -= np.repeat(starts[first_rows], row_counts)
    totals = np.repeat(np.add.reduceat(lengths, first_rows), row_counts)
    return np.maximum(
        (starts + lengths) * UNITS_PER_RECORD // totals - starts * UNITS_PER_RECORD // totals, 1
    )


def _is_evaluation_record(record: Any) -> bool:
    split = (record.get("split") or record.get("Split")) if isinstance(record, dict) else None
    return isinstance(split, str) and is_evaluation_name(split)
