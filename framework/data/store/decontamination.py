"""Detects text that has a word n-gram in common with a benchmark."""

import re
import unicodedata
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from framework.data.ingest.chat import iterate_strings
from framework.data.ingest.fields import BadRecordError
from framework.data.ingest.inputs import Input
from framework.data.ingest.readers import parse_json
from framework.data.store.rows import is_in_sorted
from framework.errors import UserError

# A benchmark text with at least this many words, but fewer than `ngram_size`, matches only in its entirety.
MIN_MATCH_WORDS = 8

# Thai, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED_RANGES = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(rf"[{_UNSPACED_RANGES}]|[^\W_{_UNSPACED_RANGES}]+")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class BenchmarkNgrams:
    """The hashed word n-grams of every string in the benchmark files."""

    def __init__(self, inputs: list[Input], ngram_size: int) -> None:
        min_words = min(ngram_size, MIN_MATCH_WORDS)
        arrays_by_size: dict[int, list[np.ndarray]] = {}
        for text in _read_strings(inputs):
            word_hashes = _hash_words(text)
            if len(word_hashes) >= min_words:
                size = min(ngram_size, len(word_hashes))
                arrays_by_size.setdefault(size, []).append(dict(_hash_ngrams(word_hashes, size))[size])
        if not arrays_by_size:
            raise UserError(
                f"data.decontaminate has no text of {min_words} words or more. "
                "Check the files, or lower data.decontaminate_words."
            )
        self.hashes_by_size = {
            size: np.unique(np.concatenate(arrays)) for size, arrays in arrays_by_size.items()
        }

    def has_overlap(self, texts: list[str]) -> bool:
        """Returns whether the concatenated `texts` contain any of the n-grams."""
        return any(
            size in self.hashes_by_size and is_in_sorted(hashes, self.hashes_by_size[size]).any()
            for size, hashes in _hash_ngrams(_hash_words("\n".join(texts)), max(self.hashes_by_size))
        )


def _read_strings(inputs: list[Input]) -> Iterator[str]:
    for benchmark in inputs:
        for line, record, _ in benchmark.read_items({}):
            try:
                if isinstance(record, BadRecordError):
                    raise record
                yield from iterate_strings(parse_json(record) if isinstance(record, bytes) else record)
            except BadRecordError as error:
                raise UserError(f"{benchmark.name}:{line}: {error}.") from None


def _hash_words(text: str) -> np.ndarray:
    words = _WORD_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold())
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, words)), np.uint64, len(words))


def _hash_ngrams(word_hashes: np.ndarray, max_size: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each size from 2 to `max_size`, with the hash of every n-gram of that size."""
    hashes = word_hashes
    for size in range(2, min(max_size, len(word_hashes)) + 1):
        hashes = hashes[:-1] * _HASH_MULTIPLIER + word_hashes[size - 1 :]
        yield size, hashes
