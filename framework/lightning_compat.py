"""Every use of the internals of Lightning and of torch's DataLoader, each with its reason.

Internals are private names, the Trainer's loop objects, and the layout of their state in a checkpoint.
tests/test_lightning_compat.py pins the behaviour that each function relies on, and fails if another source
file uses one. Run it first after upgrading either library.

The sections are: the Trainer; the fit loop's counters; StopIteration; training loaders; the call stack.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.tuner.lr_finder import _LRCallback
from lightning.pytorch.utilities.combined_loader import CombinedLoader
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

# The Trainer


def should_update_logs(trainer: Trainer) -> bool:
    """Returns whether the loggers record this step. Lightning has no public form of this schedule."""
    return trainer._logger_connector.should_update_logs


def disable_signal_handlers(trainer: Trainer) -> None:
    """Keeps Lightning's SIGTERM handler out: it broadcasts, which breaks a collective that is in progress."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def run_validation_loop(trainer: Trainer) -> None:
    """Validates inside `fit`. `Trainer.validate` would tear the training state down."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def set_max_steps(trainer: Trainer, max_steps: int) -> None:
    """Sets `trainer.max_steps`, which is a read-only property."""
    trainer.fit_loop.epoch_loop.max_steps = max_steps


def set_max_epochs(trainer: Trainer, max_epochs: int) -> None:
    """Sets `trainer.max_epochs`, which is a read-only property."""
    trainer.fit_loop.max_epochs = max_epochs


def is_lr_finder_callback(callback: Callback) -> bool:
    """Returns whether this is the learning-rate finder's callback, whose class is private.

    It must stay first, because the finder reads its results from `trainer.callbacks[0]`.
    """
    return isinstance(callback, _LRCallback)


# The fit loop's counters


class LoopCounters(NamedTuple):
    """A position of the fit loop between two batches."""

    completed_epochs: int
    total_batches: int
    batches_in_epoch: int  # 0 between epochs


def count_fetched_batches(trainer: Trainer) -> int:
    """Returns the number of training batches fetched over all epochs. The Trainer counts only steps."""
    return trainer.fit_loop.total_batch_idx + 1


def get_logger_step(trainer: Trainer) -> int:
    """Returns the step that loggers record. Unlike `global_step`, it does not count each optimizer."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def set_logger_step(trainer: Trainer, step: int) -> None:
    """Sets the step that loggers record. Lightning overcounts it on resuming where a validation was due."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def write_loop_counters(checkpoint: dict[str, Any], counters: LoopCounters) -> None:
    """Makes `checkpoint` resume at `counters`.

    Lightning saves its counters as they are in the hook that saves, and from some hooks it then skips or
    repeats a batch or an epoch. It has no interface for choosing the position.
    """
    _write_counters(checkpoint["loops"]["fit_loop"], counters)


def rewind_fit_loop(trainer: Trainer, counters: LoopCounters) -> None:
    """Moves the fit loop to `counters`, in `on_train_start`.

    This is `write_loop_counters` for a position that is not read from a checkpoint as saved: in a second
    `fit`, or under another `accumulate_grad_batches`.
    """
    loop = trainer.fit_loop
    loop_state = loop.state_dict()
    loop_state["state_dict"].pop("combined_loader", None)  # or the loaders' state would be loaded again
    _write_counters(loop_state, counters)
    loop.load_state_dict(loop_state)
    loop.reset()


def _write_counters(loop_state: dict[str, Any], counters: LoopCounters) -> None:
    def create_tracker(started: int, completed: int) -> dict[str, int]:
        return {"ready": started, "started": started, "processed": completed, "completed": completed}

    completed_epochs, total_batches, batches_in_epoch = counters
    epochs = create_tracker(completed_epochs + (batches_in_epoch > 0), completed_epochs)
    loop_state["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    loop_state["epoch_loop.batch_progress"] = {
        "total": create_tracker(total_batches, total_batches),
        "current": create_tracker(batches_in_epoch, batches_in_epoch),
        "is_last_batch": False,
    }
    loop_state.pop("epoch_loop.val_loop.batch_progress", None)


# StopIteration: Lightning's loops treat one from any hook or step as the end of the data, and call no hook.


def guard_fit_loop(trainer: Trainer) -> None:
    """Turns a StopIteration from a training or validation step of `fit` into a RuntimeError."""
    _guard_method(trainer.fit_loop.epoch_loop, "advance")
    _guard_method(trainer.fit_loop.epoch_loop.val_loop, "_evaluation_step")


def guard_validate_loop(trainer: Trainer) -> None:
    """Turns a StopIteration from a step of `Trainer.validate` into a RuntimeError."""
    _guard_method(trainer.validate_loop, "_evaluation_step")


def _guard_method(loop: Any, method_name: str) -> None:
    # A partial of the class's function can be pickled for ddp_spawn, and guarding twice does not nest.
    setattr(loop, method_name, partial(_call_guarded, getattr(type(loop), method_name), loop))


def _call_guarded(method: Callable[..., None], *args: Any) -> None:
    try:
        method(*args)
    except StopIteration as error:
        method_traceback = error.__traceback__ and error.__traceback__.tb_next
        if method_traceback and method_traceback.tb_next is None:
            raise  # raised by `method` itself, when `on_train_batch_start` returns -1
        raise RuntimeError("StopIteration was raised inside a step.") from error


# Training loaders


def get_training_loader(trainer: Trainer) -> CombinedLoader | None:
    """Returns the wrapper through which `fit` fetches, or None before it exists.

    `trainer.train_dataloader` gives only its contents, which a validation loop can wrap too.
    """
    return trainer.fit_loop._combined_loader


def pop_unloaded_loader_states(trainer: Trainer) -> list[dict[str, Any]]:
    """Removes and returns the checkpoint's loader states that Lightning has not loaded.

    It does not load them at the end of an epoch, or after `estimated_stepping_batches` has set up the data.
    """
    loop = trainer.fit_loop
    states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    return states


def restart_training_iterator(trainer: Trainer) -> None:
    """Calls `iter` on the training loader again. Lightning calls it before `on_train_start`."""
    if (fetcher := trainer.fit_loop._data_fetcher) is not None:
        iter(fetcher)


def detach_unstarted_loader(trainer: Trainer) -> None:
    """Lets an error from the first `iter` on the training loader reach the user.

    Lightning's teardown asks for that loader's length, and the resulting RuntimeError would replace it.
    """
    fetcher = trainer.fit_loop._data_fetcher
    loader = None if fetcher is None else fetcher._combined_loader
    if fetcher is not None and loader is not None and loader._iterator is None:
        fetcher._combined_loader = None


def disable_sampler_injection(batch_sampler: object) -> None:
    """Makes Lightning keep a batch sampler that shards by itself, with no `use_distributed_sampler=False`.

    Under DDP, Lightning constructs a batch sampler again from these saved arguments, around a
    DistributedSampler. The constructor given here returns the original.
    """
    saved = {
        "args": (),
        "arg_names": (),
        "default_kwargs": {},
        "kwargs": {"sampler": None, "explicit_cls": partial(_return_original, batch_sampler)},
    }
    vars(batch_sampler).update({f"__pl_saved_{name}": value for name, value in saved.items()})


def _return_original[T](original: T, **_: Any) -> T:
    return original


# The call stack


class LoaderIteratorView:
    """Reads the state of a DataLoader's iterator, which has no public attributes."""

    def __init__(self, iterator: object) -> None:
        # Only the attributes: a reference to the iterator would keep its worker processes alive.
        self._attributes = vars(iterator)

    @property
    def batch_sampler(self) -> object:
        return self._attributes["_index_sampler"]

    @property
    def is_in_order(self) -> bool:
        return self._attributes.get("_in_order", True)

    @property
    def yielded_count(self) -> int:
        """The number of batches that the iterator has returned, however many its workers have fetched."""
        return self._attributes["_num_yielded"]


