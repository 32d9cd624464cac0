"""The language head: cross-entropy and log-probabilities, computed a chunk of target tokens at a time.

`compute_cross_entropy` knows every token's weight beforehand, so it takes each chunk's gradient in place
while the logits exist. `compute_log_probs` learns the weights in the backward pass, and computes the logits
again there. Neither keeps a tensor of tokens × vocabulary.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel

from framework.hardware import count_padding_rows, get_compute_dtype

# Every chunk adds once to the head's entire gradient, so chunks should not be small.
_CHUNK_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 28}


class Head(NamedTuple):
    """logits = softcap(scale × hidden @ weight.T + bias)"""

    weight: torch.Tensor
    bias: torch.Tensor | None
    scale: float
    softcap: float | None

    @classmethod
    def from_model(cls, model: PreTrainedModel) -> Self:
        linear, config = model.get_output_embeddings(), model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / getattr(config, "logits_scaling", 1.0)
        return cls(linear.weight, linear.bias, scale, getattr(config, "final_logit_softcapping", None))


def compute_cross_entropy(
    hidden: torch.Tensor, head: Head, labels: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the weighted sum of the tokens' losses, and (without gradient) each token's loss, in fp32.

    Keep `weights` near 1 and scale the result: in fp16, tiny weights would underflow.
    """
    hidden, padded_labels = _scale_and_pad(hidden, head, labels)
    weights = pad(weights, (0, len(hidden) - len(weights)))
    total, losses = _CrossEntropy.apply(
        hidden, head.weight, head.bias, head.softcap, padded_labels, weights, torch.is_grad_enabled()
    )
    return total, losses[: len(labels)]


def compute_log_probs(hidden: torch.Tensor, head: Head, labels: torch.Tensor) -> torch.Tensor:
    """Returns the differentiable log-probability of each of `labels`, in fp32."""
    hidden, padded_labels = _scale_and_pad(hidden, head, labels)
    return _LogProbs.apply(hidden, head.weight, head.bias, head.softcap, padded_labels)[: len(labels)]


def _scale_and_pad(
    hidden: torch.Tensor, head: Head, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = hidden if head.scale == 1 else hidden * head.scale
    if padding := count_padding_rows(len(hidden)):
        return pad(hidden, (0, 0, 0, padding)), pad(labels, (0, padding))
    return hidden, labels


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        softcap: float | None,
        labels: torch.Tensor,
        weights: torch.Tensor,
        grad_enabled: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        needs_grad = [grad_enabled and is_needed for is_needed in ctx.needs_input_grad[:3]]
        losses, ctx.grads = _run_chunks(
            hidden, weight, bias, labels, softcap, get_compute_dtype(hidden), weights, needs_grad
        )
        ctx.mark_non_differentiable(losses)
        return (losses * weights).sum(), losses

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if grad is None else grad.mul_(scale) for grad in grads), None, None, None, None


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        softcap: float | None,
        labels: torch.Tensor,
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.softcap, ctx.dtype = softcap, get_compute_dtype(hidden)
        return -_run_chunks(hidden, weight, bias, labels, softcap, ctx.dtype)[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        _, grads = _run_chunks(
            hidden, weight, bias, labels, ctx.softcap, ctx.dtype, -grad, ctx.needs_input_grad
        )
        return *grads, None, None


def _run_chunks(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    softcap: float | None,
    dtype: torch.dtype,
    weights: torch.Tensor | None = None,
    needs_grad: Sequence[bool] = (False, False, False),
) -> tuple[torch.Tensor, list[Any]]:
    """Returns each token's loss, and the weighted sum's gradients for `hidden`, `weight` and `bias`."""
    device = hidden.device
    grads: list[Any] = [torch.empty_like(hidden) if needs_grad[0] else None, None, None]
    losses = torch.empty(len(hidden), dtype=torch.float32, device=device)
    chunk_count = -(-len(hidden) * len(weight) // _CHUNK_LOGITS.get(device.type, _CHUNK_LOGITS["cpu"]))
    chunk_size = -(-len(hidden) // chunk_count)
    chunk_size += count_padding_rows(chunk_size)
    with torch.autocast(device.type, enabled=False):
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        for start in range(0, len(hidden), chunk_size):
            rows = slice(start, start + chunk_size)
            inputs = hidden[rows].to(dtype)
            logits = torch.nn.functional.linear(inputs, weight, bias)
            losses[rows], miss_probability = _replace_logits_with_gradient(logits, labels[rows], softcap)
            if weights is not None:
                # Scaling the narrow side of each product saves a pass over the logits.
                factor = (miss_probability * weights[rows])[:, None]
                if needs_grad[0]:
                    grads[0][rows] = (logits @ weight) * factor
                if needs_grad[1]:
                    grads[1] = _accumulate_gradient(grads[1], logits.T @ (inputs * factor).to(dtype))
                if needs_grad[2]:
                    grads[2] = _accumulate_gradient(grads[2], logits.T @ factor[:, 0].to(dtype))
            del logits
    return losses, grads


def _replace_logits_with_gradient(
    logits: torch.Tensor, labels: torch.Tensor, softcap: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's loss and 1 - p(label). `logits` becomes d loss / d logits, divided by the latter.

    The softmax is over the wrong tokens only. That keeps both results accurate in 16 bits, where the
    usual `p - 1` would round to 0 for a well-predicted token, and needs no fp32 copy of the logits.
    """
    if softcap:
        slope = 1 - logits.div_(softcap).tanh_().square()
        logits.mul_(softcap)
    # Indexing, because on a CPU `scatter_` copies all the logits to fp32 and back.
    label_indices = torch.arange(len(labels), device=labels.device), labels
    label_logits = logits[label_indices].float()
    max_other_logits = logits.index_put_(label_indices, logits.new_full((), -torch.inf)).amax(1).float()
    torch.softmax(logits, 1, out=logits)
    miss_log_odds = max_other_logits - logits.amax(1).float().log() - label_logits
    logits.index_put_(label_indices, logits.new_full((), -1.0))
    if softcap:
        logits.mul_(slope)
    return torch.nn.functional.softplus(miss_log_odds), miss_log_odds.sigmoid()


def _accumulate_gradient(total: torch.Tensor | None, gradient: torch.Tensor) -> torch.Tensor:
    return gradient.float() if total is None else total.add_(gradient)
