"""The checks before step 1.

1. The config: what it rules out by itself.
2. The model: a packed row against each sequence alone, in fp32.
3. The kernels: attention and the loss against dense formulas, forward and backward, in the training dtype.

The two comparisons are separate because 16-bit rounding grows with depth and flips the routing of experts.
A whole model in 16 bits would need a tolerance that hides real faults; a single kernel does not.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from framework.errors import UserError
from framework.model.attention import (
    compute_attention,
    compute_blockwise_attention,
    compute_hidden_states,
    use_attention_implementation,
)
from framework.model.loading import get_blocks
from framework.model.loss import Head, compute_cross_entropy
from framework.model.segments import Segments

_PACKABLE_LAYERS = {"full_attention", "sliding_attention", "attention"}
_FP32_TOLERANCE = 1e-3
# Both comparisons use two documents, and a prefix with two roll-outs.
_PARENTS = np.array([-1, -1, -1, 2, 2])
_KERNEL_LENGTHS = np.array([5, 200, 140, 1, 38])  # several tiles of the fused kernel


def _make_unsupported_model_error(name: str, reason: str) -> UserError:
    return UserError(
        f"{name} cannot be trained on packed rows: {reason}. Choose a model with ordinary causal "
        "attention, or train this one in your own LightningModule on MixtureDataModule's padded batches."
    )


def get_context_length(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def check_config(config: PreTrainedConfig, max_length: int, vocabulary_size: int) -> None:
    """Raises UserError for the incompatibilities that a short probe would not show."""
    config = config.get_text_config()
    if (context := get_context_length(config)) and max_length > context:
        raise UserError(f"data.max_length is {max_length}, but the model's context is {context}; lower it.")
    if vocabulary_size > config.vocab_size:
        raise UserError(
            f"The tokenizer has {vocabulary_size} tokens but the model only {config.vocab_size}; "
            "use its own tokenizer."
        )
    if other_layer_types := set(getattr(config, "layer_types", None) or ()) - _PACKABLE_LAYERS:
        raise _make_unsupported_model_error(
            config.model_type, f"it has layers of kind {', '.join(sorted(other_layer_types))}"
        )
    if getattr(config, "output_router_logits", False):
        raise _make_unsupported_model_error(
            config.model_type, "output_router_logits asks for a balancing loss, which is not computed"
        )
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and max_length > (
        original_context := rope["original_max_position_embeddings"]
    ):
        raise UserError(
            f"Past {original_context} tokens this model's rotary embedding depends on the longest sequence "
            f"in a batch. Set data.max_length={original_context} or less."
        )


def check_packing(
    model: PreTrainedModel, max_length: int, device: torch.device, dtype: torch.dtype, with_head: bool
) -> None:
    """Raises UserError unless packed training in `dtype` computes what plain transformers does."""
    # A window is tested at a size that the probe exceeds by far; a long one would barely change its outputs.
    window_holders: list[Any] = [model.config.get_text_config(), *model.modules()]
    windows = [(holder, getattr(holder, "sliding_window", None)) for holder in window_holders]
    with ExitStack() as stack:
        _disable_tf32(stack)
        for holder, window in windows:
            if window and window < max_length:
                stack.callback(setattr, holder, "sliding_window", window)
                holder.sliding_window = min(window, 4)
        with torch.no_grad(), _compute_in_fp32(model):
            attention_calls = _check_model(model, max_length, device, with_head)
        with torch.inference_mode(False), torch.enable_grad():
            for shapes, window, scale, softcap in attention_calls:
                _check_attention_kernel(shapes, window, scale, softcap, device, dtype)
            if with_head:
                _check_loss_kernel(Head.from_model(model), device, dtype)


def _disable_tf32(stack: ExitStack) -> None:
    """Makes fp32 products exact until `stack` closes, through whichever of torch's two APIs is in use."""
    try:
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    except RuntimeError:
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.mkldnn.matmul):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"


