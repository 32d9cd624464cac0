"""Validates every accepted syntax of `data.sources`, and normalises it to a list of named `SourceEntry`."""

import os
import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from framework.data.ingest.fields import check_columns
from framework.data.ingest.listing import FORMATS_BY_EXTENSION, is_evaluation_name, strip_extensions
from framework.errors import UserError, check_choice, check_number, format_suggestion

_COMMON_KEYS = ("weight", "columns", "group_by", "transform")
# The valid keys of each kind of entry. A kind is named after the key that selects it.
_KEYS_BY_KIND = {
    "path": ("path", "per", "format", "keep_evaluation_names", "storage_options", *_COMMON_KEYS),
    "hub": ("hub", "config", "split", "revision", *_COMMON_KEYS),
    "_target_": ("_target_", "count", "levels", "seed", *_COMMON_KEYS),
}


@dataclass
class GeneratorConfig:
    """The settings of a synthetic source."""

    function: Any  # a callable or its dotted name
    count: int
    levels: list[int]
    seed: int
    arguments: dict[str, Any]  # extra keyword arguments of `function`


@dataclass
class SourceEntry:
    """One configured source. Exactly one of `paths`, `dataset`, `hub` and `generator` is set."""

    name: str
    weight: float | None = None
    columns: dict[str, str] = field(default_factory=dict)
    group_by: tuple[str, ...] = ()
    transform: Any = None
    paths: list[str] = field(default_factory=list)
    per: str | None = None
    format: str | None = None
    keep_evaluation_names: bool = False
    storage_options: dict[str, Any] = field(default_factory=dict)
    dataset: Any = None
    is_evaluation_split: bool = False  # a split of a DatasetDict that is named like evaluation data
    hub: dict[str, Any] | None = None  # arguments of `datasets.load_dataset`
    generator: GeneratorConfig | None = None


