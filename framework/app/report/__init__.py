"""Implements `trimtab report`: a self-contained HTML page about one run or several. Does not import torch.

history:   reads a run's logs into arrays
sections:  computes a run page's data on mixing, spikes and values
pages:     assembles the run page and the comparison page
charts:    draws the charts and renders the templates
"""

from pathlib import Path
from typing import Any

from framework.app.report.history import RunHistory
from framework.app.report.pages import render_comparison_page, render_run_page
from framework.app.run_directory import RunDirectory
from framework.errors import UserError
from framework.files import write_atomically

_RUN_REPORT_NAME = "report.html"


def write_report(runs: list[RunDirectory], output_path: Path, summary: dict[str, Any] | None = None) -> None:
    """Writes the report of one run, or the comparison of several, to `output_path`.

    `summary` replaces the summary.json of a single run that has not written it yet.
    """
    page = render_run_page(RunHistory(runs[0], summary)) if len(runs) == 1 else render_comparison_page(runs)
    with write_atomically(output_path) as partial_path:
        partial_path.write_text(page, encoding="utf-8", errors="replace")


def report(run: list[Path], out: Path | None) -> None:
    """Writes the report for the runs or sweeps at the paths `run`, and prints its path."""
    runs = list(
        {
            run_directory.path.resolve(): run_directory for path in run for run_directory in _find_runs(path)
        }.values()
    )
    if out is None and len(runs) == 1:
        out = runs[0].path / _RUN_REPORT_NAME
    elif out is None:
        out = (run[0] if len(run) == 1 else Path()) / "comparison.html"
    _check_output_path(out, runs)
    try:
        write_report(runs, out)
    except PermissionError as error:
        raise UserError(f"{error.filename}: {error.strerror}. To write elsewhere, give --out.") from None
    print(f"Report: {out}")


def _find_runs(path: Path) -> list[RunDirectory]:
    """Returns the run at `path`, or the jobs of the sweep at `path`."""
    job_directories = (
        []
        if RunDirectory(path).is_initialized
        else sorted(manifest_path.parent for manifest_path in path.glob("*/run.json"))
    )
    return [RunDirectory.open_existing(directory) for directory in job_directories or [path]]


def _check_output_path(output_path: Path, runs: list[RunDirectory]) -> None:
    """Raises UserError if `output_path` cannot be an HTML file, or is the report of another run."""
    if (
        output_path.is_dir()
        or output_path.suffix not in (".html", ".htm")
        or any(map(Path.is_file, output_path.parents))
    ):
        raise UserError(f"--out is {output_path}; give the path of a file whose name ends in .html.")
    output_directory = output_path.resolve().parent
    is_run_report = output_path.name == _RUN_REPORT_NAME and RunDirectory(output_directory).is_initialized
    if is_run_report and [run.path.resolve() for run in runs] != [output_directory]:
        raise UserError(f"--out is {output_path}, which is that run's own report; choose another name.")
