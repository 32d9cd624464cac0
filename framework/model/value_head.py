"""A small MLP that scores every token, and the conversion of its scores to values."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

HEAD_CONFIG_FILE = "value_head.json"  # in an export


@dataclass(frozen=True)
class OutcomeConfig:
    """How the head's scores model the rewards. The field names are stored in checkpoints and exports."""

    loss: str  # "bce", "classes", "regression", or "advantage": regression on a reward less its prompt's mean
    classes: int = 1
    positive_class: int = 1  # with classes, the value is this one's probability
    mean: float = 0.0  # regression is on standardized rewards
    std: float = 1.0

    @property
    def is_probability(self) -> bool:
        return self.loss in ("bce", "classes")

    def compute_target_values(self, rewards: torch.Tensor) -> torch.Tensor:
        """Returns the values that a perfect model would predict for `rewards`."""
        return (rewards == self.positive_class).to(rewards.dtype) if self.loss == "classes" else rewards


class ValueHead(nn.Module):
    def __init__(self, width: int, outcome: OutcomeConfig) -> None:
        super().__init__()
        self.outcome = outcome
        self.hidden = nn.Linear(width, width)
        self.output = nn.Linear(width, outcome.classes)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Returns fp32 scores: one per token, or [..., classes] if there are several classes."""
        features = functional.gelu(self.hidden(hidden))
        # 16-bit scores would tie roll-outs that differ slightly.
        with torch.autocast(hidden.device.type, enabled=False):
            scores = functional.linear(features.float(), self.output.weight.float(), self.output.bias.float())
        return scores.squeeze(-1)

    def compute_values(self, scores: torch.Tensor) -> torch.Tensor:
        """Returns probabilities, or else rewards or advantages in the rewards' own units."""
        if self.outcome.loss == "classes":
            return scores.softmax(-1)[..., self.outcome.positive_class]
        if self.outcome.loss == "bce":
            return scores.sigmoid()
        return scores * self.outcome.std + self.outcome.mean


def reduce_token_values(token_values: torch.Tensor, counts: torch.Tensor, reduction: str) -> torch.Tensor:
    """Returns each roll-out's value: the "last", "mean" or "min" of its `counts` adjacent token values."""
    if reduction == "last":
        return token_values[counts.cumsum(0) - 1]
    return torch.segment_reduce(token_values, reduction, lengths=counts)
