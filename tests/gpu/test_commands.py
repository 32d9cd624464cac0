"""The command line on a GPU."""

import json

import pytest
import torch

from framework import Scorer
from tests.app.commands import (
    TEXT_OVERRIDES,
    assert_close,
    assert_identical,
    make_probe_override,
    run_train,
    run_trimtab,
    write_sources,
)
from tests.support import make_rollout_records, read_jsonl, write_jsonl

pytestmark = pytest.mark.gpu
# Heads wide enough, and rows long enough, for the fused kernel.
SETTINGS = [
    *TEXT_OVERRIDES,
    "model.config.hidden_size=128",
    "data.micro_batch_tokens=384",
    "trainer.max_steps=6",
]


@pytest.fixture
def train_on_device(tmp_path, gpu_device):
    write_sources(tmp_path)
    return lambda *overrides, **options: run_train(
        tmp_path, *SETTINGS, f"trainer.accelerator={gpu_device}", *overrides, **options
    )


@pytest.mark.parametrize("strategy", ["default", "fsdp"])
def test_resume_is_bit_identical(train_on_device, tmp_path, strategy):
    overrides = [f"trainer={strategy}", "trainer.devices=1", "trainer.precision=bf16-mixed"]
    overrides += ["+trainer.deterministic=true", "optimizer=muon", "stability=guard", "curriculum=progress"]
    output = train_on_device(*overrides, "run_dir=uninterrupted")
    assert "Warning" not in output, output
    train_on_device(*overrides, "run_dir=resumed", make_probe_override(at=[3], send="SIGTERM"), status=143)
    train_on_device(*overrides, "run_dir=resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.mark.parametrize("device_count", [1, 2])
def test_a_run_moves_between_ddp_fsdp_and_the_cpu(train_on_device, tmp_path, gpu_device, device_count):
    if gpu_device == "cuda" and torch.cuda.device_count() < device_count:
        pytest.skip(f"needs {device_count} CUDA devices")
    train_on_device("trainer.accelerator=cpu", "run_dir=cpu")
    for strategy, last_step in [("ddp", 2), ("fsdp", 4)]:
        topology = [f"trainer={strategy}", f"trainer.devices={device_count}"]
        train_on_device(
            *topology, "run_dir=moved", make_probe_override(at=[last_step], send="SIGTERM"), status=143
        )
    train_on_device("trainer.accelerator=cpu", "run_dir=moved")
    assert_close(tmp_path / "moved", tmp_path / "cpu")


def test_scores_equal_those_on_the_cpu(tmp_path, gpu_device):
    records = read_jsonl(write_jsonl(tmp_path / "rollouts.jsonl", make_rollout_records(60)))
    settings = [override for override in SETTINGS if not override.startswith("data.sources")]
    run_train(
        tmp_path,
        *settings,
        "+experiment=value",
        "data.sources=rollouts.jsonl",
        f"trainer.accelerator={gpu_device}",
        "run_dir=run",
    )
    lines = run_trimtab(tmp_path, "score", "run", "rollouts.jsonl").splitlines()
    on_cpu, on_device = (
        Scorer(tmp_path / "run/export", fp32=True),
        Scorer(tmp_path / "run/export", gpu_device),
    )
    for line, record in zip(lines, records, strict=True):
        expected = on_cpu(record["prompt"], record["completions"])
        assert json.loads(line)["values"] == pytest.approx(expected, abs=1e-4)
        assert on_device(record["prompt"], record["completions"]) == pytest.approx(expected, abs=0.02)
