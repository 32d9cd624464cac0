"""Measures each optimizer step once for all callbacks, with any LightningModule."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from framework.data.loaders import get_mixture_data, is_last_batch_of_step
from framework.errors import UserError
from framework.step_metrics import StepOutcome, compute_gradient_norm, sum_over_ranks


def ensure_callback[C: Callback](
    trainer: Any, callback_type: type[C], factory: Callable[[], C], before: Callback
) -> C:
    """Returns the Trainer's callback of this type. If it has none, inserts `factory()` ahead of `before`."""
    for callback in trainer.callbacks:
        if isinstance(callback, callback_type):
            return callback
    index, new_callback = trainer.callbacks.index(before), factory()
    # A new list, because Lightning is iterating over the old one.
    trainer.callbacks = [*trainer.callbacks[:index], new_callback, *trainer.callbacks[index:]]
    return new_callback


def resolve_output_directory(trainer: Trainer, dirpath: str | Path | None) -> Path:
    """Returns `dirpath`, or else the Trainer's log directory. All ranks must call this together."""
    return Path(dirpath or trainer.log_dir or trainer.default_root_dir)


def _measures_own_steps(module: LightningModule) -> bool:
    # A user's module may have an unrelated method named `measure_step`.
    return hasattr(module, "measure_step") and hasattr(module, "outcome")


class StepObserver(Callback):
    """Holds the current step's `outcome`.

    Trimtab's module measures its own steps. For any other module, this gathers the loss that
    `training_step` returned, the gradient norm, and `sequence_losses` if that is among its outputs.
    """

    def __init__(self) -> None:
        self.outcome: StepOutcome | None = None
        self.step_ended = False
        self._loss: torch.Tensor | None = None
        self._sequence_losses: torch.Tensor | None = None
        self._suspended_clip_value: float | None = None

    def measure_step(self, trainer: Trainer, optimizer: torch.optim.Optimizer) -> StepOutcome | None:
        """Returns the outcome, or None if the module skipped the step. Call in `on_before_optimizer_step`."""
        if _measures_own_steps(trainer.lightning_module):
            self.outcome = trainer.lightning_module.measure_step(optimizer)  # type: ignore[operator]
        elif self.outcome is None and self._loss is not None:
            if len(trainer.optimizers) > 1:
                raise UserError("SpikeMonitor and SpikeGuard need a module with a single optimizer.")
            loss_and_norm = torch.stack(
                [self._loss, compute_gradient_norm(trainer, optimizer).to(self._loss.device)]
            )
            self.outcome = StepOutcome(*(sum_over_ranks(loss_and_norm) / trainer.world_size).tolist())
        return self.outcome

    def skip_update(self, trainer: Trainer, optimizer: torch.optim.Optimizer, action: str = "skip") -> None:
        """Discards the gradients, so that the optimizer changes neither the weights nor its own state."""
        assert self.outcome is not None
        self.outcome.action = action
        optimizer.zero_grad(set_to_none=True)
        if trainer.gradient_clip_val:  # clipping by value fails when there is nothing to clip
            self._suspended_clip_value, trainer.gradient_clip_val = trainer.gradient_clip_val, None

    def on_train_start(self, *_: Any) -> None:
        self.step_ended = True

    def on_train_batch_start(self, *_: Any) -> None:
        if self.step_ended:
            self.outcome = self._loss = self._sequence_losses = None

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if not _measures_own_steps(pl_module):
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            loss = loss.detach().float().reshape(()) / (scaler.get_scale() if scaler else 1)
            self._loss = loss if self._loss is None else self._loss + loss

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.step_ended = is_last_batch_of_step(trainer, batch_idx)
        if self._suspended_clip_value:
            trainer.gradient_clip_val, self._suspended_clip_value = self._suspended_clip_value, None
        if _measures_own_steps(pl_module):
            self.outcome = pl_module.outcome  # type: ignore[assignment]
        elif isinstance(outputs, Mapping) and "sequence_losses" in outputs:
            self._gather_sequence_losses(
                trainer, torch.as_tensor(outputs["sequence_losses"]).detach().float()
            )

    def _gather_sequence_losses(self, trainer: Trainer, losses: torch.Tensor) -> None:
        """Stores one batch's losses, and combines those of all ranks after the step's last batch."""
        if (data := get_mixture_data(trainer)) is None or data.step is None:
            return
        if losses.shape != (max(1, len(data.sequence_indices)),):
            raise UserError(
                f"`sequence_losses` has shape {tuple(losses.shape)}; return one mean loss for each of the "
                f"batch's {len(data.sequence_indices)} rows."
            )
        if self._sequence_losses is None:
            self._sequence_losses = torch.zeros(len(data.step), device=trainer.strategy.root_device)
        indices = torch.from_numpy(data.sequence_indices)  # empty for a dummy batch
        self._sequence_losses[indices] = losses[: len(indices)].to(self._sequence_losses.device)
        if self.step_ended:
            gathered = sum_over_ranks(self._sequence_losses).cpu().double().numpy()
            self.outcome = self.outcome or StepOutcome(float(gathered.mean()), 0.0)
            self.outcome.sequence_losses = gathered
