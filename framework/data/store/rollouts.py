"""Encodes roll-outs for scoring exactly as in training, from a file or from memory."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from framework.data.ingest.discovery import discover_sources
from framework.data.ingest.readers import REPEATED_HEADER_REASON, TITLE_REASON
from framework.data.ingest.records import RecordParser
from framework.data.ingest.settings import IngestSettings
from framework.data.store.cache import ShardCache
from framework.data.store.encoding import (
    TOO_LONG_REASON,
    TRUNCATED_REASON,
    Encoder,
    ParsingConfig,
    RecordBatch,
)
from framework.data.store.rows import compute_group_order, slice_row_tokens
from framework.data.store.shards import BAD_RECORD_REASON, Shard, check_bad_records, read_rows
from framework.data.store.tables import map_array
from framework.data.store.tokenizer import Codec
from framework.errors import UserError, check_choice, format_suggestion

_PARSING_SETTINGS = ("columns", "group_by", "transform")
_OVERRIDABLE_SETTINGS = (*_PARSING_SETTINGS, "max_length", "overlong", "max_bad_records")


@dataclass
class Rollouts:
    """The roll-outs of one prompt, in input order."""

    file: str
    lines: list[int]  # of each roll-out; all equal if one record holds them
    encoded_tokens: list[np.ndarray]


def read_rollouts(
    path: str | Path, settings: IngestSettings, tokenizer: Any, overrides: Mapping[str, Any] | None = None
) -> Iterator[Rollouts]:
    """Yields the roll-outs of each prompt in `path`, in order of first appearance.

    `path` is read like the sources in the training `settings`, except for `overrides`. No roll-out is
    skipped unless `overrides` allows bad records.
    """
    settings = _create_scoring_settings(path, settings, overrides or {})
    # The tokens go through a file, because the rows of one prompt may be anywhere in the input.
    with TemporaryDirectory(prefix="trimtab-") as temporary_directory:
        cache = ShardCache(settings, tokenizer, Path(temporary_directory), reward_mode="ignored")
        (source,) = discover_sources(settings.get_training_entries())
        shards = sorted(cache.locate_shards(source, for_training=False), key=lambda shard: shard.input.name)
        cache.build_shards(shards)
        exclusions = [entry | {"file": shard.input.name} for shard in shards for entry in shard.exclusions]
        check_bad_records(exclusions, settings.max_bad_records)
        for shard in shards:
            _report_exclusions(shard)
        for shard in shards:
            yield from _read_shard_rollouts(shard, cache.codec.token_dtype)


def _create_scoring_settings(
    path: str | Path, settings: IngestSettings, overrides: Mapping[str, Any]
) -> IngestSettings:
    """Returns settings with `path` as the only source, parsed like the training sources if they agree."""
    for key in overrides:
        if key not in _OVERRIDABLE_SETTINGS:
            raise UserError(
                f"`score` does not take data.{key}; its data settings are {', '.join(_OVERRIDABLE_SETTINGS)}."
                + format_suggestion(key, _OVERRIDABLE_SETTINGS, "data.")
            )
    check_choice("data.overlong", overrides.get("overlong", "error"), ("error", "truncate"))
    options_by_source = [
        {key: getattr(entry, key) for key in _PARSING_SETTINGS if key not in overrides}
        for entry in settings.get_training_entries()
        if not entry.generator
    ]
    all_equal = options_by_source and all(options == options_by_source[0] for options in options_by_source)
    scoring_values: dict[str, Any] = {
        "sources": {"path": path, **(options_by_source[0] if all_equal else {})},
        "validation": 0,
        "decontaminate": None,
        "keep_columns": (),
        "max_bad_records": 0,
        "fast_tokenizer": False,
        "overlong": "truncate" if settings.overlong == "truncate" else "error",
    }
    return replace(settings, **scoring_values | dict(overrides))


def _report_exclusions(shard: Shard) -> None:
    """Logs truncated and bad records, and raises UserError if any other roll-out was excluded."""
    for exclusion in shard.exclusions:
        location, reason = f"{shard.input.name}:{exclusion['lines'][0]}", exclusion["reason"]
        if reason in (TRUNCATED_REASON, BAD_RECORD_REASON):
            logging.getLogger(__name__).warning(f"{location}: {reason} (records: {exclusion['records']})")
        elif reason not in (TITLE_REASON, REPEATED_HEADER_REASON):
            raise UserError(f"{location}: a roll-out cannot be scored: {reason}. Correct or remove it.")
    if not shard.summary["rows"]:
        raise UserError(f"{shard.input.name} is empty. Give a file of roll-outs.")


def _read_shard_rollouts(shard: Shard, token_dtype: str) -> Iterator[Rollouts]:
    rows = np.concatenate([rows for rows, _ in read_rows([shard])])
    tokens = map_array(shard.tokens_path, token_dtype)
    group_ids = np.where(rows["group"] == 0, np.arange(len(rows), dtype=np.uint64), rows["group"])
    order, group_sizes = compute_group_order(group_ids)
    for end, size in zip(np.cumsum(group_sizes), group_sizes, strict=True):
        members = rows[order[end - size : end]]
        yield Rollouts(
            shard.input.name, members["line"].tolist(), slice_row_tokens(members, lambda _: tokens)
        )


class RolloutEncoder:
    """Encodes roll-outs that are in memory, without a cache."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        codec = Codec(tokenizer, allow_fast=False)
        self._encoder = Encoder(codec, tokenizer.chat_template, max_length, overlong="drop")
        parser = RecordParser({}, (), (), "ignored", codec.vocabulary_size, False)
        self._encoder.parsing_configs[""] = ParsingConfig(parser)

    def __call__(self, prompt: Any, completions: Sequence[Any]) -> list[np.ndarray]:
        """Returns the encoded tokens of `prompt` with each completion. An invalid one raises UserError."""
        if isinstance(completions, str):
            raise UserError("The completions are one string. Give a list, with one for each roll-out.")
        # One record per completion, so that the line of an error is its index in `completions`.
        records = [{"prompt": prompt, "completions": [completion]} for completion in completions]
        items = [(index, record, 0) for index, record in enumerate(records)]
        batch = self._encoder.encode_batch(
            RecordBatch(file="", content_digest="", parsing_key="", items=items)
        )
        if errors := batch.bad_records + [
            (lines[0], reason) for reason, lines in batch.excluded_lines.items()
        ]:
            index, cause = errors[0]
            if cause == TOO_LONG_REASON:
                cause = f"it is longer than the model's context of {self._encoder.max_length} tokens"
            raise UserError(f"completions[{index}] cannot be scored: {cause}.")
        return slice_row_tokens(batch.rows, lambda _: batch.encoded_tokens)
