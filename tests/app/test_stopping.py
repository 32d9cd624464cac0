"""A run is saved when its terminal or its output closes, and its only model is never replaced."""

import os
import shutil
import signal
import sys

import pytest
from lightning.pytorch import Callback

from tests.app.commands import (
    TEXT_OVERRIDES,
    assert_identical,
    make_probe_override,
    run_expecting_error,
    run_train,
    write_sources,
)

OVERRIDES = [*TEXT_OVERRIDES, "trainer.max_steps=4", "trainer.accelerator=cpu"]


class OutputCloser(Callback):
    """As step 2 begins, replaces rank 0's stdout by a pipe or terminal with no reader, and prints to it."""

    def __init__(self, kind, signal_name=None):
        self.kind, self.signal_name = kind, signal_name

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1 and trainer.is_global_zero:
            reader, writer = os.pipe() if self.kind == "pipe" else os.openpty()
            os.dup2(writer, sys.stdout.fileno())
            os.close(reader)
            if self.signal_name:
                signal.raise_signal(signal.Signals[self.signal_name])
            print("progress", flush=True)


class HangupIgnorer(Callback):
    """Ignores SIGHUP before training starts, as `nohup` does."""

    def setup(self, *_, **__):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Returns a directory with the finished run `reference`."""
    directory = write_sources(tmp_path_factory.mktemp("stopping"))
    run_train(directory, *OVERRIDES, "run_dir=reference")
    return directory


@pytest.mark.parametrize(
    ("kind", "signal_name", "expected_status"),
    [("pipe", "null", 141), ("pipe", "SIGINT", 130), ("terminal", "SIGHUP", 129)],
)
def test_closed_output_saves_the_step(directory, kind, signal_name, expected_status):
    closer = f"+callbacks.closer={{_target_:{__name__}.OutputCloser,kind:{kind},signal_name:{signal_name}}}"
    overrides = [*OVERRIDES, f"run_dir={signal_name}-run"]
    assert "Traceback" not in run_train(directory, *overrides, closer, status=expected_status)
    assert "after step 2" in run_train(directory, *overrides)
    assert_identical(directory / f"{signal_name}-run", directory / "reference")


def test_closed_pipe_on_one_rank_saves_all_ranks(directory):
    closer = f"+callbacks.closer={{_target_:{__name__}.OutputCloser,kind:pipe}}"
    output = run_train(directory, *OVERRIDES, "trainer=fsdp", "run_dir=fsdp", closer, status=141)
    assert "Traceback" not in output and "Error" not in output
    assert len(list((directory / "fsdp/checkpoints/step-00000002.ckpt").iterdir())) == 2


def test_ignored_sighup_does_not_stop_the_run(directory):
    ignorer = f"+callbacks.ignorer._target_={__name__}.HangupIgnorer"
    run_train(directory, *OVERRIDES, "run_dir=nohup", ignorer, make_probe_override(at=[2], send="SIGHUP"))
    assert_identical(directory / "nohup", directory / "reference")


def test_run_without_checkpoints_keeps_its_export(directory):
    run = shutil.copytree(directory / "reference", directory / "pruned")
    shutil.rmtree(run / "checkpoints")
    expected = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert "already finished" in run_train(directory, *OVERRIDES, "run_dir=pruned")
    error = run_expecting_error(directory, "train", *OVERRIDES, "run_dir=pruned", "trainer.max_steps=6")
    assert "model.name_or_path=pruned/export" in error
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == expected
