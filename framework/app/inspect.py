"""Implements `trimtab inspect`: lists past steps' sequences by replaying the plan from logged cursors."""

import re
import sys
from collections.abc import Iterator
from contextlib import chdir, suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Tokenizer

from framework.app.run_directory import RunDirectory
from framework.app.settings import get_data_arguments
from framework.data.sampling.buckets import BUCKETS_FILE, Buckets
from framework.data.sampling.fingerprint import check_fingerprint, compute_fingerprint
from framework.data.sampling.mixture import Mixture, SamplingConfig, Step
from framework.data.sampling.plan import Cursor
from framework.data.settings import DataSettings
from framework.data.store.index import open_prepared_sources
from framework.data.store.prepare import prepare_sources
from framework.data.store.tables import Source, read_encoded_tokens
from framework.data.store.tokenizer import load_tokenizer
from framework.errors import UserError


def inspect(run: Path, step: str, text: bool) -> None:
    """Prints a JSON line for each sequence in `step`, which is a number or a range such as 1-500."""
    run_directory = RunDirectory.open_existing(run)
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", step)):
        raise UserError(f"--step is {step!r}; give a step such as 120, or a range such as 1-500.")
    first_step, last_step = int(match[1]), int(match[2] or match[1])
    logged_step_count = run_directory.get_log("steps").get_last_step()
    if not 1 <= first_step <= min(last_step, logged_step_count):
        raise UserError(f"--step is {step}, but {run} has steps 1 to {logged_step_count}.")
    replayer = StepReplayer(run_directory)
    for replayed_step in replayer.replay_steps(first_step, min(last_step, logged_step_count)):
        sys.stdout.buffer.writelines(
            orjson.dumps(row) + b"\n" for row in replayer.describe_sequences(replayed_step, text)
        )


class StepReplayer:
    """Reconstructs a run's past steps from its manifest and its cursor log.

    A missing token cache is rebuilt, or raises FileNotFoundError if `rebuild_cache` is false.
    """

    def __init__(self, run_directory: RunDirectory, rebuild_cache: bool = True) -> None:
        self.run_directory, manifest = run_directory, run_directory.read_manifest()
        sampling_config = SamplingConfig(**manifest["recipe"])
        buckets_path = run_directory.path / BUCKETS_FILE
        buckets = Buckets.load(buckets_path).group_bucket_indices if buckets_path.exists() else None
        if rebuild_cache:
            sources = self._open_or_prepare_sources(manifest, sampling_config)
        else:
            sources = open_prepared_sources(manifest["sources"])
        self.mixture = Mixture(sources, sampling_config, buckets)

    def replay_steps(self, first_step: int, last_step: int) -> Iterator[Step]:
        """Yields the steps from `first_step` to `last_step` inclusive, numbered from 1."""
        entries = takewhile(
            lambda entry: entry["step"] < last_step,
            self.run_directory.get_log("cursors").read_since(first_step - 1),
        )
        # If a step has two entries, the later one applies.
        cursors = {entry["step"]: entry for entry in entries}
        starts = sorted(cursors)
        for start, end in zip(starts, [*starts[1:], last_step], strict=True):
            if end >= first_step:
                draws = self.mixture.planner.iterate_steps(Cursor.from_dict(cursors[start]))
                yield from map(
                    self.mixture.expand_draw, islice(draws, max(0, first_step - 1 - start), end - start)
                )

    def describe_sequences(self, step: Step, include_text: bool) -> list[dict[str, object]]:
        """Returns each sequence's source, file, line and token count, and optionally its decoded text."""
        assert step.cursor is not None
        sources = self.mixture.sources
        columns = (step.sequences[name].tolist() for name in ("shard", "line", "length"))
        rows = [
            {
                "step": step.cursor.step,
                "source": sources[source_index].name,
                "file": sources[source_index].files[shard],
                "line": line,
                "tokens": length,
            }
            for source_index, shard, line, length in zip(step.source_indices.tolist(), *columns, strict=True)
        ]
        if include_text:
            input_ids = [
                (encoded_tokens >> 1).tolist()
                for encoded_tokens in read_encoded_tokens(sources, step.source_indices, step.sequences)
            ]
            for row, decoded in zip(
                rows, self._tokenizer.decode_batch(input_ids, skip_special_tokens=False), strict=True
            ):
                row["text"] = decoded
        return rows

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.run_directory.path / "tokenizer" / "tokenizer.json"))

    def _open_or_prepare_sources(
        self, manifest: dict[str, Any], sampling_config: SamplingConfig
    ) -> list[Source]:
        with suppress(FileNotFoundError):
            return open_prepared_sources(manifest["sources"])
        # The token cache was deleted, so rebuild it from the source files.
        settings = self.run_directory.read_settings()
        data_settings = DataSettings(**get_data_arguments(settings, None) | manifest["requirements"])
        with chdir(manifest["cwd"] if Path(manifest["cwd"]).is_dir() else "."):
            sources = prepare_sources(
                data_settings, load_tokenizer(settings["model"]["tokenizer"], data_settings.chat_template)
            )
        check_fingerprint(
            manifest["fingerprint"], compute_fingerprint(sources, sampling_config), "name this run's records"
        )
        return sources
