"""A user's own objective, named from the command line."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from framework import Scorer
from tests.app.commands import (
    SMALL_OVERRIDES,
    assert_identical,
    load_weights,
    make_probe_override,
    read_steps,
    run_expecting_error,
    run_train,
    run_trimtab,
)
from tests.support import ROOT, make_rollout_records, read_jsonl, write_jsonl

OVERRIDES = [*SMALL_OVERRIDES, "data.sources=rollouts.jsonl", "data.validation=0.3", "trainer.max_steps=6"]
RANKING = [*OVERRIDES, "task=custom", "task._target_=ranking_loss.RankingLoss"]
USER_MODULE = """
import torch
from framework import CausalLM, Objective
from ranking_loss import RankingLoss

class ValueRanking(RankingLoss):
    head = "value"

class Diverging(Objective):
    def compute_loss(self, group):
        return -torch.cat(group.outputs).mean() * float("nan")

class WithBuffer(CausalLM):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("extra", torch.zeros(1))
"""


@pytest.fixture
def directory(tmp_path):
    shutil.copy(ROOT / "docs/examples/ranking_loss.py", tmp_path)
    (tmp_path / "user_module.py").write_text(USER_MODULE)
    write_jsonl(tmp_path / "rollouts.jsonl", make_rollout_records(40))
    return tmp_path


def test_custom_loss_is_logged_validated_resumed_and_exported(directory):
    overrides = [*RANKING, "+task.scale=0.001", "stability=guard", "curriculum=progress"]
    run_train(directory, *overrides, "run_dir=uninterrupted")
    run_train(directory, *overrides, "run_dir=run", make_probe_override(at=[3], send="SIGTERM"), status=143)
    run_train(directory, *overrides, "run_dir=run")
    assert_identical(directory / "run", directory / "uninterrupted")
    # At this scale a group with a pair has a loss of ln 2, and any other of 0. Cross-entropy would be over 3.
    losses = [step["loss"] for step in read_steps(directory / "run")]
    losses += [entry["val_loss"] for entry in read_jsonl(directory / "run/validation.jsonl")]
    assert 0.1 < max(losses) < 0.694

    (directory / "ranking_loss.py").unlink()  # an export does not import the objective
    run_trimtab(directory, "export", "run", "exported")
    exported = AutoModelForCausalLM.from_pretrained(directory / "exported").state_dict()
    torch.testing.assert_close(
        {f"model.{k}": v for k, v in exported.items()}, load_weights(directory / "run")
    )
    assert "trained a language model" in run_expecting_error(directory, "score", "run", "rollouts.jsonl")


def test_edited_objective_is_reported_and_recorded(directory):
    assert "objective's file" not in run_train(directory, *RANKING, "trainer.max_steps=1", "run_dir=run")
    path = directory / "ranking_loss.py"
    path.write_text(path.read_text().replace("return (losses", "return 100 * (losses"))
    assert "The objective's file has changed" in run_train(
        directory, *RANKING, "trainer.max_steps=1", "run_dir=run"
    )
    assert "the objective's file from" in run_train(directory, *RANKING, "trainer.max_steps=2", "run_dir=run")
    assert "the objective's file" in read_jsonl(directory / "run/changes.jsonl")[0]["changes"]


def test_non_finite_custom_loss_is_skipped(directory):
    run_train(
        directory, *RANKING, "task._target_=user_module.Diverging", "trainer.max_steps=2", "run_dir=run"
    )
    assert [(step["loss"], step["skipped"]) for step in read_steps(directory / "run")] == [(None, True)] * 2


def test_custom_value_model_scores_from_its_run_and_from_its_export_alone(directory):
    overrides = ["task._target_=user_module.ValueRanking", "+task.roll_out_value=mean", "run_dir=run"]
    run_train(directory, *RANKING, *overrides)
    outputs = [run_trimtab(directory, "score", "run", "rollouts.jsonl")]
    (directory / "run/export").rename(directory / "export")
    shutil.rmtree(directory / "run")
    outputs.append(run_trimtab(directory, "score", "export", "rollouts.jsonl"))
    scorer = Scorer(directory / "export", fp32=True)
    assert scorer.model.roll_out_value == "mean"
    expected = [
        v
        for row in read_jsonl(directory / "rollouts.jsonl")
        for v in scorer(row["prompt"], row["completions"])
    ]
    for output, tolerance in zip(
        outputs, [1e-5, 0.02], strict=True
    ):  # an export is scored in bf16 where fast
        actual = [value for line in output.splitlines() for value in json.loads(line)["values"]]
        assert actual == pytest.approx(expected, abs=tolerance)


def test_subclass_with_further_state_is_exported(directory):
    run_train(
        directory, *OVERRIDES, "task._target_=user_module.WithBuffer", "trainer.max_steps=1", "run_dir=run"
    )
    assert "extra" in load_weights(directory / "run")
    assert (directory / "run/export/model.safetensors").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*RANKING, "+task.scael=1"], "task.scael is not a setting. Did you mean task.scale?"),
        ([*OVERRIDES, "+task.avrage=tokens"], "Did you mean task.average?"),
        ([*OVERRIDES, "+trainer.determinstic=true"], "Did you mean trainer.deterministic?"),
        ([*OVERRIDES, "+model.config.hiden_act=gelu"], "Did you mean model.config.hidden_act?"),
        ([*RANKING, "task._target_=pathlib.Path"], "subclass of framework.Objective"),
    ],
)
def test_invalid_setting_is_named(directory, overrides, message):
    assert message in run_expecting_error(directory, "train", *overrides)
