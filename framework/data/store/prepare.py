"""Turns `data.sources` into the token store.

1. `ingest.entries`, `ingest.listing`, `ingest.discovery`: find each source's inputs, and those excluded.
2. `ingest.readers`, `ingest.records`, `encoding`, `shards`: each input becomes a shard, keyed by `cache`.
3. `validation_split`: choose the held-out problems, over all sources together.
4. `index`: write each source's tables of groups and sequences.
5. `tables`: memory-map the tables. With a warm cache, stages 2 to 4 are one look-up.

The prepared sources are then checked against the settings.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from framework.data.ingest.discovery import (
    EVALUATION_NAME_REASON,
    discover_sources,
    discover_training_sources,
)
from framework.data.ingest.settings import IngestSettings
from framework.data.store.cache import ShardCache
from framework.data.store.encoding import (
    EMPTY_REASON,
    EVALUATION_SPLIT_REASON,
    OVERLONG_HINT,
    TRUNCATED_BEFORE_TARGET_REASON,
    TRUNCATED_REASON,
)
from framework.data.store.index import (
    RowSelection,
    is_index_built,
    open_source,
    read_index_summary,
    resolve_excluded_lines,
    write_index,
)
from framework.data.store.shards import Shard, check_bad_records, create_entry_lock, write_entry_directory
from framework.data.store.tables import Source
from framework.data.store.tokenizer import FastTokenizerMismatchError
from framework.data.store.validation_split import ValidationSize, choose_holdouts
from framework.errors import UserError
from framework.files import compute_digest, read_json, write_cache_json


@dataclass
class _PendingSource:
    """A source whose shards are located, though perhaps not built."""

    name: str
    weight: float | None
    encoding_key: str
    training_shards: list[Shard] = field(default_factory=list)
    validation_shards: list[Shard] = field(default_factory=list)
    excluded_files: list[dict[str, Any]] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # the field that the user named for each role
    excluded_lines: dict[int, list[int]] = field(default_factory=dict)  # by index into `shards`

    @property
    def shards(self) -> list[Shard]:
        return self.training_shards + self.validation_shards

    def compute_key(self) -> str:
        shard_keys = [shard.directory.name for shard in self.shards]
        return compute_digest(shard_keys, len(self.training_shards), list(self.excluded_lines.items()))


def prepare_sources(settings: IngestSettings, tokenizer: Any) -> list[Source]:
    """Returns the sources in the order given, then the validation sources that have names of their own."""
    try:
        try:
            return _run_stages(settings, tokenizer)
        except FastTokenizerMismatchError:
            logging.getLogger(__name__).warning(
                "fastokens and tokenizers disagree; starting again with tokenizers."
            )
            return _run_stages(settings, tokenizer)
    except OSError as error:
        raise UserError(
            f"The data cache {settings.get_cache_directory()} cannot be used: {error}. "
            "Free disk space, or set data.cache_dir to a writable directory."
        ) from error


def _run_stages(settings: IngestSettings, tokenizer: Any) -> list[Source]:
    cache = ShardCache(settings, tokenizer, settings.get_cache_directory(), settings.rewards)
    pending_sources = _locate_sources(settings, cache)
    cache.build_shards([shard for pending in pending_sources for shard in pending.shards])
    indexes = _build_indexes(pending_sources, settings, cache)
    sources, summaries = [], []
    for pending, (index_key, selection_key) in zip(pending_sources, indexes, strict=True):
        directory = _get_index_directory(cache, index_key)
        summary = read_index_summary(directory)
        files = [shard.input.name for shard in pending.shards]
        excluded_records = [{"file": files[entry.pop("shard")], **entry} for entry in summary["notes"]]
        fingerprint = {
            "content": compute_digest([shard.content_digest for shard in pending.shards]),
            "tokenizer": cache.codec.fingerprint,
            "encoding": pending.encoding_key,
            "selection": selection_key,
        }
        source = open_source(
            directory,
            summary,
            files,
            name=pending.name,
            weight=pending.weight,
            shards=[str(shard.tokens_path) for shard in pending.shards],
            token_dtype=cache.codec.token_dtype,
            fingerprint={part: digest[:16] for part, digest in fingerprint.items()},
            excluded=pending.excluded_files + excluded_records,
        )
        if pending.validation_shards and not source.validation.tokens:
            raise UserError(f"The validation source {files[-1]} is empty or unusable. Fill it, or remove it.")
        sources.append(source)
        summaries.append(summary)
    _check_exclusions(sources, settings)
    _check_settings_are_used(pending_sources, summaries, settings)
    return sources


def _locate_sources(settings: IngestSettings, cache: ShardCache) -> list[_PendingSource]:
    """Returns each source with its shards. A validation source joins the training source of the same name."""
    validation_sources = discover_sources(settings.get_validation_entries())
    by_name = {}
    for source in discover_training_sources(settings, validation_sources, cache.directory):
        by_name[source.name] = _PendingSource(
            source.name,
            source.weight,
            cache.compute_encoding_key(source.entry),
            training_shards=cache.locate_shards(source, for_training=True),
            excluded_files=source.excluded,
            columns=source.entry.columns,
        )
    for source in validation_sources:
        if source.weight is not None:
            raise UserError(
                f"data.validation.{source.name} has a weight, which has no meaning there. Remove it."
            )
        pending = by_name.setdefault(source.name, _PendingSource(source.name, weight=None, encoding_key=""))
        pending.encoding_key = compute_digest(pending.encoding_key, cache.compute_encoding_key(source.entry))
        pending.validation_shards = cache.locate_shards(source, for_training=False)
        pending.excluded_files += source.excluded
    pending_sources = list(by_name.values())
    files = [shard.input.name for pending in pending_sources for shard in pending.shards]
    files += [exclusion["file"] for pending in pending_sources for exclusion in pending.excluded_files]
    lines_by_file = resolve_excluded_lines(settings.exclude_records, list(dict.fromkeys(files)))
    for pending in pending_sources:
        pending.excluded_lines = {
            index: lines_by_file[shard.input.name]
            for index, shard in enumerate(pending.shards)
            if shard.input.name in lines_by_file
        }
    return pending_sources


def _build_indexes(
    pending_sources: list[_PendingSource], settings: IngestSettings, cache: ShardCache
) -> list[list[str]]:
    """Returns the index key and the selection key of each source, and builds the indexes that are missing."""
    size = ValidationSize(
        settings.get_validation_fraction(), settings.validation_min_groups, settings.validation_max_tokens
    )
    source_keys = [pending.compute_key() for pending in pending_sources]
    # A holdout depends on all sources, so the result is cached for the mixture as a whole.
    mixture_key = compute_digest(source_keys, list(size), settings.group_size)
    mixture_path = cache.directory / "mixes" / f"{mixture_key}.json"

    def read_cached_keys() -> list[list[str]] | None:
        keys = read_json(mixture_path) if mixture_path.exists() else []
        return keys if all(is_index_built(_get_index_directory(cache, key)) for key, _ in keys) else None

    if keys := read_cached_keys():
        return keys
    with create_entry_lock(mixture_path):
        if keys := read_cached_keys():
            return keys
        holdouts = choose_holdouts(
            [pending.training_shards for pending in pending_sources],
            [shard for pending in pending_sources for shard in pending.validation_shards],
            size,
        )
        keys = []
        for pending, source_key, holdout in zip(pending_sources, source_keys, holdouts, strict=True):
            selection = RowSelection(
                len(pending.training_shards), holdout, pending.excluded_lines, settings.group_size
            )
            selection_key = _compute_selection_key(selection, cache.benchmark_key)
            index_key = compute_digest(source_key, selection_key, settings.keep_columns)
            directory = _get_index_directory(cache, index_key)
            with create_entry_lock(directory):
                if not is_index_built(directory):
                    with write_entry_directory(directory) as partial:
                        write_index(
                            partial,
                            pending.shards,
                            selection,
                            cache.codec.token_dtype,
                            [*settings.keep_columns],
                        )
            keys.append([index_key, selection_key])
        write_cache_json(mixture_path, keys)
    return keys


def _get_index_directory(cache: ShardCache, index_key: str) -> Path:
    return cache.directory / "indexes" / index_key


def _compute_selection_key(selection: RowSelection, benchmark_key: str | None) -> str:
    """Returns the "selection" part of a source's fingerprint."""
    holdout = selection.holdout
    return compute_digest(
        [xxhash.xxh3_128_hexdigest(hashes.tobytes()) for hashes in (holdout.validation, holdout.withheld)],
        list(selection.excluded_lines.items()),
        selection.training_shard_count,
        selection.group_size,
        benchmark_key,
    )


