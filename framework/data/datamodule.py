"""MixtureDataModule: the adapter of the token store, the mixture and its `SamplingState` for Lightning.

1. `sources` prepares the token store, and `mixture` plans over it with the Trainer's ranks and limits.
2. `setup` registers `CommitSteps`, which calls `commit_step` when an optimizer step has ended.
3. The loaders prefetch steps after the committed cursor, and pack or pad this rank's part of each.

Prefetched steps never reach a checkpoint, and are discarded when the weights change.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import Timer

from framework import lightning_compat
from framework.data.loaders import CommitSteps, Loader, find_commit_callback, prefetch_items
from framework.data.packed import PackedStep, pack_step
from framework.data.padded import Padder, split_into_batches
from framework.data.sampling.mixture import Mixture, SamplingConfig, Step, iterate_steps_in_order
from framework.data.sampling.placement import Placement
from framework.data.sampling.plan import Cursor
from framework.data.sampling.state import SamplingState
from framework.data.settings import DataSettings
from framework.data.store.prepare import prepare_sources
from framework.data.store.tables import Source
from framework.data.store.tokenizer import load_tokenizer
from framework.errors import UserError, check_choice, check_setting_names

# Steps, each with this rank's (sequence indices, batch) pairs.
type _StepBatches = Generator[tuple[Step, list[tuple[np.ndarray, Any]]], None, None]


class MixtureDataModule(LightningDataModule):
    """Mixes `sources` as configured, and resumes exactly on any number of devices.

    `settings` are the `data.*` keys. `tokenizer` is an object, a name or "bytes". Batches are padded
    unless `layout="packed"`, which Trimtab's own tasks request. `max_steps` makes the mixture endless
    where there is no Trainer to set that limit.
    """

    def __init__(
        self,
        sources: Any,
        tokenizer: Any = "bytes",
        *,
        layout: str = "padded",
        max_steps: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        check_choice("layout", layout, ("padded", "packed"))
        check_setting_names("data", settings, [field.name for field in fields(DataSettings)])
        self.settings = DataSettings(sources=sources, **settings)
        self.tokenizer = load_tokenizer(tokenizer, self.settings.chat_template)
        self.layout, self.max_steps = layout, max_steps
        self.placement = Placement(self.settings.micro_batch_limit, self.settings.share_prefix)
        self.step: Step | None = None  # the step in progress, or the one just finished
        # In the padded layout, the indices in `step` of this rank's current batch.
        self.sequence_indices = np.zeros(0, int)
        self._buckets: Sequence[np.ndarray | None] | None = None
        self._mixture: Mixture | None = None
        self._state = SamplingState(partial(getattr, self, "mixture"))  # a lambda could not be pickled
        self._prefetched_steps: _StepBatches | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the store for itself, and starts its own prefetch thread.
        state = vars(self) | {"_mixture": None, "_prefetched_steps": None}
        state.pop("sources", None)
        return state

    @cached_property
    def sources(self) -> list[Source]:
        return prepare_sources(self.settings, self.tokenizer)

    @property
    def mixture(self) -> Mixture:
        """The mixture under the current settings and Trainer. It is created again when they change."""
        sampling_config = self._create_sampling_config()
        if self._mixture is None or self._mixture.sampling_config != sampling_config:
            self.settings.check_micro_batch_capacity(
                max(max(source.train.longest, source.validation.longest) for source in self.sources)
            )
            self._mixture = Mixture(self.sources, sampling_config, self._buckets)
        return self._mixture

    def require_settings(self, **settings: Any) -> None:
        """Overrides data settings, for a task or callback that needs records prepared in a certain way."""
        if any(getattr(self.settings, name) != value for name, value in settings.items()):
            self.settings = replace(self.settings, **settings)
            self._mixture = None
            vars(self).pop("sources", None)

    def set_buckets(self, buckets: Sequence[np.ndarray | None]) -> None:
        """Divides the sources into curriculum buckets. Call it before the first step is drawn."""
        if self._state.initial_weights is not None:
            raise UserError("A curriculum's buckets replace `reweight`; give weights in `sources` instead.")
        self._buckets, self._mixture = buckets, None
        self._state.invalidate_initial_cursor()

    def _create_sampling_config(self) -> SamplingConfig:
        max_steps, max_epochs = self.max_steps, None
        if (trainer := self.trainer) is not None:
            max_steps = trainer.max_steps if trainer.max_steps > 0 else max_steps
            if trainer.max_epochs != -1 and not trainer.fast_dev_run:  # type: ignore[attr-defined]
                max_epochs = trainer.max_epochs
        return self.settings.create_sampling_config(
            packed=self.layout == "packed",
            batches_per_step=self.placement.world_size * self._accumulation,
            max_steps=max_steps,
            max_epochs=max_epochs,
        )

    # The sampling state

    @property
    def cursor(self) -> Cursor:
        """The position after the last finished optimizer step."""
        return self._state.cursor

    def reweight(self, weights: Sequence[float] | np.ndarray) -> None:
        """Sets new weights, one per stratum, from the next step that has not begun."""
        if not self._is_fitting:
            self._state.abort_step()  # an interrupted `fit` may have left one in progress
        self._state.reweight(weights)
        if not self._is_fitting and not self.cursor.step:
            self._state.initial_weights = self.cursor.weights  # a new Trainer resets the cursor

    def commit_step(self) -> None:
        """Moves the cursor past `step`."""
        self._state.commit_step()

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        trainer = self.trainer
        if trainer is not None and trainer.state.fn != "fit" and trainer.state.status == "running":
            # A checkpoint can be evaluated on other data, and evaluation does not move the cursor.
            self._state.check_state_format(state_dict)
            return
        self._state.load_state_dict(state_dict)
        self.step = None
        self._stop_prefetch()

    # The Trainer

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        self._trainer = trainer
        # Before `setup`, Lightning sets max_epochs=1000 on a Trainer without limits, which hides that case.
        if trainer is not None and trainer.state.fn == "fit":
            if self.max_steps and trainer.max_steps < 0:
                lightning_compat.set_max_steps(trainer, self.max_steps)
            has_time_limit = any(isinstance(callback, Timer) for callback in trainer.callbacks)  # type: ignore[attr-defined]
            if trainer.max_epochs is None and trainer.max_steps < 0 and not has_time_limit:
                lightning_compat.set_max_epochs(trainer, self.settings.epochs or 1)

    def setup(self, stage: str | None = None) -> None:
        if (trainer := self.trainer) is None:
            return
        self.placement = replace(self.placement, world_size=trainer.world_size)
        lightning_compat.guard_validate_loop(trainer)
        if stage != "fit":
            return
        self.step = None
        self._state.abort_step()
        sampling_config, callback = self._create_sampling_config(), find_commit_callback(trainer)
        if callback is None or callback.data is not self:
            CommitSteps(self, open_ended=not sampling_config.epochs).attach_to_trainer(trainer)
            self._state.reset_cursor()  # a new Trainer starts at step 0, or from its checkpoint
        if self.settings.epochs:
            lightning_compat.set_max_epochs(trainer, self.settings.epochs)

    def teardown(self, stage: str | None = None) -> None:
        self._stop_prefetch()

    def on_exception(self, exception: BaseException) -> None:
        self._stop_prefetch()

    @property
    def _is_fitting(self) -> bool:
        """Whether a Trainer commits the steps. Its learning-rate finder temporarily removes the callbacks."""
        trainer = self.trainer
        is_running = trainer is not None and trainer.state.fn == "fit" and trainer.state.status == "running"
        return is_running and find_commit_callback(trainer) is not None

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _accumulation(self) -> int:
        return self.trainer.accumulate_grad_batches if self.trainer else 1

    # The loaders

    def train_dataloader(self) -> Loader:
        """Returns the training loader. Its epoch is one pass, or the entire run if the mixture is endless."""
        mixture = self.mixture
        epochs = mixture.sampling_config.epochs
        if self.layout == "packed" and self.trainer is not None and epochs:
            lightning_compat.set_max_epochs(self.trainer, epochs)  # a task's schedule needs a last step
        steps_per_epoch = mixture.planner.steps_per_pass if epochs else mixture.total_steps
        return Loader(
            lambda: self._iterate_train_batches(steps_per_epoch), steps_per_epoch * self._accumulation
        )

    def val_dataloader(self) -> Loader:
        """Returns a loader that yields each validation sequence once over all ranks."""
        splits, world_size = [source.validation for source in self.sources], self.placement.world_size
        if self.layout == "packed":
            steps = list(iterate_steps_in_order(splits, 4 * world_size * self.placement.micro_batch_tokens))
            return Loader(
                lambda: prefetch_items((self.pack_step(step) for step in steps), self.settings.prefetch),
                len(steps),
            )
        sampling_config, batches = self.mixture.sampling_config, []
        for step in iterate_steps_in_order(splits, 1 << 62):  # one step per source
            size = step.groups[sampling_config.batch_unit].sum() * self._accumulation
            # Prefer fewer, larger batches to dummy batches.
            batches_per_rank = max(1, min(-(-int(size) // sampling_config.batch), len(step) // world_size))
            batch_indices = split_into_batches(step.groups["count"], batches_per_rank * world_size)
            batches += [(step, indices) for indices in batch_indices]
        local_batches, padder = batches[self._rank :: world_size], self.create_padder("validation")
        return Loader(lambda: (padder(step, indices) for step, indices in local_batches), len(local_batches))

    def pack_step(self, step: Step) -> PackedStep:
        """Returns this rank's part of `step`, in the packed layout."""
        packed = pack_step(step, partial(step.read_encoded_tokens, self.sources), self.placement, self._rank)
        if self.trainer is not None and (device := self.trainer.strategy.root_device).type == "cuda":
            return packed.pin_memory(device)
        return packed

    def create_padder(self, split: str) -> Padder:
        """Returns the function that collates padded batches of `split`, "train" or "validation"."""
        pad_id = self.tokenizer.pad_token_id
        pad_id = self.tokenizer.eos_token_id if pad_id is None else pad_id
        return Padder(self.sources, split, pad_id, self.settings.pad_to_multiple_of)

    def _iterate_train_batches(self, steps_per_epoch: int) -> Iterator[Any]:
        self._stop_prefetch()
        callers = lightning_compat.find_callers()
        if callers.combined_loader is not None and callers.trainer not in (None, self.trainer):
            raise UserError(
                "A Trainer can neither shard nor resume this loader. Pass the MixtureDataModule itself: "
                "trainer.fit(module, datamodule=data)."
            )
        # A Trainer ends the epoch and commits each step. For a plain loop, this generator does both.
        is_plain_loop = not self._is_fitting
        try:
            for _ in (
                range(steps_per_epoch - self.cursor.step % steps_per_epoch) if is_plain_loop else count()
            ):
                # Prefetched steps follow `self.step`. They are stale if it was never committed, or if the
                # weights changed after it.
                if self.step is None or self.step.cursor is not self.cursor:
                    self._stop_prefetch()
                if self._prefetched_steps is None:
                    self._prefetched_steps = prefetch_items(
                        self._load_steps(self.cursor), self.settings.prefetch
                    )
                self.step, batches = next(self._prefetched_steps)
                self._state.begin_step(self.step)
                if is_plain_loop:
                    self.commit_step()
                for self.sequence_indices, batch in batches:
                    yield batch
        finally:
            if is_plain_loop:
                self._stop_prefetch()

    def _load_steps(self, cursor: Cursor) -> _StepBatches:
        world_size, padder = self.placement.world_size, self.create_padder("train")
        for step in self.mixture.iterate_steps(cursor):
            if self.layout == "packed":
                yield step, [(self.sequence_indices, self.pack_step(step))]
            else:
                batch_indices = split_into_batches(step.groups["count"], world_size * self._accumulation)
                local_indices = batch_indices[self._rank :: world_size]
                yield step, [(indices, padder(step, indices)) for indices in local_indices]

    def _stop_prefetch(self) -> None:
        if self._prefetched_steps is not None:
            self._prefetched_steps.close()
            self._prefetched_steps = None
