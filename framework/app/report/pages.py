"""Assembles the page about one run, and the page that compares several runs."""

import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from framework.app.report.charts import COLOURS, INK, Chart, Line, create_chart, get_colour, render_template
from framework.app.report.history import RunHistory
from framework.app.report.sections import (
    colour_rollouts,
    create_curriculum_chart,
    create_position_table,
    create_ranking_chart,
    create_source_rows,
    create_spike_markers,
    create_token_fraction_chart,
    select_worst_spikes,
)
from framework.app.run_directory import RunDirectory
from framework.app.settings import diff_settings, flatten_settings

_MAX_PLOTTED_RUNS = 32


def render_run_page(history: RunHistory) -> str:
    """Returns the HTML of one run's report."""
    steps, run_directory = history.steps, history.run_directory
    spikes = [spike for spike in run_directory.get_log("spikes") if spike["step"] <= history.last_step]
    markers, sources = create_spike_markers(spikes), create_source_rows(history)
    # Samples are written when a run finishes, so they are stale once the run is extended.
    samples = run_directory.read_samples() if history.is_finished else {}
    with np.errstate(all="ignore"):
        throughput = steps["tokens"] / steps["seconds"]
    charts = [
        create_chart("Training loss", [Line("", steps["step"], steps["loss"])], markers),
        _create_validation_chart(history, sources),
        create_ranking_chart(history),
        create_token_fraction_chart(history, sources),
        create_curriculum_chart(history, sources),
        create_chart(
            "Gradient norm", [Line("", steps["step"], steps["grad_norm"])], markers, note="before clipping"
        ),
        create_chart("Learning rate", [Line("", steps["step"], steps["lr"])], from_zero=True),
        create_chart(
            "Throughput", [Line("", steps["step"], throughput)], note="tokens a second", from_zero=True
        ),
    ]
    excluded = sorted(history.manifest["excluded"], key=lambda note: -(note["records"] or 0))
    return render_template(
        "run.html",
        name=run_directory.path.resolve().name,
        history=history,
        charts=[chart for chart in charts if chart],
        sources=sources,
        actions=Counter(spike["action"] for spike in spikes),
        spikes=select_worst_spikes(history, spikes),
        positions=create_position_table(history.latest_validation["metrics"]),
        rollouts=colour_rollouts(samples.get("roll_outs", []), samples.get("advantages", False)),
        samples=samples,
        excluded=excluded,
        changes=list(run_directory.get_log("changes")),
        # A tracker's settings may hold credentials, and reports are often shared.
        settings=[
            (key, value) for key, value in flatten_settings(history.settings) if not key.startswith("logger.")
        ],
    )


def _create_validation_chart(history: RunHistory, sources: list[dict[str, Any]]) -> Chart | None:
    validated_sources = [
        row for row in sources if row["source"] in history.latest_validation["source_val_loss"]
    ]
    lines = [
        Line(
            row["source"],
            *history.get_validation_series("source_val_loss", row["source"]),
            row["colour"],
            show_points=True,
        )
        for row in validated_sources[: len(COLOURS)]
    ]
    if len(validated_sources) > 1:
        lines.append(Line("mean", *history.get_validation_series("val_loss"), INK, dashed=True))
    note = f"{len(COLOURS)} of {len(validated_sources):,} sources" * (len(validated_sources) > len(COLOURS))
    return create_chart("Validation loss", lines, note=note)


def render_comparison_page(runs: list[RunDirectory]) -> str:
    """Returns the HTML that ranks `runs` by their latest validation loss."""
    histories = sorted(map(RunHistory, runs), key=_get_latest_loss)
    paths = [history.run_directory.path.resolve() for history in histories]
    parent = Path(os.path.commonpath([path.parent for path in paths]))
    names = [str(path.relative_to(parent)) for path in paths]
    keys = sorted(
        {key for other in histories[1:] for key in diff_settings(histories[0].settings, other.settings)}
    )
    rows = [
        {
            "name": name,
            "colour": get_colour(rank),
            "history": history,
            "settings": dict(flatten_settings(history.settings)),
        }
        for rank, (name, history) in enumerate(zip(names, histories, strict=True))
    ]
    plotted_runs = [
        (name if rank < len(COLOURS) else "", history, get_colour(rank))
        for rank, (name, history) in enumerate(zip(names[:_MAX_PLOTTED_RUNS], histories, strict=False))
    ]

    def create_lines(column: str) -> list[Line]:
        return [
            Line(name, history.steps["step"], history.steps[column], colour)
            for name, history, colour in plotted_runs
        ]

    validation = [
        Line(name, *history.get_validation_series("val_loss"), colour, show_points=True)
        for name, history, colour in plotted_runs
    ]
    note = f"the best {_MAX_PLOTTED_RUNS} runs" * (len(runs) > _MAX_PLOTTED_RUNS)
    charts = [
        create_chart("Validation loss", validation, note=note),
        create_chart("Training loss", create_lines("loss"), note=note),
        create_chart("Gradient norm", create_lines("grad_norm"), note=note),
        create_chart("Learning rate", create_lines("lr"), note=note, from_zero=True),
    ]
    source_names = [name for history in histories for name in history.latest_validation["source_val_loss"]]
    return render_template(
        "comparison.html",
        name=f"{len(runs)} runs",
        rows=rows,
        keys=keys,
        charts=[chart for chart in charts if chart],
        sources=list(dict.fromkeys(source_names)),
        comparable=len({_get_comparability_key(history) for history in histories if history.validation}) < 2,
    )


def _get_latest_loss(history: RunHistory) -> float:
    """Returns the latest validation loss, or infinity if there is none."""
    return math.inf if (loss := history.latest_validation["val_loss"]) is None else loss


def _get_comparability_key(history: RunHistory) -> tuple[str, frozenset[tuple[str, str]]]:
    """Returns the task and validation data, which must be equal for two runs' losses to be comparable."""
    source_losses = history.latest_validation["source_val_loss"]
    sources = [
        source for source in history.manifest["fingerprint"]["sources"] if source["name"] in source_losses
    ]
    return history.settings["task"]["_target_"], frozenset(
        (source["content"], source["tokenizer"]) for source in sources
    )
