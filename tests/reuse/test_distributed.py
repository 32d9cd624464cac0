"""Two real ranks against one process."""

import os
import pickle
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np

from framework import Curriculum, SpikeGuard, SpikeMonitor
from tests.reuse.support import (
    Bigram,
    fit_module,
    fit_with_callbacks,
    ignore_small_run_warnings,
    make_datamodule_arguments,
    make_sampler_arguments,
    write_numbered_sources,
)
from tests.support import ROOT

pytestmark = ignore_small_run_warnings


def merge_rank_steps(ranks, case):
    """Returns each step's record ids over all ranks, in the order in which they were drawn."""
    steps = {}
    for batches in zip(*(rank[case] for rank in ranks), strict=True):
        for step, _, _, record_ids in batches:
            steps.setdefault(step, []).extend(record_ids)
    return steps


# One test, so that parallel workers do not each pay for the launch.
def test_two_ranks_match_one_process(tmp_path):
    sources, single_process = write_numbered_sources(tmp_path), {}
    for name, make_data in {
        "datamodule": partial(make_datamodule_arguments, sources),
        "sampler": make_sampler_arguments,
    }.items():
        single_process[name] = fit_module(
            tmp_path, make_data(batch_size=4), max_epochs=2
        ).get_records_by_step()
        stopped = fit_module(tmp_path, make_data(batch_size=4), max_epochs=2, max_steps=2)
        stopped.trainer.save_checkpoint(tmp_path / f"{name}.ckpt")
    command = [sys.executable, "-m", "tests.reuse.two_ranks", str(tmp_path)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr[-4000:]
    ranks = [pickle.loads((tmp_path / f"rank{rank}.pickle").read_bytes()) for rank in (0, 1)]

    # A pass's last step has one record: the DataModule adds a dummy batch, the sampler a copy.
    single_process["sampler"] = {
        step: record_ids if len(record_ids) > 1 else record_ids * 2
        for step, record_ids in single_process["sampler"].items()
    }
    for name, steps in single_process.items():
        assert merge_rank_steps(ranks, name) == steps
        assert merge_rank_steps(ranks, f"{name} resumed") == {step: steps[step] for step in range(2, 8)}
    assert (
        merge_rank_steps(ranks, "made in a hook")
        == merge_rank_steps(ranks, "no sampler injection")
        == single_process["sampler"]
    )
    plain_loop_batches = zip(*(rank["no trainer"] for rank in ranks), strict=True)
    assert [first + second for first, second in plain_loop_batches] == [
        single_process["sampler"][step] for step in range(4)
    ]
    assert "runs it as rank 1 of 2" in ranks[1]["contradiction"]

    assert merge_rank_steps(ranks, "one record") == {0: [20], 1: [20]}
    validated = [record_id for rank in ranks for record_id in rank["datamodule validated"]]
    assert sorted(validated) == sorted([*range(13, 21)] * 2)

    expected = fit_with_callbacks(tmp_path / "single_process", sources, 4)
    first, second = (rank["callbacks"] for rank in ranks)
    for step, record_ids in expected["steps"].items():
        assert sorted(first["steps"][step] + second["steps"][step]) == sorted(record_ids)
    assert first["weight_sums"] == second["weight_sums"]
    assert first["weight_sums"][3] == first["weight_sums"][4] != first["weight_sums"][5]
    for name in ("measured", "history", "weights"):
        assert first[name] == second[name]
        np.testing.assert_allclose(first[name], expected[name], rtol=1e-5)


@mock.patch.dict(os.environ)  # Lightning leaves its port there
def test_ddp_spawn(tmp_path):
    sources = write_numbered_sources(tmp_path)
    data, callbacks = make_datamodule_arguments(sources), [SpikeMonitor(), SpikeGuard(), Curriculum()]
    batches = iter(data["datamodule"].train_dataloader())
    next(batches)  # reading a batch starts a prefetch thread, which cannot be pickled
    spawned = fit_module(
        tmp_path, data, Bigram(), callbacks=callbacks, max_steps=3, devices=2, strategy="ddp_spawn"
    )
    single_process = fit_module(
        tmp_path, make_datamodule_arguments(sources, batch_size=4), Bigram(), max_steps=3
    )
    initial_weight = Bigram().weight
    np.testing.assert_allclose(
        (spawned.weight - initial_weight).detach(),
        (single_process.weight - initial_weight).detach(),
        atol=1e-6,
    )
