import pickle
from copy import deepcopy

import pytest
import torch
from transformers import AutoModel
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from framework.model.cpu import patch_norm_and_rotary_modules
from tests.support import create_small_config


class OffsetRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return torch.rms_norm(x, self.weight.shape, 1 + self.weight, self.variance_epsilon)


class LateEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


def compute_output_and_gradients(model, bf16):
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        output = model(torch.randint(256, (2, 40))).last_hidden_state.float()
    grads = torch.autograd.grad((output * torch.randn_like(output)).sum(), list(model.parameters()))
    return [output, *grads]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "olmo2"])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.03)])
def test_outputs_and_gradients_are_those_of_plain_transformers_in_fp32(kind, bf16, tolerance):
    torch.manual_seed(0)
    plain = AutoModel.from_config(create_small_config(kind))
    for name, parameter in plain.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    patch_norm_and_rotary_modules(model := deepcopy(plain))
    model = pickle.loads(pickle.dumps(model))
    assert "forward" in vars(model.norm) and "forward" in vars(model.rotary_emb)
    assert model.state_dict().keys() == plain.state_dict().keys()
    expected = compute_output_and_gradients(plain, False)
    for actual, expected_tensor in zip(compute_output_and_gradients(model, bf16), expected, strict=True):
        assert (actual - expected_tensor).norm() <= tolerance * expected_tensor.norm()


@pytest.mark.parametrize("kind", [OffsetRMSNorm, LateEpsilonRMSNorm, GatedRMSNorm, GemmaRMSNorm])
def test_a_norm_with_another_formula_is_left_alone(kind):
    patch_norm_and_rotary_modules(norm := kind(16))
    assert "forward" not in vars(norm)
