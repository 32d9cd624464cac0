"""Stopping and resuming on one process, compared with an uninterrupted run."""

import json
import shutil
import signal

import pytest
import torch
import yaml

from tests.app.commands import (
    DROPOUT_OVERRIDE,
    SMALL_OVERRIDES,
    TEXT_OVERRIDES,
    Command,
    assert_identical,
    make_probe_override,
    read_steps,
    run_expecting_error,
    run_train,
    run_trimtab,
    wait_until,
    write_sources,
)
from tests.support import create_small_config, read_jsonl

SIX_STEP_OVERRIDES = [*TEXT_OVERRIDES, "trainer.max_steps=6", "scheduler=constant"]


def read_summary(run):
    return json.loads((run / "summary.json").read_text())


@pytest.fixture(scope="module")
def stopped_template(tmp_path_factory):
    """Returns a directory with two runs: `reference` finished six steps, and `run` stopped after three."""
    directory = write_sources(tmp_path_factory.mktemp("stopped"))
    run_train(directory, *SIX_STEP_OVERRIDES, "run_dir=reference")
    run_train(
        directory, *SIX_STEP_OVERRIDES, "run_dir=run", make_probe_override(at=[3], send="SIGTERM"), status=143
    )
    return directory


@pytest.fixture
def directory(stopped_template, tmp_path):
    """Returns a copy of `stopped_template` that the test may modify."""
    return shutil.copytree(stopped_template, tmp_path / "copy")


@pytest.mark.parametrize(
    "length_overrides",
    [
        ["data.epochs=3", "data.batch_tokens=800", "optimizer=muon", "curriculum=softmax"],
        ["trainer.max_steps=5", "curriculum=softmax", "curriculum.buckets=loss", "curriculum.count=2"],
    ],
    ids=["epochs", "endless"],
)
def test_resuming_after_every_step_is_bit_identical(tmp_path, length_overrides):
    write_sources(tmp_path)
    settings = [
        *TEXT_OVERRIDES,
        *length_overrides,
        DROPOUT_OVERRIDE,
        "curriculum.every_n_steps=2",
        "stability=guard",
    ]
    settings += ["scheduler.warmup_steps=4", "trainer.val_check_interval=2"]
    run_train(tmp_path, *settings, "run_dir=reference")
    reference, run = tmp_path / "reference", tmp_path / "run"
    step_count = len(read_steps(reference))
    assert len({tuple(line["weights"]) for line in read_jsonl(reference / "curriculum_history.jsonl")}) > 1

    run_train(tmp_path, *settings, "run_dir=run", make_probe_override(at=[1], send="SIGKILL"), status=-9)
    for step in range(1, step_count + 1):
        name = ("SIGTERM", "SIGINT", "SIGUSR1")[step % 3]
        status = 128 + signal.Signals[name]
        output = run_train(
            tmp_path, *settings, "run_dir=run", make_probe_override(at=[step], send=name), status=status
        )
        assert f"Stopped by {name}; step {step} is saved" in output and "Traceback" not in output
    run_train(tmp_path, *settings, "run_dir=run")

    assert_identical(run, reference)
    for name in ("curriculum_history.jsonl", "validation.jsonl", "summary.json"):
        assert (run / name).read_text() == (reference / name).read_text()
    assert len(list((run / "checkpoints").iterdir())) == 3
    for path in (run / "checkpoints").iterdir():
        checkpoint = torch.load(path, weights_only=True)
        assert checkpoint["trimtab"]["format"] == 1 and checkpoint["MixtureDataModule"]["fingerprint"]


def test_finished_run_does_not_train_until_extended(directory):
    before = (directory / "reference/steps.jsonl").read_text()
    assert "already finished" in run_train(directory, *SIX_STEP_OVERRIDES, "run_dir=reference")
    assert (directory / "reference/steps.jsonl").read_text() == before
    run_train(directory, *SIX_STEP_OVERRIDES, "run_dir=reference", "trainer.max_steps=8")
    assert (directory / "reference/steps.jsonl").read_text().startswith(before)
    assert read_summary(directory / "reference")["steps"] == len(read_steps(directory / "reference")) == 8


