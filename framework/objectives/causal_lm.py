"""Next-token prediction."""

from typing import final

import torch

from framework.objectives.base import TokenObjective


@final
class NextTokenLoss(TokenObjective):
    """-log p(token | context).

    The loss is linear in the outputs, so the language head takes its gradient in the forward pass.
    """

    def compute_token_losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return -outputs
