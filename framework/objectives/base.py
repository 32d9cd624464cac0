"""The interface of a loss. An objective knows nothing of ranks, micro-batches or sharding."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from framework.data.sampling.mixture import Step
from framework.data.store.tables import Source
from framework.errors import check_choice
from framework.model.value_head import OutcomeConfig, ValueHead
from framework.objectives.value_metrics import ValueValidation


class Group(NamedTuple):
    """The sequences of one group, such as a prompt's roll-outs, in the order of their records."""

    outputs: list[torch.Tensor]  # per sequence, fp32: each target token's log-probability or value
    token_ids: list[torch.Tensor]  # per sequence: its target tokens
    rewards: torch.Tensor  # [sequences], fp32: NaN where a record has none


class Objective:
    """A loss over one group. The loss of a step is the mean over its groups.

    A subclass defines `compute_loss`, and sets `head` and `requires_rewards` if the defaults do not fit.
    It holds settings only: tensors on it are neither trained nor saved.
    """

    head: ClassVar[str] = "language"  # outputs are log-probabilities; with "value", one number per token
    requires_rewards: ClassVar[bool] = False  # whether a record without a reward is an error

    def compute_loss(self, group: Group) -> torch.Tensor:
        """Returns the group's loss, as a scalar."""
        raise NotImplementedError

    # The remaining methods serve the built-in objectives.

    def choose_outcome(self, sources: Sequence[Source]) -> OutcomeConfig:
        """Returns the configuration of a new value head. By default, a token's value is its raw output."""
        return OutcomeConfig("regression")

    def prepare_labels(self, sources: Sequence[Source], outcome: OutcomeConfig) -> None:
        """Receives the data and the value head's configuration, before training or validation."""

    def get_labels(self, step: Step) -> np.ndarray:
        """Returns the label of each of the step's sequences, in fp32."""
        return step.sequences["reward"]

    def compute_sequence_weights(self, step: Step) -> np.ndarray:
        """Returns each sequence's weight in a mean of the sequences' losses."""
        return np.repeat(1 / step.groups["count"], step.groups["count"])

    def create_validation(self, head: ValueHead, roll_out_value: str) -> ValueValidation | None:
        """Returns the accumulator of a value head's metrics for one validation."""
        return ValueValidation(head, roll_out_value, windows=[]) if self.requires_rewards else None


class TokenObjective(Objective):
    """A weighted sum of per-token losses, whose groups may therefore be divided among ranks.

    A subclass defines `compute_token_losses`. `average` is over "tokens", or within each sequence and
    then over "sequences".
    """

    average = "tokens"

    def __init__(self, average: str = "tokens") -> None:
        check_choice("task.average", average, ("tokens", "sequences"))
        self.average = average

    def compute_token_losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Returns each target token's loss, from its output and its sequence's label."""
        raise NotImplementedError

    def compute_sequence_weights(self, step: Step) -> np.ndarray:
        return step.sequences["targets"] if self.average == "tokens" else np.ones(len(step))
