import os
import subprocess
import sys

from framework.data.store import workers
from tests.support import ROOT


def test_automatic_pool_stays_within_memory_limit(monkeypatch):
    pool, worker_bytes = set(), 0.3 * workers.DEFAULT_MEMORY_LIMIT_BYTES

    class FakeMemoryWorker(workers._Worker):
        def __init__(self, pickled_function):
            super().__init__(pickled_function)
            pool.add(self)

        def count_pending_tasks(self):
            return self.submitted_count  # always busy, so that the pool grows whenever it may

        def get_resident_bytes(self):
            return worker_bytes

        def kill_process(self):
            super().kill_process()
            pool.remove(self)

    monkeypatch.setattr(workers, "_Worker", FakeMemoryWorker)
    monkeypatch.setattr(workers, "SECONDS_BEFORE_WORKERS", -1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    results, pool_sizes = [], []
    for result in workers.map_in_order(str, range(40), None):
        results.append(result)
        pool_sizes.append(len(pool))
        if result == "20":
            worker_bytes = 0.4 * workers.DEFAULT_MEMORY_LIMIT_BYTES
    assert results == [str(number) for number in range(40)]
    assert (pool_sizes[1], max(pool_sizes), pool_sizes[-1], len(pool)) == (1, 3, 2, 0)


# It has no `__main__` guard, so a worker that imported it would print a second line.
DAEMONIC_SCRIPT = """
import multiprocessing, os, sys
from framework.data.store.workers import map_in_order

def describe_process(number):
    return number, os.getpid(), "torch" in sys.modules

multiprocessing.current_process().daemon = True
results = list(map_in_order(describe_process, range(3), 1))
print([(number, pid == os.getpid(), has_torch) for number, pid, has_torch in results])
"""


def test_daemonic_script_runs_main_function_in_worker_without_torch_or_extra_output(tmp_path):
    (script := tmp_path / "script.py").write_text(DAEMONIC_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"{[(number, False, False) for number in range(3)]}\n", "")
