"""An ordered map over worker processes, which start only once a job has proved long.

Workers are new interpreters that read tasks from a pipe. The alternatives each lose a guarantee:

- Forking is unsafe once torch or a tokenizer has started threads.
- multiprocessing's `spawn` imports the user's script again.
- loky cannot start from a daemonic process, and its workers outlive a parent that receives SIGKILL.
"""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import cloudpickle
import psutil

from framework.errors import UserError

# These three apply when `worker_count` is None.
SECONDS_BEFORE_WORKERS = 3.0
DEFAULT_MAX_WORKERS = 8  # one process reads and writes for all of them
DEFAULT_MEMORY_LIMIT_BYTES = 700e6  # for all workers, which leaves 300 MB of a gigabyte to this process

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"
)

_Response = tuple[bool, Any]  # whether the task succeeded, and its result


def map_in_order(
    function: Callable[[Any], Any], tasks: Iterable[Any], worker_count: int | None
) -> Generator[Any, None, None]:
    """Yields the results of `map(function, tasks)`, with at most two tasks per worker read ahead.

    With `worker_count=None`, a short job stays in this process, and a long one gets one worker per core,
    up to the default limits on their number and memory.
    """
    tasks, memory_limit = iter(tasks), None
    if worker_count is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        worker_count = min(cores, DEFAULT_MAX_WORKERS) if cores > 1 else 0
        memory_limit, elapsed_seconds = DEFAULT_MEMORY_LIMIT_BYTES, 0.0
        for task in tasks:
            start = time.perf_counter()
            result = function(task)
            elapsed_seconds += time.perf_counter() - start
            yield result
            if elapsed_seconds > SECONDS_BEFORE_WORKERS:
                break
        else:
            return
        try:
            cloudpickle.dumps(function)
        except (pickle.PicklingError, TypeError):  # for example, the user's function holds an open file
            worker_count = 0
    if worker_count:
        yield from _map_in_workers(function, tasks, worker_count, memory_limit)
    else:
        yield from map(function, tasks)


def _map_in_workers(
    function: Callable[[Any], Any], tasks: Iterator[Any], max_workers: int, memory_limit: float | None
) -> Iterator[Any]:
    """Yields the results in order, from a pool that grows and shrinks to stay within `memory_limit`.

    A worker's memory depends on the tokenizer and the user's code, so under a limit one worker starts first
    and is measured.
    """
    pickled_function = _pickle_for_worker(function)
    pool: list[_Worker] = []
    pending: deque[tuple[Any, Future[_Response]]] = deque()
    pool_limit, peak_worker_bytes = 1 if memory_limit else max_workers, 1

    def collect_results(max_pending: int) -> Iterator[Any]:
        while len(pending) > max_pending:
            task, future = pending.popleft()
            succeeded, result = future.result()
            # Repeating a failed task here raises the original exception, with its cause and traceback.
            yield result if succeeded else function(task)

    try:
        for task in tasks:
            if len(pool) < pool_limit and all(worker.count_pending_tasks() for worker in pool):
                pool.append(_Worker(pickled_function))
            least_busy = min(pool, key=_Worker.count_pending_tasks)
            pending.append((task, least_busy.submit_task(_pickle_for_worker(task))))
            has_result = len(pending) > 2 * pool_limit
            yield from collect_results(max_pending=2 * pool_limit)
            if memory_limit and has_result:
                peak_worker_bytes = max(peak_worker_bytes, *(worker.get_resident_bytes() for worker in pool))
                pool_limit = max(1, min(max_workers, int(memory_limit // peak_worker_bytes)))
            while len(pool) > pool_limit:
                yield from collect_results(max_pending=0)
                pool.pop().kill_process()
        yield from collect_results(max_pending=0)
    finally:
        for worker in pool:
            worker.kill_process()


class _Worker:
    """A process, and the thread that sends it one task at a time."""

    def __init__(self, pickled_function: bytes) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self.process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import run_worker; run_worker()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | _SINGLE_THREAD_ENVIRONMENT,
            process_group=0,  # only the parent handles Ctrl-C
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.responses = self.process.stdin, self.process.stdout
        self.thread = ThreadPoolExecutor(1)
        self.thread.submit(pickle.dump, pickled_function, self.requests)
        self.submitted_count = self.completed_count = 0

    def submit_task(self, pickled_task: bytes) -> Future[_Response]:
        self.submitted_count += 1
        return self.thread.submit(self._run_task, pickled_task)

    def count_pending_tasks(self) -> int:
        return self.submitted_count - self.completed_count

    def get_resident_bytes(self) -> int:
        with suppress(psutil.Error):  # if the process has exited, its next task reports that
            return psutil.Process(self.process.pid).memory_info().rss
        return 0

    def kill_process(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()
            self.thread.shutdown(cancel_futures=True)

    def _run_task(self, pickled_task: bytes) -> _Response:
        try:
            pickle.dump(pickled_task, self.requests)
            self.requests.flush()
            return pickle.load(self.responses)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise UserError(
                f"A data worker exited with code {self.process.wait()}. If it ran out of memory, lower "
                "data.workers; data.workers=0 does the work in this process."
            ) from None
        finally:
            self.completed_count += 1


def _pickle_for_worker(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(f"Your function cannot be sent to a worker ({error}). Set data.workers=0.") from error


def run_worker() -> None:
    """Runs in a worker process: reads the function from standard input, then applies it to each task."""
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the user's code may print
    request_queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_requests() -> None:
        # The pipe closes however the parent exits, and this thread detects that even during a task.
        try:
            while True:
                request_queue.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=read_requests, daemon=True).start()
    pickled_function, function = request_queue.get(), None
    while True:
        pickled_task = request_queue.get()
        try:
            function = function or pickle.loads(pickled_function)
            response = pickle.dumps((True, function(pickle.loads(pickled_task))))
        except Exception:
            response = pickle.dumps((False, None))
        responses.write(response)
        responses.flush()
