"""Run directories written by commit 760af11 (format 1) resume, inspect, export, report and score.

Every expected value comes from that release. See tests/fixtures/format_1/README.md.
"""

import json
import re
import shutil
from pathlib import Path
from zipfile import ZipFile, is_zipfile

import pytest
import torch

from framework import Scorer
from tests.app.commands import run_trimtab
from tests.fixtures.format_1.outputs import compute_hidden_state, compute_logits, parse_jsonl, read_logs
from tests.support import ROOT

FIXTURE_ROOT = ROOT / "tests" / "fixtures" / "format_1"
FIXTURE_NAMES = ["guard", "fsdp", "value", "lora"]
TOLERANCE = 1e-4
# Muon orthogonalizes in bf16 on CPUs with native support. The expected values were computed in fp32.
MUON_TOLERANCE = 2e-2 if torch.cpu._is_avx512_bf16_supported() else TOLERANCE


class FixtureCopy:
    """A writable copy of one fixture, with an empty token cache."""

    def __init__(self, name, temporary_directory):
        self.directory = shutil.copytree(FIXTURE_ROOT / name, temporary_directory / name)
        self.expected = json.loads((self.directory / "expected.json").read_text())
        self.run_directory = self.directory / self.expected["run_directory"]
        self.environment = {"TRIMTAB_CACHE": str(temporary_directory / "cache"), "CUDA_VISIBLE_DEVICES": ""}

    def run_command(self, *arguments):
        return run_trimtab(self.directory, *arguments, env=self.environment)

    def resume_training(self, command, checkpoint_step):
        """Run `command`, and check that it continues the stored run instead of starting another."""
        stored_lines = self.read_step_lines()
        output = self.run_command(*command)
        assert list(self.run_directory.parent.iterdir()) == [self.run_directory]
        assert f"after step {checkpoint_step}\n" in output
        # A restart from step 0 would reproduce the losses, but not the timings in these lines.
        assert self.read_step_lines()[:checkpoint_step] == stored_lines[:checkpoint_step]

    def read_step_lines(self):
        return (self.run_directory / "steps.jsonl").read_text().splitlines()