@contextmanager
def _compute_in_fp32(model: PreTrainedModel) -> Iterator[None]:
    """Upcasts the 16-bit parameters that FSDP gathers, one block at a time."""

    def upcast_parameters(modules: Iterable[nn.Module], restore: ExitStack) -> None:
        for module in modules:
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.dtype in (torch.bfloat16, torch.float16):
                    restore.callback(setattr, module, name, parameter)
                    setattr(module, name, nn.Parameter(parameter.float()))

    blocks = get_blocks(model)
    in_blocks = {module for block in blocks for module in block.modules()}
    with ExitStack() as stack, ExitStack() as current_block:
        upcast_parameters((module for module in model.modules() if module not in in_blocks), stack)
        for block in blocks:  # FSDP gathers before the first hook, and frees after the second
            stack.enter_context(
                block.register_forward_pre_hook(
                    lambda block, _: upcast_parameters(block.modules(), current_block)
                )
            )
            stack.enter_context(block.register_forward_hook(lambda *_: current_block.close(), prepend=True))
        yield


def _create_segments(lengths: np.ndarray, device: torch.device) -> Segments:
    first_positions = np.where(_PARENTS >= 0, lengths[_PARENTS], 0)
    positions = np.concatenate(
        [first + np.arange(n) for first, n in zip(first_positions, lengths, strict=True)]
    )
    return Segments(lengths, _PARENTS, torch.from_numpy(positions).to(device))


def _check_model(model: PreTrainedModel, max_length: int, device: torch.device, with_head: bool) -> list[Any]:
    """Compares with transformers' eager attention. Returns the arguments of each distinct attention call."""
    config, name = model.config.get_text_config(), type(model).__name__
    prefix_length = min(4, max_length - 1)
    lengths = np.array([5, 16, prefix_length, 1, min(5, max_length - prefix_length)]).clip(max=max_length)
    generator = torch.Generator().manual_seed(0)
    pieces = [
        torch.randint(config.vocab_size, (n,), generator=generator).to(device) for n in lengths.tolist()
    ]
    attention_calls: dict[tuple[Any, ...], None] = {}  # ordered, so that all ranks run the same checks

    def record_attention_call(query: Any, key: Any, value: Any, segments: Segments, *options: Any) -> Any:
        shapes = tuple((tensor.shape[1], tensor.shape[3]) for tensor in (query, key, value))
        attention_calls[shapes, *options[:3]] = None
        return compute_blockwise_attention(query, key, value, segments, *options)

    def run_packed(row: list[torch.Tensor]) -> torch.Tensor:
        segments = _create_segments(lengths, device)
        return compute_hidden_states(model, torch.cat(row), segments, record_attention_call)[: lengths.sum()]

    def run_separately(piece: torch.Tensor, parent: int) -> torch.Tensor:
        input_ids = piece if parent < 0 else torch.cat([pieces[parent], piece])
        with use_attention_implementation(model, "eager"):
            return model.base_model(input_ids[None], use_cache=False).last_hidden_state[0, -len(piece) :]

    try:
        hidden = run_packed(pieces)
        with_other_neighbor = run_packed([(pieces[0] + 1) % config.vocab_size, *pieces[1:]])
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise  # not the model's fault
        raise _make_unsupported_model_error(
            name, f"its forward pass fails on one ({str(error).splitlines()[0]})"
        ) from error
    if not _is_close(hidden[lengths[0] :], with_other_neighbor[lengths[0] :], _FP32_TOLERANCE / 10):
        raise _make_unsupported_model_error(
            name, "one document changes the next one's outputs, as recurrent layers do"
        )
    separate = [
        run_separately(piece, parent) for piece, parent in zip(pieces, _PARENTS.tolist(), strict=True)
    ]
    if not _is_close(hidden, torch.cat(separate), _FP32_TOLERANCE):
        raise _make_unsupported_model_error(name, "its outputs differ from those of each sequence alone")
    if with_head:
        logits = model(pieces[0][None], use_cache=False).logits[0].float()
        # The most and least likely tokens, whose losses differ by exactly what a scaling changes.
        labels = torch.cat([logits.argmax(1), logits.argmin(1)])
        expected = nn.functional.cross_entropy(logits.repeat(2, 1), labels, reduction="none")
        first = hidden[: lengths[0]].repeat(2, 1)
        _, losses = compute_cross_entropy(first, Head.from_model(model), labels, torch.ones_like(expected))
        if not _is_close(losses - expected.mean(), expected - expected.mean(), _FP32_TOLERANCE * 5):
            raise _make_unsupported_model_error(
                name, "it transforms its logits in a way that the chunked loss does not know"
            )
    return list(attention_calls)


