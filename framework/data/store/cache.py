"""Maps each input to its shard in the cache, by a key that covers everything that affects its encoding.

The settings end here: the stages below receive an `Encoder` and a `ParsingConfig` per input.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from framework.data.ingest.discovery import DiscoveredSource, discover_sources
from framework.data.ingest.entries import SourceEntry
from framework.data.ingest.inputs import Input
from framework.data.ingest.listing import get_compression
from framework.data.ingest.records import RecordParser
from framework.data.ingest.settings import IngestSettings
from framework.data.ingest.user_code import compute_code_digest, resolve_function
from framework.data.store.decontamination import BenchmarkNgrams
from framework.data.store.encoding import Encoder, ParsingConfig
from framework.data.store.shards import Shard, build_missing_shards
from framework.data.store.tokenizer import Codec, FastTokenizerMismatchError, choose_template
from framework.errors import UserError
from framework.files import compute_digest

# Increment this when the cache's files change in form or in their hashes. They are rebuilt, and stored
# runs resume as long as their records stay the same.
LAYOUT_VERSION = 2
# Increment this when the same input and settings would give other sequences. It is part of a run's
# fingerprint, so stored runs then need a migration.
ENCODING_VERSION = 3


class ShardCache:
    """Locates and builds the shards in `directory`, for one tokenizer and one set of settings.

    `reward_mode` is passed to `RecordParser` as `rewards`.
    """

    def __init__(self, settings: IngestSettings, tokenizer: Any, directory: Path, reward_mode: str) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token. Set its `eos_token` to one of its tokens.")
        self.settings, self.directory, self.reward_mode = settings, directory, reward_mode
        self.codec = Codec(tokenizer, settings.fast_tokenizer)
        self._mismatch_marker = directory / "reference-only" / self.codec.fingerprint
        self.codec.is_fast = self.codec.is_fast and not self._mismatch_marker.exists()
        template = choose_template(tokenizer, settings.chat_template)
        self._encoder = Encoder(self.codec, template, settings.max_length, settings.overlong_rule)
        self._benchmark_inputs = [
            benchmark
            for source in discover_sources(settings.get_benchmark_entries())
            for benchmark in source.inputs
        ]
        digests = sorted(benchmark.compute_content_digest(directory) for benchmark in self._benchmark_inputs)
        self.benchmark_key = compute_digest(digests, settings.decontaminate_words) if digests else None
        self._common_key = compute_digest(
            ENCODING_VERSION,
            template,
            self.codec.named_tokens,
            settings.max_length,
            settings.overlong_rule,
            reward_mode,
        )
        self._transforms: dict[str | int, tuple[Callable[..., Any] | None, str]] = {}

    def compute_encoding_key(self, entry: SourceEntry) -> str:
        """Returns a hash of the settings that determine the sequences of a source's records."""
        _, transform_digest = self._resolve_transform(entry)
        return compute_digest(self._common_key, entry.columns, entry.group_by, transform_digest)

    def locate_shards(self, source: DiscoveredSource, for_training: bool) -> list[Shard]:
        """Returns a shard per input, ordered by content, so that moving or renaming files changes nothing."""
        encoding_key = self.compute_encoding_key(source.entry)
        shards = [
            self._locate_shard(source_input, source.entry, encoding_key, for_training)
            for source_input in source.inputs
        ]
        return sorted(shards, key=lambda shard: (shard.content_digest, shard.input.format))

    def build_shards(self, shards: list[Shard]) -> None:
        """Builds those of `shards` that are missing.

        After FastTokenizerMismatchError, a new ShardCache on this directory uses the reference tokenizer.
        """
        settings = self.settings
        if self._benchmark_inputs and not all(shard.is_built() for shard in shards):
            ngrams = BenchmarkNgrams(self._benchmark_inputs, settings.decontaminate_words)
            self._encoder.benchmark_ngrams = ngrams
        try:
            build_missing_shards(shards, self._encoder, settings.workers, settings.max_bad_records)
        except FastTokenizerMismatchError:
            self._mismatch_marker.parent.mkdir(exist_ok=True)
            self._mismatch_marker.touch()
            raise

    def _locate_shard(
        self, source_input: Input, entry: SourceEntry, encoding_key: str, for_training: bool
    ) -> Shard:
        """Returns the shard of one input, and registers its ParsingConfig with the encoder."""
        keep_columns = tuple(sorted({*self.settings.keep_columns, *(["level"] if entry.generator else [])}))
        benchmark_key = self.benchmark_key if for_training else None
        is_delimited = source_input.format in ("csv", "tsv")
        drop_evaluation = for_training and not entry.keep_evaluation_names
        parsing_key = compute_digest(encoding_key, keep_columns, benchmark_key, is_delimited, drop_evaluation)
        if parsing_key not in self._encoder.parsing_configs:
            parser = RecordParser(
                entry.columns,
                entry.group_by,
                keep_columns,
                self.reward_mode,
                self.codec.vocabulary_size,
                is_delimited,
            )
            transform, _ = self._resolve_transform(entry)
            self._encoder.parsing_configs[parsing_key] = ParsingConfig(
                parser, transform, decontaminate=benchmark_key is not None, drop_evaluation=drop_evaluation
            )
        content_digest = source_input.compute_content_digest(self.directory)
        shard_key = compute_digest(
            LAYOUT_VERSION,
            content_digest,
            source_input.format,
            get_compression(source_input.name),
            parsing_key,
            self.codec.fingerprint,
            self.codec.is_fast,
        )
        return Shard(source_input, content_digest, parsing_key, self.directory / "shards" / shard_key)

    def _resolve_transform(self, entry: SourceEntry) -> tuple[Callable[..., Any] | None, str]:
        """Returns the entry's transform, and its digest from before any call could change its state."""
        key = entry.transform if isinstance(entry.transform, str) else id(entry.transform)
        if key not in self._transforms:
            function = (
                None if entry.transform is None else resolve_function("data.transform", entry.transform)
            )
            self._transforms[key] = function, compute_code_digest(function)
        return self._transforms[key]
