"""The events on which a run saves a checkpoint and stops: signals, and an output that has closed."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

# SLURM can send SIGUSR1 ahead of a time limit; submitit configures it to send SIGUSR2. SIGHUP comes when a
# terminal or an SSH connection closes.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


@contextmanager
def handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[dict[int, Any]]:
    """Installs `handler` for the stop signals, and yields the previous handlers by signal number.

    An ignored SIGHUP, as under `nohup`, stays ignored. Outside the main thread, where Python allows no
    handlers, it installs nothing.
    """
    signal_numbers = set(STOP_SIGNALS) if threading.current_thread() is threading.main_thread() else set()
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal_numbers.discard(signal.SIGHUP)
    previous_handlers: dict[int, Any] = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield previous_handlers
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def handle_closed_output(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Calls `handler` with SIGPIPE, instead of raising, when the pipe of stdout or stderr has closed.

    A handler for the signal itself would also run for every closed socket, such as a tracker's.
    """
    stdout: Any = _GuardedStream(sys.stdout, handler)
    stderr: Any = _GuardedStream(sys.stderr, handler)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _GuardedStream:
    """A text stream whose output goes to the null device once its reader has gone."""

    def __init__(self, stream: TextIO, handler: Callable[[int, Any], None]) -> None:
        self._stream, self._handler = stream, handler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call_guarded(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call_guarded(self._stream.flush)

    def _call_guarded(self, method: Callable[..., Any], *args: str) -> None:
        try:
            method(*args)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
            # EIO means a closed terminal. Its SIGHUP stops the run, unless the job ignores that.
            if error.errno == errno.EPIPE:
                self._handler(signal.SIGPIPE, None)