def _check_attention_kernel(
    shapes: tuple[tuple[int, int], ...],  # (heads, head_dim) of the query, key and value
    window: int | None,
    scale: float | None,
    softcap: float | None,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    segments, generator = _create_segments(_KERNEL_LENGTHS, device), torch.Generator().manual_seed(0)
    indices = torch.arange(len(segments.positions), device=device)
    (query_heads, head_dim), (key_heads, _), _ = shapes
    score_scale = scale or head_dim**-0.5

    def attend_densely(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        key, value = (tensor.repeat_interleave(query_heads // key_heads, 1) for tensor in (key, value))
        scores = _apply_softcap(query @ key.mT * score_scale, softcap)
        visible = segments.get_visibility_rule(window)(indices[:, None], indices)
        return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(1, 2)

    # The strides are those of training, so the kernel that is compiled here is reused there.
    query, key, value = (
        torch.randn(1, len(indices), *shape, generator=generator).transpose(1, 2) for shape in shapes
    )
    inputs = {"query": query / (score_scale * head_dim**0.5), "key": key, "value": value}
    kernel = partial(
        compute_attention, segments=segments, window=window, scale=scale, softcap=softcap, dropout=0.0
    )
    _compare_kernel("attention", kernel, attend_densely, inputs, device, dtype)


def _check_loss_kernel(head: Head, device: torch.device, dtype: torch.dtype) -> None:
    token_count, width, generator = 16, 16, torch.Generator().manual_seed(0)
    labels = torch.randint(len(head.weight), (token_count,), generator=generator).to(device)
    inputs = {
        "hidden": torch.randn(token_count, width, generator=generator),
        "weight": torch.randn(len(head.weight), width, generator=generator) / width**0.5,
    }

    def compute_chunked_loss(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        weights = torch.ones(token_count, device=device)
        return compute_cross_entropy(hidden, Head(weight, None, 1.0, head.softcap), labels, weights)[0]

    def compute_dense_loss(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(
            _apply_softcap(hidden @ weight.T, head.softcap), labels, reduction="sum"
        )

    _compare_kernel("loss", compute_chunked_loss, compute_dense_loss, inputs, device, dtype)


def _compare_kernel(
    name: str,
    kernel: Callable[..., torch.Tensor],
    reference: Callable[..., torch.Tensor],
    inputs: dict[str, torch.Tensor],
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Raises UserError unless `kernel` in `dtype` has the output and gradients of `reference` in fp32."""

    def run_with_gradients(
        function: Callable[..., torch.Tensor], compute_type: torch.dtype
    ) -> list[torch.Tensor]:
        leaves = [
            tensor.to(device, dtype).to(compute_type).detach().requires_grad_() for tensor in inputs.values()
        ]
        with torch.autocast(device.type, dtype) if compute_type != torch.float32 else ExitStack():
            output = function(*leaves)
        output_gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        return [output.detach(), *torch.autograd.grad(output, leaves, output_gradient.to(output))]

    tolerance = max(_FP32_TOLERANCE, 4 * torch.finfo(dtype).eps)
    parts = ["output", *(f"{input_name} gradient" for input_name in inputs)]
    results = run_with_gradients(kernel, dtype), run_with_gradients(reference, torch.float32)
    for part, actual, expected in zip(parts, *results, strict=True):
        if not _is_close(actual, expected, tolerance):
            raise UserError(
                f"The {name} kernel's {part} differs from the dense formula by more than {tolerance:.1%} "
                f"in {dtype} on {device} under torch {torch.__version__}. "
                "Use another trainer.precision or torch version."
            )


def _apply_softcap(scores: torch.Tensor, softcap: float | None) -> torch.Tensor:
    return softcap * torch.tanh(scores / softcap) if softcap else scores


def _is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())
