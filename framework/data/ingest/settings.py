"""The `data.*` settings that determine what the token cache stores."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from framework.data.ingest.entries import SourceEntry, convert_to_builtin_types, parse_entries
from framework.data.ingest.fields import check_columns
from framework.errors import UserError, check_choice, check_number


@dataclass
class IngestSettings:
    """Checks and normalizes its fields on construction. docs/data.md describes each field."""

    sources: Any = None
    max_length: int = 1024
    columns: Mapping[str, str] | None = None
    overlong: str | None = None  # None: raise for roll-outs with rewards, and truncate other records
    validation: Any = 0.01
    validation_min_groups: int = 8
    validation_max_tokens: int = 262_144
    group_by: str | Sequence[str] | None = None
    group_size: int | None = None
    keep_columns: Sequence[str] = ()
    chat_template: str | None = None
    transform: Callable[..., Any] | str | None = None
    decontaminate: Any = None
    decontaminate_words: int = 13
    exclude_sources: Sequence[str] = ()
    exclude_files: Sequence[str] = ()
    exclude_records: Any = None
    max_bad_records: int = 0
    cache_dir: str | Path | None = None
    workers: int | None = None
    fast_tokenizer: bool = True
    rewards: Literal["optional", "required"] = "optional"  # set by the task, not by the user

    def __post_init__(self) -> None:
        # The minimum is 3, because chunks of two tokens cannot cover a document of odd length.
        check_number("data.max_length", self.max_length, 3, 2**31 - 1, integer=True)
        check_choice("data.overlong", self.overlong_rule, ("truncate", "drop", "error"))
        check_choice("data.fast_tokenizer", self.fast_tokenizer, (True, False))
        check_choice("data.rewards", self.rewards, ("optional", "required"))
        check_number("data.validation_min_groups", self.validation_min_groups, integer=True)
        check_number("data.validation_max_tokens", self.validation_max_tokens, 1, integer=True)
        check_number("data.decontaminate_words", self.decontaminate_words, 2, 100, integer=True)
        check_number("data.max_bad_records", self.max_bad_records, integer=True)
        if self.group_size is not None:
            check_number("data.group_size", self.group_size, 1, integer=True)
        if self.workers is not None:
            check_number("data.workers", self.workers, integer=True)
        if self.validation is None or self.validation is False:
            self.validation = 0
        if isinstance(self.validation, int | float):
            check_number("data.validation", self.validation, 0, 0.5)
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise UserError(f"data.chat_template is {self.chat_template!r}; set it to a file or Jinja text.")
        self.keep_columns = _normalize_names("data.keep_columns", self.keep_columns)
        self.exclude_sources = _normalize_names("data.exclude_sources", self.exclude_sources)
        self.exclude_files = _normalize_names("data.exclude_files", self.exclude_files)
        self.exclude_records = convert_to_builtin_types(self.exclude_records)
        self.columns = convert_to_builtin_types(self.columns)
        self.group_by = convert_to_builtin_types(self.group_by)
        check_columns("data.columns", self.columns)
        self.get_benchmark_entries()  # raises if data.decontaminate is invalid
        entries = self.get_training_entries() + self.get_validation_entries()
        for key in ("columns", "group_by", "transform"):
            if getattr(self, key) and all(entry.generator for entry in entries):
                raise UserError(f"data.{key} does not apply to synthetic sources; set it in their entries.")

    @property
    def overlong_rule(self) -> str:
        """What the encoder does with a sequence above `max_length`: "truncate", "drop" or "error".

        Unless `overlong` is set explicitly, `prepare_sources` raises for a roll-out that was truncated.
        """
        if self.overlong is None:
            return "error" if self.rewards == "required" else "truncate"
        return self.overlong

    def get_training_entries(self) -> list[SourceEntry]:
        """Returns the parsed entries of `sources`. Raises `UserError` if there are none."""
        entries = parse_entries("data.sources", self.sources, self._get_entry_defaults())
        if not entries:
            raise UserError("No data was given. Set data.sources to a file, a directory or a glob.")
        return entries

    def get_validation_entries(self) -> list[SourceEntry]:
        """Returns the parsed entries of `validation`, or an empty list if it is a fraction."""
        if isinstance(self.validation, int | float):
            return []
        return parse_entries("data.validation", self.validation, self._get_entry_defaults())

    def get_benchmark_entries(self) -> list[SourceEntry]:
        """Returns the parsed entries of `decontaminate`."""
        return parse_entries("data.decontaminate", self.decontaminate, {})

    def get_validation_fraction(self) -> float:
        """Returns the fraction of the training data to hold out, or 0 if `validation` names sources."""
        return float(self.validation) if isinstance(self.validation, int | float) else 0.0

    def get_cache_directory(self) -> Path:
        """Returns the absolute path of the token cache: `cache_dir`, `$TRIMTAB_CACHE` or the XDG default."""
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "trimtab"
        return Path(self.cache_dir or os.environ.get("TRIMTAB_CACHE") or default).expanduser().absolute()

    def _get_entry_defaults(self) -> dict[str, Any]:
        """Returns the settings that a source entry inherits unless it overrides them."""
        return {"columns": self.columns, "group_by": self.group_by, "transform": self.transform}


def _normalize_names(key: str, value: Any) -> tuple[str, ...]:
    """Returns `value`, which is None, a name or a list of names, as a tuple of strings."""
    value = convert_to_builtin_types(value)
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int) for item in values):
        raise UserError(f"{key} is {value!r}; set it to a name or a list of names.")
    return tuple(map(str, values))
