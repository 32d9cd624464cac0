"""Helpers that run `trimtab` in real processes, forked from a server that has already imported torch."""

import json
import multiprocessing
import os
import resource
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from framework.app import cli, launch, training
from framework.app.run_directory import RunDirectory
from framework.train.checkpoints import load_full_tensors, read_checkpoint
from tests.support import make_text_records, read_jsonl, write_jsonl

SMALL_OVERRIDES = [
    "model.config.hidden_size=32",
    "model.config.intermediate_size=48",
    "model.config.num_hidden_layers=2",
    "data.max_length=96",
    "data.batch_tokens=512",
    "data.micro_batch_tokens=128",
    "data.validation_min_groups=4",
    "trainer.precision=32-true",
]
TEXT_OVERRIDES = [*SMALL_OVERRIDES, "data.sources={a:{path:a.jsonl,weight:1},b:{path:b.jsonl,weight:1}}"]
DROPOUT_OVERRIDE = "+model.config.attention_dropout=0.1"

_TIMEOUT_SECONDS = 300
_fork_server = multiprocessing.get_context("forkserver")
_fork_server.set_forkserver_preload(
    [
        __name__,
        "framework.app.entry",
        "framework.app.training",
        "torch._dynamo",
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.tokenization_auto",
    ]
)


def write_sources(directory):
    """Writes a.jsonl and b.jsonl, about four steps of data in total, and returns `directory`."""
    write_jsonl(directory / "a.jsonl", make_text_records(40, 1, 2, 8))
    write_jsonl(directory / "b.jsonl", make_text_records(16, 2, 8, 14))
    return directory


class Command:
    """Starts `trimtab ARGUMENTS` in the working directory `cwd`, in a new process session."""

    def __init__(self, cwd, *arguments, env=None, file_limit=None):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        process_arguments = (
            cwd,
            list(map(str, arguments)),
            {**os.environ, **(env or {})},
            self._output.name,
            file_limit,
        )
        self._process = _fork_server.Process(target=_run_command, args=process_arguments)
        self._process.start()
        self.pid = self._process.pid

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def wait(self):
        """Waits for the exit, sets `status` and `output`, and asserts that no child process remains."""
        self._process.join(_TIMEOUT_SECONDS)
        remaining = kill_remaining_processes(self.pid)
        self.status, self.output = self._process.exitcode, Path(self._output.name).read_text()
        assert not remaining, f"Processes are still running: {remaining}\n{self.output}"
        return self


def kill_remaining_processes(session_id):
    """Kills the processes that still run in `session_id`, and returns their command lines."""
    remaining = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE:
                remaining.append(process.cmdline())
                process.kill()
    # joblib's two resource trackers exit by themselves after their parent.
    return [command for command in remaining if command and "resource_tracker" not in " ".join(command)]


def run_trimtab(cwd, *arguments, status=0, **options):
    """Runs the command, asserts that it exits with `status`, and returns its output."""
    command = Command(cwd, *arguments, **options).wait()
    assert command.status == status, command.output
    return command.output


def run_train(cwd, *arguments, **options):
    return run_trimtab(cwd, "train", *arguments, **options)


def run_expecting_error(cwd, *arguments, **options):
    """Asserts that the command fails with a short message and no traceback, and returns the message."""
    output = run_trimtab(cwd, *arguments, status=1, **options)
    assert "Traceback" not in output and "Error executing job" not in output, output
    error = output[output.index("Error: ") :]
    assert len(error.splitlines()) <= 12, output
    return error


def make_probe_override(**arguments):
    """Returns the override that adds a tests.app.probe.Probe."""
    entries = "".join(f",{key}:{json.dumps(value)}" for key, value in arguments.items())
    return f"+callbacks.probe={{_target_:tests.app.probe.Probe{entries}}}"


def read_steps(run):
    """Returns the lines of `run`'s steps.jsonl, without their timings."""
    return [
        {key: value for key, value in line.items() if key != "seconds"}
        for line in read_jsonl(run / "steps.jsonl")
    ]


def load_weights(run):
    return load_full_tensors(read_checkpoint(RunDirectory(run).find_latest_checkpoint())["state_dict"])


def assert_identical(run, reference):
    assert read_steps(run) == read_steps(reference)
    torch.testing.assert_close(load_weights(run), load_weights(reference), rtol=0, atol=0)


def assert_close(run, reference, tolerance=1e-4):
    for actual, expected in zip(read_steps(run), read_steps(reference), strict=True):
        assert all(actual[key] == expected[key] for key in ("step", "digest", "lr", "source_tokens"))
        assert abs(actual["loss"] - expected["loss"]) <= tolerance


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _run_command(cwd, arguments, env, output_path, file_limit):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with Path(output_path).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    if "hydra/launcher=joblib" in arguments:  # its workers exit only on a normal interpreter shutdown
        os.execv(
            sys.executable, [sys.executable, "-c", "from framework.app.cli import main; main()", *arguments]
        )
    launch.start_rank = _ForkedRank
    training.write_report = lambda *_: None  # slow, and tested on its own
    cli.main(arguments)


class _ForkedRank(multiprocessing.get_context("fork").Process):
    """A forked rank with the part of the `Popen` interface that the launcher uses."""

    def __init__(self, settings_path, env):
        super().__init__()
        self.settings_path, self.env, self.parent_pid = settings_path, env, os.getpid()
        self.start()

    def run(self):
        os.environ.update(self.env)
        launch.run_rank(self.settings_path, self.parent_pid)

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()

    def send_signal(self, signal_number):
        if self.exitcode is None:
            os.kill(self.pid, signal_number)


def wait_until(condition):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
