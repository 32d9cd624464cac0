"""One attention function for packed documents and shared prefixes, registered with transformers.

On CUDA it is one FlexAttention call. Elsewhere, and for what that kernel cannot do (attention dropout,
heads under 16 or over 256), it is one call per block of segments. Without segments it is transformers' own.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from framework.hardware import count_padding_rows, get_compute_dtype
from framework.model.segments import TILE_SIZE, Segments

SEGMENT_ATTENTION = "trimtab"
# On a CPU, plain matrix products are two to three times as fast in bf16 as torch's fused attention.
# They keep the attention weights for the backward pass, so they serve only up to this length.
_MAX_KEYS_FOR_MATMUL = 2048
_QUERY_CHUNK_SIZE = 256
# With their default tiles, the fp32 kernels and those for 16-bit heads wider than 128 need up to this many
# bytes of shared memory, which sm_86 and sm_89 (RTX 3090 and 4090, L4, L40S) lack.
_DEFAULT_TILE_SHARED_MEMORY = 152_064
_FP32_KERNEL_OPTIONS = {"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1}
_WIDE_HEAD_KERNEL_OPTIONS = {
    **{"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 32, "fwd_num_stages": 2, "bwd_num_stages": 1},
    **{f"bwd_BLOCK_{name}": 32 for name in ("M1", "N1", "M2", "N2")},
}


def compute_hidden_states(
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    segments: Segments,
    kernel: Callable[..., torch.Tensor] | None = None,
) -> torch.Tensor:
    """Returns [T, hidden] for a flat row of T tokens, possibly followed by padding rows.

    `kernel` replaces `compute_attention` for this call.
    """
    if padding := count_padding_rows(len(input_ids)):
        input_ids, segments = (
            torch.nn.functional.pad(input_ids, (0, padding)),
            segments.append_padding(padding),
        )
    # transformers passes a 4-D mask through untouched, where it would otherwise build one of T × T.
    no_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=input_ids.device)
    return model.base_model(
        input_ids=input_ids[None],
        position_ids=segments.positions[None],
        attention_mask=no_mask,
        use_cache=False,
        segments=segments,
        attention_kernel=kernel,
    ).last_hidden_state[0]


@contextmanager
def use_attention_implementation(model: PreTrainedModel, name: str) -> Iterator[None]:
    previous, model.config._attn_implementation = model.config._attn_implementation, name
    try:
        yield
    finally:
        model.config._attn_implementation = previous


@torch.compiler.disable  # the blocks differ in every row, and would recompile a compiled layer each time
def compute_segment_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, T, head_dim], as are key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    segments: Segments | None = None,
    attention_kernel: Callable[..., torch.Tensor] | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Implements transformers' AttentionInterface. Returns [1, T, heads, head_dim], and no weights."""
    if segments is None:
        is_eager = _choose_stock_implementation(module.config) == "eager"
        stock_attention = (
            sys.modules[module.__module__].eager_attention_forward
            if is_eager
            else AttentionInterface()["sdpa"]
        )
        return stock_attention(module, query, key, value, attention_mask, **options)
    query, key, value = (tensor.to(get_compute_dtype(value)) for tensor in (query, key, value))
    window = options["sliding_window"] if "sliding_window" in options else _get_configured_window(module)
    scale, softcap, dropout = options.get("scaling"), options.get("softcap"), options.get("dropout", 0.0)
    kernel = attention_kernel or compute_attention
    return kernel(query, key, value, segments, window, scale, softcap, dropout), None


def compute_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> torch.Tensor:
    """Returns [1, T, heads, head_dim], from the fastest kernel that supports the arguments."""
    # A row of one tile, such as a dummy batch, would compile a separate kernel.
    if query.is_cuda and not dropout and 16 <= query.shape[-1] <= 256 and query.shape[2] > TILE_SIZE:
        return compute_fused_attention(query, key, value, segments, window, scale, softcap)
    return compute_blockwise_attention(query, key, value, segments, window, scale, softcap, dropout)


def compute_fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> torch.Tensor:
    """Returns [1, T, heads, head_dim], from one FlexAttention call."""
    # A Python float in `score_mod` does not compile with dynamic shapes; a 0-d tensor does.
    cap = torch.full((), softcap, device=query.device) if softcap else None
    output = (_compile_flex_attention() if query.is_cuda else flex_attention)(
        query,
        key,
        value,
        score_mod=None if cap is None else lambda score, *_: cap * torch.tanh(score / cap),
        block_mask=segments.get_tile_mask(window),
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
        kernel_options=_choose_kernel_options(query),
    )
    return output.transpose(1, 2)


def _choose_kernel_options(query: torch.Tensor) -> Any:
    """Returns FlexAttention's tile sizes, or None where its defaults fit the device's shared memory."""
    if query.dtype == torch.float32:
        return _FP32_KERNEL_OPTIONS
    if query.is_cuda and query.shape[-1] > 128:
        shared_memory = torch.cuda.get_device_properties(query.device).shared_memory_per_block_optin
        return _WIDE_HEAD_KERNEL_OPTIONS if shared_memory < _DEFAULT_TILE_SHARED_MEMORY else None
    return None


