"""Computes the tables and charts of a run page's sections: mixing, spikes and value models."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from framework.app.report.charts import COLOURS, GREY, INK, Chart, Line, Markers, create_chart, get_colour
from framework.app.report.history import RunHistory
from framework.app.run_directory import RunDirectory
from framework.errors import UserError

Spike = dict[str, Any]

MAX_SPIKES = 20
_BASELINE_RADIUS = 50  # steps on each side of a spike, whose median is its baseline
# For each action: the legend name, colour, Matplotlib marker and legend glyph.
_MARKER_STYLES = {
    "none": ("spike", "#d97706", "o", "○"),
    "skip": ("skipped", "#d12f2f", "x", "×"),
    "rollback": ("rollback", INK, "<", "◀"),
}

_METRIC_HEADINGS = {
    "mse": "MSE",
    "r2": "R²",
    "explained_variance": "Explained variance",
    "auroc": "AUROC",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
}
_TOKENS_AT_EACH_END = 300
_LOW_RGB, _MIDDLE_RGB, _HIGH_RGB = (240, 160, 110), (247, 247, 245), (120, 175, 240)


# Mixing


def create_source_rows(history: RunHistory) -> list[dict[str, Any]]:
    """Returns the data plan's rows with their results, in descending order of requested token fraction.

    Each row has the colour that its source keeps in every chart.
    """
    plan, (steps, fractions) = history.manifest["plan"], _compute_requested_fractions(history)
    requested = np.diff(steps) @ fractions[:-1] / steps[-1] if history.last_step else fractions[0]
    if history.is_finished:
        tokens = np.array([history.summary["source_tokens"].get(name, 0) for name in history.source_names])
    else:
        tokens = history.window_tokens.sum(0)
    achieved = _normalize_rows(tokens)
    return [
        plan[index]
        | {
            "index": index,
            "colour": get_colour(rank),
            "requested": requested[index],
            "achieved": achieved[index],
            "val_loss": history.latest_validation["source_val_loss"].get(history.source_names[index]),
        }
        for rank, index in enumerate(np.argsort(-requested, kind="stable").tolist())
    ]


def create_token_fraction_chart(history: RunHistory, sources: list[dict[str, Any]]) -> Chart | None:
    """Returns each source's achieved and requested fraction of tokens over time, or None for one source."""
    trained_sources = [row for row in sources if row["requested"] > 0 or row["achieved"] > 0]
    if len(trained_sources) < 2 or not history.last_step:
        return None
    steps, requested = _compute_requested_fractions(history)
    achieved = _normalize_rows(history.window_tokens)
    midpoints = np.convolve(history.window_edges, [0.5, 0.5], "valid")
    lines = []
    for row in trained_sources[: len(COLOURS)]:
        lines.append(Line(row["source"], midpoints, achieved[:, row["index"]], row["colour"]))
        lines.append(Line("", steps, requested[:, row["index"]], row["colour"], dashed=True, stepwise=True))
    note = "achieved; dashed as asked" + _format_truncation_note(len(trained_sources))
    return create_chart("Share of tokens", lines, note=note, percent=True)


def create_curriculum_chart(history: RunHistory, sources: list[dict[str, Any]]) -> Chart | None:
    """Returns the weights of the largest buckets over time, or None if the run has no curriculum."""
    if not history.curriculum:
        return None
    names, steps, weights = _get_curriculum_weights(history)
    largest_indices = sorted(np.argsort(-weights.mean(0), kind="stable")[: len(COLOURS)].tolist())
    colours = {row["source"]: row["colour"] for row in sources} if _are_buckets_sources(history) else {}
    unused_colours = (
        colour for colour in COLOURS if colour not in {colours.get(names[i]) for i in largest_indices}
    )
    lines = []
    for index in largest_indices:
        if (colour := colours.get(names[index], GREY)) == GREY:
            colour = next(unused_colours)
        lines.append(Line(names[index], steps, weights[:, index], colour, stepwise=True))
    note = ("by source" if colours else "by bucket") + _format_truncation_note(len(names))
    return create_chart("Curriculum weights", lines, note=note, percent=True)


def _compute_requested_fractions(history: RunHistory) -> tuple[np.ndarray, np.ndarray]:
    """Returns steps from 0 to the last, and the [steps, sources] token fractions requested after each."""
    plan = history.manifest["plan"]
    if _are_buckets_sources(history):
        names, steps, weights = _get_curriculum_weights(history)
        source_indices = {name: index for index, name in enumerate(history.source_names)}
        fractions = np.zeros((len(steps), len(plan)))
        fractions[:, [source_indices[name] for name in names]] = weights
    else:
        steps, fractions = np.array([0, history.last_step]), np.array([[row["share"] for row in plan]] * 2)
    if history.manifest["recipe"]["mix_by"] == "records":
        fractions = fractions * [row["tokens"] / max(row["records"], 1) for row in plan]
    return steps, _normalize_rows(fractions)


def _are_buckets_sources(history: RunHistory) -> bool:
    """Returns whether the run has a curriculum whose buckets are its sources."""
    return bool(history.curriculum) and set(history.curriculum[-1]["buckets"]) <= set(history.source_names)


def _get_curriculum_weights(history: RunHistory) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Returns the bucket names, steps from 0 to the last, and the [steps, buckets] weights after each."""
    entries = history.curriculum
    steps = np.array([0, *(entry["step"] for entry in entries[1:]), history.last_step])
    weights = np.array([entry["weights"] for entry in [*entries, entries[-1]]])
    return entries[-1]["buckets"], steps.clip(max=history.last_step), weights


def _normalize_rows(amounts: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return amounts / amounts.sum(-1, keepdims=True)


def _format_truncation_note(count: int) -> str:
    return f"; the largest {len(COLOURS)} of {count:,}" * (count > len(COLOURS))


# Spikes


def create_spike_markers(spikes: list[Spike]) -> list[Markers]:
    """Returns the chart markers of `spikes`, grouped by action."""
    return [
        Markers(name, np.array([spike["step"] for spike in spikes if spike["action"] == action]), *style)
        for action, (name, *style) in _MARKER_STYLES.items()
    ]


def select_worst_spikes(history: RunHistory, spikes: list[Spike]) -> list[Spike]:
    """Returns up to MAX_SPIKES spikes in step order, with their suspects' texts if those are cached.

    Up to half of MAX_SPIKES is reserved for rollbacks. The rest are the highest spikes.
    """
    if len(spikes) > MAX_SPIKES:
        step_indices = np.searchsorted(history.steps["step"], [spike["step"] for spike in spikes])
        heights = np.maximum(
            *(_compute_relative_heights(history.steps[name], step_indices) for name in ("loss", "grad_norm"))
        )
        rollbacks = [index for index, spike in enumerate(spikes) if spike["action"] == "rollback"]
        heights[rollbacks[: MAX_SPIKES // 2]] = np.inf
        spikes = [spikes[index] for index in sorted(np.argsort(-heights, kind="stable")[:MAX_SPIKES])]
    if any(spike["suspects"] for spike in spikes):
        # Without the token cache, suspects are named by file and line alone.
        with suppress(OSError, UserError):
            _add_suspect_texts(history.run_directory, spikes)
    return spikes


def _compute_relative_heights(values: np.ndarray, step_indices: np.ndarray) -> np.ndarray:
    """Returns the relative rise of each value at `step_indices` over its local median. NaN is highest."""
    max_height = float(np.finfo(np.float32).max)
    values = np.nan_to_num(values, nan=max_height)
    offsets = np.arange(-_BASELINE_RADIUS, _BASELINE_RADIUS, 5)
    neighbour_indices = (step_indices[:, None] + offsets).clip(0, len(values) - 1)
    baselines = np.median(values[neighbour_indices], axis=1)
    heights = (values[step_indices] - baselines) / np.abs(baselines).clip(min=1e-12)  # a loss may be negative
    return np.where(values[step_indices] < max_height, heights, max_height)


def _add_suspect_texts(run_directory: RunDirectory, spikes: list[Spike]) -> None:
    """Sets `text` and `sequences` on each suspect in `spikes`, by replaying its step."""
    from framework.app.inspect import StepReplayer  # slow to import, and most runs have no spike

    replayer = StepReplayer(run_directory, rebuild_cache=False)
    for spike in (spike for spike in spikes if spike["suspects"]):
        for step in replayer.replay_steps(spike["step"], spike["step"]):
            records = [
                (row["source"], row["file"], row["line"])
                for row in replayer.describe_sequences(step, include_text=False)
            ]
            for suspect in spike["suspects"]:
                if (record := (suspect["source"], suspect["file"], suspect["line"])) in records:
                    # Only this sequence is decoded, because a step may have millions of tokens.
                    indices = [records.index(record)]
                    single_sequence_step = replace(
                        step, sequences=step.sequences[indices], source_indices=step.source_indices[indices]
                    )
                    (row,) = replayer.describe_sequences(single_sequence_step, include_text=True)
                    suspect["text"] = row["text"]
                    suspect["sequences"] = records.count(record)


# Value models


def create_ranking_chart(history: RunHistory) -> Chart | None:
    """Returns the best-of-n reward beside the oracle's and a random pick's, or None without those metrics."""
    lines = [
        Line(
            "the model's pick",
            *history.get_validation_series("metrics", "best_of_n"),
            COLOURS[0],
            show_points=True,
        ),
        Line("the best pick", *history.get_validation_series("metrics", "oracle"), INK, dashed=True),
        Line("a random pick", *history.get_validation_series("metrics", "random_pick"), GREY, dashed=True),
    ]
    return create_chart("Best of n", lines, note="mean reward of the roll-out picked for each prompt")


def create_position_table(metrics: dict[str, float | None]) -> dict[str, Any]:
    """Returns the headings of the metrics that are present, and their values for each window of positions."""
    names = [name for name in _METRIC_HEADINGS if name in metrics]
    suffixes = [key.removeprefix("count") for key in metrics if key.partition("/")[0] == "count"]
    rows = [
        (
            _format_window_name(suffix),
            metrics[f"count{suffix}"],
            [metrics.get(name + suffix) for name in names],
        )
        for suffix in suffixes
    ]
    return {"headings": [_METRIC_HEADINGS[name] for name in names], "rows": rows}


def _format_window_name(suffix: str) -> str:
    """Returns the inclusive range for a metric suffix: "/tokens_1_17" becomes "1–16"."""
    if not suffix:
        return "all"
    start, _, end = suffix.removeprefix("/tokens_").partition("_")
    return f"{start}–{int(end) - 1}" if end.isdigit() else f"from {start}"


def colour_rollouts(rollouts: list[dict[str, Any]], advantages: bool) -> dict[str, Any]:
    """Returns each roll-out with (text, value, colour) for its tokens, and the colour scale's legend."""
    numbers = [
        value
        for rollout in rollouts
        for value in (rollout["reward"], *rollout["values"])
        if value is not None
    ]
    low, high = min(numbers, default=0), max(numbers, default=1)
    if advantages:  # centre the scale on 0, regardless of the rewards
        high = max((abs(value) for rollout in rollouts for value in rollout["values"] if value), default=1)
        low = -high
    elif low >= 0 and high <= 1:
        low, high = 0, 1

    def interpolate_colour(value: float | None) -> str:
        if value is None:
            return "none"
        scale = (low, (low + high) / 2, high)
        channels = (
            np.interp(value, scale, channel) for channel in zip(_LOW_RGB, _MIDDLE_RGB, _HIGH_RGB, strict=True)
        )
        return "#" + "".join(f"{round(channel):02x}" for channel in channels)

    coloured = []
    for rollout in rollouts:
        tokens = list(zip(rollout["tokens"], rollout["values"], strict=True))
        if len(tokens) > 2 * _TOKENS_AT_EACH_END:
            tokens[_TOKENS_AT_EACH_END:-_TOKENS_AT_EACH_END] = [(" […] ", None)]
        coloured.append(
            rollout | {"tokens": [(text, value, interpolate_colour(value)) for text, value in tokens]}
        )
    return {
        "coloured": coloured,
        "scale": [(value, interpolate_colour(value)) for value in np.linspace(low, high, 5)],
    }
