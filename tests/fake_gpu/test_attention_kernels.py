"""The fused attention kernels, as Inductor generates them for CUDA."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from framework.model.attention import compute_attention
from framework.model.segments import Segments
from tests.fake_gpu.fake_cuda import CUDA, SHARED_MEMORY_LIMITS, requires_cuda_build
from tests.fake_gpu.process import start_subprocess

pytestmark = requires_cuda_build

# Three tiles of 128 tokens: a document, then a prefix with two roll-outs. Only the prefix makes tile 0
# visible to tile 2, and no segment ends at a tile boundary.
LENGTHS, PARENTS = np.array([60, 40, 130, 45]), np.array([-1, -1, 1, 1])
QUERY_HEADS_PER_KEY_HEAD = 2


class Case(NamedTuple):
    dtype: torch.dtype
    head_dim: int = 16
    key_heads: int = 2
    window: int | None = None
    softcap: float | None = None
    scale: float = 0.3


def create_positions():
    first_positions = np.where(PARENTS >= 0, LENGTHS[PARENTS], 0)
    return torch.cat([first + torch.arange(n) for first, n in zip(first_positions, LENGTHS, strict=True)])


def create_inputs(case):
    """Returns the query, key, value and output gradient, with the strides of a transformers layer."""
    generator = torch.Generator().manual_seed(0)
    query_heads = case.key_heads * QUERY_HEADS_PER_KEY_HEAD
    *inputs, output_gradient = (
        torch.randn(1, LENGTHS.sum(), heads, case.head_dim, generator=generator).to(case.dtype)
        for heads in (query_heads, case.key_heads, case.key_heads, query_heads)
    )
    return [tensor.transpose(1, 2) for tensor in inputs], output_gradient


def run_fused_attention(case, source_directory, architecture=89):
    """Returns the output and the three gradients, and the shared memory of each attention kernel launch."""
    from tests.fake_gpu.triton_backend import use_triton_backend  # CPU builds of torch have no Triton

    inputs, output_gradient = create_inputs(case)
    with use_triton_backend(source_directory, architecture) as launches:
        inputs = [tensor.to(CUDA).requires_grad_() for tensor in inputs]
        segments = Segments(LENGTHS, PARENTS, create_positions().to(CUDA))
        output = compute_attention(*inputs, segments, case.window, case.scale, case.softcap, 0.0)
        gradients = torch.autograd.grad(output, inputs, output_gradient.to(CUDA))
        return [tensor.detach().cpu().double().numpy() for tensor in (output, *gradients)], launches


def run_dense_attention(case):
    """Returns the output and the three gradients in fp64, with a mask that does not come from `Segments`."""
    inputs, output_gradient = create_inputs(case)
    query, key, value = inputs = [tensor.double().requires_grad_() for tensor in inputs]
    segment = torch.from_numpy(np.repeat(np.arange(len(LENGTHS)), LENGTHS))
    parent, positions = torch.from_numpy(PARENTS)[segment], create_positions()
    distance = positions[:, None] - positions
    visible = ((segment[:, None] == segment) | (parent[:, None] == segment)) & (distance >= 0)
    if case.window:
        visible &= distance < case.window
    key, value = (tensor.repeat_interleave(QUERY_HEADS_PER_KEY_HEAD, 1) for tensor in (key, value))
    scores = query @ key.mT * case.scale
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    output = (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value).transpose(1, 2)
    gradients = torch.autograd.grad(output, inputs, output_gradient.double())
    return [tensor.detach().numpy() for tensor in (output, *gradients)]


@pytest.fixture(scope="module")
def call_with_interpreter():
    with start_subprocess(TRITON_INTERPRET="1") as call:
        yield call


@pytest.fixture(scope="module")
def call_with_compiler(tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("triton_cache")
    with start_subprocess(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache_directory)) as call:
        yield call


# The interpreter has no bf16 arithmetic, so fp16 covers the 16-bit kernels. The fp32 kernels have small
# blocks, which are slow to interpret, so that case has fewer heads.
@pytest.mark.parametrize(
    ("case", "tolerance"),
    [(Case(torch.float16, window=50, softcap=2.0), 2e-3), (Case(torch.float32, key_heads=1), 1e-5)],
    ids=["fp16-window-softcap", "fp32"],
)
def test_interpreted_kernels_match_dense_attention(call_with_interpreter, tmp_path, case, tolerance):
    results, launches = call_with_interpreter(run_fused_attention, case, tmp_path)
    assert len(launches) == 2  # forward and backward
    names = ["output", "query gradient", "key gradient", "value gradient"]
    for name, actual, expected in zip(names, results, run_dense_attention(case), strict=True):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected), name


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.float32, 128), (torch.bfloat16, 128), (torch.bfloat16, 256)], ids=str
)
def test_kernels_fit_shared_memory_of_sm_89(call_with_compiler, tmp_path, dtype, head_dim):
    _, (forward_bytes, backward_bytes) = call_with_compiler(
        run_fused_attention, Case(dtype, head_dim=head_dim), tmp_path, 89
    )
    assert 0 < forward_bytes <= SHARED_MEMORY_LIMITS[89]
    assert 0 < backward_bytes <= SHARED_MEMORY_LIMITS[89]
