"""The checks before step 1 cover the training dtype and the backward pass of each kernel."""

import subprocess
import sys

import pytest
import torch

from framework import CausalLM, MixtureDataModule
from framework.errors import UserError
from framework.model import attention, check
from tests.support import ROOT, create_small_config, create_trainer, make_text_records, write_jsonl

ERROR_FACTOR = 1.1


def scale_bf16_output(output, dtype):
    return output * ERROR_FACTOR if dtype == torch.bfloat16 else output


def scale_gradient(output, dtype):
    return output.detach() + (output - output.detach()) * ERROR_FACTOR


def inject_fault(monkeypatch, kernel_name, fault):
    blockwise, cross_entropy = attention.compute_blockwise_attention, check.compute_cross_entropy

    def compute_faulty_attention(query, *args):
        return fault(blockwise(query, *args), query.dtype)

    def compute_faulty_loss(hidden, *args):
        total, losses = cross_entropy(hidden, *args)
        return fault(total, hidden.dtype), losses

    if kernel_name == "attention":
        monkeypatch.setattr(attention, "compute_blockwise_attention", compute_faulty_attention)
    else:
        monkeypatch.setattr(check, "compute_cross_entropy", compute_faulty_loss)


def fit_one_step(directory, precision):
    path = write_jsonl(directory / "texts.jsonl", make_text_records(10))
    data = MixtureDataModule(path, max_length=70, batch_tokens=100, validation=0)
    trainer = create_trainer(directory, max_steps=1, precision=precision)
    trainer.fit(CausalLM(create_small_config()), datamodule=data)
    return trainer.global_step


@pytest.mark.parametrize("kernel_name", ["attention", "loss"])
def test_bf16_fault_raises_only_when_training_in_bf16(tmp_path, monkeypatch, kernel_name):
    inject_fault(monkeypatch, kernel_name, scale_bf16_output)
    assert fit_one_step(tmp_path, "32-true") == 1
    with pytest.raises(UserError, match=rf"{kernel_name} kernel's output differs .* torch\.bfloat16"):
        fit_one_step(tmp_path, "bf16-mixed")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("kernel_name", ["attention", "loss"])
def test_backward_fault_raises(tmp_path, monkeypatch, kernel_name, precision):
    inject_fault(monkeypatch, kernel_name, scale_gradient)
    with pytest.raises(UserError, match=rf"{kernel_name} kernel's \w+ gradient differs"):
        fit_one_step(tmp_path, precision)


def test_check_restores_tf32_that_was_enabled_through_either_api():
    # In a subprocess, because torch remembers which API was used.
    code = """
import torch
from transformers import AutoModelForCausalLM
from framework.model.check import check_packing
from tests.support import create_small_config

model = AutoModelForCausalLM.from_config(create_small_config(), attn_implementation="trimtab").eval()
torch.backends.cuda.matmul.fp32_precision = "tf32"
check_packing(model, 64, torch.device("cpu"), torch.float32, True)
assert torch.backends.cuda.matmul.fp32_precision == "tf32"
torch.set_float32_matmul_precision("high")
check_packing(model, 64, torch.device("cpu"), torch.float32, True)
assert torch.get_float32_matmul_precision() == "high"
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