def assert_matches(actual, expected, tolerance=TOLERANCE, location="root"):
    """Compare JSON values: floats within `tolerance`, all else exactly. `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location} has no key {key!r}"
            # Learning rates do not depend on floating-point kernels.
            assert_matches(actual[key], value, 1e-12 if key == "lr" else tolerance, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), location
    elif location.endswith(".file"):  # stored paths are relative, and new ones are absolute
        assert Path(actual).name == expected, location
    else:
        assert actual == expected, location


def test_killed_run_resumes_with_guard_monitor_and_curriculum_state(tmp_path):
    fixture = FixtureCopy("guard", tmp_path)
    expected, checkpoint_step = fixture.expected, 70
    assert len(fixture.read_step_lines()) > checkpoint_step
    fixture.resume_training(expected["command"], checkpoint_step)
    logs = read_logs(fixture.run_directory)
    assert_matches(logs, expected["logs"])
    assert_matches(compute_logits(fixture.run_directory / "export"), expected["final_logits"])

    # The comparison covers the guard's state only if there are skips before the checkpoint and a trial
    # after it. A trial's loss is computed on the weights of a stored rollback point.
    skips = [spike for spike in logs["spikes"] if spike["action"] == "skip"]
    assert skips[0]["step"] < checkpoint_step
    assert any("trial" in spike["signals"] for spike in skips if spike["step"] > checkpoint_step)


@pytest.mark.parametrize("sharded", [True, False], ids=["two_ranks", "one_process"])
def test_sharded_checkpoint_resumes(tmp_path, sharded):
    fixture = FixtureCopy("fsdp", tmp_path)
    expected = fixture.expected
    omitted_overrides = () if sharded else ("trainer=fsdp", "trainer.devices=2")
    fixture.resume_training([word for word in expected["command"] if word not in omitted_overrides], 6)
    assert_matches(read_logs(fixture.run_directory), expected["logs"], MUON_TOLERANCE)
    assert_matches(compute_logits(fixture.run_directory / "export"), expected["final_logits"], MUON_TOLERANCE)


def test_lora_run_resumes(tmp_path):
    fixture = FixtureCopy("lora", tmp_path)
    fixture.resume_training(fixture.expected["command"], 9)
    assert_matches(read_logs(fixture.run_directory), fixture.expected["logs"])
    assert_matches(compute_logits(fixture.run_directory / "export"), fixture.expected["final_logits"])


def test_finished_value_run_is_recognized_and_can_be_extended(tmp_path):
    fixture = FixtureCopy("value", tmp_path)
    expected, stored_lines = fixture.expected, fixture.read_step_lines()
    assert "has already finished" in fixture.run_command(*expected["command"])
    assert fixture.read_step_lines() == stored_lines

    fixture.resume_training([*expected["command"], *expected["extension"]], len(stored_lines))
    assert_matches(read_logs(fixture.run_directory), expected["logs"])
    assert_matches(compute_hidden_state(fixture.run_directory / "export"), expected["final_hidden_state"])


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_inspect_lists_same_records_as_release(tmp_path, name):
    fixture = FixtureCopy(name, tmp_path)
    step_range = fixture.expected["inspected_steps"]
    output = fixture.run_command("inspect", fixture.run_directory, "--step", step_range, "--text")
    assert_matches(parse_jsonl(output), fixture.expected["inspect"])


@pytest.mark.parametrize("name", ["guard", "fsdp", "lora"])
def test_export_gives_same_logits_as_release(tmp_path, name):
    fixture = FixtureCopy(name, tmp_path)
    fixture.run_command("export", fixture.run_directory, tmp_path / "export")
    assert_matches(compute_logits(tmp_path / "export"), fixture.expected["logits"])


def test_exported_adapters_on_base_model_give_same_logits_as_release(tmp_path):
    fixture = FixtureCopy("lora", tmp_path)
    base_directory, expected_logits = fixture.directory / "base", fixture.expected["logits"]
    fixture.run_command("export", fixture.run_directory, tmp_path / "adapters", "--adapters")
    assert_matches(compute_logits(tmp_path / "adapters", base_directory), expected_logits)
    assert compute_logits(base_directory) != pytest.approx(expected_logits, abs=100 * TOLERANCE)


def test_score_gives_same_values_as_release(tmp_path):
    fixture = FixtureCopy("value", tmp_path)
    output = fixture.run_command("score", fixture.run_directory, "unlabelled.jsonl")
    assert_matches(parse_jsonl(output), fixture.expected["score"])


def test_stored_and_new_value_exports_give_same_values_as_release(tmp_path):
    fixture = FixtureCopy("value", tmp_path)
    fixture.run_command("export", fixture.run_directory, tmp_path / "export")
    records = parse_jsonl((fixture.directory / "unlabelled.jsonl").read_text())
    expected_values = [row["values"] for row in fixture.expected["score"]]
    for export_directory in (fixture.run_directory / "export", tmp_path / "export"):
        scorer = Scorer(export_directory, fp32=True)
        assert_matches([scorer(**record) for record in records], expected_values)
        assert_matches(compute_hidden_state(export_directory), fixture.expected["hidden_state"])


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_report_shows_progress_and_spikes(tmp_path, name):
    fixture = FixtureCopy(name, tmp_path)
    logs, step_count = fixture.expected["logs"], len(fixture.read_step_lines())
    fixture.run_command("report", fixture.run_directory, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    if name == "value":
        assert f"Finished after {step_count} steps" in page
    else:
        assert f"at step {step_count} of {len(logs['steps'])}" in page
    for spike in logs["spikes"]:
        suspect = spike["suspects"][0]
        assert spike["step"] > step_count or f"{suspect['file']}:{suspect['line']}" in page


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_fixture_contains_no_absolute_path(name):
    # A slash that is followed by two path components, and is not inside a relative path, URL or HTML tag.
    absolute_path = re.compile(rb"(?<![\w./:<+-])/[\w.-]{2,}/[\w.-]{2,}")
    contents = {path: path.read_bytes() for path in (FIXTURE_ROOT / name).rglob("*") if path.is_file()}
    for path in list(filter(is_zipfile, contents)):
        with ZipFile(path) as archive:
            contents |= {path / member: archive.read(member) for member in archive.namelist()}
    # NumPy stores strings as UTF-32, so also search with the null bytes collapsed.
    contents |= {
        path / "utf-32": data.replace(b"\0", b"") for path, data in contents.items() if path.suffix == ".npy"
    }
    assert any(path.name == "data.pkl" for path in contents)
    assert {path: match[0] for path, data in contents.items() if (match := absolute_path.search(data))} == {}
