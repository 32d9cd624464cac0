"""Fewer passes over the activations, in parts that most transformers models share. No weight changes."""

from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from framework.hardware import get_compute_dtype


def patch_norm_and_rotary_modules(model: nn.Module) -> None:
    """Replaces the `forward` of each plain RMSNorm and text rotary embedding with a faster equivalent."""
    for module in model.modules():
        if "forward" in vars(module):  # already patched, here or by another library
            continue
        if _is_text_rotary(module):
            module.forward = partial(_run_rotary_embedding, module)
        elif _is_plain_rms_norm(module):
            module.forward = partial(_run_rms_norm, module)


def _list_arguments(module: nn.Module) -> list[str]:
    return list(signature(module.forward).parameters)


def _is_text_rotary(module: nn.Module) -> bool:
    """Returns whether `module` is a text rotary embedding. A vision tower's takes other arguments."""
    is_rotary = type(module).__name__.endswith("RotaryEmbedding")
    return is_rotary and _list_arguments(module)[:2] == ["x", "position_ids"]


def _run_rotary_embedding(module: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Returns tables in the compute dtype. In that of `x`, fp32, they would upcast queries and keys."""
    return type(module).forward(module, x.to(get_compute_dtype(x)), *args, **kwargs)


def _run_rms_norm(module: Any, x: torch.Tensor) -> torch.Tensor:
    if x.is_cpu and x.dtype == module.weight.dtype == torch.float32:
        return _RMSNorm.apply(x, module.weight, module.variance_epsilon, get_compute_dtype(x))
    return type(module).forward(module, x)


@torch.no_grad()
def _is_plain_rms_norm(module: Any) -> bool:
    """Returns whether `module` computes RMSNorm on a test input: some add 1 to the weight or take a gate."""
    if not (type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")):
        return False
    shapes = {name: value.shape for name, value in module.state_dict().items()}
    if list(shapes) != ["weight"] or len(shapes["weight"]) != 1 or len(_list_arguments(module)) != 1:
        return False
    weight, x = torch.randn(2, *shapes["weight"], generator=torch.Generator().manual_seed(0))
    x = torch.stack([x, x * module.variance_epsilon**0.5])[None]
    expected = torch.rms_norm(x, weight.shape, weight, module.variance_epsilon)
    return torch.allclose(functional_call(module, {"weight": weight}, x), expected, atol=1e-5)


class _RMSNorm(torch.autograd.Function):
    """Keeps only its input, and downcasts its output once for all the projections that read it."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype
    ) -> torch.Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        scaled = grad.to(x.dtype, copy=True).mul_(scale)
        products = scaled * x
        weight_grad = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        projection = products.mul_(weight).mean(-1, keepdim=True) * scale.square()
        return scaled.mul_(weight).addcmul_(x, projection, value=-1), weight_grad, None, None
