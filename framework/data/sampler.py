"""MixtureBatchSampler: the adapter of `IndexMixture` and its state for a DataLoader and a Trainer.

1. `len` and `iter` find the Trainer, if any, and take the rank layout from it.
2. Under a Trainer, the sampler registers `CommitSamplerSteps`, which commits and checkpoints its steps.
3. `iter` begins an `_Iteration`, which commits only consumed steps: a DataLoader draws indices ahead.
4. Each step's indices are split into batches, and the sampler yields this rank's.
"""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import ConcatDataset

from framework import lightning_compat
from framework.data.loaders import CommitSteps, find_commit_callback
from framework.data.padded import split_into_batches
from framework.data.sampling.index_mixture import IndexMixture
from framework.data.sampling.plan import Cursor, Planner
from framework.data.sampling.state import IndexSamplingState
from framework.errors import UserError, check_number


class _RankLayout(NamedTuple):
    rank: int
    world_size: int
    accumulation: int


@dataclass
class _Iteration:
    """One iteration over a sampler, and how to tell which of its steps were consumed."""

    state: IndexSamplingState
    is_loaded: bool = False  # by `load_state_dict`, and not iterated since
    steps_in_epoch: int | None = None  # set under a Trainer, which commits the steps itself
    loader_iterator: lightning_compat.LoaderIteratorView | None = None

    def commit_consumed_steps(self) -> None:
        # Without a Trainer a step is one batch, and without a DataLoader it is consumed when drawn.
        if self.steps_in_epoch is None:
            iterator = self.loader_iterator
            self.state.commit_consumed_steps(None if iterator is None else iterator.yielded_count)

    def copy_committed_state(self) -> IndexSamplingState:
        self.commit_consumed_steps()
        return self.state.copy_committed()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Iteration, (self.copy_committed_state(), self.is_loaded)