class Callers(NamedTuple):
    """The innermost object of each type that has a method on the call stack."""

    trainer: Trainer | None
    combined_loader: CombinedLoader | None  # set if a loop of the Trainer is fetching, rather than a hook
    loader_iterator: LoaderIteratorView | None


def find_callers() -> Callers:
    """Returns the Trainer and the loaders that are calling, from the call stack.

    It is for objects that are given to a Trainer or a DataLoader and get no reference back:

    - A batch sampler gets only `len` and `iter`. It needs the Trainer's ranks, accumulation and checkpoint,
      and the number of batches that the DataLoader has yielded.
    - A DataModule's loader must raise if it is passed to a Trainer without the DataModule.

    Lightning's only hook on a loader is `sampler.set_epoch(epoch)`. That comes after the first `iter`,
    does not name the Trainer, and is called by plain loops too.
    """
    trainer = combined_loader = loader_iterator = None
    frame = inspect.currentframe()
    while frame is not None:
        instance = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if trainer is None and isinstance(instance, Trainer):
            trainer = instance
        elif combined_loader is None and isinstance(instance, CombinedLoader):
            combined_loader = instance
        elif loader_iterator is None and isinstance(
            instance, _SingleProcessDataLoaderIter | _MultiProcessingDataLoaderIter
        ):
            loader_iterator = LoaderIteratorView(instance)
        frame = frame.f_back
    return Callers(trainer, combined_loader, loader_iterator)
