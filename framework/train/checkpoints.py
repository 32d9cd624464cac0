"""One checkpoint layout for every strategy, written atomically and read with `weights_only=True`.

A single process and DDP write Lightning's usual file. Under FSDP the checkpoint is a directory with one
such file per rank, each holding that rank's rows of every sharded tensor. Loading memory-maps the files and
copies the rows it needs, so any number of ranks reads either kind and none holds the full model.

    read_checkpoint                     reads either kind, with a `StoredTensor` for each tensor
    AtomicCheckpointIO, FSDP2Strategy   write and load the file and the directory
    Checkpoints                         saves between steps: on a schedule, at the end, and on a stop signal
"""

import signal
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_utilities import apply_to_collection
from torch.distributed.tensor import DTensor

from framework.data.loaders import get_mixture_data
from framework.errors import UserError, check_number
from framework.files import (
    commit_partial_path,
    get_partial_path,
    remove_atomically,
    sync_to_disk,
    write_atomically,
)
from framework.lightning_compat import disable_signal_handlers, run_validation_loop
from framework.signals import handle_closed_output, handle_stop_signals

_SHARD_KEY = "rows_of_a_sharded_tensor"

# One Ctrl-C can arrive twice: from the terminal, and forwarded by a launcher.
_DUPLICATE_SIGINT_SECONDS = 1