def _check_exclusions(sources: list[Source], settings: IngestSettings) -> None:
    """Raises UserError for an exclusion that the settings do not allow, or if no training data remains."""
    exclusions = [exclusion for source in sources for exclusion in source.excluded]
    check_bad_records(exclusions, settings.max_bad_records)
    for source in sources:
        truncations = [
            exclusion
            for exclusion in source.excluded
            if exclusion["reason"] in (TRUNCATED_REASON, TRUNCATED_BEFORE_TARGET_REASON)
        ]
        if truncations and source.rewards and settings.overlong is None:
            raise UserError(
                f"{truncations[0]['file']}:{truncations[0]['lines'][0]}: the roll-out would be truncated; "
                f"data.max_length is {settings.max_length}. {OVERLONG_HINT}."
            )
        is_empty = not source.train.tokens and not source.validation.tokens
        if is_empty and all(exclusion["reason"] == EMPTY_REASON for exclusion in source.excluded):
            raise UserError(
                f"The source {source.name!r} ({source.files[0]}) is empty. Fill it, or remove it."
            )
    if not any(source.train.tokens for source in sources):
        raise _make_no_training_data_error(exclusions)


def _make_no_training_data_error(exclusions: list[dict[str, Any]]) -> UserError:
    counts: Counter[tuple[str, str]] = Counter()
    for exclusion in exclusions:
        counts[exclusion["reason"], "records" if exclusion["records"] else "files"] += (
            exclusion["records"] or 1
        )
    reasons = "; ".join(f"{reason} ({unit}: {count})" for (reason, unit), count in counts.items())
    hint = "Add other data, or change the setting that excludes it"
    if (EVALUATION_NAME_REASON, "files") in counts:
        hint = "To train on such a file, name it directly, or give its source keep_evaluation_names: true"
    elif (EVALUATION_SPLIT_REASON, "records") in counts:
        hint = "To train on such records, give their source keep_evaluation_names: true"
    return UserError(f"Nothing is left to train on. Excluded: {reasons}. {hint}.")


def _check_settings_are_used(
    pending_sources: list[_PendingSource], index_summaries: list[dict[str, Any]], settings: IngestSettings
) -> None:
    """Raises UserError if `data.columns`, `data.keep_columns` or `data.group_size` applies to no record."""
    used_roles = {role for summary in index_summaries for role in summary["roles_found"]}
    for pending in pending_sources:
        for role, name in pending.columns.items():
            if pending.training_shards and role not in used_roles:
                raise UserError(
                    f"No record uses the field {name!r} as its {role} (data.columns). Correct the name."
                )
    existing_columns = {name for summary in index_summaries for name in summary["columns_found"]}
    if missing_columns := sorted(set(settings.keep_columns) - existing_columns):
        raise UserError(
            f"No record has the numeric field {missing_columns[0]!r} (data.keep_columns). Correct the name."
        )
    if settings.group_size and not any(summary["has_groups"] for summary in index_summaries):
        raise UserError(
            "data.group_size is set, but no record is part of a group. "
            "Remove it, or set data.group_by to the field that joins rows."
        )