def test_changed_lr_max_steps_and_weights_are_applied_and_logged(directory):
    changed_overrides = ["optimizer.lr=0.5e-3", "trainer.max_steps=9", "data.sources.a.weight=9"]
    run_train(directory, *SIX_STEP_OVERRIDES, "run_dir=run", *changed_overrides)
    lines = read_steps(directory / "run")
    assert [line["lr"] for line in lines] == [3e-3] * 3 + [0.5e-3] * 6
    token_fraction = sum(line["source_tokens"]["a"] for line in lines[3:]) / sum(
        line["tokens"] for line in lines[3:]
    )
    assert token_fraction == pytest.approx(0.9, abs=0.04)
    (entry,) = read_jsonl(directory / "run/changes.jsonl")
    assert entry["step"] == 3 and entry["changes"]["optimizer.lr"] == [3e-3, 0.5e-3]
    assert {"trainer.max_steps", "data.sources.a.weight"} <= entry["changes"].keys()
    assert yaml.safe_load((directory / "run/config.yaml").read_text())["optimizer"]["lr"] == 0.5e-3
    rows = [
        json.loads(line) for line in run_trimtab(directory, "inspect", "run", "--step", "1-9").splitlines()
    ]
    tokens = [sum(r["tokens"] for r in rows if (r["step"], r["source"]) == (s, "a")) for s in range(1, 10)]
    assert tokens == [line["source_tokens"]["a"] for line in lines]


