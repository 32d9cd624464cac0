"""`make check-gpu`, as a rehearsal on the CPU."""

import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

WITHOUT_GPU_OR_DOWNLOADS = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


def run_check(*command):
    environment = os.environ | WITHOUT_GPU_OR_DOWNLOADS
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1800)


def test_rehearsal_runs_the_gpu_tests_and_times_every_default_row():
    process = run_check("make", "check-gpu", f"PYTHON={sys.executable}")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "No GPU: a rehearsal at toy size on the CPU" in process.stdout
    assert int(re.search(r"(\d+) passed", process.stdout)[1]) >= 25
    assert "Passed: tests, sft, lora, agent, value, pretrain" in process.stdout
    header, *rows = (line.split("|")[1:-1] for line in process.stdout.splitlines() if line.startswith("| "))
    assert [cell.strip() for cell in header[2:5]] == ["Tokens/s", "Share of peak", "Peak GiB"]
    assert [row[1].split(":")[0].strip() for row in rows[1::2]] == [
        *["Trainer"] * 3,
        "Padded loop",
        "Trainer",
    ]
    for trimtab_row, peer_row in zip(rows[::2], rows[1::2], strict=True):
        trimtab_speed, peer_speed = (float(row[2].replace(",", "")) for row in (trimtab_row, peer_row))
        assert float(peer_row[5].strip(" ×")) == pytest.approx(trimtab_speed / peer_speed, rel=0.1, abs=0.01)


def test_failed_row_does_not_stop_the_next_and_sets_the_exit_status():
    # Only the value task accepts this override.
    arguments = ["--rows", "sft", "value", "--overrides", "task.roll_out_value=mean"]
    process = run_check(sys.executable, "scripts/check_gpu.py", *arguments)
    assert process.returncode == 1
    assert "Failed: sft," in process.stdout and "| Value, groups of 20" in process.stdout
