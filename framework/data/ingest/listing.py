"""Lists the files of a path, glob or training manifest, and classifies each by its name and sidecar.

1. File names: the format, the compression, and whether a name denotes data or evaluation data.
2. `list_files` expands a location into `ListedFile` objects.
3. Manifests: a training manifest lists files, and a sidecar (`read_sidecar`) describes one file.
"""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from framework.errors import UserError

FORMATS_BY_EXTENSION = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".markdown": "text",
}
_COMPRESSIONS_BY_EXTENSION = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}

_EVALUATION_WORD_PATTERN = re.compile(
    r"(test|testing|eval|evaluation|val|valid|validation|dev|heldout|holdout)(s|sets?|data)?|devtest"
)
_METADATA_FILE_PATTERN = re.compile(
    r"(readme|license|licence)([._-][a-z]{2})?(\.(md|markdown|txt|rst))?"
    r"|(.*[._-])?manifest\.json|dataset_(infos?|dict)\.json|_success",
    re.IGNORECASE,
)
_MANIFEST_PREFIX_PATTERN = re.compile(rb'(\xef\xbb\xbf)?\s*\{.*"shards"\s*:\s*\[', re.DOTALL)


# File names


def get_compression(name: str) -> str | None:
    """Returns pyarrow's name for the compression that the extension denotes, or None."""
    return _COMPRESSIONS_BY_EXTENSION.get(PurePosixPath(name).suffix.lower())


def get_format(name: str) -> str | None:
    """Returns the format that the extension denotes, ignoring a compression extension, or None."""
    return FORMATS_BY_EXTENSION.get(PurePosixPath(_strip_compression_extension(name)).suffix.lower())


def strip_extensions(name: str) -> str:
    """Returns `name` without its format and compression extensions, or unchanged if the format is unknown."""
    return _strip_compression_extension(name).rpartition(".")[0] if get_format(name) else name


def _strip_compression_extension(name: str) -> str:
    return name.rpartition(".")[0] if get_compression(name) else name


def is_evaluation_name(relative_path: str) -> bool:
    """Returns whether a complete word of the path denotes evaluation data: `test` does, `latest` does not."""
    spaced_path = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", relative_path).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", spaced_path))
    return any(_EVALUATION_WORD_PATTERN.fullmatch(word) for word in words)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _is_data_file(relative_path: str) -> bool:
    """Returns False for hidden paths, and for metadata such as a README, a licence or a manifest."""
    parts = PurePosixPath(relative_path).parts
    is_hidden = any(_is_hidden(part) for part in parts if part != "..")
    return not is_hidden and not _METADATA_FILE_PATTERN.fullmatch(parts[-1])


# Listing


@dataclass
class ListedFile:
    """A file at a location, and how it came to be listed."""

    path: str
    relative_path: str  # relative to the root that the user gave
    is_direct: bool = False  # the location is this file, and not a directory, glob or manifest
    is_required: bool = False  # named by the user or a manifest, so an unknown format is an error
    is_included: bool = True  # a training manifest's `include`
    training_role: str = ""  # a training manifest's `training_role`


def list_files(location: str, storage_options: dict[str, Any]) -> tuple[Any, list[ListedFile]]:
    """Returns the fsspec file system of `location`, and its files in order of path or of its manifest.

    Raises `UserError` if there are none.
    """
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(location, **storage_options)
        filesystem.invalidate_cache()  # fsspec caches listings for the lifetime of the process
        files = _list_path(filesystem, path if "://" in location else posixpath.normpath(path))
    except UserError:
        raise
    except Exception as error:  # each remote file system has its own exception types
        hint = "Check the URL, the credentials, and that its fsspec package is installed"
        raise UserError(f"{location} cannot be listed: {error}. {hint}.") from error
    if not files:
        resolved_note = "" if "://" in location or path == location else f" (resolved to {path})"
        hint = "Give a data file, or a directory or glob that contains one"
        if re.fullmatch(r"\w[\w-]*/[\w-]+", location) and not filesystem.exists(posixpath.dirname(path)):
            hint += f", or a Hub dataset as {{hub:{location}}}"
        raise UserError(f"No data files at {location}{resolved_note}. {hint}.")
    return filesystem, files


def _list_path(filesystem: Any, path: str) -> list[ListedFile]:
    is_local = "file" in filesystem.protocol
    if filesystem.isfile(path):
        if path.lower().endswith(".json") and (shards := _read_manifest_shards(filesystem, path)) is not None:
            return _list_manifest(filesystem, path, shards)
        return [ListedFile(path, posixpath.basename(path), is_direct=True, is_required=True)]
    if filesystem.isdir(path):
        root, matches = path, [path]
    else:
        root = posixpath.dirname(re.split(r"[*?]", path)[0])
        # Brackets are literal in the name of an existing local directory, and otherwise a wildcard.
        if not (is_local and filesystem.isdir(root)):
            root = posixpath.dirname(re.split(r"[*?\[]", path)[0])
        pattern = glob.escape(root) + path.removeprefix(root)
        matches = glob.glob(pattern, recursive=True) if is_local else filesystem.glob(path)  # noqa: PTH207
    file_paths: set[str] = set()
    for match in matches:
        if not filesystem.isdir(match):
            file_paths.add(match)
        else:
            file_paths.update(_walk_directory(match, ()) if is_local else filesystem.find(match))
    files = (
        ListedFile(file_path, posixpath.relpath(file_path, root))
        for file_path in sorted(_drop_dataset_caches(filesystem, file_paths))
    )
    return [file for file in files if _is_data_file(file.relative_path)]


