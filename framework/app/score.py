"""`trimtab score`: the values of new roll-outs, with each prompt computed once."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from framework.app import process
from framework.app.run_directory import RunDirectory
from framework.app.settings import get_data_arguments
from framework.data.settings import DEFAULT_MICRO_BATCH_TOKENS, DataSettings
from framework.data.store.rollouts import Rollouts, read_rollouts
from framework.data.store.tokenizer import load_tokenizer
from framework.errors import UserError

_BATCH_TOKENS = 1 << 17


def score(run: Path, rollouts: str, overrides: list[str]) -> None:
    """Prints a JSON line for each prompt of `rollouts`. `run` is a run directory or an export."""
    run_directory = None if (run / "config.json").exists() else RunDirectory.open_existing(run)
    changes = dict(map(_parse_override, overrides))
    process.keep_freed_memory()
    with process.suspend_gc_for_imports():
        import torch
        import transformers

        from framework.app.export import load_task
        from framework.inference.scoring import score_groups
        from framework.model.check import check_config, get_context_length
        from framework.train.tasks import ValueModel

    transformers.logging.disable_progress_bar()
    task: Any = load_task(run_directory, for_scoring=True) if run_directory else ValueModel.from_export(run)
    task.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = load_tokenizer(run / "tokenizer" if run_directory else run)
    if run_directory:
        settings = run_directory.read_settings()
        # The run's tokenizer already has the template that it was trained with.
        settings["data"]["chat_template"] = None
        data = DataSettings(**get_data_arguments(settings, None))
        micro_batch_tokens, fp32 = data.micro_batch_limit, settings["trainer"]["precision"] in ("32-true", 32)
    else:
        max_length = get_context_length(task.model.config) or 2**31 - 1
        data = DataSettings(sources=rollouts, max_length=max_length)
        micro_batch_tokens, fp32 = DEFAULT_MICRO_BATCH_TOKENS, False
    if "max_length" in changes:
        data = replace(data, max_length=changes["max_length"], micro_batch_tokens=None)
        check_config(task.model.config, data.max_length, len(tokenizer))
    for batch in _iterate_batches(read_rollouts(rollouts, data, tokenizer, changes)):
        scores = score_groups(task, [prompt.encoded_tokens for prompt in batch], micro_batch_tokens, fp32)
        for prompt, values in zip(batch, scores, strict=True):
            best = int(np.argmax(values))
            row = {
                "file": prompt.file,
                "line": prompt.lines[best],
                "lines": prompt.lines,
                "values": values.tolist(),
            }
            sys.stdout.buffer.write(orjson.dumps(row | {"best": best}) + b"\n")


def _parse_override(override: str) -> tuple[str, Any]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    with suppress(HydraException):
        parsed = OverridesParser.create().parse_override(override)
        if parsed.key_or_group.startswith("data.") and not parsed.is_sweep_override():
            return parsed.key_or_group.removeprefix("data."), parsed.value()
    raise UserError(f"{override!r} is not a data setting; write one as in data.group_by=id.")


def _iterate_batches(prompts: Iterable[Rollouts]) -> Iterator[list[Rollouts]]:
    batch, tokens = [], 0
    for prompt in prompts:
        batch.append(prompt)
        tokens += sum(map(len, prompt.encoded_tokens))
        if tokens >= _BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch
