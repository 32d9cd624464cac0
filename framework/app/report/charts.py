"""Renders the templates, formats numbers, and draws line charts as inline SVG of bounded size.

Templates escape every value. Matplotlib draws only lines and numbers. Names go in a legend that the template
writes as HTML, so `$`, a leading underscore and non-Latin scripts need no special handling.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from io import StringIO
from typing import Any

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

_MISSING_VALUE = "–"
COLOURS = ("#2563c9", "#e0801a", "#17936b", "#9350c4", "#d6548f", "#1ba3c0", "#8a6a3f", "#8f9b16")
INK, GREY = "#1d2733", "#aab2bd"
_MAX_POINTS = 400  # per line: about one per pixel
_LOG_SCALE_RATIO = 30  # the y axis is logarithmic if maximum / minimum exceeds this
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "trimtab",  # the same logs give the same page
    "font.size": 9,
    "axes.edgecolor": "#c9cfd7",
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e9ecf0",
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
    **{f"{axis}tick.labelcolor": "#66707d" for axis in "xy"},
    "xtick.major.pad": 6,
}


# Templates and their filters


def render_template(template: str, **content: Any) -> str:
    return _get_environment().get_template(template).render(content)


def format_compact(value: float, digits: int = 3) -> str:
    """Returns `value` with `digits` significant digits and a suffix: 1024062 becomes 1.02M."""
    value = float(f"{value:.{digits}g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}".replace("e-0", "e-")


def format_number(value: float | None, format_spec: str = ".4f") -> str:
    """Returns `value` formatted with `format_spec`, or a dash if it is None or not finite."""
    if value is None or not math.isfinite(value):
        return _MISSING_VALUE
    return format(value, ".3g" if format_spec.startswith(".") and abs(value) >= 1e6 else format_spec)


def format_duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.3g} s"


def truncate_text(text: str, length: int = 600) -> str:
    """Returns `text`, with its middle removed if it is longer than `length`."""
    return text if len(text) <= length else f"{text[: length * 2 // 3]} […] {text[-length // 3 :]}"


def format_setting(value: Any) -> str:
    """Returns `value` as it would be written in an override."""
    return truncate_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 200)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (format_compact, format_number, format_duration, truncate_text, format_setting)
    environment.filters |= {function.__name__: function for function in filters}
    return environment


# Charts


@dataclass(frozen=True)
class Line:
    """One series of a chart."""

    name: str  # a line with an empty name is omitted from the legend
    steps: np.ndarray
    values: np.ndarray
    colour: str = COLOURS[0]
    dashed: bool = False
    stepwise: bool = False  # each value is constant until the next entry of `steps`
    show_points: bool = False  # draw a dot at each value, if there are at most 30


@dataclass(frozen=True)
class Markers:
    """Events drawn on a chart's first line, or at the top edge where that line's value is not finite."""

    name: str
    steps: np.ndarray
    colour: str
    marker: str  # a Matplotlib marker code
    glyph: str  # the same symbol as a character, for the legend


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    legend: list[Line | Markers] = field(default_factory=list)
    note: str = ""


def get_colour(rank: int) -> str:
    """Returns the colour of the series at `rank`, or grey if the palette has too few."""
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def downsample_series(
    steps: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the middle step and the mean, minimum and maximum finite value of up to _MAX_POINTS bins."""
    starts = np.arange(0, len(steps), -(-len(steps) // _MAX_POINTS))
    finite = np.isfinite(values)
    values = np.where(finite, values, np.nan)
    with np.errstate(all="ignore"):
        means = np.add.reduceat(np.where(finite, values, 0), starts) / np.add.reduceat(finite * 1, starts)
    midpoints = (steps[starts] + np.maximum.reduceat(steps, starts)) / 2
    return midpoints, means, np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)


def create_chart(
    title: str,
    lines: Sequence[Line],
    markers: Sequence[Markers] = (),
    *,
    note: str = "",
    percent: bool = False,
    from_zero: bool = False,
) -> Chart | None:
    """Returns a line chart, or None if no line has a finite value."""
    lines = [line for line in lines if np.isfinite(line.values).any()]
    markers = [marker_set for marker_set in markers if len(marker_set.steps)]
    if not lines:
        return None
    # The user's own matplotlibrc may enable TeX or a dark background.
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.4, 2.35))
        axes = figure.add_axes((0.085, 0.1, 0.89, 0.87))
        for line in reversed(lines):  # so that the first line is drawn on top
            _draw_line(axes, line)
        for marker_set in markers:
            _draw_markers(axes, marker_set, lines[0])
        _configure_axes(axes, lines, percent, from_zero or percent)
        text = StringIO()
        FigureCanvasSVG(figure).print_svg(text, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Drop the width and height, so that the page sets the size, and the style sheet, which would apply to the
    # entire page.
    svg = text.getvalue()
    svg = svg[svg.index("viewBox=") : svg.index("<defs>")] + svg[svg.index("</defs>") + len("</defs>") :]
    return Chart(title, Markup(f"<svg {svg}"), [*(line for line in lines if line.name), *markers], note)


def _draw_line(axes: Axes, line: Line) -> None:
    steps, values = line.steps, line.values
    # Lines with `stepwise` or `show_points` come from logs that were subsampled as they were read.
    if len(steps) > _MAX_POINTS and not (line.stepwise or line.show_points):
        steps, values, minima, maxima = downsample_series(steps, values)
        if line.colour != GREY:
            axes.fill_between(steps, minima, maxima, color=line.colour, alpha=0.25, linewidth=0.7)
    axes.plot(
        steps,
        values,
        color=line.colour,
        linewidth=1 if line.dashed else 1.3,
        linestyle=(0, (4, 2.5)) if line.dashed else "-",
        drawstyle="steps-post" if line.stepwise else "default",
        marker="o" if np.isfinite(values).sum() <= (30 if line.show_points else 1) else "",
        markersize=2.8,
    )


def _draw_markers(axes: Axes, markers: Markers, line: Line) -> None:
    heights = line.values[np.searchsorted(line.steps, markers.steps).clip(max=len(line.steps) - 1)]
    # Of markers that would overlap, draw only the highest.
    order = np.argsort(-np.nan_to_num(heights, nan=np.inf), kind="stable")
    _, first_indices = np.unique(
        markers.steps[order] * (_MAX_POINTS // 4) // line.steps[-1], return_index=True
    )
    steps, heights = markers.steps[order[first_indices]], heights[order[first_indices]]
    finite = np.isfinite(heights)
    for mask, y_values, transform in (
        (finite, heights, axes.transData),
        (~finite, np.ones(len(steps)), axes.get_xaxis_transform()),
    ):
        if mask.any():
            axes.plot(
                steps[mask],
                y_values[mask],
                markers.marker,
                color=markers.colour,
                markersize=5.5,
                markerfacecolor="none" if markers.marker == "o" else markers.colour,
                markeredgewidth=1.2,
                transform=transform,
                clip_on=False,
                gid=markers.name,
            )


def _configure_axes(axes: Axes, lines: Sequence[Line], percent: bool, from_zero: bool) -> None:
    """Sets the scale, limits, ticks and tick labels of both axes."""
    values = np.concatenate([line.values for line in lines])
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    if (
        not from_zero
        and len(positive)
        and values.min() >= 0
        and values.max() > _LOG_SCALE_RATIO * positive.min()
    ):
        axes.set_yscale("log", nonpositive="mask")
        few_decades = values.max() < 1000 * positive.min()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if few_decades else (1,), numticks=7))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if from_zero:
        axes.set_ylim(0, 1.08 * values.max() or 1)
    last_step = max(1, *(line.steps[-1] for line in lines))
    axes.set_xlim(-0.01 * last_step, 1.01 * last_step)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(lambda value, _: format_compact(value))
    axes.yaxis.set_major_formatter(
        lambda value, _: f"{100 * value:g}%" if percent else format_compact(value, 5)
    )
