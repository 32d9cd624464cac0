"""Resolves source entries to their inputs, and excludes the inputs that must not be trained on.

`discover_sources` resolves any entries. `discover_training_sources` also applies `TrainingFilter`, and
excludes the inputs that are validation data too.
"""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from framework.data.ingest.entries import SourceEntry
from framework.data.ingest.inputs import DatasetInput, FileInput, Input, SyntheticInput
from framework.data.ingest.listing import (
    FORMATS_BY_EXTENSION,
    ListedFile,
    get_format,
    is_evaluation_name,
    list_files,
    read_sidecar,
    strip_extensions,
)
from framework.data.ingest.settings import IngestSettings
from framework.errors import UserError

# Like every exclusion reason in this module, it is stored in run.json and summary.json.
EVALUATION_NAME_REASON = "named like evaluation data"

_SUPPORTED_FORMATS_MESSAGE = (
    f"The supported extensions are {', '.join(FORMATS_BY_EXTENSION)}; "
    "for others set the source's format, as in {path:PATH,format:text}."
)


@dataclass
class DiscoveredSource:
    """A source whose inputs are known but not yet read."""

    name: str
    weight: float | None
    entry: SourceEntry
    inputs: list[Input] = field(default_factory=list)
    excluded: list[dict[str, Any]] = field(default_factory=list)

    def add_exclusion(self, file: str, reason: str) -> None:
        """Records that all of `file` is excluded. It is never read, so its record count is None."""
        self.excluded.append({"reason": reason, "records": None, "file": file})


class TrainingFilter:
    """Decides which inputs are excluded from training, and tracks which exclusion settings matched."""

    def __init__(self, settings: IngestSettings) -> None:
        self.settings = settings
        self._cache_file_pattern = re.compile(
            re.escape(str(settings.get_cache_directory())) + r"/[a-z-]+/[0-9a-f]{32}\b"
        )
        self._matched_settings: set[tuple[str, str]] = set()  # (setting name, value)

    def is_cache_file(self, path: str) -> bool:
        """Returns whether `path` belongs to the token cache, which may be inside a data directory."""
        return bool(self._cache_file_pattern.match(path))

    def find_source_exclusion(self, *names: str | None) -> str | None:
        """Returns the reason to exclude a source that has these names or ids, or None."""
        matches = set(self.settings.exclude_sources).intersection(names)
        self._matched_settings.update(("exclude_sources", name) for name in matches)
        return "in data.exclude_sources" if matches else None

    def find_file_exclusion(
        self, entry: SourceEntry, source_name: str, filesystem: Any, file: ListedFile
    ) -> str | None:
        """Returns the reason to exclude `file`, or None."""
        sidecar_role, source_id = read_sidecar(filesystem, file.path)
        # Both settings are matched first, so that they count as used even if another reason takes precedence.
        source_reason = self.find_source_exclusion(entry.name, source_name, source_id)
        patterns = [pattern for pattern in self.settings.exclude_files if _matches_pattern(file, pattern)]
        self._matched_settings.update(("exclude_files", pattern) for pattern in patterns)
        if is_evaluation_name(f"{sidecar_role} {file.training_role}"):
            return "evaluation role in its manifest"
        if not (file.is_direct or entry.keep_evaluation_names) and is_evaluation_name(file.relative_path):
            return EVALUATION_NAME_REASON
        return source_reason or ("in data.exclude_files" if patterns else None)

    def check_all_settings_matched(self) -> None:
        """Raises `UserError` for an exclusion that matched nothing: after a typo, its data is trained on."""
        for key in ("exclude_sources", "exclude_files"):
            for value in getattr(self.settings, key):
                if (key, value) not in self._matched_settings:
                    raise UserError(f"data.{key} has {value!r}, which matches nothing. Correct or remove it.")


def discover_training_sources(
    settings: IngestSettings, validation_sources: list[DiscoveredSource], cache_directory: Path
) -> list[DiscoveredSource]:
    """Returns the training sources, without excluded inputs or copies of validation inputs."""
    training_filter = TrainingFilter(settings)
    sources = discover_sources(settings.get_training_entries(), training_filter)
    training_filter.check_all_settings_matched()
    validation_digests = {
        item.compute_content_digest(cache_directory)
        for source in validation_sources
        for item in source.inputs
    }
    for source in sources:
        training_inputs = []
        for item in source.inputs:
            if item.compute_content_digest(cache_directory) in validation_digests:
                source.add_exclusion(item.name, "also a validation source")
            else:
                training_inputs.append(item)
        source.inputs = training_inputs
    return sources


