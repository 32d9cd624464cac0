"""Reads a run's logs into arrays. A value that was not finite becomes NaN.

The scalars of every step are read, so that no spike is missed. Data that grows with steps × sources is
sampled.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
import orjson

from framework.app.run_directory import RunDirectory
from framework.files import JsonlLog

_COLUMNS = ("step", "loss", "grad_norm", "lr", "tokens", "seconds", "skipped")
_MAX_WINDOWS = 50  # ranges of steps in which each source's tokens are summed
_SAMPLED_BYTES = 32 << 20  # of steps.jsonl, from which `source_tokens` is parsed
_MAX_ENTRIES = 400
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class RunHistory:
    """What a run has logged so far.

    `steps` maps each of _COLUMNS to an array with an entry per step. `window_tokens` has shape [windows,
    sources], and counts the tokens of the sampled steps between consecutive `window_edges`.
    """

    def __init__(self, run_directory: RunDirectory, summary: dict[str, Any] | None = None) -> None:
        self.run_directory, self.manifest, self.settings = (
            run_directory,
            run_directory.read_manifest(),
            run_directory.read_settings(),
        )
        self.summary = summary or run_directory.read_summary()
        self.source_names: list[str] = [row["source"] for row in self.manifest["plan"]]
        log = run_directory.get_log("steps")
        self.last_step = log.get_last_step()
        self.sampled_fraction = min(1, _SAMPLED_BYTES / log.path.stat().st_size) if self.last_step else 1
        # Windows of at least five steps, because rounding dominates the mix of a single step.
        window_count = min(_MAX_WINDOWS, -(-self.last_step // 5))
        self.window_edges = np.linspace(0, self.last_step, window_count + 1)
        self.window_tokens = np.zeros((window_count, len(self.source_names)))
        rows = np.fromiter(self._read_steps(log), (float, len(_COLUMNS)))
        self.steps = dict(zip(_COLUMNS, rows.T, strict=True))

    def _read_steps(self, log: JsonlLog) -> Iterator[tuple[Any, ...]]:
        """Yields each step's columns, and adds the sampled steps to `window_tokens`."""
        get_columns, source_indices = (
            itemgetter(*_COLUMNS),
            {name: index for index, name in enumerate(self.source_names)},
        )
        # Stop at `last_step`, because a running job may be appending to the log.
        for index, line in enumerate(islice(log.read_lines(), self.last_step)):
            # A fixed stride could alias with the mix, which is periodic.
            if index * _GOLDEN_RATIO % 1 < self.sampled_fraction:
                entry = orjson.loads(line)
                window = self.window_tokens[index * len(self.window_tokens) // self.last_step]
                for name, tokens in entry["source_tokens"].items():
                    window[source_indices[name]] += tokens
            else:
                # Cut out `source_tokens`, whose size grows with the number of sources, before parsing.
                start, end = line.index(b'"source_tokens"'), line.rindex(b"},")
                entry = orjson.loads(line[:start] + line[end + 2 :])
            yield get_columns(entry)

    @property
    def is_finished(self) -> bool:
        return bool(self.summary)

    @cached_property
    def validation(self) -> list[dict[str, Any]]:
        return _read_subsampled(self.run_directory.get_log("validation"))

    @cached_property
    def curriculum(self) -> list[dict[str, Any]]:
        return _read_subsampled(self.run_directory.get_log("curriculum_history"))

    @property
    def latest_validation(self) -> dict[str, Any]:
        """The last validation entry, or a placeholder without values if there is none."""
        placeholder: dict[str, Any] = {"step": None, "val_loss": None, "source_val_loss": {}, "metrics": {}}
        return self.validation[-1] if self.validation else placeholder

    def get_validation_series(self, key: str, name: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the step of each validation entry, and its `entry[key]` or `entry[key][name]`."""
        values = [entry[key] if name is None else entry[key].get(name) for entry in self.validation]
        return np.array([entry["step"] for entry in self.validation]), np.array(values, float)

    @property
    def token_count(self) -> int:
        return int(self.steps["tokens"].sum())

    @property
    def total_seconds(self) -> float:
        return float(self.steps["seconds"].sum())

    @property
    def skipped_step_count(self) -> int:
        return int(self.steps["skipped"].sum())


def _read_subsampled(log: JsonlLog) -> list[dict[str, Any]]:
    """Returns up to about _MAX_ENTRIES evenly spaced entries, including the first and the last.

    Only those entries are parsed.
    """
    kept_lines: list[bytes] = []
    stride, line = 1, b""
    for index, line in enumerate(log.read_lines()):
        if index % stride == 0:
            kept_lines.append(line)
        if len(kept_lines) > _MAX_ENTRIES:
            kept_lines, stride = kept_lines[::2], stride * 2
    if kept_lines and kept_lines[-1] is not line:
        kept_lines.append(line)
    return [orjson.loads(line) for line in kept_lines]
