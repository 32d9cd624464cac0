"""Formats the results of the benchmarks and studies, and prints them as Markdown tables."""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from statistics import mean, median, stdev
from typing import Any


def format_median_range(values: Sequence[float], format_spec: str = ",.0f") -> str:
    """Returns "median (minimum–maximum)"."""
    return f"{median(values):{format_spec}} ({min(values):{format_spec}}–{max(values):{format_spec}})"


def format_mean_std(values: Sequence[float]) -> str:
    """Returns "mean ± standard deviation", or the value if there is only one."""
    return f"{mean(values):.3f} ± {stdev(values):.3f}" if len(values) > 1 else f"{values[0]:.3f}"


def format_median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Returns the median of the pairwise ratios, in bold."""
    return f"**{median(a / b for a, b in zip(numerators, denominators, strict=True)):.2f}×**"


def print_row(*values: Any, header: bool = False) -> None:
    """Prints a table row to the original stdout, even while `sys.stdout` is redirected."""
    row = f"| {' | '.join(map(str, values))} |"
    print(f"\n{row}\n{'|---' * len(values)}|" if header else row, file=sys.__stdout__, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print_row(*header, header=True)
    for row in rows:
        print_row(*row)


def print_machine_info(*packages: str) -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.2f} before the run; {versions}")
