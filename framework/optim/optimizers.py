"""Parameter groups, and AdamW and Muon optimizers whose learning rates have the same scale."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from framework.errors import check_number
from framework.hardware import is_bf16_fast


def create_parameter_groups(module: nn.Module, blocks: list[nn.Module]) -> list[dict[str, Any]]:
    """Returns the trainable parameters as optimizer groups.

    Only matrices have weight decay. Those in `blocks` are marked `hidden`, which selects them for Muon.
    """
    hidden = {p for block in blocks for p in block.parameters() if p.ndim == 2}
    trainable = [p for p in module.parameters() if p.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trainable if p in hidden], "hidden": True},
        {"params": [p for p in trainable if p.ndim >= 2 and p not in hidden], "hidden": False},
        {"params": [p for p in trainable if p.ndim < 2], "hidden": False, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


class AdamW(torch.optim.AdamW):
    """Fused AdamW, with the usual defaults for language models."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
    ) -> None:
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            check_number(f"optimizer.{name}", value)
        beta1, beta2 = betas
        super().__init__(params, lr, (beta1, beta2), eps, weight_decay, fused=True)


class Muon(AdamW):
    """Muon for the groups marked `hidden`, and AdamW for the rest.

    Updates are scaled to AdamW's typical size (`match_rms_adamw` in `torch.optim.Muon`). Unlike torch's,
    this orthogonalizes matrices of equal shape in one batch, and as full tensors rather than shard by shard.
    """

    def __init__(self, params: Any, lr: float = 1e-3, momentum: float = 0.95, **adamw_arguments: Any) -> None:
        check_number("optimizer.momentum", momentum, 0, 1)
        super().__init__(params, lr, **adamw_arguments)
        self.momentum = momentum
        self._step_supports_amp_scaling = False  # only the fused AdamW step can unscale gradients

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        groups = self.param_groups
        for group in groups:
            if group.get("hidden"):
                self._update_matrices(group)
        self.param_groups = [group for group in groups if not group.get("hidden")]
        try:
            super().step()
        finally:
            self.param_groups = groups
        return loss

    @torch.no_grad()
    def _update_matrices(self, group: dict[str, Any]) -> None:
        """Applies weight decay and the Muon update to the parameters in `group`."""
        parameters_by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameters_by_shape[parameter.shape].append(parameter)
        for shape, parameters in parameters_by_shape.items():
            batch_size = max(1, (1 << 24) // shape.numel())  # bounds the memory of a batch
            for start in range(0, len(parameters), batch_size):
                batch = parameters[start : start + batch_size]
                updates = orthogonalize(
                    torch.stack([self._compute_direction(parameter) for parameter in batch])
                )
                for parameter, update in zip(batch, updates, strict=True):
                    if isinstance(parameter, DTensor):
                        mesh, placements = parameter.device_mesh, parameter.placements
                        update = distribute_tensor(update, mesh, placements, src_data_rank=None)
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.add_(update, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)

    def _compute_direction(self, parameter: torch.Tensor) -> torch.Tensor:
        """Updates the momentum buffer, and returns the Nesterov direction as an unsharded matrix."""
        state, grad = self.state[parameter], parameter.grad
        assert grad is not None
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        direction = grad.lerp(state["momentum"].lerp_(grad, 1 - self.momentum), self.momentum)
        direction = direction.bfloat16() if is_bf16_fast(grad.device.type) else direction
        return direction.full_tensor() if isinstance(direction, DTensor) else direction


def orthogonalize(matrices: torch.Tensor) -> torch.Tensor:
    """Returns `matrices` of shape [batch, rows, columns], approximately orthogonalized.

    Uses five Newton-Schulz iterations, with Keller Jordan's coefficients.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x
