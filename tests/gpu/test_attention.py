import pytest
import torch

from framework.model.attention import compute_attention, compute_blockwise_attention
from tests.model.test_attention import LENGTHS, create_dense_mask, create_layout

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kernel", [compute_attention, compute_blockwise_attention])
@pytest.mark.parametrize(
    ("dtype", "head_dim", "window", "softcap", "tolerance"),
    [
        (torch.float32, 128, 33, 1.5, 1e-5),
        (torch.bfloat16, 64, None, None, 1.5e-2),
        (torch.bfloat16, 256, 33, 1.5, 1.5e-2),
        (torch.bfloat16, 80, 200, None, 1.5e-2),
        (torch.float16, 128, None, None, 2e-3),
    ],
)
def test_output_and_gradients_equal_the_dense_formula_in_fp64(
    gpu_device, kernel, dtype, head_dim, window, softcap, tolerance
):
    segments, histories = create_layout(gpu_device)
    torch.manual_seed(0)
    *inputs, output_gradient = (
        torch.randn(1, LENGTHS.sum(), heads, head_dim).to(gpu_device, dtype).transpose(1, 2).requires_grad_()
        for heads in (4, 2, 2, 4)
    )
    query, key, value = exact_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    scores = query @ key.repeat_interleave(2, 1).mT * head_dim**-0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    weights = scores.masked_fill(~create_dense_mask(histories, window).to(gpu_device), -torch.inf).softmax(-1)
    exact = weights @ value.repeat_interleave(2, 1)

    output = kernel(*inputs, segments, window, None, softcap, 0.0).transpose(1, 2)
    for actual, expected in zip(
        [output, *torch.autograd.grad(output, inputs, output_gradient)],
        [exact, *torch.autograd.grad(exact, exact_inputs, output_gradient.double())],
        strict=True,
    ):
        assert (actual - expected).norm() <= tolerance * expected.norm()
