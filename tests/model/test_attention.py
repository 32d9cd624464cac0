import numpy as np
import pytest
import torch
from transformers import AutoModel

from framework.model import attention
from framework.model.attention import (
    SEGMENT_ATTENTION,
    compute_blockwise_attention,
    compute_fused_attention,
    compute_hidden_states,
)
from framework.model.segments import Segments
from tests.support import create_small_config

LENGTHS = np.array([150, 40, 40, 3, 130, 1, 90, 530, 20, 7, 60, 515])  # the longest run in chunks
PARENTS = np.array([-1, -1, -1, -1, -1, 4, 4, 4, -1, 8, -1, -1])


def create_layout(device="cpu"):
    """Returns the segments, and for each query the indices of its visible keys."""
    starts = np.cumsum(LENGTHS) - LENGTHS
    histories = []
    for start, length, parent in zip(starts, LENGTHS, PARENTS, strict=True):
        prefix = [] if parent < 0 else list(range(starts[parent], starts[parent] + LENGTHS[parent]))
        histories += [prefix + list(range(start, index + 1)) for index in range(start, start + length)]
    positions = torch.tensor([len(history) - 1 for history in histories], device=device)
    return Segments(LENGTHS, PARENTS, positions), histories


def create_dense_mask(histories, window):
    mask = torch.zeros(len(histories), len(histories), dtype=torch.bool)
    for query, history in enumerate(histories):
        mask[query, history[-window:] if window else history] = True
    return mask


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (33, 1.5)])
def test_both_kernels_equal_the_plain_formula(window, softcap):
    segments, histories = create_layout()
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, LENGTHS.sum(), 16, requires_grad=True) for heads in (4, 2, 2)]
    query, key, value = inputs
    scores = query @ key.repeat_interleave(2, 1).mT * 0.3
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    weights = scores.masked_fill(~create_dense_mask(histories, window), -torch.inf).softmax(-1)
    expected = (weights @ value.repeat_interleave(2, 1)).transpose(1, 2)
    grads = torch.autograd.grad(expected.square().sum(), inputs)

    outputs = [compute_blockwise_attention(*inputs, segments, window, 0.3, softcap, 0.0)]
    # FlexAttention has no backward pass on a CPU.
    outputs.append(compute_fused_attention(*(t.detach() for t in inputs), segments, window, 0.3, softcap))
    for output in outputs:
        torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-5)
        if output.requires_grad:
            torch.testing.assert_close(
                torch.autograd.grad(output.square().sum(), inputs), grads, rtol=1e-4, atol=1e-4
            )


@pytest.mark.parametrize("window", [None, 33])
def test_products_equal_torchs_attention_which_serves_long_blocks(monkeypatch, window):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, LENGTHS.sum(), 8, requires_grad=True) for heads in (6, 2, 2)]
    results = []
    for max_keys in (10_000, 0):
        monkeypatch.setattr(attention, "_MAX_KEYS_FOR_MATMUL", max_keys)
        output = compute_blockwise_attention(*inputs, create_layout()[0], window, None, None, 0.0)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_many_lengths_make_few_shapes():
    lengths = np.arange(130, 260)
    parents = np.where(np.arange(130) % 5, np.arange(130) // 5 * 5, -1)
    blocks = Segments(lengths, parents, torch.zeros(lengths.sum())).blocks
    assert len(blocks) == 130 and len({(block.queries, block.keys) for block in blocks}) < 16


def test_padding_carries_no_nan_between_documents():
    inputs = torch.randn(3, 1, 2, LENGTHS.sum(), 8)
    inputs[..., :150, :] = torch.nan
    output = compute_blockwise_attention(*inputs, create_layout()[0], None, None, None, 0.0)
    assert output[0].flatten(1).isnan().any(1).nonzero().flatten().tolist() == list(range(150))


def test_the_fused_kernel_visits_exactly_the_tiles_with_a_visible_pair():
    segments, histories = create_layout()
    padding = -len(histories) % 128
    mask = torch.nn.functional.pad(create_dense_mask(histories, None), (0, padding, 0, padding))
    expected = mask.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).any(3).any(1)
    assert torch.equal(segments.get_tile_mask(None).to_dense()[0, 0].bool(), expected)


def test_changing_a_document_leaves_its_neighbours_unchanged():
    model = AutoModel.from_config(create_small_config(), attn_implementation=SEGMENT_ATTENTION)
    ids = torch.randint(256, (LENGTHS.sum(),), generator=torch.Generator().manual_seed(0))
    changed = ids.clone()
    changed[190:230] = 7
    before, after = (
        compute_hidden_states(model, row, create_layout()[0])[: len(ids)] for row in (ids, changed)
    )
    assert (before != after).any(1).nonzero().flatten().tolist() == list(range(190, 230))
