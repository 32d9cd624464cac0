"""Reads, writes and locks the files of a run directory. Imports neither torch nor Lightning."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from framework.errors import UserError, check_format
from framework.files import JsonlLog, remove_path, write_atomically, write_json

RUN_FORMAT = 1
# A run would overwrite these, so a directory that has one of them but no run.json is rejected.
_RESERVED_NAMES = ("config.yaml", "checkpoints", "export", "steps.jsonl", "summary.json", "tokenizer")


class RunDirectory:
    """The files of one run. The directory need not exist yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @classmethod
    def open_existing(cls, path: str | Path) -> "RunDirectory":
        """Returns the run at `path`. Raises UserError if there is none, or its format is unsupported."""
        run_directory = cls(path)
        if not run_directory.is_initialized:
            raise UserError(
                f"{path} is not a run directory: it has no run.json. Runs are in runs/ by default."
            )
        run_directory.read_manifest()
        return run_directory

    @property
    def is_initialized(self) -> bool:
        """Whether the directory has a run.json."""
        return (self.path / "run.json").exists()

    def read_manifest(self) -> dict[str, Any]:
        """Returns run.json: the format, the data plan, and what `inspect` needs to replay a step."""
        manifest = json.loads((self.path / "run.json").read_bytes())
        check_format(f"The run directory {self.path}", manifest["format"], RUN_FORMAT)
        return manifest

    def read_settings(self) -> dict[str, Any]:
        """Returns the settings in config.yaml."""
        return yaml.safe_load((self.path / "config.yaml").read_bytes())

    def read_summary(self) -> dict[str, Any]:
        """Returns summary.json, or an empty dictionary until the run has finished."""
        return self._read_json("summary.json")

    def read_samples(self) -> dict[str, Any]:
        """Returns samples.json, or an empty dictionary if there is none."""
        return self._read_json("samples.json")

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        return json.loads(path.read_bytes()) if path.exists() else {}

    def get_log(self, name: str) -> JsonlLog:
        """Returns the log `name`.jsonl, which need not exist."""
        return JsonlLog(self.path / f"{name}.jsonl")

    def find_latest_checkpoint(self) -> Path | None:
        return max((self.path / "checkpoints").glob("step-*.ckpt"), default=None)

    def get_checkpoint_step(self) -> int:
        """Returns the step of the latest checkpoint, or 0 if there is none."""
        path = self.find_latest_checkpoint()
        return int(path.stem.removeprefix("step-")) if path else 0

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Creates and locks the directory, and removes the partial files of an interrupted process.

        The operating system releases the lock when the process exits, even after SIGKILL.
        """
        if not self.is_initialized and (
            existing_names := [name for name in _RESERVED_NAMES if (self.path / name).exists()]
        ):
            raise UserError(
                f"{self.path} is not a Trimtab run, but has a {existing_names[0]}; set another run_dir."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file_lock = FileLock(self.path / ".lock", blocking=False).acquire()
        except Timeout:
            raise UserError(
                f"Another process is running in {self.path}; stop it, or set another run_dir."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Set another run_dir.") from None
        with file_lock:
            for pattern in (".*.partial", "checkpoints/.*.partial", "rollback/.*.partial"):
                for partial_path in self.path.glob(pattern):
                    remove_path(partial_path)
            yield

    def write_manifest_and_settings(self, manifest: dict[str, Any], settings: dict[str, Any]) -> None:
        write_json(self.path / "run.json", {"format": RUN_FORMAT, **manifest})
        with write_atomically(self.path / "config.yaml") as partial_path:
            partial_path.write_text(
                yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8"
            )