def test_moving_data_cache_and_run_directory_does_not_change_run(directory):
    (directory / "subdirectory").mkdir()
    for old, new in [
        ("a.jsonl", "subdirectory/x.jsonl"),
        ("b.jsonl", "subdirectory/y.jsonl"),
        ("run", "subdirectory/moved"),
    ]:
        (directory / old).rename(directory / new)
    moved_overrides = [
        "data.sources.a.path=subdirectory/x.jsonl",
        "data.sources.b.path=subdirectory/y.jsonl",
        "data.cache_dir=cache",
    ]
    run_train(directory, *SIX_STEP_OVERRIDES, *moved_overrides, "run_dir=subdirectory/moved")
    assert_identical(directory / "subdirectory/moved", directory / "reference")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.config.num_hidden_layers=3", "model.config.num_hidden_layers was 2 and is now 3"),
        ("model.tokenizer=other", "the tokenizer changed"),
        ("data.sources.b.path=edited.jsonl", "for data source b, the content of its files changed"),
        ("data.batch_tokens=256", "the size of a step was 512 tokens"),
        ("data.sources.b.weight=0", "which sources have weight 0"),
        ("optimizer=muon", "optimizer._target_"),
        ("trainer.max_steps=2", "is at step 3"),
    ],
)
def test_incompatible_change_raises_and_is_named(directory, change, message):
    (directory / "edited.jsonl").write_text((directory / "b.jsonl").read_text().replace("wind", "wine"))
    tokenizer_path = shutil.copytree(directory / "run/tokenizer", directory / "other") / "tokenizer.json"
    tokenizer = json.loads(tokenizer_path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    tokenizer_path.write_text(json.dumps(tokenizer))
    before = {path: path.read_bytes() for path in (directory / "run").glob("[!.]*.*")}
    assert message in run_expecting_error(directory, "train", *SIX_STEP_OVERRIDES, "run_dir=run", change)
    assert before == {path: path.read_bytes() for path in (directory / "run").glob("[!.]*.*")}


def test_directory_with_unrelated_files_is_not_overwritten(directory):
    create_small_config().save_pretrained(directory / "unrelated/export")
    assert "is not a Trimtab run" in run_expecting_error(
        directory, "train", *SIX_STEP_OVERRIDES, "run_dir=unrelated"
    )


def test_second_process_in_locked_run_directory_raises(directory):
    first_process = Command(
        directory, "train", *SIX_STEP_OVERRIDES, "run_dir=run", make_probe_override(at=[5], wait=True)
    )
    wait_until((directory / "run/waiting").exists)
    try:
        assert "Another process is running" in run_expecting_error(
            directory, "train", *SIX_STEP_OVERRIDES, "run_dir=run"
        )
    finally:
        first_process.send_signal(signal.SIGTERM)
    assert first_process.wait().status == 143


def test_second_sigint_stops_without_saving(directory):
    output = run_train(
        directory,
        *SIX_STEP_OVERRIDES,
        "run_dir=run",
        make_probe_override(at=[4], send="SIGINT", repeat_after=1.1),
        status=1,
    )
    assert "is saved" not in output and "Traceback" not in output
    assert len(read_steps(directory / "run")) == 3


def test_previous_signal_handler_runs_after_checkpoint_is_saved(directory):
    """submitit relies on this to requeue a job."""
    probe_override = make_probe_override(at=[4], send="SIGUSR2", handle="SIGUSR2")
    output = run_train(directory, *SIX_STEP_OVERRIDES, "run_dir=run", probe_override, status=140)
    assert "The earlier handler sees step-00000004.ckpt" in output


@pytest.mark.parametrize("strategy", ["default", "fsdp"])
def test_full_disk_leaves_last_checkpoint_intact(directory, strategy):
    error = run_expecting_error(
        directory, "train", *SIX_STEP_OVERRIDES, "run_dir=run", f"trainer={strategy}", file_limit=50_000
    )
    assert "Cannot write to output directory run" in error and "Free disk space" in error
    assert "after step 3" in run_train(directory, *SIX_STEP_OVERRIDES, "run_dir=run")
    assert_identical(directory / "run", directory / "reference")
    assert not list((directory / "run").rglob("*.partial"))


def test_corrupt_checkpoint_is_named_in_error(directory):
    path = directory / "run/checkpoints/step-00000003.ckpt"
    path.write_bytes(path.read_bytes()[:1000])
    assert path.name in run_expecting_error(directory, "train", *SIX_STEP_OVERRIDES, "run_dir=run")


def test_max_time_limits_each_command_and_rerun_resumes(directory):
    overrides = [*SIX_STEP_OVERRIDES, "run_dir=run", "+trainer.max_time={microseconds:1}"]
    for step in (4, 5):
        assert "The same command resumes" in run_train(directory, *overrides)
        actual = read_summary(directory / "run")
        assert (actual["steps"], actual["stopped_by"]) == (step, "max_time")
    run_train(directory, *overrides)
    assert read_summary(directory / "run") == read_summary(directory / "reference")
    assert_identical(directory / "run", directory / "reference")


def test_early_stopped_run_is_finished_until_callback_is_removed(directory):
    early_stopping = "+callbacks.early={_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss,min_delta:9,patience:1}"  # noqa: E501
    settings = [*SIX_STEP_OVERRIDES, "run_dir=early", "trainer.val_check_interval=2"]
    run_train(directory, *settings, early_stopping)
    actual = read_summary(directory / "early")
    assert (actual["steps"], actual["stopped_by"]) == (4, "callback")
    assert "already finished" in run_train(directory, *settings, early_stopping)
    assert len(read_steps(directory / "early")) == 4
    run_train(directory, *settings)
    assert_identical(directory / "early", directory / "reference")


def test_default_run_directory_depends_only_on_defining_settings(tmp_path):
    settings = [*SMALL_OVERRIDES, "data.sources=a.jsonl", "trainer.max_steps=1"]
    run_train(write_sources(tmp_path), *settings)
    neutral_overrides = ["data.micro_batch_tokens=256", "trainer=ddp", "logger=none"]
    assert "already finished" in run_train(tmp_path, *reversed(settings), *neutral_overrides)
    run_train(tmp_path, *settings, "optimizer.lr=1e-4")
    assert len(list((tmp_path / "runs").iterdir())) == 2