@dataclass
class StoredTensor:
    """A tensor on disk, as memory-mapped shards in order along dimension 0."""

    shards: list[torch.Tensor]

    def load_full_tensor(self) -> torch.Tensor:
        return torch.cat(self.shards) if len(self.shards) > 1 else self.shards[0].clone()

    def load_like(self, target: torch.Tensor) -> torch.Tensor:
        """Returns this rank's shard if `target` is sharded, and otherwise the full tensor."""
        if not isinstance(target, DTensor) or not self.shards[0].ndim:
            return self.load_full_tensor()
        mesh, rows = target.device_mesh, []
        shard_size = -(-len(target) // mesh.size())
        start = mesh.get_local_rank() * shard_size
        for shard in self.shards:
            rows.append(shard[max(start, 0) : max(start + shard_size, 0)])
            start -= len(shard)
        local = torch.cat(rows).to(target.device)
        return DTensor.from_local(local, mesh, target.placements, shape=target.shape, stride=target.stride())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Returns the checkpoint at `path`, with a `StoredTensor` instead of each tensor."""
    files = sorted(path.glob("rank-*.pt")) if path.is_dir() else [path]
    try:
        return _merge_rank_trees([torch.load(file, "cpu", weights_only=True, mmap=True) for file in files])
    except (RuntimeError, OSError, IndexError, UnpicklingError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"Cannot read {path}: {cause}\nMove or delete it to use the previous checkpoint."
        ) from error


def _merge_rank_trees(rank_trees: list[Any]) -> Any:
    """Returns one tree from the trees that the ranks wrote."""
    first = rank_trees[0]
    if isinstance(first, dict):
        if _SHARD_KEY in first:
            return StoredTensor([tree[_SHARD_KEY] for tree in rank_trees])
        # Only rank 0 writes what is not sharded.
        return {key: _merge_rank_trees([tree[key] for tree in rank_trees if key in tree]) for key in first}
    if isinstance(first, list):
        return [_merge_rank_trees(list(items)) for items in zip(*rank_trees, strict=True)]
    return StoredTensor([first]) if torch.is_tensor(first) else first


def load_full_tensors(tree: Any) -> Any:
    """Returns `tree` with each `StoredTensor` loaded into memory."""
    return apply_to_collection(tree, StoredTensor, StoredTensor.load_full_tensor)


def _write_file(checkpoint: Any, path: Path) -> None:
    # Write through a Python file object, so that a full disk is reported as such.
    with path.open("wb") as file:
        torch.save(checkpoint, file)
    sync_to_disk(path)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a single-file checkpoint atomically, and reads either kind."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with write_atomically(Path(path)) as partial_path:
            _write_file(checkpoint, partial_path)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return load_full_tensors(read_checkpoint(Path(path)))


class FSDP2Strategy(ModelParallelStrategy):
    """Data-parallel sharding without tensor parallelism. Each rank writes its own checkpoint file."""

    @property
    def lightning_restore_optimizer(self) -> bool:
        """True. The base class returns False, which would silently reset the optimizer on resume."""
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return self.model.state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        path, partial_path = Path(filepath), get_partial_path(Path(filepath))
        if not self.is_global_zero:
            checkpoint = {
                key: checkpoint[key] for key in ("state_dict", "optimizer_states") if key in checkpoint
            }
        partial_path.mkdir(parents=True, exist_ok=True)
        local_checkpoint = apply_to_collection(
            checkpoint, DTensor, lambda tensor: {_SHARD_KEY: tensor.to_local().cpu().clone()}
        )
        _write_file(local_checkpoint, partial_path / f"rank-{self.global_rank:05d}.pt")
        self.barrier()
        if self.is_global_zero:
            commit_partial_path(partial_path, path)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = read_checkpoint(Path(checkpoint_path))
        sharded_keys = ("state_dict", "optimizer_states")
        return {
            key: value if key in sharded_keys else load_full_tensors(value)
            for key, value in checkpoint.items()
        }

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        current = self.model.state_dict()
        state = {key: stored.load_like(current[key]) for key, stored in checkpoint["state_dict"].items()}
        self.model.load_state_dict(state, strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            state = {
                index: apply_to_collection(entry, StoredTensor, StoredTensor.load_like, parameters[index])
                for index, entry in saved["state"].items()
            }
            optimizer.load_state_dict(
                {"state": state, "param_groups": load_full_tensors(saved["param_groups"])}
            )


class Checkpoints(Checkpoint):
    """Saves checkpoints in `dirpath` and keeps the newest `keep`.

    When any rank receives a stop signal, all ranks save and exit with status 128 + the signal number.
    A closed output pipe counts as SIGPIPE.
    """

    def __init__(
        self,
        dirpath: str | Path,
        every_n_train_steps: int | None = 1000,
        every_minutes: float | None = 30,
        keep: int = 3,
    ) -> None:
        check_number("callbacks.checkpoint.every_n_train_steps", every_n_train_steps or 0, integer=True)
        check_number("callbacks.checkpoint.every_minutes", every_minutes or 0)
        check_number("callbacks.checkpoint.keep", keep, 1, integer=True)
        self.directory, self.keep = Path(dirpath), keep
        self.every_n_train_steps, self.every_minutes = every_n_train_steps, every_minutes
        self._signal_number, self._signalled_at = 0, 0.0
        self._handlers = ExitStack()

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        # A gloo group, so that exchanging the flags never waits for a GPU.
        self._process_group: Any = dist.new_group(backend="gloo") if trainer.world_size > 1 else None
        disable_signal_handlers(trainer)
        self._previous_handlers = self._handlers.enter_context(handle_stop_signals(self._record_signal))
        self._handlers.enter_context(handle_closed_output(self._record_signal))

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        # A checkpoint is saved before its step's validation, which Lightning skips when it resumes.
        if trainer.global_step and _is_validation_due(trainer):
            run_validation_loop(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, data = trainer.global_step, get_mixture_data(trainer)
        assert data is not None
        scheduled = self.every_n_train_steps and step % self.every_n_train_steps == 0
        overdue = self.every_minutes and time.monotonic() - self._saved_at > 60 * self.every_minutes
        self._save_if_requested(trainer, due=bool(scheduled or overdue or step == data.mixture.total_steps))

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        """Saves the last step if early stopping or a signal came after its `on_train_batch_end`."""
        self._save_if_requested(trainer, due=True)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._handlers.close()

    on_exception = teardown

    def _record_signal(self, number: int, _: Any) -> None:
        if not self._signal_number:
            self._signal_number, self._signalled_at = number, time.monotonic()
        elif (
            number == self._signal_number == signal.SIGINT
            and time.monotonic() > self._signalled_at + _DUPLICATE_SIGINT_SECONDS
        ):
            raise KeyboardInterrupt

    def _save_if_requested(self, trainer: Trainer, due: bool) -> None:
        """Saves and stops on all ranks if any rank has a checkpoint due, `should_stop` or a stop signal."""
        flags = [self._signal_number, due, trainer.should_stop]
        if self._process_group is not None:
            reduced = torch.tensor(flags)
            dist.all_reduce(reduced, dist.ReduceOp.MAX, self._process_group)
            flags = reduced.tolist()
        number, trainer.should_stop = flags[0], bool(flags[2])
        if any(flags) and trainer.global_step != self._saved_step:
            self._save_checkpoint(trainer)
        if number:
            name, step = signal.Signals(number).name, trainer.global_step
            trainer.lightning_module.print(
                f"Stopped by {name}; step {step} is saved. The same command resumes."
            )
            previous_handler = self._previous_handlers.get(number)
            if callable(previous_handler) and previous_handler is not signal.default_int_handler:
                previous_handler(number, None)  # submitit's handler requeues the job
            sys.exit(128 + number)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.directory / f"step-{trainer.global_step:08d}.ckpt", weights_only=False)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.is_global_zero:
            for path in sorted(self.directory.glob("step-*.ckpt"))[: -self.keep]:
                remove_atomically(path)


def _is_validation_due(trainer: Trainer) -> bool:
    step, interval = trainer.global_step, trainer.val_check_batch
    if trainer.check_val_every_n_epoch:
        step = (step - 1) % int(trainer.num_training_batches) + 1
    return trainer.enable_validation and isinstance(interval, int) and step % interval == 0
