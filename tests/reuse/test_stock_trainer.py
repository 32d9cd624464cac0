"""Trimtab's tasks, and the documented examples, with Lightning's defaults left on."""

import math
import runpy

import pytest
from lightning.pytorch import Trainer
from transformers import AutoModelForCausalLM

from framework import CausalLM, Curriculum, MixtureDataModule, SpikeGuard, SpikeMonitor, ValueModel
from tests.reuse.support import ignore_small_run_warnings
from tests.support import ROOT, create_small_config, make_rollout_records, write_jsonl

pytestmark = ignore_small_run_warnings


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("task", [CausalLM, ValueModel])
@pytest.mark.parametrize("limit", [{}, {"max_steps": 3}])
def test_a_task_trains_validates_and_resumes(tmp_path, task, limit):
    path = write_jsonl(tmp_path / "a.jsonl", make_rollout_records(24))

    def create_task_and_data():
        model = AutoModelForCausalLM.from_config(create_small_config())
        return task(model), MixtureDataModule(path, batch_size=16)

    trainer = Trainer(accelerator="cpu", callbacks=[SpikeMonitor(), SpikeGuard(), Curriculum()], **limit)
    trainer.fit(*create_task_and_data())
    loss, checkpoint_path = (
        trainer.callback_metrics["val/loss"].item(),
        trainer.checkpoint_callback.best_model_path,
    )
    assert math.isfinite(loss)
    [metrics] = Trainer(accelerator="cpu").validate(
        *create_task_and_data(), ckpt_path=checkpoint_path, weights_only=True
    )
    assert metrics["val/loss"] == pytest.approx(loss)

    higher_limit = {"max_steps": 2 * trainer.global_step} if limit else {"max_epochs": 2}
    resumed = Trainer(
        accelerator="cpu", callbacks=[SpikeMonitor(), SpikeGuard(), Curriculum()], **higher_limit
    )
    resumed.fit(*create_task_and_data(), ckpt_path=checkpoint_path, weights_only=True)
    assert resumed.global_step == 2 * trainer.global_step
    assert resumed.callback_metrics["val/loss"] != loss


@pytest.mark.parametrize("path", sorted((ROOT / "docs/examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs_and_the_docs_link_it(path):
    runpy.run_path(str(path), run_name="__main__")
    assert f"examples/{path.name}" in (ROOT / "docs/reuse.md").read_text()