def _walk_directory(directory: str, ancestors: tuple[str, ...]) -> Iterator[str]:
    """Yields the files under a local directory. Unlike fsspec, it follows symbolic links to directories.

    `ancestors` holds the real paths of the enclosing directories, to detect link cycles.
    """
    if (real_path := os.path.realpath(directory)) not in ancestors:
        for child in os.scandir(directory):
            if not child.is_dir():
                yield child.path
            elif not _is_hidden(child.name):
                yield from _walk_directory(child.path, (*ancestors, real_path))


def _drop_dataset_caches(filesystem: Any, paths: set[str]) -> set[str]:
    """Returns `paths` with each saved `datasets` directory reduced to the data files in its state.json.

    The other Arrow files in such a directory are caches of `Dataset.map`.
    """
    dataset_files = {}
    for path in paths:
        directory, name = posixpath.split(path)
        if name == "state.json" and f"{directory}/dataset_info.json" in paths:
            state = _read_json_object(filesystem, path)
            dataset_files[directory] = {f"{directory}/{item['filename']}" for item in state["_data_files"]}
    other_paths = {path for path in paths if posixpath.dirname(path) not in dataset_files}
    return other_paths.union(*dataset_files.values())


# Training manifests and sidecars


def _read_manifest_shards(filesystem: Any, path: str) -> list[Any] | None:
    """Returns the `shards` list of a training manifest, or None if the file is not one."""
    with filesystem.open(path, "rb") as file:
        if not _MANIFEST_PREFIX_PATTERN.match(file.read(1 << 16)):
            return None
    try:
        shards = _read_json_object(filesystem, path).get("shards")
    except UserError:  # JSON Lines whose records have a `shards` field; the reader reports any other error
        return None
    return shards if isinstance(shards, list) else None


def _list_manifest(filesystem: Any, manifest_path: str, shards: list[Any]) -> list[ListedFile]:
    directory = posixpath.dirname(manifest_path)
    files = []
    for number, shard in enumerate(shards, 1):
        has_path = isinstance(shard, dict) and isinstance(shard.get("path"), str)
        if not has_path or not isinstance(shard.get("include", False), bool):
            expected = '{"path": "FILE", "include": true}'
            raise UserError(f"{manifest_path}: shard {number} is {shard!r:.80}; write it as {expected}.")
        path = shard["path"]
        path = filesystem._strip_protocol(path) if "://" in path else posixpath.join(directory, path)
        path = path if "://" in path else posixpath.normpath(path)
        is_included = shard.get("include", False)
        if is_included and not filesystem.isfile(path):
            raise UserError(
                f"{manifest_path} includes {path}, which is missing. Restore it, or set include to false."
            )
        files.append(
            ListedFile(
                path,
                posixpath.relpath(path, directory),
                is_required=True,
                is_included=is_included,
                training_role=_get_training_role(shard),
            )
        )
    if not any(file.is_included for file in files):
        raise UserError(f'{manifest_path} includes no shard. Set "include": true on at least one.')
    return files


def read_sidecar(filesystem: Any, path: str) -> tuple[str, str | None]:
    """Returns the training role and the source id in `<path>.manifest.json`, or ("", None) without one.

    The sidecar's name may omit the file's extensions, as it does after the file is compressed.
    """
    base_paths = dict.fromkeys((path, _strip_compression_extension(path), strip_extensions(path)))
    candidates = (f"{base_path}.manifest.json" for base_path in base_paths)
    if not (sidecar_path := next(filter(filesystem.isfile, candidates), None)):
        return "", None
    metadata = _read_json_object(filesystem, sidecar_path)
    source_id = _get_source_metadata(metadata).get("source_id", metadata.get("source_id"))
    return _get_training_role(metadata), None if source_id is None else str(source_id)


def _get_source_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    return metadata["source"] if isinstance(metadata.get("source"), dict) else {}


def _get_training_role(metadata: dict[str, Any]) -> str:
    """Returns the `training_role` at the top level and the one under `source`, joined by a space."""
    sections = (metadata, _get_source_metadata(metadata))
    return " ".join(str(section.get("training_role") or "") for section in sections)


def _read_json_object(filesystem: Any, path: str) -> dict[str, Any]:
    try:
        value = json.loads(filesystem.cat_file(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Correct it.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value
