"""Runs on several ranks, compared with a single-process run or an uninterrupted run."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from framework.app import distributed
from framework.errors import UserError
from tests.app.commands import (
    DROPOUT_OVERRIDE,
    SMALL_OVERRIDES,
    TEXT_OVERRIDES,
    Command,
    assert_close,
    assert_identical,
    find_free_port,
    kill_remaining_processes,
    load_weights,
    make_probe_override,
    read_steps,
    run_expecting_error,
    run_train,
    run_trimtab,
    wait_until,
    write_sources,
)
from tests.support import ROOT, make_rollout_records, write_jsonl

RUN_OVERRIDES = [*TEXT_OVERRIDES, "trainer.max_steps=8", "scheduler.warmup_steps=2"]
DDP, FSDP = ["trainer=ddp", "trainer.accelerator=cpu"], ["trainer=fsdp", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Returns a directory with the sources and `one`, the single-process reference run."""
    directory = write_sources(tmp_path_factory.mktemp("ranks"))
    run_train(directory, *RUN_OVERRIDES, "run_dir=one", make_probe_override(weights_to="initial.pt"))
    return directory


def read_validation_loss(run):
    return json.loads((run / "summary.json").read_text())["val_loss"]


# Muon orthogonalises in bf16, so a last-bit difference in a gradient can move an update by 2**-8 of itself.
# An update here lowers the loss by about 0.2 at most, and 2**-8 of that is just under 1e-3.
@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw", 1e-4), ("muon", 1e-3)])
def test_resume_across_single_process_ddp_and_fsdp_matches_reference(directory, optimizer, tolerance):
    settings = [*RUN_OVERRIDES, f"optimizer={optimizer}"]
    run_train(directory, *settings, f"run_dir={optimizer}-one")
    topologies = [[], [*DDP, "data.micro_batch_tokens=96"], [*FSDP, "trainer.devices=3"]]
    for rank, topology in enumerate(topologies):
        stop = make_probe_override(at=[2 * rank + 2], rank=rank, send="SIGTERM")
        output = run_train(directory, *settings, f"run_dir={optimizer}", *topology, stop, status=143)
        assert f"step {2 * rank + 2} is saved" in output and "Traceback" not in output
    run_train(directory, *settings, f"run_dir={optimizer}")
    run, reference = directory / optimizer, directory / f"{optimizer}-one"
    assert_close(run, reference, tolerance)
    assert read_validation_loss(run) == pytest.approx(read_validation_loss(reference), abs=tolerance)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_three_ranks_start_from_the_same_weights_and_resume_bit_for_bit(directory, strategy):
    settings = [
        *RUN_OVERRIDES,
        f"trainer={strategy}",
        "trainer.devices=3",
        DROPOUT_OVERRIDE,
        "trainer.max_steps=5",
    ]
    settings += ["curriculum=softmax", "curriculum.every_n_steps=2", "stability=guard"]
    uninterrupted, run = directory / f"{strategy}-uninterrupted", directory / f"{strategy}-stopped"
    run_train(directory, *settings, f"run_dir={uninterrupted}", make_probe_override(weights_to="initial.pt"))
    initial = [torch.load(path / "initial.pt") for path in (uninterrupted, directory / "one")]
    torch.testing.assert_close(*initial, rtol=0, atol=0)
    run_train(
        directory, *settings, f"run_dir={run}", make_probe_override(at=[2], rank=1, send="SIGINT"), status=130
    )
    run_train(directory, *settings, f"run_dir={run}")
    assert_identical(run, uninterrupted)


