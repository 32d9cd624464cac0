import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from framework.model import loss
from framework.model.loss import Head, compute_cross_entropy, compute_log_probs


def make_loss_inputs(tokens=64, vocabulary_size=500):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(vocabulary_size, 32, generator=generator).bfloat16().float().requires_grad_()
    labels = torch.randint(vocabulary_size, (tokens,), generator=generator)
    return weight, labels, torch.rand(tokens, generator=generator)


def test_bf16_keeps_the_gradient_of_well_predicted_tokens():
    weight, labels, weights = make_loss_inputs()
    hidden = (0.6 * weight[labels]).bfloat16().float().detach().requires_grad_()
    losses = functional.cross_entropy(hidden.double() @ weight.double().T, labels, reduction="none")
    assert losses.median() < 0.002  # where 1 - p rounds to 0 in bf16
    (expected,) = torch.autograd.grad(losses @ weights.double(), hidden)
    with torch.autocast("cpu", torch.bfloat16):
        total, actual = compute_cross_entropy(hidden, Head(weight, None, 1.0, None), labels, weights)
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), losses.detach(), rtol=0.15, atol=0)
    error = torch.autograd.grad(total, hidden)[0] - expected
    assert (error.norm(dim=1) < 0.15 * expected.norm(dim=1)).all()


def test_huge_losses_do_not_saturate():
    weight, labels, weights = make_loss_inputs()
    hidden = -30 * weight[labels].detach()
    _, actual = compute_cross_entropy(hidden, Head(weight, None, 1.0, None), labels, weights)
    torch.testing.assert_close(actual, functional.cross_entropy(hidden @ weight.T, labels, reduction="none"))
    assert actual.min() > 200


def test_no_tensor_holds_all_the_logits(monkeypatch):
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", {"cpu": 50_000})
    weight, labels, weights = make_loss_inputs(tokens=1024)
    sizes = []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with SizeRecorder():
        compute_cross_entropy(weight[labels], Head(weight, None, 1.0, None), labels, weights)[0].backward()
        compute_log_probs(weight[labels], Head(weight, None, 1.0, None), labels).sum().backward()
    assert max(sizes) == 94 * 500  # 11 chunks
