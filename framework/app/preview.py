"""Formats the data plan and a run's results, and implements `trimtab prepare` and `dry_run=true`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.app import distributed
from framework.app.build import (
    build_callbacks,
    build_data,
    build_task,
    choose_precision,
    suppress_library_messages,
)
from framework.app.settings import Settings
from framework.data.sampling.mixture import Mixture, compute_sampling_weights
from framework.data.store.tables import UNITS_PER_RECORD, Source

_MAX_ROWS = 40


def compute_data_plan(mixture: Mixture) -> list[dict[str, Any]]:
    """Returns a row per source with its sizes, its sampling weight (`share`) and its planned `passes`."""
    sampling_config, sizes = mixture.sampling_config, mixture.sizes.clip(min=1)
    if (
        sampling_config.epochs
        and mixture.total_steps == sampling_config.epochs * mixture.planner.steps_per_pass
    ):
        sampling_weights, passes = (
            mixture.sizes / mixture.sizes.sum(),
            sampling_config.epochs * (mixture.sizes > 0),
        )
    else:
        sampling_weights = mixture.sampling_weights
        passes = (mixture.compute_budget(sampling_weights) * sampling_weights / sizes).clip(
            max=sampling_config.epochs
        )
    uncapped_weights = compute_sampling_weights(
        mixture.sizes, [source.weight for source in mixture.sources], sampling_config.temperature
    )
    return [
        {
            "source": source.name,
            "records": round(source.train.records / UNITS_PER_RECORD),
            "tokens": source.train.tokens,
            "validation_tokens": source.validation.tokens,
            "share": float(sampling_weights[index]),
            "passes": float(passes[index]),
            "capped": bool(
                not sampling_config.epochs and sampling_weights[index] < uncapped_weights[index] - 1e-9
            ),
        }
        for index, source in enumerate(mixture.sources)
    ]


def list_exclusions(sources: Sequence[Source]) -> list[dict[str, Any]]:
    """Returns every source's notes on excluded or truncated records, each with the source's name."""
    return [{"source": source.name, **exclusion} for source in sources for exclusion in source.excluded]


def format_data_plan(mixture: Mixture) -> str:
    """Returns the data plan and the exclusions as text for the terminal."""
    sampling_config = mixture.sampling_config
    unit = "tokens" if sampling_config.batch_unit == "tokens" else "sequences"
    mode = (
        f"{sampling_config.epochs} whole pass{'es' * (sampling_config.epochs > 1)}"
        if sampling_config.epochs
        else "an endless mix"
    )
    rows = [
        [
            row["source"],
            *(f"{row[key]:,}" for key in ("records", "tokens", "validation_tokens")),
            f"{row['share']:.1%}",
            f"{row['passes']:.2f}" + " (capped)" * row["capped"],
        ]
        for row in compute_data_plan(mixture)
    ]
    lines = [
        f"Data plan: {mode}, {mixture.total_steps:,} steps of {sampling_config.batch:,} {unit}, "
        f"shares by {sampling_config.mix_by}",
        _format_table(["source", "records", "tokens", "held out", "share", "passes"], rows),
    ]
    if sampling_config.epochs and not np.allclose(
        mixture.sampling_weights, mixture.sizes / mixture.sizes.sum()
    ):
        lines.append(
            "In whole passes, weights and temperature set only the order. For an endless mix that follows "
            "them, set trainer.max_steps and not data.epochs."
        )
    return "\n".join([*lines, *_format_exclusions(mixture.sources)])


def _format_exclusions(sources: Sequence[Source]) -> list[str]:
    """Returns a heading and a line per source and reason, or no lines if nothing was excluded."""
    record_counts: Counter[tuple[str, str]] = Counter()
    files: dict[tuple[str, str], list[str]] = {}
    for exclusion in list_exclusions(sources):
        key = exclusion["source"], exclusion["reason"]
        record_counts[key] += exclusion["records"] or 0
        files.setdefault(key, []).extend([exclusion["file"]] if exclusion.get("file") else [])
    lines = []
    for (source, reason), count in record_counts.items():
        file_names = files[source, reason]
        location = ", ".join(file_names[:3]) + f" and {len(file_names) - 3} more files" * (
            len(file_names) > 3
        )
        description = (
            f"{count:,} record{'s' * (count != 1)}" + f" in {location}" * bool(location)
            if count
            else location
        )
        lines.append(f"  {source}: {reason}: {description}")
    return ["Left out or cut short:", *_truncate_lines(lines)] if lines else []


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    """Returns a text table with the first column left-aligned and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def format_row(row: list[str]) -> str:
        return "  " + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])

    return "\n".join([format_row(header), *_truncate_lines([format_row(row) for row in rows])])


def _truncate_lines(lines: list[str]) -> list[str]:
    omitted_count = len(lines) - _MAX_ROWS
    if omitted_count <= 0:
        return lines
    return [*lines[:_MAX_ROWS], f"  and {omitted_count:,} more, listed in the run directory's run.json"]


def format_results(plan: list[dict[str, Any]], summary: dict[str, Any]) -> str:
    """Returns a run's step count, and each source's tokens and validation loss, as text."""
    losses = summary["source_val_loss"]
    rows = [
        [
            name := row["source"],
            f"{summary['source_tokens'].get(name, 0):,}",
            f"{summary['source_tokens'].get(name, 0) / summary['tokens']:.1%}",
            f"{losses[name]:.4f}" if losses.get(name) is not None else "-",
        ]
        for row in plan
    ]
    skipped = f", {summary['skipped_steps']} of them skipped" * bool(summary["skipped_steps"])
    heading = f"Trained {summary['steps']:,} steps{skipped}, on {summary['tokens']:,} tokens"
    return f"{heading}\n{_format_table(['source', 'tokens', 'share of tokens', 'validation loss'], rows)}"


def prepare(settings: Settings) -> None:
    """Fills the token cache and prints the data plan."""
    suppress_library_messages()
    data, _ = build_data(settings, build_callbacks(settings))
    print(f"{format_data_plan(data.mixture)}\nThe tokens are in {data.settings.get_cache_directory()}")


def dry_run(settings: Settings) -> None:
    """Prints the data plan, the parameter count and a memory estimate, without training."""
    suppress_library_messages()
    data, config = build_data(settings, build_callbacks(settings))
    trainer, task = settings["trainer"], build_task(settings, config)
    cost = task.estimate_cost()
    memory_bytes = cost.estimate_memory(
        data.settings.micro_batch_limit,
        shards=distributed.get_world_size(trainer) if trainer["strategy"] == "fsdp" else 1,
        mixed=choose_precision(trainer) != "32-true",
        checkpointing=task.activation_checkpointing,
    )
    breakdown = ", ".join(f"{name} {size / 2**30:.2f}" for name, size in memory_bytes.items())
    print(format_data_plan(data.mixture))
    print(f"Model: {cost.parameters:,} parameters, {cost.trainable:,} of them trained")
    print(f"Memory per device, roughly: {sum(memory_bytes.values()) / 2**30:.2f} GiB ({breakdown})")
