"""`--multirun`, compared with the same jobs run individually."""

import json
import signal

import pytest
import yaml

from tests.app.commands import (
    TEXT_OVERRIDES,
    Command,
    assert_close,
    assert_identical,
    make_probe_override,
    read_steps,
    run_train,
    wait_until,
    write_sources,
)
from tests.support import read_jsonl

JOB_OVERRIDES = [*TEXT_OVERRIDES, "trainer.max_steps=4", "trainer.accelerator=cpu"]
LEARNING_RATES = (1e-3, 1e-2)
SWEEP_ARGUMENTS = ["-m", *JOB_OVERRIDES, "optimizer.lr=1e-3,1e-2"]
JOBLIB_OVERRIDES = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = write_sources(tmp_path_factory.mktemp("sweeps"))
    for rate in LEARNING_RATES:
        run_train(directory, *JOB_OVERRIDES, f"optimizer.lr={rate}", f"run_dir=single-{rate}")
    return directory


def find_runs(sweep, group="optimizer", key="lr"):
    """Returns the run directories under `sweep`, keyed by the value of the setting `group.key`."""
    configs = sorted(sweep.glob("*/config.yaml"))
    runs = {yaml.safe_load(path.read_text())[group][key]: path.parent for path in configs}
    assert len(runs) == len(configs)
    return runs


def assert_matches_single_runs(directory, sweep, compare=assert_close):
    runs = find_runs(directory / sweep)
    assert sorted(runs) == list(LEARNING_RATES)
    for rate, run in runs.items():
        compare(run, directory / f"single-{rate}")


@pytest.mark.parametrize(("strategy", "chdir"), [("default", True), ("ddp", True), ("fsdp", False)])
def test_basic_sweep_gives_each_job_a_directory_and_returns_its_loss(directory, strategy, chdir):
    returns_path = directory / f"{strategy}.jsonl"
    recorder_override = (
        f"+hydra.callbacks.returns={{_target_:tests.app.probe.ReturnValueRecorder,path:'{returns_path}'}}"
    )
    run_train(
        directory,
        *SWEEP_ARGUMENTS,
        f"trainer={strategy}",
        f"run_dir={strategy}",
        f"hydra.job.chdir={chdir}",
        recorder_override,
    )
    assert_matches_single_runs(directory, strategy)
    summaries = [
        json.loads((find_runs(directory / strategy)[rate] / "summary.json").read_text())
        for rate in LEARNING_RATES
    ]
    assert read_jsonl(returns_path) == [summary["val_loss"] for summary in summaries]


def test_a_rerun_skips_finished_jobs_and_resumes_the_rest(directory):
    arguments = [*SWEEP_ARGUMENTS, "run_dir=again", make_probe_override(at=[2], send="SIGTERM")]
    run_train(directory, *arguments, status=143)
    assert len(find_runs(directory / "again")) == 1
    run_train(directory, *arguments, status=143)
    output = run_train(directory, *arguments)
    assert output.count("already finished") == output.count("after step 2") == 1
    assert_matches_single_runs(directory, "again", assert_identical)


def test_a_job_that_fails_does_not_stop_the_others(directory):
    output = run_train(directory, "-m", *JOB_OVERRIDES, "optimizer.lr=-1,1e-3", "run_dir=failing", status=1)
    assert "Error: optimizer.lr is -1" in output and "Traceback" not in output
    assert_identical(find_runs(directory / "failing")[1e-3], directory / "single-0.001")


def test_jobs_that_differ_only_in_devices_get_separate_directories(directory):
    run_train(directory, "-m", *JOB_OVERRIDES, "optimizer.lr=1e-3", "trainer.devices=2,1", "run_dir=devices")
    runs = find_runs(directory / "devices", "trainer", "devices")
    assert sorted(runs) == [1, 2]
    assert_close(runs[2], runs[1])


def test_joblib_sweep_under_ddp_and_fsdp_matches_single_run(directory):
    arguments = [
        *JOB_OVERRIDES,
        "optimizer.lr=1e-3",
        "trainer=ddp,fsdp",
        "run_dir=joblib",
        "hydra.job.chdir=true",
    ]
    run_train(directory, "-m", *arguments, *JOBLIB_OVERRIDES)
    runs = find_runs(directory / "joblib", "trainer", "strategy")
    assert sorted(runs) == ["ddp", "fsdp"]
    for run in runs.values():
        assert_close(run, directory / "single-0.001")


def test_a_signal_to_a_joblib_sweep_saves_every_running_job(directory):
    arguments = [*SWEEP_ARGUMENTS, "run_dir=parallel", make_probe_override(at=[2], wait=True)]
    command = Command(directory, "train", *arguments, *JOBLIB_OVERRIDES)
    wait_until(lambda: len(list(directory.glob("parallel/*/waiting"))) == 2)
    command.send_signal(signal.SIGTERM)
    assert command.wait().status == 143, command.output
    assert [len(read_steps(run)) for run in find_runs(directory / "parallel").values()] == [2, 2]
    assert run_train(directory, *arguments).count("after step 2") == 2
    assert_matches_single_runs(directory, "parallel", assert_identical)


def test_job_through_submitit_local_executor_matches_single_run(directory):
    run_train(
        directory,
        "-m",
        *JOB_OVERRIDES,
        "optimizer.lr=1e-3",
        "run_dir=submitted",
        "hydra/launcher=submitit_local",
    )
    (run,) = find_runs(directory / "submitted").values()
    assert_identical(run, directory / "single-0.001")
