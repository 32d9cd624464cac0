"""The measurements of one optimizer step, which are equal on every rank."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.distributed.tensor import DTensor


@dataclass
class StepOutcome:
    """A step's loss and gradient norm, and what the callbacks decided from them."""

    loss: float
    grad_norm: float  # before clipping
    sequence_losses: np.ndarray | None = None  # mean per target token, or the group's loss; in plan order
    signals: list[str] = field(default_factory=list)  # the `signals` of spikes.jsonl
    action: str = "none"  # "skip" or "rollback" if the update was not applied
    sequence_weights: np.ndarray | None = None  # of `sequence_losses` in a mean; by default the target counts

    def add_signals(self, *names: str) -> None:
        self.signals += [name for name in names if name not in self.signals]

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def skipped(self) -> bool:
        return self.action != "none"


def compute_gradient_norm(trainer: Trainer, optimizer: torch.optim.Optimizer) -> torch.Tensor:
    """Returns the unscaled gradient norm over all shards. Call it once per step, before clipping."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    # Lightning leaves the gradients scaled for an optimizer that can unscale them itself.
    if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
        scaler.unscale_(optimizer)
    norm = torch.nn.utils.get_total_norm(get_gradients(optimizer))
    return (norm.full_tensor() if isinstance(norm, DTensor) else norm).float()


def get_gradients(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def sum_over_ranks(values: torch.Tensor) -> torch.Tensor:
    """Sums `values` over all ranks in place, and returns it."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values