class MixtureBatchSampler:
    """Yields batches of indices into `ConcatDataset(datasets)`, as a DataLoader's `batch_sampler`.

    `datasets` is a list or a mapping of datasets, or of their sizes. An epoch is one full pass, unless
    `weights`, `temperature` or `steps` is given: then the mixture is endless, and an epoch is `steps`
    optimizer steps of it (by default as many as a pass has). `groups` has, for each dataset, None or an id
    per item; items with equal ids stay in one step. `batch_size` is per device, and the rank layout is by
    default that of the Trainer or of torch.distributed. Iteration continues from the last batch received.
    """

    def __init__(
        self,
        datasets: Sequence[Sized | int] | Mapping[str, Sized | int] | ConcatDataset,
        batch_size: int,
        *,
        weights: Sequence[float | None] | Mapping[str, float] | None = None,
        temperature: float | None = None,
        max_passes: float | None = 4,
        groups: Sequence[Any] | Mapping[str, Any] | None = None,
        steps: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_number("batch_size", batch_size, 1, integer=True)
        if rank is not None or world_size is not None:
            check_number("world_size", world_size, 1, integer=True)
            check_number("rank", rank, 0, (world_size or 1) - 1, integer=True)
        self.batch_size, self.rank, self.world_size = batch_size, rank, world_size
        components: Any = datasets.datasets if isinstance(datasets, ConcatDataset) else datasets
        self.mixture = IndexMixture(
            components,
            weights=weights,
            temperature=temperature,
            max_passes=max_passes,
            groups=groups,
            steps=steps,
            seed=seed,
        )
        self._iteration = _Iteration(IndexSamplingState(self.mixture.fingerprint))
        lightning_compat.disable_sampler_injection(self)

    def __len__(self) -> int:
        trainer = lightning_compat.find_callers().trainer
        layout = self._get_rank_layout(trainer)
        if trainer is not None:
            # Lightning asks for the length just before it looks for a loader's state.
            self._attach_to_trainer(trainer)
        return self._count_batches(self._create_planner(layout), layout)

    def __iter__(self) -> Iterator[list[int]]:
        callers = lightning_compat.find_callers()
        try:
            layout = self._get_rank_layout(callers.trainer)
            planner, iteration = self._create_planner(layout), self._begin_iteration(callers)
            cursor = iteration.state.begin_iteration(planner, self.mixture.compute_prior(planner))
        except UserError:
            if callers.trainer is not None:
                lightning_compat.detach_unstarted_loader(callers.trainer)
            raise
        return self._iterate_batches(planner, cursor, layout, iteration)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch received (under a Trainer, the last finished step)."""
        return self._iteration.copy_committed_state().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loaded_state = IndexSamplingState(self.mixture.fingerprint)
        loaded_state.load_state_dict(state)
        self._iteration = _Iteration(loaded_state, is_loaded=True)

    def _get_rank_layout(self, trainer: Trainer | None) -> _RankLayout:
        explicit = None if self.rank is None or self.world_size is None else (self.rank, self.world_size)
        if trainer is None:
            if explicit is None and dist.is_initialized():
                return _RankLayout(dist.get_rank(), dist.get_world_size(), accumulation=1)
            return _RankLayout(self.rank or 0, self.world_size or 1, accumulation=1)
        sampler_kwargs = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        rank, world_size = sampler_kwargs["rank"], sampler_kwargs["num_replicas"]
        if explicit not in (None, (rank, world_size)):
            raise UserError(
                f"MixtureBatchSampler was given rank {self.rank} of {self.world_size}, but the Trainer "
                f"runs it as rank {rank} of {world_size}. Omit rank and world_size."
            )
        return _RankLayout(rank, world_size, trainer.accumulate_grad_batches)

    def _attach_to_trainer(self, trainer: Trainer) -> "CommitSamplerSteps | None":
        """Returns the callback that commits this sampler's steps, and registers it if necessary.

        Returns None unless `trainer` trains on this sampler and nothing else.
        """
        combined_loader = lightning_compat.get_training_loader(trainer)
        loaders = combined_loader.flattened if combined_loader is not None else []
        if len(loaders) != 1 or getattr(loaders[0], "batch_sampler", None) is not self:
            return None
        callback = find_commit_callback(trainer)
        if not isinstance(callback, CommitSamplerSteps):
            callback = CommitSamplerSteps(self)
            callback.attach_to_trainer(trainer)
            if not self._iteration.is_loaded:  # a new Trainer starts at step 0, or from its checkpoint
                self._iteration = _Iteration(IndexSamplingState(self.mixture.fingerprint))
        elif callback.data is not self:  # `train_dataloader` was called again
            if callback.data.mixture.fingerprint == self.mixture.fingerprint:
                self.load_state_dict(callback.data.state_dict())
            elif callback.progress:  # other data, which starts a new epoch
                callback.progress.epochs, callback.progress.steps_in_epoch = trainer.current_epoch, 0
            callback.data = self
        # Lightning checkpoints a loader that has these two methods.
        loaders[0].state_dict, loaders[0].load_state_dict = (
            callback.get_loader_state,
            callback.load_loader_state,
        )
        return callback

    def _begin_iteration(self, callers: lightning_compat.Callers) -> _Iteration:
        """Returns a new iteration from the committed position, which the sampler's state then follows."""
        trainer, combined_loader, loader_iterator = callers
        callback = None if trainer is None else self._attach_to_trainer(trainer)
        iteration = _Iteration(self._iteration.copy_committed_state(), loader_iterator=loader_iterator)
        if trainer is not None and combined_loader is not None:
            if callback is None or combined_loader is not lightning_compat.get_training_loader(trainer):
                raise UserError(
                    "Under a Trainer, MixtureBatchSampler must be the batch_sampler of the only training "
                    "DataLoader. Mix all datasets in one sampler, and evaluate with an ordinary DataLoader."
                )
            iteration.steps_in_epoch = callback.progress.steps_in_epoch if callback.progress else 0
        elif callback is not None:
            # A hook is reading the training data, which must not move the Trainer's position.
            return _Iteration(iteration.state)
        if loader_iterator and not (loader_iterator.batch_sampler is self and loader_iterator.is_in_order):
            raise UserError(
                "MixtureBatchSampler cannot determine which batches were consumed. Pass it directly as the "
                "DataLoader's batch_sampler, and keep in_order=True."
            )
        self._iteration = iteration
        return iteration

    def _create_planner(self, layout: _RankLayout) -> Planner:
        return self.mixture.create_planner(self.batch_size * layout.world_size * layout.accumulation)

    def _count_batches(self, planner: Planner, layout: _RankLayout) -> int:
        """Returns the number of batches in an epoch, on each rank."""
        batch_count = self.mixture.count_epoch_steps(planner) * layout.accumulation
        if not self.mixture.epoch_mode:
            return batch_count
        # The last step of a pass may need fewer batches than the others.
        return min(batch_count, -(-int(planner.sizes.sum()) // (self.batch_size * layout.world_size)))

    def _iterate_batches(
        self, planner: Planner, cursor: Cursor, layout: _RankLayout, iteration: _Iteration
    ) -> Iterator[list[int]]:
        """Yields this rank's batches from `cursor` to the end of the epoch."""
        steps_in_epoch = iteration.steps_in_epoch
        if steps_in_epoch is None:
            steps_in_epoch = cursor.step % self.mixture.count_epoch_steps(planner)
        total_batches = self._count_batches(planner, layout) - steps_in_epoch * layout.accumulation
        remaining_counts = range(total_batches, 0, -layout.accumulation)
        for remaining_count, draw in zip(remaining_counts, planner.iterate_steps(cursor), strict=False):
            iteration.state.begin_step(draw.cursor)
            iteration.commit_consumed_steps()
            item_indices = self.mixture.expand_draw(draw)
            batch_count = layout.world_size * min(remaining_count, layout.accumulation)
            batches = split_into_batches(draw.groups["count"], batch_count)
            for batch_index in range(layout.rank, batch_count, layout.world_size):
                # An empty batch repeats an item: a DataLoader cannot collate it, and a rank that
                # skipped it would deadlock the others.
                indices = (
                    batches[batch_index] if len(batches[batch_index]) else [batch_index % len(item_indices)]
                )
                yield item_indices[indices].tolist()


class CommitSamplerSteps(CommitSteps):
    """CommitSteps for a MixtureBatchSampler.

    It is registered after a checkpoint's callbacks are restored, so its state is saved with the loader's.
    """

    def commit_step(self) -> None:
        self.data._iteration.state.commit_step()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def get_loader_state(self) -> dict[str, Any]:
        return {"sampler": self.data.state_dict(), "progress": super().state_dict()}

    def load_loader_state(self, state: dict[str, Any]) -> None:
        if "sampler" in state:
            self.data.load_state_dict(state["sampler"])
            self.load_state_dict(state["progress"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for state in lightning_compat.pop_unloaded_loader_states(trainer):
            self.load_loader_state(state)
        super().on_train_start(trainer, pl_module)
        if self.data._iteration.is_loaded:  # the loader's workers started from the previous position
            lightning_compat.restart_training_iterator(trainer)
