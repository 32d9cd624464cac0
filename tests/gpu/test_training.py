"""Training from Python on a GPU, against plain transformers on the CPU."""

import math

import pytest
import torch
from lightning.pytorch import Callback

from docs.examples.ranking_loss import RankingLoss
from framework import CausalLM, MixtureDataModule, SpikeGuard, TrainingModule, ValueModel
from tests.reference import StepRecorder, assert_matches_plain_ranking, assert_matches_plain_transformers
from tests.support import create_small_config, create_trainer, make_rollout_records, write_jsonl

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 128, "head_dim": 32}  # heads wide enough for the fused kernel
GEMMA = {"sliding_window": 7, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0}


@pytest.fixture
def fit_task(tmp_path, gpu_device):
    def fit(task, *callbacks, micro_batch_tokens=700, share_prefix=True, **arguments):
        path = write_jsonl(tmp_path / "a.jsonl", make_rollout_records(200))
        data = MixtureDataModule(
            path,
            max_length=70,
            batch_tokens=2000,
            micro_batch_tokens=micro_batch_tokens,
            share_prefix=share_prefix,
            validation=0,
        )
        trainer = create_trainer(
            tmp_path, accelerator=gpu_device, devices=1, callbacks=[*callbacks], **arguments
        )
        trainer.fit(task, datamodule=data)
        return data

    return fit


@pytest.mark.parametrize(
    ("task_class", "model_type", "config_overrides", "task_settings"),
    [
        (CausalLM, "llama", {}, {}),
        (
            CausalLM,
            "llama",
            {},
            {"lora": {"r": 2, "init_lora_weights": False}, "activation_checkpointing": True},
        ),
        (CausalLM, "mistral", {"sliding_window": 7}, {}),
        (CausalLM, "gemma2", GEMMA, {}),
        (ValueModel, "llama", {}, {}),
        (ValueModel, "mistral", {"sliding_window": 7}, {}),
    ],
)
def test_loss_and_gradients_equal_plain_transformers(
    fit_task, task_class, model_type, config_overrides, task_settings
):
    config = create_small_config(model_type, **SHAPE, **config_overrides)
    task, recorder = task_class(config, **task_settings), StepRecorder()
    data = fit_task(task, recorder, max_steps=2)
    assert_matches_plain_transformers(recorder, data, task, config)


@pytest.mark.parametrize("task_class", [CausalLM, ValueModel])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 0.03), ("16-mixed", 0.004)])
def test_16_bit_gradient_is_close_to_the_fp32_gradient(
    fit_task, gpu_device, task_class, precision, tolerance
):
    if (gpu_device, precision) == ("cpu", "16-mixed"):
        pytest.skip("16-mixed needs a CUDA device")
    gradients = []
    for name in (precision, "32-true"):
        fit_task(
            task_class(create_small_config(**SHAPE)), recorder := StepRecorder(), max_steps=1, precision=name
        )
        gradients.append(torch.cat([gradient.flatten() for gradient in recorder.grads.values()]))
    actual, expected = gradients
    assert (actual - expected).norm() <= tolerance * expected.norm()


def test_custom_loss_with_split_groups_equals_the_plain_formula(fit_task):
    config = create_small_config(**SHAPE)
    task, recorder = TrainingModule(config, RankingLoss()), StepRecorder()
    data = fit_task(task, recorder, max_steps=1, micro_batch_tokens=160, share_prefix=False)
    assert recorder.batch.split_count
    assert_matches_plain_ranking(recorder, data, task, config)


def test_initial_weights_equal_those_built_on_the_cpu(fit_task):
    config, settings = create_small_config(**SHAPE), {"lora": {"r": 2}}
    fit_task(CausalLM(config, **settings), recorder := StepRecorder(), max_steps=1, precision="bf16-mixed")
    (cpu_task := CausalLM(config, **settings)).configure_model()
    expected = cpu_task.state_dict()
    torch.testing.assert_close(recorder.weights, expected, rtol=0, atol=0, check_device=False)


def test_guard_skips_a_non_finite_step(fit_task, tmp_path):
    class GradientCorruptor(Callback):
        def on_after_backward(self, trainer, task):
            if trainer.global_step == 2:
                next(task.parameters()).grad.fill_(math.nan)

    task, recorder = CausalLM(create_small_config(**SHAPE)), StepRecorder()
    fit_task(
        task, GradientCorruptor(), recorder, SpikeGuard(dirpath=tmp_path), max_steps=3, precision="bf16-mixed"
    )
    assert recorder.outcome.skipped
    torch.testing.assert_close(task.state_dict(), recorder.weights, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    ("task_class", "compiled"), [(CausalLM, False), (CausalLM, True), (ValueModel, False)]
)
def test_a_step_synchronizes_once(fit_task, gpu_device, recwarn, task_class, compiled):
    if gpu_device == "cpu":
        pytest.skip("a CPU has no synchronization to count")

    class SynchronizationReporter(Callback):
        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("warn" if trainer.global_step == 5 else "default")

    task = task_class(create_small_config(**SHAPE), compile=compiled)
    fit_task(task, SynchronizationReporter(), max_steps=7, precision="bf16-mixed", gradient_clip_val=1.0)
    locations = [f"{w.filename}:{w.lineno}" for w in recwarn if "called a synchronizing" in str(w.message)]
    assert len(locations) == 1, locations
