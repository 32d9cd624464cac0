"""The interface to Lightning's loop, for MixtureDataModule and MixtureBatchSampler.

1. `prefetch_items` prepares steps in a background thread, and `Loader` gives them to the Trainer.
2. `CommitSteps` commits the data's cursor when an optimizer step ends, and keeps Lightning's counters at it.
3. `MixtureData` is the part of the DataModule that callbacks may use.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np
from lightning.pytorch import Callback, LightningModule, Trainer

from framework import lightning_compat
from framework.data.sampling.mixture import Mixture, Step
from framework.data.sampling.plan import Cursor
from framework.errors import UserError


def prefetch_items[T](items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """Yields `items`, which a thread produces up to `depth` ahead. Closing the generator ends the thread.

    An exception is raised at the position of its item. Pass a generator, which turns an unexpected
    StopIteration into an error: `map` would end silently.
    """
    if not depth:
        yield from items
        return
    pool = ThreadPoolExecutor(1, "trimtab-prefetch")
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


class Loader:
    """An iterable with a length. Without one, Lightning would read a batch ahead and lose it on resume."""

    def __init__(self, create_iterator: Callable[[], Iterator[Any]], length: int) -> None:
        self._create_iterator, self._length = create_iterator, length

    def __iter__(self) -> Iterator[Any]:
        return self._create_iterator()

    def __len__(self) -> int:
        return self._length

    # The position is in the DataModule's state. These tell Lightning that the loader can resume.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass
class CommittedProgress:
    """The Trainer's progress when the last optimizer step ended. Field names are checkpoint keys."""

    steps: int
    epochs: int
    steps_in_epoch: int
    batches: int
    accumulation: int  # under which `batches` were counted

    def to_loop_counters(self, accumulation: int) -> lightning_compat.LoopCounters:
        """Returns the same position for a Trainer whose `accumulate_grad_batches` is `accumulation`."""
        return lightning_compat.LoopCounters(
            completed_epochs=self.epochs,
            total_batches=self.batches * accumulation // self.accumulation,
            batches_in_epoch=self.steps_in_epoch * accumulation,
        )


class CommitSteps(Callback):
    """Commits the data's cursor when an optimizer step ends, and rewinds Lightning's counters to match.

    A checkpoint may be written between the batches of a step, or on an exception. Its gradients are
    lost, so on resume that step starts again, even under another `accumulate_grad_batches`.
    `open_ended` says that the last epoch ends only because `max_steps` does, and grows with it.
    The class name is a checkpoint key.
    """

    def __init__(self, data: Any, open_ended: bool = False) -> None:
        self.data, self.open_ended = data, open_ended
        self.progress: CommittedProgress | None = None
        self._accumulation = self._committed_global_step = 0

    def attach_to_trainer(self, trainer: Any) -> None:
        """Replaces any other CommitSteps, and runs first, so that other callbacks see the step committed."""
        others = [callback for callback in trainer.callbacks if not isinstance(callback, CommitSteps)]
        trainer.callbacks = sorted(
            [self, *others], key=lambda callback: not lightning_compat.is_lr_finder_callback(callback)
        )

    def commit_step(self) -> None:
        self.data.commit_step()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _check_batch_limits(trainer)
        self._accumulation, self._committed_global_step = trainer.accumulate_grad_batches, trainer.global_step
        batch_count = lightning_compat.count_fetched_batches(trainer)
        if self.progress is None:  # any earlier training was on other data
            step_count = lightning_compat.get_logger_step(trainer)
            self.progress = CommittedProgress(
                step_count, trainer.current_epoch, 0, batch_count, self._accumulation
            )
        if batch_count:
            lightning_compat.rewind_fit_loop(trainer, self.progress.to_loop_counters(self._accumulation))
        lightning_compat.guard_fit_loop(trainer)

    def on_train_epoch_start(self, *_: Any) -> None:
        assert self.progress is not None
        self.progress.steps_in_epoch = 0  # the module may have ended the last epoch early

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        assert self.progress is not None
        if trainer.accumulate_grad_batches != self._accumulation:
            raise UserError(
                "accumulate_grad_batches changed during training, but the data's steps have a fixed size. "
                "Remove the callback that schedules it."
            )
        lightning_compat.set_logger_step(trainer, self.progress.steps)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if is_last_batch_of_step(trainer, batch_idx):
            self._end_step(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        # The optimizer may have stepped, with `on_train_batch_end` still to be called.
        has_stepped = self._accumulation and trainer.global_step > self._committed_global_step
        if has_stepped and pl_module.automatic_optimization and trainer.state.fn == "fit":
            self._end_step(trainer)

    def _end_step(self, trainer: Trainer) -> None:
        assert self.progress is not None
        self.commit_step()
        self._committed_global_step = trainer.global_step
        can_extend_epoch = self.open_ended and trainer.global_step == trainer.max_steps
        ends_epoch = trainer.is_last_batch and not can_extend_epoch
        self.progress = CommittedProgress(
            steps=self.progress.steps + 1,
            epochs=trainer.current_epoch + ends_epoch,
            steps_in_epoch=0 if ends_epoch else self.progress.steps_in_epoch + 1,
            batches=lightning_compat.count_fetched_batches(trainer),
            accumulation=self._accumulation,
        )

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.progress) if self.progress else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.progress = CommittedProgress(**state_dict) if state_dict else None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.progress:
            counters = self.progress.to_loop_counters(self.progress.accumulation)
            lightning_compat.write_loop_counters(checkpoint, counters)


def find_commit_callback(trainer: Any) -> CommitSteps | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, CommitSteps)), None)


def is_last_batch_of_step(trainer: Trainer, batch_idx: int) -> bool:
    return (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch


def _check_batch_limits(trainer: Any) -> None:
    if trainer.overfit_batches:
        raise UserError(
            "overfit_batches does not work on a mixture, which draws new batches in each epoch; "
            "train on a small source instead."
        )
    limit, accumulation = trainer.num_training_batches, trainer.accumulate_grad_batches
    if limit < len(trainer.train_dataloader) and limit % accumulation and not trainer.fast_dev_run:
        raise UserError(
            f"limit_train_batches ends an epoch after {limit} batches, in the middle of a step. Set it to a "
            f"multiple of accumulate_grad_batches ({accumulation})."
        )


class MixtureData(Protocol):
    """The members of MixtureDataModule that callbacks may use. They are documented there."""

    settings: Any
    layout: str
    step: Step | None
    sequence_indices: np.ndarray
    mixture: Mixture
    cursor: Cursor

    def require_settings(self, **settings: Any) -> None: ...
    def set_buckets(self, buckets: Sequence[np.ndarray | None]) -> None: ...
    def reweight(self, weights: np.ndarray) -> None: ...
    def pack_step(self, step: Step) -> Any: ...
    def create_padder(self, split: str) -> Any: ...


def get_mixture_data(trainer: Trainer) -> MixtureData | None:
    """Returns the Trainer's DataModule if it is a MixtureDataModule, and otherwise None."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    return data if hasattr(data, "reweight") else None