def compute_blockwise_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    window: int | None,
    scale: float | None,
    softcap: float | None,
    dropout: float,
) -> torch.Tensor:
    """Returns [1, T, heads, head_dim], from one call for each block of segments."""
    key_heads, heads_per_key = key.shape[1], query.shape[1] // key.shape[1]
    block_indices = segments.get_block_indices(key_heads)

    def split_by_block(
        tensor: torch.Tensor, indices: torch.Tensor, sizes: list[int]
    ) -> tuple[torch.Tensor, ...]:
        # `split` has one concatenation for its backward pass, where each slice would have a row of zeros.
        rows = tensor.transpose(1, 2).reshape(tensor.shape[2] * key_heads, -1)
        return rows.index_select(0, indices).split(sizes)

    queries = split_by_block(query, block_indices.queries, block_indices.query_sizes)
    keys, values = (
        split_by_block(tensor, block_indices.keys, block_indices.key_sizes) for tensor in (key, value)
    )
    outputs = []
    for index, (block, q, k, v) in enumerate(zip(segments.blocks, queries, keys, values, strict=True)):
        q = q.view(-1, block.queries * heads_per_key, query.shape[3])
        k, v = k.view(len(q), block.keys, -1), v.view(len(q), block.keys, -1)
        if softcap or (q.is_cpu and block.keys <= _MAX_KEYS_FOR_MATMUL):
            bias = segments.get_block_bias(index, window, heads_per_key, q.dtype)
            output = _attend_by_matmul(
                q, k, v, bias, heads_per_key, scale or q.shape[-1] ** -0.5, softcap, dropout
            )
        else:
            mask, q = (
                segments.get_block_mask(index, window),
                q.unflatten(1, (-1, heads_per_key)).transpose(1, 2),
            )
            output = scaled_dot_product_attention(
                q,
                k[:, None],
                v[:, None],
                mask,
                dropout,
                mask is None,
                scale=scale,
                enable_gqa=heads_per_key > 1,
            ).transpose(1, 2)
        outputs.append(output.reshape(-1, heads_per_key * value.shape[3]))
    return (
        torch.cat(outputs).index_select(0, block_indices.outputs).view(1, query.shape[2], query.shape[1], -1)
    )


def _attend_by_matmul(
    query: torch.Tensor,  # [batch, queries × heads_per_key, head_dim]
    key: torch.Tensor,  # [batch, keys, head_dim], as is value
    value: torch.Tensor,
    bias: torch.Tensor,
    heads_per_key: int,
    scale: float,
    softcap: float | None,
    dropout: float,
) -> torch.Tensor:
    def attend_chunk(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if softcap:
            scores = softcap * torch.tanh(q @ k.mT * (scale / softcap)) + mask
        else:
            scores = torch.baddbmm(mask, q, k.mT, alpha=scale)
        weights = scores.softmax(-1)
        return torch.bmm(torch.dropout(weights, dropout, True) if dropout else weights, v)

    if query.shape[1] < 2 * _QUERY_CHUNK_SIZE * heads_per_key:
        return attend_chunk(query, key, value, bias)
    # A long block runs in chunks of queries, each of which omits the keys after its last query.
    outputs, size, end = [], _QUERY_CHUNK_SIZE * heads_per_key, key.shape[1] - query.shape[1] // heads_per_key
    for q, mask in zip(query.split(size, 1), bias.split(size), strict=True):
        end += q.shape[1] // heads_per_key
        k, v = (key, value) if end == key.shape[1] else (key[:, :end], value[:, :end])
        outputs.append(attend_chunk(q, k, v, mask[:, :end]))
    return torch.cat(outputs, 1)


def _choose_stock_implementation(config: Any) -> str:
    """Returns the transformers implementation that serves padded batches; only eager can soft-cap."""
    return "eager" if getattr(config, "attn_logit_softcapping", None) else "sdpa"


def _create_stock_mask(*args: Any, config: Any, **options: Any) -> torch.Tensor | None:
    return AttentionMaskInterface()[_choose_stock_implementation(config)](*args, config=config, **options)


def _get_configured_window(module: Any) -> int | None:
    """Returns the layer's sliding window, for architectures that apply it only through the mask."""
    layer_types = getattr(module.config, "layer_types", None)
    if not hasattr(type(module.config), "sliding_window"):  # an unused entry, which transformers ignores too
        return None
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None) or None


@cache
def _compile_flex_attention() -> Any:
    # Each precision, window and grad mode is a graph, and past the limit torch falls back to T × T scores.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 32)
    return torch.compile(flex_attention, dynamic=True)


AttentionInterface.register(SEGMENT_ATTENTION, compute_segment_attention)
AttentionMaskInterface.register(SEGMENT_ATTENTION, _create_stock_mask)
