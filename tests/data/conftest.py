"""Fixtures for the data tests: a harness that ingests files, and tokenizers."""

import json
from itertools import groupby
from pathlib import Path

import pytest

from framework.data.ingest.settings import IngestSettings
from framework.data.store.prepare import prepare_sources
from framework.data.store.tokenizer import load_tokenizer
from framework.errors import UserError


class IngestHarness:
    """Writes data files, prepares them, and reads the stored sequences back as token ids or text."""

    def __init__(self, directory, tokenizer):
        self.directory, self.tokenizer = directory, tokenizer

    def write_file(self, name, content):
        """Writes bytes, text, or records as JSON Lines to `name`, and returns the path."""
        if not isinstance(content, str | bytes):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def write_texts(self, name, texts):
        return self.write_file(name, [{"text": text} for text in texts])

    def create_settings(self, sources, **settings):
        return IngestSettings(sources, **{"validation": 0, "cache_dir": self.directory / "cache"} | settings)

    def prepare_sources(self, sources, **settings):
        return prepare_sources(self.create_settings(sources, **settings), self.tokenizer)

    def prepare_source(self, sources, **settings):
        """Prepares and returns exactly one source. A list of dicts is first written to records.jsonl."""
        if isinstance(sources, list) and isinstance(sources[0], dict):
            sources = self.write_file("records.jsonl", sources)
        (source,) = self.prepare_sources(sources, **settings)
        return source

    def prepare_token_ids(self, sources, **settings):
        """Prepares one source, and returns the token ids of its training sequences."""
        return self.read_token_ids(self.prepare_source(sources, **settings))

    def prepare_texts(self, sources, **settings):
        """Prepares one source, and returns its training sequences as text."""
        return self.decode_sequences(self.prepare_source(sources, **settings))

    def prepare_marked_texts(self, sources, **settings):
        """Prepares one source, and returns its training sequences as text with target marks."""
        return self.decode_with_target_marks(self.prepare_source(sources, **settings))

    @staticmethod
    def read_encoded_tokens(source, split="train"):
        rows = getattr(source, split).sequences
        return [source.map_encoded_tokens(row["shard"])[row["offset"] :][: row["length"]] for row in rows]

    def read_token_ids(self, source, split="train"):
        return [(encoded_tokens >> 1).tolist() for encoded_tokens in self.read_encoded_tokens(source, split)]

    def decode_sequences(self, source, split="train"):
        return [
            self.tokenizer.decode(ids, skip_special_tokens=True) for ids in self.read_token_ids(source, split)
        ]

    def decode_with_target_marks(self, source):
        """Returns each training sequence as text, with runs of targets in «» and the end token as ∎."""
        sequences = []
        for encoded_tokens in self.read_encoded_tokens(source):
            parts = []
            for is_target, run in groupby(encoded_tokens.tolist(), key=lambda token: token & 1):
                text = self.tokenizer.decode([token >> 1 for token in run])
                parts.append(f"«{text}»" if is_target else text)
            sequences.append("".join(parts).replace("<|endoftext|>", "∎"))
        return sequences

    @staticmethod
    def count_exclusions(source):
        """Returns the excluded record count by (reason, file name). It is None for an entire file."""
        return {(item["reason"], Path(item["file"]).name): item["records"] for item in source.excluded}


@pytest.fixture(scope="session")
def byte_tokenizer():
    return load_tokenizer("bytes")


@pytest.fixture
def ingest_harness(tmp_path, byte_tokenizer):
    return IngestHarness(tmp_path, byte_tokenizer)


def load_tokenizer_or_skip(name):
    try:
        return load_tokenizer(name)
    except UserError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.fixture(scope="session")
def smollm_tokenizer():
    return load_tokenizer_or_skip("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return load_tokenizer_or_skip("openai-community/gpt2")


@pytest.fixture(scope="session")
def sentencepiece_tokenizer():
    """Returns a tokenizer that, like Llama 2's, adds BOS and a space before every text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokens = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), "▁a"]
    backend = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, [("▁", "a")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return load_tokenizer(
        PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    )
