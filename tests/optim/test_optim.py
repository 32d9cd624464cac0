"""Learning-rate schedules, parameter groups and Muon."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForCausalLM

from framework.model.loading import get_blocks
from framework.optim.optimizers import AdamW, Muon, create_parameter_groups
from framework.optim.schedules import Constant, Cosine, WarmupStableDecay
from tests.support import create_small_config


def test_cosine_schedule():
    schedule = Cosine(warmup_steps=10, floor=0.1, decay_steps=100)
    actual = [1e-3 * schedule(step, 500) for step in (0, 1, 5, 10, 11, 55, 99, 100, 101, 500)]
    expected = [0, 1e-4, 5e-4, 1e-3, 0.000999725872158593, 0.00055, 0.00010027412784140692, 1e-4, 1e-4, 1e-4]
    assert actual == pytest.approx(expected, rel=1e-12)


def test_warmup_stable_decay_and_constant_schedules():
    steps = (0, 4, 5, 80, 90, 100)
    assert [WarmupStableDecay()(step, 100) for step in steps] == pytest.approx([0, 0.8, 1, 1, 0.5, 0])
    assert [Constant()(step, 100) for step in steps] == pytest.approx([0, 0.8, 1, 1, 1, 1])


def test_only_matrices_decay_and_frozen_parameters_are_excluded():
    model = AutoModelForCausalLM.from_config(create_small_config("qwen2"))
    model.lm_head.weight.requires_grad_(False)
    optimizer = AdamW(create_parameter_groups(model, get_blocks(model)), weight_decay=0.3)
    decay = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert decay == {p: 0.3 * (p.ndim > 1) for p in model.parameters() if p.requires_grad}


def test_muon_equals_torchs_muon_on_hidden_matrices_and_adamw_elsewhere():
    torch.manual_seed(0)
    actual_model = AutoModelForCausalLM.from_config(create_small_config())
    expected_model, initial_model = deepcopy(actual_model), deepcopy(actual_model)
    hidden_group, *other_groups = create_parameter_groups(expected_model, get_blocks(expected_model))
    optimizers = [
        Muon(create_parameter_groups(actual_model, get_blocks(actual_model)), lr=0.01),
        torch.optim.Muon(hidden_group["params"], lr=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_groups, lr=0.01, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    for _ in range(3):
        for actual, expected in zip(actual_model.parameters(), expected_model.parameters(), strict=True):
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, initial in zip(
        actual_model.parameters(), expected_model.parameters(), initial_model.parameters(), strict=True
    ):
        is_bf16 = any(expected is matrix for matrix in hidden_group["params"])
        assert (actual - expected).norm() <= (0.04 if is_bf16 else 1e-4) * (expected - initial).norm()
