"""`trimtab report`: the page about one run, and the comparison of several."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
import yaml

from framework.app.cli import main
from framework.app.report import history, report
from framework.app.report.charts import downsample_series
from framework.app.report.history import RunHistory
from framework.app.report.sections import MAX_SPIKES, create_source_rows, create_token_fraction_chart
from framework.app.run_directory import RunDirectory
from framework.errors import UserError
from framework.files import JsonlLog
from tests.support import ROOT, make_rollout_records, read_jsonl, write_jsonl

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:Glyph")

SPECIAL_NAME = "_<b>$x^$ 漢字},"
MARKUP = "<script>alert(1)</script> & {{ 7 * 7 }}"
SMALL_OVERRIDES = ["model.config.hidden_size=16", "model.config.num_hidden_layers=1", "data.batch_tokens=512"]


class ParsedPage(HTMLParser):
    """The visible text, tables and tags of a report."""

    def __init__(self, path):
        super().__init__()
        self.html = path.read_text(encoding="utf-8")
        self.tags, self.tables, self.texts_by_tag, self.text, self._open_tags = set(), {}, {}, "", []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "table":
            self._table = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._table.append([])
        elif tag in ("td", "th", "h3", "pre", "dd", "figcaption"):
            self._open_tags.append((tag, len(self.text)))

    def handle_endtag(self, tag):
        if self._open_tags and self._open_tags[-1][0] == tag:
            text = self.text[self._open_tags.pop()[1] :]
            texts = self._table[-1] if tag in ("td", "th") else self.texts_by_tag.setdefault(tag, [])
            texts.append(text if tag == "pre" else " ".join(text.split()))

    def handle_data(self, data):
        self.text += data

    def get_rows(self, table):
        """Returns the rows of the table with id `table`, keyed by their first column."""
        headings, *rows = self.tables[table]
        return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}

    def count_markers(self, name):
        """Returns the number of markers called `name` on the training loss chart."""
        group = re.search(rf'<g id="{name}">(.*?)</g>', self.html, re.DOTALL)
        return group[1].count("<use") if group else 0


def train_in_process(directory, *overrides):
    """Trains a small model in `directory` and returns the run directory."""
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", sys.argv)
        patch.setattr(sys, "path", list(sys.path))
        main(["train", "run_dir=run", "trainer.accelerator=cpu", *SMALL_OVERRIDES, *overrides])
    return directory / "run"


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    special_path = write_jsonl(
        directory / "odd.jsonl", [{"text": f"{MARKUP} {line}"} for line in range(1, 101)]
    )
    plain_records = [{"text": f"line {line}"} for line in range(1, 501)]
    plain_path = write_jsonl(directory / "plain.jsonl", [*plain_records, {"text": ""}])
    sources = {SPECIAL_NAME: {"path": special_path, "weight": 3}, "plain": {"path": plain_path, "weight": 1}}
    (directory / "experiment").mkdir()
    experiment = yaml.safe_dump({"data": {"sources": sources}}, sort_keys=False)
    (directory / "experiment" / "odd.yaml").write_text(f"# @package _global_\n{experiment}")
    curriculum_overrides = ("curriculum=progress", "curriculum.every_n_steps=10", "trainer.max_steps=30")
    return train_in_process(
        directory, "+experiment=odd", *curriculum_overrides, "--config-dir", str(directory)
    )


def copy_run(trained_run, path):
    return shutil.copytree(
        trained_run, path, ignore=shutil.ignore_patterns("checkpoints", "export", "*.html")
    )


@pytest.fixture
def run(trained_run, tmp_path):
    return copy_run(trained_run, tmp_path / "run")


def render_page(run):
    report([run], None)
    return ParsedPage(run / "report.html")


def edit_file(path, modify):
    """Rewrites a JSON, JSON Lines or YAML file after `modify` has mutated its content."""
    if path.suffix == ".jsonl":
        modify(content := read_jsonl(path))
        write_jsonl(path, content)
    else:
        load, dump = (json.loads, json.dumps) if path.suffix == ".json" else (yaml.safe_load, yaml.safe_dump)
        modify(content := load(path.read_text(encoding="utf-8")))
        path.write_text(dump(content))


def make_spike(step, action="skip", suspects=()):
    signals = {"signals": ["loss"], "loss": 9.5, "grad_norm": None}
    return {"step": step, "action": action, "suspects": list(suspects), **signals}


def test_training_writes_report_with_its_results(trained_run, run):
    page, summary = ParsedPage(trained_run / "report.html"), RunDirectory(trained_run).read_summary()
    assert "Finished after 30 steps." in page.text
    assert page.texts_by_tag["dd"][0] == f"{summary['val_loss']:.4f}"
    for name, row in (rows := page.get_rows("sources")).items():
        assert row["Validation loss"] == f"{summary['source_val_loss'][name]:.4f}"
        assert row["Achieved share"] == f"{summary['source_tokens'][name] / summary['tokens']:.2%}"
    assert list(rows) == [SPECIAL_NAME, "plain"]
    assert [title.split()[0] for title in page.texts_by_tag["h3"]] == [
        *("Training", "Validation", "Share", "Curriculum", "Gradient", "Learning", "Throughput")
    ]
    assert page.texts_by_tag["figcaption"][1] == f"{SPECIAL_NAME} plain mean"
    excluded = page.get_rows("excluded")["plain"]
    assert (excluded["First lines"], excluded["Records"]) == ("501", "1")
    assert not re.search(r'src=|href="[^#]|url\([^#]|@import', page.html)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert render_page(run).html == page.html


def test_report_command_does_not_import_torch(run):
    write_jsonl(
        run / "spikes.jsonl", [make_spike(3, suspects=[{"source": "", "file": "", "line": 1, "loss": 1}])]
    )
    code = "import sys, framework.app.cli as c; c.main(); assert not {'torch', 'lightning'} & {*sys.modules}"
    result = subprocess.run(
        [sys.executable, "-c", code, "report", run], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, f"Report: {run / 'report.html'}\n"), result.stderr


@pytest.fixture
def suspects(run, capfd):
    """Logs three spikes, each with one record of its step as the suspect. Returns the suspects."""
    capfd.readouterr()
    main(["inspect", str(run), "--step", "1-30"])
    rows = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    suspects_by_step = {row["step"]: row | {"loss": None} for row in rows if row["source"] == SPECIAL_NAME}
    actions = {1: "none", 11: "skip", 30: "rollback"}
    write_jsonl(
        run / "spikes.jsonl",
        [make_spike(step, action, [suspects_by_step[step]]) for step, action in actions.items()],
    )
    return [suspects_by_step[step] for step in actions]


def test_spikes_are_marked_and_suspect_texts_are_escaped(run, suspects):
    page = render_page(run)
    assert page.texts_by_tag["pre"][-3:] == [
        f"{MARKUP} {suspect['line']}<|endoftext|>" for suspect in suspects
    ]
    assert "script" not in page.tags
    assert [page.count_markers(name) for name in ("spike", "skipped", "rollback")] == [1, 1, 1]
    assert page.texts_by_tag["h3"][-1] == "Step 30, rolled back loss 9.5 · gradient norm – · signals: loss"


def test_missing_cache_omits_suspect_texts_and_is_not_rebuilt(run, suspects, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(cache := tmp_path / "cache"))
    edit_file(run / "run.json", lambda manifest: manifest["sources"][0].update(folder=str(cache / "missing")))
    page = render_page(run)
    assert all(f"odd.jsonl:{suspect['line']} " in page.text for suspect in suspects)
    assert page.text.count("its text is not in the token cache") == 3
    assert not cache.exists()


@pytest.mark.parametrize("steps", [0, 1, 7])
def test_unfinished_run_with_partially_written_log_lines(run, steps):
    (run / "summary.json").unlink()
    write_jsonl(run / "spikes.jsonl", [make_spike(steps + 1)])  # logged just before its step
    for name in ("steps", "validation", "curriculum_history", "spikes"):
        if name != "spikes":
            RunDirectory(run).get_log(name).truncate_after(steps)
        with (run / f"{name}.jsonl").open("a") as file:
            file.write('{"step":99,"lo')
    page = render_page(run)
    assert f"Unfinished: at step {steps} of 30." in page.text
    assert page.texts_by_tag["dd"][-3:] == ["0", "0", "0"]
    assert page.get_rows("sources")["plain"]["Asked share"] == "25.00%"
    assert "how the model goes on" not in page.text


def test_run_without_logs_has_no_charts(run):
    for path in [*run.glob("*.jsonl"), run / "summary.json"]:
        path.unlink()
    page = render_page(run)
    assert "svg" not in page.tags
    assert page.get_rows("sources")["plain"]["Achieved share"] == page.texts_by_tag["dd"][0] == "–"


@pytest.mark.parametrize("extreme", [None, 0.0, 3e38])
def test_non_finite_and_extreme_values_are_rendered(run, extreme):
    def diverge(steps):
        for entry in steps[10:]:
            entry.update(loss=extreme, grad_norm=extreme, skipped=True)

    edit_file(run / "steps.jsonl", diverge)
    edit_file(
        run / "validation.jsonl", lambda log: log[-1].update(val_loss=None, source_val_loss={"plain": None})
    )
    write_jsonl(run / "spikes.jsonl", [make_spike(step) for step in range(11, 31)])
    page = render_page(run)
    assert (page.texts_by_tag["dd"][0], page.texts_by_tag["dd"][-2], page.count_markers("skipped")) == (
        "–",
        "20",
        20,
    )
    assert not re.search(r"\b(nan|None)\b", page.html)


def test_requested_fractions_follow_curriculum_and_are_in_tokens(run):
    def change_weights(entries):
        entries[:] = [entries[0], entries[0] | {"step": 10, "weights": [0.15, 0.85]}]

    edit_file(run / "curriculum_history.jsonl", change_weights)
    assert (
        render_page(run).get_rows("sources")["plain"]["Asked share"] == "65.00%"
    )  # 10 steps at 25%, 20 at 85%

    def mix_by_records(manifest):
        manifest["recipe"]["mix_by"] = "records"
        for row, length in zip(manifest["plan"], (30, 10), strict=True):
            row["tokens"] = row["records"] * length

    edit_file(run / "run.json", mix_by_records)
    edit_file(run / "curriculum_history.jsonl", lambda log: log[-1].update(buckets=["short", "long"]))
    page = render_page(run)
    assert page.get_rows("sources")["plain"]["Asked share"] == "10.00%"
    assert page.texts_by_tag["figcaption"][3] == "short long"


def test_long_run_is_downsampled_and_keeps_its_spikes(run, monkeypatch):
    monkeypatch.setattr(history, "_SAMPLED_BYTES", 400_000)
    (run / "summary.json").unlink()
    first, names = read_jsonl(run / "steps.jsonl")[0], [SPECIAL_NAME, "plain", "plain", "plain"]
    steps = [
        first | {"step": i + 1, "loss": 2 + i % 7 / 10, "tokens": 8, "source_tokens": {names[i % 4]: 8}}
        for i in range(20_000)
    ]
    steps[12_344]["loss"], steps[776]["loss"] = 50.0, None
    write_jsonl(run / "steps.jsonl", steps)
    spikes = [make_spike(step, "rollback" if step == 5 else "none") for step in range(5, 20_000, 10)]
    write_jsonl(run / "spikes.jsonl", spikes)
    validation = read_jsonl(run / "validation.jsonl")[0]
    write_jsonl(run / "validation.jsonl", [validation | {"step": i, "val_loss": i} for i in range(1000)])

    run_history = RunHistory(RunDirectory(run))
    assert run_history.sampled_fraction < 0.2
    assert (
        run_history.token_count,
        run_history.latest_validation["val_loss"],
        run_history.validation[0]["step"],
    ) == (160_000, 999, 0)
    achieved = {row["source"]: row["achieved"] for row in create_source_rows(run_history)}
    assert achieved == pytest.approx({SPECIAL_NAME: 0.25, "plain": 0.75}, abs=0.005)
    midpoints, means, minima, maxima = downsample_series(run_history.steps["step"], run_history.steps["loss"])
    assert (len(midpoints), minima.min(), maxima.max(), midpoints[maxima.argmax()]) == (400, 2, 50, 12_325.5)
    assert np.isfinite(means).all()

    page = render_page(run)
    spike_titles = [title.split(" loss ")[0] for title in page.texts_by_tag["h3"] if title.startswith("Step")]
    assert len(spike_titles) == MAX_SPIKES and {"Step 5, rolled back", "Step 12,345"} <= set(spike_titles)
    assert "The worst 20 of 2,000." in page.text and "estimated from a sample" in page.text
    assert len(page.html) < 300_000


def test_largest_sources_are_plotted_and_all_are_listed(run):
    names = [f"s{index}" for index in range(1000)]

    def replace_plan(manifest):
        row = manifest["plan"][0]
        manifest["plan"] = [row | {"source": name, "share": i / 499_500} for i, name in enumerate(names)]

    edit_file(run / "run.json", replace_plan)
    tokens = {name: index for index, name in enumerate(names)}
    edit_file(run / "steps.jsonl", lambda steps: [entry.update(source_tokens=tokens) for entry in steps])
    for name in ("summary.json", "curriculum_history.jsonl"):
        (run / name).unlink()
    run_history = RunHistory(RunDirectory(run))
    legend = create_token_fraction_chart(run_history, create_source_rows(run_history)).legend
    assert [line.name for line in legend] == names[:-9:-1]
    assert legend[0].values == pytest.approx([0.002] * 6)
    page = render_page(run)
    assert len(page.get_rows("sources")) == 1000 and len(page.html) < 400_000


def test_value_report_has_metrics_by_position_and_coloured_rollouts(tmp_path):
    data = write_jsonl(tmp_path / "rollouts.jsonl", make_rollout_records(60))
    run = train_in_process(tmp_path, "+experiment=value", f"data.sources={data}", "trainer.max_steps=2")
    page, metrics = ParsedPage(run / "report.html"), RunDirectory(run).read_summary()["metrics"]
    assert page.get_rows("positions")["all"]["AUROC"] == f"{metrics['auroc']:.3f}"
    assert page.get_rows("positions")["1–16"]["MSE"] == f"{metrics['mse/tokens_1_17']:.3f}"
    assert any(title.startswith("Best of n") for title in page.texts_by_tag["h3"])
    rollouts = RunDirectory(run).read_samples()["roll_outs"]
    assert page.texts_by_tag["pre"] == [
        rollout["prompt"] + "".join(rollout["tokens"]) for rollout in rollouts
    ]

    regression = {"prompt": MARKUP, "reward": 10, "tokens": ["<i>", "b", "c"], "values": [-10, 10, None]}
    (run / "samples.json").write_text(json.dumps({"roll_outs": [regression]}))
    assert re.findall(r'background:(\S+)" title="(.*?)">(.*?)<', render_page(run).html) == [
        *(("#f0a06e", "-10.000", "&lt;i&gt;"), ("#78aff0", "10.000", "b"), ("none", "–", "c"))
    ]
    relative = regression | {"reward": 95, "values": [-0.1, 0, 0.1]}
    (run / "samples.json").write_text(json.dumps({"roll_outs": [relative], "advantages": True}))
    assert re.findall(r'background:(\S+)" title', render_page(run).html) == ["#f0a06e", "#f7f7f5", "#78aff0"]


@pytest.fixture
def sweep(trained_run, tmp_path):
    for name, lr, loss in (("a", 0.1, None), ("b", 0.01, 2.5), ("c<i>", 0.001, 1.5)):
        job = copy_run(trained_run, tmp_path / "sweep" / name)
        edit_file(job / "config.yaml", lambda settings, lr=lr: settings["optimizer"].update(lr=lr))
        edit_file(job / "validation.jsonl", lambda log, loss=loss: log[-1].update(val_loss=loss))
    return tmp_path / "sweep"


def test_sweep_is_ranked_with_differing_settings(sweep):
    report([sweep], None)
    page = ParsedPage(sweep / "comparison.html")
    assert [row[:4] for row in page.tables["ranking"]] == [
        ["Run", "Validation loss", "optimizer.lr", "Steps"],
        ["c<i>", "1.5000", "0.001", "30"],
        ["b", "2.5000", "0.01", "30"],
        ["a", "–", "0.1", "30"],
    ]
    assert page.texts_by_tag["figcaption"] == ["c<i> b a"] * 4
    assert page.tables["sources"][0] == ["Run", SPECIAL_NAME, "plain"]
    assert "do not measure the same thing" not in page.text
    assert not list(sweep.glob("*/*.html"))


def test_named_runs_are_compared_in_the_working_directory(sweep, trained_run, tmp_path, monkeypatch):
    other = copy_run(trained_run, tmp_path / "other" / "b")
    edit_file(
        other / "run.json", lambda manifest: manifest["fingerprint"]["sources"][0].update(tokenizer="new")
    )
    edit_file(other / "config.yaml", lambda settings: settings.update(vars={"<i>": MARKUP}))
    monkeypatch.chdir(tmp_path)
    report([sweep / "b", other, other], None)
    page = ParsedPage(tmp_path / "comparison.html")
    differing = [(name, row["vars.<i>"]) for name, row in page.get_rows("ranking").items()]
    assert differing == [("sweep/b", "–"), ("other/b", MARKUP)]
    assert "do not measure the same thing" in page.text


@pytest.mark.parametrize(
    ("run", "out", "message"),
    [
        (".", "a/report.html", "that run's own report"),
        ("b", "a/report.html", "that run's own report"),
        ("a", "b", "ends in .html"),
        ("a", "a/steps.jsonl", "ends in .html"),
        ("a", "a/steps.jsonl/x.html", "ends in .html"),
        ("missing", "x.html", "not a run directory"),
    ],
)
def test_invalid_run_or_output_path_raises(sweep, run, out, message):
    with pytest.raises(UserError, match=message):
        report([sweep / run], sweep / out)
    assert not list(sweep.rglob("*.html"))


def test_jsonl_log_is_read_from_any_step(tmp_path):
    entries = [{"step": step, "text": "x" * index} for index, step in enumerate((0, 0, 3, 4, 4, 9))]
    write_jsonl(path := tmp_path / "log.jsonl", entries)
    path.write_text(path.read_text() + '{"step":1')
    for step, first in enumerate((1, 1, 1, 2, 4, 4, 4, 4, 4, 5, 5)):
        assert list(JsonlLog(path).read_since(step)) == entries[first:]
