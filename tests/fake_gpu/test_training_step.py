"""`Trainer.fit` in bf16-mixed on fake CUDA tensors. An operation on tensors of two devices raises."""

from copy import copy
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.nn.attention.flex_attention import flex_attention

from framework import CausalLM, MixtureDataModule, ValueModel
from framework.optim.optimizers import AdamW, Muon
from framework.optim.schedules import Constant
from tests.fake_gpu.fake_cuda import CUDA, requires_cuda_build, use_fake_cuda
from tests.fake_gpu.process import start_subprocess
from tests.support import create_small_config, create_trainer, make_rollout_records, write_jsonl

pytestmark = requires_cuda_build

HIDDEN_SIZE, HEAD_DIM = 32, 16  # the smallest head_dim of the fused kernel
attention_dtypes = []  # of each FlexAttention call in this process


class FakeCudaAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class FakeCudaStrategy(SingleDeviceStrategy):
    def teardown(self):
        """`Module.cpu` cannot swap fake parameters for real ones."""


def emulate_flex_attention(query, key, value, *, score_mod, block_mask, scale, **_):
    """A dense replacement for the compiled kernel, which test_attention_kernels.py covers."""
    assert score_mod is None
    assert {item.device for item in block_mask.as_tuple() if torch.is_tensor(item)} == {CUDA}
    attention_dtypes.append(query.dtype)
    indices = torch.arange(query.shape[2], device=CUDA)
    visible = block_mask.mask_mod(0, 0, indices[:, None], indices)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    return (query @ key.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1).to(value.dtype) @ value


class StepRecorder(Callback):
    """Records each step, from the end of the previous one, so that the transfer of its batch is included."""

    def __init__(self, mode=None):
        self.mode, self.steps = mode, []

    def on_before_optimizer_step(self, trainer, task, optimizer):
        self.devices = {tensor.device for p in task.parameters() for tensor in (p, p.grad)}

    def on_train_batch_end(self, trainer, task, outputs, batch, batch_idx):
        step = SimpleNamespace(devices=self.devices, micro_batch_count=len(batch.micro_batches))
        if self.mode:
            step.synchronizations, step.products = copy(self.mode.synchronizations), copy(self.mode.products)
            step.cpu_product_count = self.mode.cpu_product_count
        step.loss = outputs["loss"].item()
        if self.mode:
            self.mode.synchronizations, self.mode.products, self.mode.cpu_product_count = [], [], 0
        self.steps.append(step)


def fit_two_steps(directory, task_class, optimizer_class, recorder, **trainer_arguments):
    config = create_small_config(hidden_size=HIDDEN_SIZE, head_dim=HEAD_DIM, num_hidden_layers=1)
    task = task_class(config, optimizer=lambda groups: optimizer_class(groups, 0.01), scheduler=Constant(0))
    path = write_jsonl(directory / "rollouts.jsonl", make_rollout_records(40))
    data = MixtureDataModule(
        path, max_length=70, batch_tokens=600, micro_batch_tokens=300, validation=0, prefetch=0
    )
    trainer = create_trainer(
        directory, max_steps=2, gradient_clip_val=1e-3, callbacks=[recorder], **trainer_arguments
    )
    trainer.fit(task, datamodule=data)
    return recorder.steps


def fit_on_fake_cuda(directory, task_class, optimizer_class):
    attention_dtypes.clear()
    compiled_functions = {flex_attention: emulate_flex_attention}
    with use_fake_cuda() as mode, patch("torch.compile", lambda function, **_: compiled_functions[function]):
        steps = fit_two_steps(
            directory,
            task_class,
            optimizer_class,
            StepRecorder(mode),
            accelerator=FakeCudaAccelerator(),
            strategy=FakeCudaStrategy(CUDA),
            plugins=[MixedPrecision("bf16-mixed", "cuda")],
        )
    return steps, attention_dtypes


@pytest.fixture(scope="module")
def call_in_subprocess():
    with start_subprocess() as call:
        yield call


@pytest.mark.parametrize("optimizer_class", [AdamW, Muon])
@pytest.mark.parametrize("task_class", [CausalLM, ValueModel])
def test_step_stays_on_device_in_bf16_and_synchronizes_once(
    call_in_subprocess, tmp_path, task_class, optimizer_class
):
    steps, fused_dtypes = call_in_subprocess(fit_on_fake_cuda, tmp_path, task_class, optimizer_class)
    step = steps[1]  # the record of step 1 includes setup
    assert step.micro_batch_count > 1
    assert step.devices == {CUDA}
    assert step.cpu_product_count == 0
    assert len(step.synchronizations) == 1, step.synchronizations

    # The checks before step 1 must not compile an fp32 kernel that training does not use.
    assert set(fused_dtypes) == {torch.bfloat16}
    assert len(fused_dtypes) > len(steps)

    # fp32 is intended for the rotary angles, and for the value head's output layer with its two gradients.
    fp32_shapes = [shape for dtype, shape in step.products if dtype != torch.bfloat16]
    expected_fp32_count = step.micro_batch_count * (4 if task_class is ValueModel else 1)
    assert len(fp32_shapes) <= expected_fp32_count < len(step.products), fp32_shapes

    cpu_steps = fit_two_steps(tmp_path, task_class, optimizer_class, StepRecorder())
    assert [step.loss for step in steps] == pytest.approx([step.loss for step in cpu_steps], rel=2e-3)