def discover_sources(
    entries: list[SourceEntry], training_filter: TrainingFilter | None = None
) -> list[DiscoveredSource]:
    """Returns the sources of `entries`: one per entry, or several for an entry that sets `per`."""
    sources = []
    for entry in entries:
        if entry.paths:
            sources += _discover_file_sources(entry, training_filter)
            continue
        source = DiscoveredSource(entry.name, entry.weight, entry)
        sources.append(source)
        if training_filter and (reason := training_filter.find_source_exclusion(entry.name)):
            source.add_exclusion(entry.name, reason)
        elif training_filter and entry.is_evaluation_split:
            source.add_exclusion(entry.name, EVALUATION_NAME_REASON)
        elif entry.generator:
            source.inputs.append(SyntheticInput(entry.name, entry.generator))
        elif entry.hub:
            source.inputs.append(_load_hub_dataset(entry.hub))
        else:
            source.inputs.append(DatasetInput(f"dataset:{entry.name}", entry.dataset))
    if len({source.name for source in sources}) < len(sources):
        raise UserError("Two sources have the same name after splitting by `per`. Rename one of them.")
    return sources


def _discover_file_sources(
    entry: SourceEntry, training_filter: TrainingFilter | None
) -> list[DiscoveredSource]:
    """Returns the sources of an entry with paths. Those with inputs divide the entry's weight equally."""
    sources: dict[str, DiscoveredSource] = {}
    seen_files = set()
    for location in entry.paths:
        filesystem, files = list_files(location, entry.storage_options)
        if not entry.format and not any(file.is_required or get_format(file.path) for file in files):
            raise UserError(f"No data files at {location}. {_SUPPORTED_FORMATS_MESSAGE}")
        for file in files:
            item = FileInput(filesystem, file.path, entry.format or get_format(file.path) or "")
            if item.name in seen_files or (training_filter and training_filter.is_cache_file(item.name)):
                continue
            seen_files.add(item.name)
            name = _get_source_name(entry, file.relative_path)
            source = sources.setdefault(name, DiscoveredSource(name, None, entry))
            reason = training_filter and training_filter.find_file_exclusion(entry, name, filesystem, file)
            if not file.is_included:
                source.add_exclusion(item.name, "not included by the manifest")
            elif reason:
                source.add_exclusion(item.name, reason)
            elif item.format:
                source.inputs.append(item)
            elif file.is_required:
                raise UserError(f"The format of {item.name} is unknown. {_SUPPORTED_FORMATS_MESSAGE}")
            else:
                source.add_exclusion(item.name, "unknown file format")
    if entry.weight is not None:
        non_empty_count = sum(bool(source.inputs) for source in sources.values())
        for source in sources.values():
            source.weight = entry.weight / max(non_empty_count, 1)
    return list(sources.values())


def _get_source_name(entry: SourceEntry, relative_path: str) -> str:
    if entry.per == "file":
        return f"{entry.name}/{strip_extensions(relative_path)}"
    if entry.per == "folder" and "/" in relative_path:
        return f"{entry.name}/{relative_path.partition('/')[0]}"
    return entry.name


def _matches_pattern(file: ListedFile, pattern: str) -> bool:
    """Returns whether `pattern` matches the end of the file's path, or of a parent directory's path."""
    pattern = pattern.rstrip("/")
    suffixes = ("", "/*")
    if pattern.startswith((".", "/", "~")):
        absolute_pattern = str(Path(pattern).expanduser().resolve())
        absolute_path = str(Path(file.path).resolve())
        if any(fnmatchcase(absolute_path, absolute_pattern + suffix) for suffix in suffixes):
            return True
    # A pattern without a slash applies only below the root, since `*old*` could match a directory above it.
    path = file.path if "/" in pattern else file.relative_path
    return any(fnmatchcase(f"/{path}", f"*/{pattern.rpartition('://')[2]}{suffix}") for suffix in suffixes)


def _load_hub_dataset(arguments: dict[str, Any]) -> Input:
    import datasets

    name = "/".join(str(arguments[key]) for key in ("path", "name", "split") if arguments[key])
    try:
        return DatasetInput(f"hub:{name}", datasets.load_dataset(**arguments))
    except Exception as error:
        hint = "Check `hub`, `config` and `split`, and that the Hub can be reached"
        raise UserError(f"The dataset {name} cannot be loaded: {error}. {hint}.") from error
