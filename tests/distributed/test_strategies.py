import json
import subprocess
import sys

import pytest

from tests.distributed.on_ranks import TASKS, compute_validation_results
from tests.support import ROOT, make_rollout_records, write_jsonl


@pytest.mark.parametrize("world_size", [2, 3])
def test_gradients_metrics_and_the_guard_on_real_ranks(tmp_path, world_size):
    write_jsonl(tmp_path / "many.jsonl", make_rollout_records(40, 1))
    write_jsonl(tmp_path / "train.jsonl", make_rollout_records(5, 2))
    seven = [{"prompt": f"row {i}: ", "completion": "no" * (i + 1), "reward": i % 2} for i in range(7)]
    write_jsonl(tmp_path / "seven.jsonl", seven)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        *torchrun,
        f"--nproc-per-node={world_size}",
        "-m",
        "tests.distributed.on_ranks",
        tmp_path,
        str(world_size),
    ]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, "\n".join(line for line in process.stderr.splitlines() if "[rank" in line)
    results = json.loads((tmp_path / "results.json").read_text())
    for name, task_class in TASKS.items():
        expected = compute_validation_results(tmp_path, task_class)
        for strategy in ("ddp", "fsdp"):
            assert results[f"{strategy} {name}"] == pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True)
