"""Process-wide behaviour of the command line: allocator settings, resource errors and signal forwarding.

Importing Trimtab applies none of this.

joblib kills all of its workers as soon as one of them exits. So on a stop signal a sweep's main process
replaces itself with this module as a program, which forwards the signal, waits for the workers, and exits.
"""

import atexit
import ctypes
import errno
import gc
import multiprocessing
import os
import platform
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from framework.errors import UserError
from framework.signals import STOP_SIGNALS

# From glibc's malloc.h and Linux's prctl.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4
_PR_SET_PDEATHSIG = 1

_DISK_FULL_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_OUT_OF_MEMORY_MESSAGES = ("MemoryError", "can't allocate memory")


def exit_with_error(error: Exception) -> NoReturn:
    """Prints `error` without a traceback, and exits with status 1."""
    sys.exit(f"Error: {error}")


def keep_freed_memory() -> None:
    """Configures glibc's allocator to keep freed memory for reuse.

    By default it returns every large tensor's memory to the system, so the next one incurs page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_TOP_PAD, 64 << 20)


def set_parent_death_signal(parent_pid: int) -> None:
    """Makes Linux kill this process when its parent exits, even by SIGKILL. Does nothing elsewhere."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:  # the parent exited before the call above
            os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def suspend_gc_for_imports() -> Iterator[None]:
    """Disables garbage collection while the block imports torch, then freezes the objects that exist.

    torch and its dependents create a million long-lived objects, which each collection would traverse.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        # Frozen objects are never finalized, and nanobind (in triton) reports each as a leak at exit.
        atexit.register(gc.unfreeze)
        gc.enable()


@contextmanager
def translate_resource_errors(output_directory: Path) -> Iterator[None]:
    """Re-raises disk-full and out-of-memory errors as `UserError`, with a remedy."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # Match the message text, because torch and safetensors wrap OSError in their own exception types.
        message = " ".join(f"{type(item).__name__} {item}" for item in (error, error.__context__))
        if cause := next((text for text in _DISK_FULL_MESSAGES if text in message), None):
            raise UserError(
                f"Cannot write to output directory {output_directory}: {cause}. "
                "Existing checkpoints are intact. Free disk space and rerun the same command."
            ) from error
        if any(text in message for text in _OUT_OF_MEMORY_MESSAGES):
            raise UserError(
                "Out of memory. Lower data.micro_batch_tokens (and data.max_length if necessary), or set "
                "model.activation_checkpointing=true, model.lora=true or trainer=fsdp. "
                "dry_run=true estimates the memory."
            ) from error
        raise


def terminate_workers(signal_number: int, _: Any) -> None:
    """Handles a stop signal by replacing this process with one that runs `_forward_signal_and_wait`."""
    worker_pids = [str(child.pid) for child in multiprocessing.active_children()]
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(signal_number), *worker_pids])


def _forward_signal_and_wait(signal_number: int, worker_pids: list[int]) -> None:
    """Sends SIGTERM to the workers until all have exited, then exits with status 128 + `signal_number`."""
    # Repeat the signal, because a worker that has saved stays alive and waits for its next job.
    while worker_pids:
        for pid in worker_pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        time.sleep(1)
        worker_pids = [pid for pid in worker_pids if _is_running(pid)]
    sys.exit(128 + signal_number)


def _is_running(child_pid: int) -> bool:
    try:
        return not os.waitpid(child_pid, os.WNOHANG)[0]
    except ChildProcessError:
        return False


if __name__ == "__main__":
    _forward_signal_and_wait(int(sys.argv[1]), [int(pid) for pid in sys.argv[2:]])
