"""The value loss (after Value-Guided Search, arXiv 2505.17373): each token predicts the outcome."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from framework.data.sampling.mixture import Step
from framework.data.store.tables import Source
from framework.errors import UserError, check_choice, check_number
from framework.model.value_head import OutcomeConfig, ValueHead
from framework.objectives.base import TokenObjective
from framework.objectives.rewards import Advantages, choose_outcome
from framework.objectives.value_metrics import ValueValidation


class ValueLoss(TokenObjective):
    """`loss` is "auto", "bce", "classes", "regression", or "advantage": regression on a reward less its
    prompt's mean. `windows` are the edges of the position windows in validation."""

    head = "value"
    requires_rewards = True

    def __init__(
        self, average: str, loss: str, classes: int | None, positive_class: int, windows: Sequence[int]
    ) -> None:
        super().__init__(average)
        check_choice("task.loss", loss, ("auto", "bce", "classes", "regression", "advantage"))
        check_number("task.positive_class", positive_class, integer=True)
        if classes is not None:
            check_number("task.classes", classes, 2, integer=True)
        edges = list(windows) if isinstance(windows, Iterable) else [None]
        if not all(type(edge) is int and edge > 0 for edge in edges) or edges != sorted({*edges}):
            raise UserError(f"task.windows is {windows!r}; set it to increasing positions, as in [1,17,65].")
        self.loss, self.classes, self.positive_class = loss, classes, positive_class
        self.windows: list = [(1, None), *pairwise([*edges, None])]

    def compute_token_losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.outcome.loss == "classes":
            return functional.cross_entropy(outputs, labels.long(), reduction="none")
        if self.outcome.loss == "bce":
            return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        return (outputs - (labels - self.outcome.mean) / self.outcome.std).square()

    def choose_outcome(self, sources: Sequence[Source]) -> OutcomeConfig:
        return choose_outcome(sources, self.loss, self.classes, self.positive_class)

    def prepare_labels(self, sources: Sequence[Source], outcome: OutcomeConfig) -> None:
        self.outcome, self._advantages = outcome, Advantages(sources) if outcome.loss == "advantage" else None

    def get_labels(self, step: Step) -> np.ndarray:
        return self._advantages.compute_for_step(step) if self._advantages else step.sequences["reward"]

    def create_validation(self, head: ValueHead, roll_out_value: str) -> ValueValidation:
        return ValueValidation(head, roll_out_value, self.windows)