def test_fsdp_resumes_into_other_rank_counts_and_into_ddp(directory):
    for step, topology in [(2, [*FSDP, "trainer.devices=3"]), (4, FSDP)]:
        run_train(
            directory,
            *RUN_OVERRIDES,
            "run_dir=sharded",
            *topology,
            make_probe_override(at=[step], send="SIGUSR1"),
            status=138,
        )
    files = sorted((directory / "sharded/checkpoints/step-00000004.ckpt").iterdir())
    shards = [torch.load(file, weights_only=True)["state_dict"] for file in files]
    for name, tensor in load_weights(directory / "sharded").items():
        assert [len(shard[name]["rows_of_a_sharded_tensor"]) for shard in shards] == [len(tensor) // 2] * 2
    run_trimtab(directory, "export", "sharded", "sharded-export")
    run_train(directory, *RUN_OVERRIDES, "run_dir=sharded", *DDP)
    assert_close(directory / "sharded", directory / "one")


def test_a_value_model_with_adapters_resumes_through_fsdp(directory):
    """Frozen weights have no optimizer state, and the head has fewer rows than there are ranks."""
    write_jsonl(directory / "rollouts.jsonl", make_rollout_records(60))
    settings = [
        "+experiment=value",
        *SMALL_OVERRIDES,
        "data.sources=rollouts.jsonl",
        "model.lora=4",
        "trainer.max_steps=6",
    ]
    run_train(directory, *settings, "run_dir=value-one")
    for step, devices in [(2, 2), (4, 1)]:
        stop = make_probe_override(at=[step], send="SIGTERM")
        run_train(
            directory, *settings, *FSDP, f"trainer.devices={devices}", "run_dir=value", stop, status=143
        )
    run_train(directory, *settings, *FSDP, "run_dir=value")
    assert_close(directory / "value", directory / "value-one")


@pytest.mark.parametrize(
    ("send_signal", "signal_number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)],
    ids=["kill", "Ctrl-C"],
)
def test_a_signal_to_the_command_saves_on_all_ranks(directory, send_signal, signal_number):
    run = directory / signal_number.name
    command = Command(
        directory,
        "train",
        *RUN_OVERRIDES,
        *DDP,
        f"run_dir={run}",
        make_probe_override(at=[3], rank=1, wait=True),
    )
    wait_until((run / "waiting").exists)
    send_signal(command.pid, signal_number)
    assert command.wait().status == 128 + signal_number, command.output
    assert "step 3 is saved" in command.output and "Traceback" not in command.output


@pytest.mark.parametrize(("strategy", "error"), [(DDP, "StopIteration"), (FSDP, "KeyError")])
def test_error_on_one_rank_terminates_all_ranks_and_prints_its_cause(directory, strategy, error):
    raise_error = make_probe_override(at=[2], rank=1, throw=error)
    output = run_train(directory, *RUN_OVERRIDES, *strategy, f"run_dir={error}", raise_error, status=1)
    assert f"{error}: " in output and "from the probe" in output and "Error: Rank 1 failed" in output
    assert "Connection" not in output
    assert len(read_steps(directory / error)) == 1 and not (directory / error / "summary.json").exists()


def test_killed_rank_terminates_all_ranks(directory):
    run_train(
        directory,
        *RUN_OVERRIDES,
        *DDP,
        "run_dir=killed",
        make_probe_override(at=[2], rank=1, send="SIGKILL"),
        status=1,
    )


def test_a_callback_that_stops_one_rank_stops_all(directory):
    run_train(
        directory, *RUN_OVERRIDES, *DDP, "run_dir=early-stop", make_probe_override(at=[2], rank=1, stop=True)
    )
    assert (
        len(read_steps(directory / "early-stop")) == 2
        and (directory / "early-stop/export/config.json").exists()
    )


def test_user_error_is_reported_once_for_all_ranks(directory):
    error = run_expecting_error(directory, "train", *RUN_OVERRIDES, *DDP, "data.sources.a.path=absent.jsonl")
    assert error.count("Error") == 1


def run_srun_tasks(directory, node_count, *arguments_per_task):
    """Runs two tasks with the environment variables that srun sets, and returns the finished commands."""
    shared_env = {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NAME": "test",
        "SLURM_NTASKS": "2",
        "SLURM_NNODES": str(node_count),
        "SLURM_NODELIST": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }
    commands = []
    for rank, arguments in enumerate(arguments_per_task):
        node, local = divmod(rank, 2 // node_count)
        task_env = {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(node), "SLURM_LOCALID": str(local)}
        commands.append(Command(directory, "train", *arguments, env=shared_env | task_env))
    return [command.wait() for command in commands]


def test_under_srun_ranks_race_for_one_cold_cache_and_sweep_together(directory):
    arguments = ["-m", *RUN_OVERRIDES, "run_dir=srun", "data.cache_dir=raced", "trainer=ddp,fsdp"]
    for task in run_srun_tasks(directory, 2, arguments, arguments):
        assert task.status == 0, task.output
    runs = list((directory / "srun").iterdir())
    assert len(runs) == 2
    for run in runs:
        assert_close(run, directory / "one")


def test_ranks_with_different_settings_exit_with_error(directory):
    arguments = [*RUN_OVERRIDES, "run_dir=mismatched"]
    for task in run_srun_tasks(directory, 1, arguments, [*arguments, "optimizer.lr=1e-4"]):
        assert task.status == 1 and "disagree on optimizer.lr" in task.output
    assert not (directory / "mismatched").exists()


def test_two_nodes_without_launcher_match_one_process(directory):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    arguments = ["train", *RUN_OVERRIDES, "trainer.num_nodes=2", "run_dir=manual"]
    nodes = [Command(directory, *arguments, env=env | {"NODE_RANK": str(node)}) for node in range(2)]
    assert [node.wait().status for node in nodes] == [0, 0], nodes[0].output
    assert_close(directory / "manual", directory / "one")


@pytest.mark.parametrize("status", [0, 1, 138])
def test_the_sbatch_script_requeues_only_after_the_time_warning(tmp_path, status):
    for name, code in [("srun", status), ("scontrol", 0)]:
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\nexit {code}\n')
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = ["bash", ROOT / "scripts/train.sbatch", "trainer=fsdp"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == status and "trimtab train trainer=fsdp" in result.stdout
    assert ("scontrol requeue 7" in result.stdout) == (status == 138)


def test_two_torchrun_nodes_with_separate_caches_match_one_process(directory):
    """The first node's cache is warm and the second's is cold."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", ROOT / "train.py", *RUN_OVERRIDES, *DDP, "run_dir=nodes"],
            cwd=directory,
            env=os.environ | {"TRIMTAB_CACHE": cache},
            start_new_session=True,
        )
        for node, cache in enumerate([os.environ["TRIMTAB_CACHE"], str(directory / "cold")])
    ]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        assert not [command for node in nodes for command in kill_remaining_processes(node.pid)]
    assert list((directory / "cold/indexes").iterdir())
    assert_close(directory / "nodes", directory / "one")
    assert read_validation_loss(directory / "nodes") == pytest.approx(
        read_validation_loss(directory / "one"), abs=1e-4
    )


@pytest.mark.parametrize(
    ("env", "configured", "expected"),
    [
        ({}, ("auto", 1), (2, 1)),
        ({"LOCAL_RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}, ("auto", 2), (4, 2)),
        ({"LOCAL_RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}, (2, 1), None),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 6, "SLURM_NNODES": 2, "SLURM_STEP_ID": 0}, (1, 1), (3, 2)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 6, "ENVIRONMENT": "BATCH"}, (1, 1), (1, 1)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 6, "SLURM_STEP_NUM_TASKS": 1}, (1, 1), (1, 1)),
    ],
    ids=["none", "torchrun", "contradicted", "srun", "sbatch without srun", "salloc's shell"],
)
def test_resolve_topology_uses_launcher_counts(monkeypatch, env, configured, expected):
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    trainer = {"strategy": "ddp", "accelerator": "cpu", "devices": configured[0], "num_nodes": configured[1]}
    if expected is None:
        with pytest.raises(UserError, match="devices is 2, but the launcher's count is 4"):
            distributed.resolve_topology(trainer)
    else:
        distributed.resolve_topology(trainer)
        assert (trainer["devices"], trainer["num_nodes"]) == expected
