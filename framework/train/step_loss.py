"""Runs an objective over one rank's micro-batches, with a gradient that does not depend on the split.

a token objective:          every token's weight is fixed by the plan, so each micro-batch stands alone
a group in one micro-batch: one forward pass, then the objective on its outputs
a group that exceeds one:   a forward pass without gradient and the objective give each output's weight,
                            and a second pass over each micro-batch backpropagates those weights
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from framework.data.packed import MicroBatch, PackedStep
from framework.errors import UserError
from framework.model.segments import copy_to_device
from framework.objectives.base import Group, Objective, TokenObjective
from framework.objectives.causal_lm import NextTokenLoss
from framework.step_metrics import sum_over_ranks


class StepLoss:
    """The loss of one packed step. `forward` is TrainingModule's call.

    Per-sequence tensors have one more entry than the step has sequences, for dummy batches.
    """

    def __init__(
        self, forward: Callable[..., Any], objective: Objective, batch: PackedStep, device: torch.device
    ) -> None:
        self.forward, self.objective, self.batch, self.device = forward, objective, batch, device
        self.target_counts = batch.step.sequences["targets"]
        self.target_count = float(self.target_counts.sum())
        self.sequence_weights = objective.compute_sequence_weights(batch.step)
        # Scaled to a mean of 1 over the target tokens, because tiny weights would underflow in fp16.
        scale = self.target_count / self.sequence_weights.sum()
        self.token_weights = self._copy_per_sequence(self.sequence_weights * scale / self.target_counts)
        self.labels = self._copy_per_sequence(objective.get_labels(batch.step))
        self.outputs: list[tuple[MicroBatch, torch.Tensor]] = []  # kept only without gradient, for metrics
        self._loss_sums = torch.zeros(len(batch.step) + 1, device=device)  # over each sequence's targets

    def iterate_losses(self, world_size: int) -> Iterator[torch.Tensor]:
        """Yields a tensor to backpropagate for each micro-batch.

        The mean over ranks of their summed gradients is the gradient of the step's loss.
        """
        if isinstance(self.objective, TokenObjective):
            losses, denominator = self._iterate_token_losses(self.objective), self.target_count
        else:
            losses, denominator = self._iterate_group_losses(), len(self.batch.step.groups)
        return (loss * (world_size / denominator) for loss in losses)

    def reduce_losses(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the step's loss, and each sequence's loss times its target count. A collective.

        Under a group objective, a sequence's loss is its group's.
        """
        loss_sums = sum_over_ranks(self._loss_sums)[:-1]
        return (loss_sums * self.token_weights[:-1]).sum() / self.target_count, loss_sums

    def _iterate_token_losses(self, objective: TokenObjective) -> Iterator[torch.Tensor]:
        for micro_batch in self.batch.micro_batches:
            indices = micro_batch.sequence_indices
            if isinstance(objective, NextTokenLoss):
                total, losses = self.forward(micro_batch, self.token_weights[indices])
            else:
                outputs = self._compute_outputs(micro_batch)
                with torch.autocast(self.device.type, enabled=False):
                    losses = objective.compute_token_losses(outputs, self.labels[indices])
                total = (losses * self.token_weights[indices]).sum()
            self._loss_sums.index_add_(0, indices, losses.detach())
            yield total

    def _iterate_group_losses(self) -> Iterator[torch.Tensor]:
        micro_batches, split_count = self.batch.micro_batches, self.batch.split_count
        if split_count:
            yield from self._iterate_split_group_losses(micro_batches[:split_count])
        for micro_batch in micro_batches[split_count:]:
            yield self._sum_group_losses([micro_batch], [self._compute_outputs(micro_batch)])

    def _iterate_split_group_losses(self, micro_batches: list[MicroBatch]) -> Iterator[torch.Tensor]:
        if not torch.is_grad_enabled():
            yield self._sum_group_losses(micro_batches, list(map(self._compute_outputs, micro_batches)))
            return
        # The generator is restored, so that both passes draw the same dropout masks.
        with torch.no_grad(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            outputs = [self.forward(micro_batch).detach() for micro_batch in micro_batches]
        torch.clear_autocast_cache()  # weights that were cast without gradient would get none
        loss = self._sum_group_losses(micro_batches, [output.requires_grad_() for output in outputs])
        for micro_batch, weights in zip(micro_batches, torch.autograd.grad(loss, outputs), strict=True):
            if self.objective.head == "language":
                # Negative, because cross-entropy is -log p. Scaled to 1, because fp16 would underflow.
                scale = weights.abs().max().clamp(min=1e-30)
                yield self.forward(micro_batch, -weights / scale)[0] * scale
            else:
                yield (self.forward(micro_batch) * weights).sum()

    def _sum_group_losses(self, micro_batches: list[MicroBatch], outputs: list[torch.Tensor]) -> torch.Tensor:
        """Returns the summed loss of the groups in `micro_batches`, each of which must be complete there."""
        sequences: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for micro_batch, output in zip(micro_batches, outputs, strict=True):
            indices, counts = (array.tolist() for array in micro_batch.count_targets())
            token_ids = micro_batch.input_ids[micro_batch.target_indices]
            sequences.update(
                zip(indices, zip(output.split(counts), token_ids.split(counts), strict=True), strict=True)
            )
        # Every output must reach the backward pass, in which ranks communicate, even if no loss uses it.
        total = torch.cat([output[:0] for output in outputs]).sum()
        sizes = self.batch.step.groups["count"]
        for start, size in zip((sizes.cumsum() - sizes).tolist(), sizes.tolist(), strict=True):
            if start in sequences:
                members = slice(start, start + size)
                group_outputs, group_ids = zip(*(sequences[start + i] for i in range(size)), strict=True)
                loss = self._compute_group_loss(Group([*group_outputs], [*group_ids], self.labels[members]))
                self._loss_sums[members] = loss.detach() * self._device_target_counts[members]
                total = total + loss
        return total

    def _compute_group_loss(self, group: Group) -> torch.Tensor:
        with torch.autocast(self.device.type, enabled=False):
            loss = self.objective.compute_loss(group)
        if not torch.is_tensor(loss) or loss.ndim:
            actual = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
            raise UserError(
                f"{type(self.objective).__name__}.compute_loss returned {actual}; "
                "return the group's loss as a scalar tensor."
            )
        return loss

    def _compute_outputs(self, micro_batch: MicroBatch) -> torch.Tensor:
        outputs = self.forward(micro_batch)
        if not torch.is_grad_enabled():
            self.outputs.append((micro_batch, outputs))
        return outputs

    @cached_property
    def _device_target_counts(self) -> torch.Tensor:
        return self._copy_per_sequence(self.target_counts)

    def _copy_per_sequence(self, values: np.ndarray) -> torch.Tensor:
        return copy_to_device(np.pad(values.astype(np.float32), (0, 1)), self.device)
