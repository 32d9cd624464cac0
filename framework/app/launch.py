"""Runs one job, in this process or in a new process for each device.

Lightning's own launcher reruns the command line in each child, which under a sweep repeats the sweep.
Here the children read the job's resolved settings from a file, and never run `hydra.main`.

torch's `elastic_launch` does not fit either. It sends SIGKILL 30 seconds after a stop signal, which can
interrupt a step or a save, and torch 2.11 has no option for that timeout. It also imports torch in the parent
before any rank starts.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

from framework.app import distributed, process
from framework.app.run_directory import RunDirectory
from framework.app.settings import Settings
from framework.errors import UserError
from framework.signals import STOP_SIGNALS, handle_stop_signals

_EXIT_TIMEOUT_SECONDS = 5  # how long the other ranks may take to exit after the first has failed


def launch_job(settings: Settings) -> float | None:
    """Trains, and returns the validation loss. Returns None after a dry run or without validation."""
    trainer = settings["trainer"]
    distributed.resolve_topology(trainer)
    if settings["dry_run"]:
        with process.suspend_gc_for_imports():
            from framework.app.preview import dry_run
        dry_run(settings)
        return None
    is_single_process = distributed.get_world_size(trainer) == 1 and trainer["strategy"] == "auto"
    if is_single_process or distributed.is_started_by_launcher():
        _train_in_process(settings)
    else:
        _train_in_subprocesses(settings)
    return RunDirectory(settings["run_dir"]).read_summary().get("val_loss")


def _train_in_process(settings: Settings) -> None:
    process.keep_freed_memory()
    # Suppress DDP's warning about `find_unused_parameters`, which exact resume needs.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with process.suspend_gc_for_imports():
        from framework.app.training import train
    train(settings)


def _train_in_subprocesses(settings: Settings) -> None:
    """Starts a rank for each local device, forwards stop signals to them, and reports the first failure."""
    rank_count = distributed.get_devices_per_node(settings["trainer"])
    env = _create_rank_environment(rank_count, settings["trainer"]["num_nodes"])
    ranks: list[subprocess.Popen[bytes]] = []

    def forward_signal(signal_number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(signal_number)

    with TemporaryDirectory(prefix="trimtab-") as temporary_directory:
        settings_path = Path(temporary_directory, "settings.json")
        settings_path.write_text(json.dumps(settings))
        try:
            ranks.extend(
                start_rank(settings_path, env | {"LOCAL_RANK": str(index)}) for index in range(rank_count)
            )
            with handle_stop_signals(forward_signal):
                status = _wait_for_ranks(ranks)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        if error_files := sorted(Path(temporary_directory).glob("error-*")):
            raise UserError(error_files[0].read_text())
    if (signal_number := status - 128 if status > 128 else -status) in (*STOP_SIGNALS, signal.SIGPIPE):
        sys.exit(128 + signal_number)
    if status:
        raise UserError(
            f"A rank exited with status {status}; see its output above. The same command resumes."
        )


def _create_rank_environment(rank_count: int, node_count: int) -> dict[str, str]:
    """Returns the environment variables that all ranks of this node share."""
    if node_count > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise UserError(
            f"trainer.num_nodes is {node_count}: start the job with torchrun or srun, or set MASTER_ADDR, "
            "MASTER_PORT and NODE_RANK on each node."
        )
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    env = {"OMP_NUM_THREADS": str(max(1, core_count // rank_count)), **os.environ}
    env |= {
        "WORLD_SIZE": str(rank_count * node_count),
        "LOCAL_WORLD_SIZE": str(rank_count),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    if node_count == 1:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_find_free_port()), "NODE_RANK": "0"}
    return env


def _find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_rank(settings_path: Path, env: dict[str, str]) -> subprocess.Popen[bytes]:
    """Starts a process that calls `run_rank` on `settings_path`."""
    # -P keeps a file in the working directory from shadowing a library.
    command = [sys.executable, "-P", "-m", "framework.app.launch", str(settings_path), str(os.getpid())]
    return subprocess.Popen(command, env=env)


def _wait_for_ranks(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Returns the first nonzero exit status, or 0 once all ranks have succeeded.

    After a failure the wait has a timeout, because the other ranks may block in a collective forever.
    """
    status, deadline = 0, float("inf")
    while True:
        statuses = [rank.poll() for rank in ranks]
        if not status and (status := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        if None not in statuses or time.monotonic() > deadline:
            return status
        time.sleep(0.05)


def run_rank(settings_path: Path, parent_pid: int) -> None:
    """Trains as one rank. Writes an error's message beside `settings_path`, for the parent to print."""
    process.set_parent_death_signal(parent_pid)
    try:
        _train_in_process(json.loads(settings_path.read_text()))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        # Report only the first failure. Later ones are its consequences, such as a closed socket.
        if not any(settings_path.parent.glob("error-*")):
            rank, message = os.environ["LOCAL_RANK"], str(error)
            if not isinstance(error, UserError):
                traceback.print_exc()
                message = f"Rank {rank} failed with {error!r}; its traceback is above."
            settings_path.with_name(f"error-{rank}").write_text(message)
        sys.stdout.flush()
        os._exit(1)  # a normal exit could block on the other ranks


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