def convert_to_builtin_types(value: Any) -> Any:
    """Returns `value` with every nested mapping, sequence and path converted to a dict, list or string."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: convert_to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [convert_to_builtin_types(item) for item in value]
    return value


def parse_entries(key: str, value: Any, defaults: dict[str, Any]) -> list[SourceEntry]:
    """Returns the entries of the setting named `key`: one entry, a list of them, or a mapping by name.

    `defaults` holds the options that an entry inherits unless it sets them or is synthetic.
    """
    is_dataset_dict = _is_datasets_instance(value, "DatasetDict")
    value = convert_to_builtin_types(value)
    if value is None:
        return []
    if isinstance(value, dict) and not _KEYS_BY_KIND.keys() & value.keys():
        entries = [_parse_entry(f"{key}.{name}", item, defaults, str(name)) for name, item in value.items()]
        for entry in entries:
            entry.is_evaluation_split = is_dataset_dict and is_evaluation_name(entry.name)
        return entries
    entries = [_parse_entry(key, item, defaults) for item in (value if isinstance(value, list) else [value])]
    _disambiguate_names(key, entries)
    return entries


def _disambiguate_names(key: str, entries: list[SourceEntry]) -> None:
    """Extends each duplicate name with its parent directory, or with its position if it has no path."""
    name_counts = Counter(entry.name for entry in entries)
    for position, entry in enumerate(entries, 1):
        if name_counts[entry.name] > 1 and entry.paths:
            parent_name = PurePosixPath(_get_literal_prefix(entry.paths[0])).parent.name
            entry.name = f"{parent_name}/{entry.name}".lstrip("/")
        elif name_counts[entry.name] > 1:
            entry.name += f"-{position}"
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise UserError(f"{key} has {count} sources called {name!r}. Name them: {key}={{a:PATH,b:PATH}}.")


def _parse_entry(key: str, value: Any, defaults: dict[str, Any], name: str | None = None) -> SourceEntry:
    options = value if isinstance(value, dict) else {"path": value}
    kind = next((kind for kind in ("_target_", "hub", "path") if kind in options), None)
    if kind is None:
        raise UserError(f"{key} has the keys {list(options)}; it needs one of: {', '.join(_KEYS_BY_KIND)}.")
    valid_keys = _KEYS_BY_KIND[kind]
    extra_options = {option: item for option, item in options.items() if option not in valid_keys}
    if kind == "_target_":
        entry = _parse_synthetic_entry(key, options, extra_options)
    elif extra_options:
        unknown_key = next(iter(extra_options))
        suggestion = format_suggestion(unknown_key, valid_keys)
        raise UserError(
            f"{key} has the unknown key {unknown_key!r}; use: {', '.join(valid_keys)}.{suggestion}"
        )
    elif kind == "hub":
        entry = _parse_hub_entry(options)
    else:
        entry = _parse_path_entry(key, options)
    entry.name = name or entry.name
    _set_common_options(entry, key, options if entry.generator else defaults | options)
    return entry


def _set_common_options(entry: SourceEntry, key: str, options: dict[str, Any]) -> None:
    entry.weight = options.get("weight")
    if entry.weight is not None:
        check_number(f"{key}.weight", entry.weight)
    entry.columns = check_columns(f"{key}.columns", options.get("columns"))
    group_by = options.get("group_by") or []
    entry.group_by = tuple(group_by) if isinstance(group_by, list) else (group_by,)
    if not all(isinstance(item, str) for item in entry.group_by):
        raise UserError(f"data.group_by is {group_by!r}; set it to a field name or a list of them.")
    entry.transform = options.get("transform")
    if not (entry.transform is None or isinstance(entry.transform, str) or callable(entry.transform)):
        raise UserError(f"data.transform is {entry.transform!r}; set it to a function or its dotted name.")


def _parse_path_entry(key: str, options: dict[str, Any]) -> SourceEntry:
    """Returns the entry for `path`, which holds one or more locations or a `datasets.Dataset`."""
    path = options["path"]
    if _is_datasets_instance(path, "Dataset"):
        if file_only_keys := options.keys() - {"path", *_COMMON_KEYS}:
            raise UserError(f"{key}.{min(file_only_keys)} applies to files, not to a Dataset; remove it.")
        return SourceEntry("dataset", dataset=path)
    paths = path if isinstance(path, list) else [path]
    # The command line parses a directory name such as 2024 as an integer.
    paths = [str(item) if type(item) is int else item for item in paths]
    if not paths or not all(isinstance(item, str) and item for item in paths):
        raise UserError(f"{key} is {path!r:.80}; set it to a file, directory, glob, URL or datasets.Dataset.")
    formats = dict.fromkeys(FORMATS_BY_EXTENSION.values())
    check_choice(f"{key}.per", options.get("per"), (None, "file", "folder"))
    check_choice(f"{key}.format", options.get("format"), (None, *formats))
    check_choice(f"{key}.keep_evaluation_names", options.get("keep_evaluation_names", False), (True, False))
    return SourceEntry(
        strip_extensions(PurePosixPath(_get_literal_prefix(paths[0])).name) or "data",
        paths=paths,
        per=options.get("per"),
        format=options.get("format"),
        keep_evaluation_names=options.get("keep_evaluation_names", False),
        storage_options=options.get("storage_options") or {},
    )


def _parse_hub_entry(options: dict[str, Any]) -> SourceEntry:
    # The command line parses a config name such as 2020 as an integer.
    values = {
        key: str(options[key]) for key in ("config", "split", "revision") if options.get(key) is not None
    }
    path = str(options["hub"])
    arguments = {"path": path, "name": values.pop("config", None), "split": "train", **values}
    return SourceEntry(PurePosixPath(path).name, hub=arguments)


def _parse_synthetic_entry(key: str, options: dict[str, Any], arguments: dict[str, Any]) -> SourceEntry:
    function, count, levels = options["_target_"], options.get("count"), options.get("levels", 1)
    if not (isinstance(function, str) or callable(function)):
        raise UserError(f"{key}._target_ is {function!r}; set it to a function or its dotted name.")
    check_number(f"{key}.count", count, 1, integer=True)
    check_number(f"{key}.seed", options.get("seed", 0), integer=True)
    if not isinstance(levels, list) or not levels:
        check_number(f"{key}.levels", levels, 1, integer=True)
        levels = list(range(options.get("levels", 1)))
    for level in levels:
        check_number(f"{key}.levels", level, integer=True)
    name = function if isinstance(function, str) else getattr(function, "__name__", "synthetic")
    generator = GeneratorConfig(function, options["count"], levels, options.get("seed", 0), arguments)
    return SourceEntry(name.rpartition(".")[2].strip("<>"), generator=generator)


def _get_literal_prefix(path: str) -> str:
    """Returns `path` up to its first wildcard. A local path is made absolute, to resolve `.` and `..`."""
    prefix = re.split(r"[*?\[]", path)[0].rstrip("-_") if re.search(r"[*?]", path) else path
    # Not `Path.resolve`, so that a symbolic link keeps its own name.
    return prefix if "://" in prefix else os.path.abspath(prefix)  # noqa: PTH100


def _is_datasets_instance(value: Any, class_name: str) -> bool:
    # Importing `datasets` is slow, and an instance can exist only if it is already imported.
    return "datasets" in sys.modules and isinstance(value, getattr(sys.modules["datasets"], class_name))
