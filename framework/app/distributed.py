"""A job's process count and launcher, and the rendezvous at which ranks check that their values are equal.

Importing this module does not import torch.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

from framework.app.settings import Settings
from framework.errors import UserError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Values of `trainer.devices` that mean all available devices.
_ALL_DEVICES = ("auto", -1)

# Preparing a large corpus on a node with a cold cache takes longer than a collective's timeout.
_RENDEZVOUS_TIMEOUT = timedelta(days=7)


def is_started_by_launcher() -> bool:
    """Returns whether this process is a rank that torchrun, srun or Trimtab's launcher started."""
    return "LOCAL_RANK" in os.environ or is_started_by_srun()


def is_started_by_srun() -> bool:
    """Returns whether this process is one of several tasks that srun started."""
    env = os.environ
    if "LOCAL_RANK" in env or "SLURM_PROCID" not in env:
        return False
    # An sbatch script sees its allocation's task count, though it is a single process.
    is_batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    return not is_batch_script and _count_srun_tasks() > 1


def get_devices_per_node(trainer: Settings) -> int:
    """Returns the number of ranks on each node. Call `resolve_topology` first."""
    return len(trainer["devices"]) if isinstance(trainer["devices"], list) else trainer["devices"]


def get_world_size(trainer: Settings) -> int:
    """Returns the number of ranks on all nodes. Call `resolve_topology` first."""
    return get_devices_per_node(trainer) * trainer["num_nodes"]


def resolve_topology(trainer: Settings) -> None:
    """Resolves `devices` and `num_nodes` in place, to the launcher's counts if there is a launcher."""
    if not is_started_by_launcher():
        if trainer["devices"] in _ALL_DEVICES:
            trainer["devices"] = _count_gpus(trainer) or (1 if trainer["strategy"] == "auto" else 2)
        return
    for key, launcher_count in _read_launcher_topology().items():
        if trainer[key] in (1, *_ALL_DEVICES):
            trainer[key] = launcher_count
        elif (get_devices_per_node(trainer) if key == "devices" else trainer[key]) != launcher_count:
            raise UserError(
                f"trainer.{key} is {trainer[key]}, but the launcher's count is {launcher_count}. "
                "Remove the setting, or start the job with the same count."
            )


def _count_srun_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1"))


def _read_launcher_topology() -> dict[str, int]:
    """Returns `devices` and `num_nodes` according to the launcher's environment variables."""
    env = os.environ
    if is_started_by_srun():
        node_count = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
        return {"devices": _count_srun_tasks() // node_count, "num_nodes": node_count}
    rank_count = int(env.get("WORLD_SIZE", 1))
    local_rank_count = int(env.get("LOCAL_WORLD_SIZE", rank_count))
    return {"devices": local_rank_count, "num_nodes": rank_count // local_rank_count}


def _count_gpus(trainer: Settings) -> int:
    if trainer["accelerator"] == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()


def get_rendezvous(trainer: "Trainer") -> "Rendezvous":
    """Returns the rendezvous of `trainer`'s ranks. It works before the process group exists."""
    if trainer.world_size > 1:
        cluster = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
        os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    return _get_cached_rendezvous(trainer.global_rank, trainer.world_size)


@cache
def _get_cached_rendezvous(rank: int, rank_count: int) -> "Rendezvous":
    """Returns the process's one rendezvous.

    The jobs of a sweep under torchrun or srun share its round counter, so none reads an earlier job's values.
    """
    return Rendezvous(rank, rank_count)


class Rendezvous:
    """A key-value store through which ranks exchange values, outside any collective and its timeout."""

    def __init__(self, rank: int, rank_count: int) -> None:
        self.rank, self.rank_count, self.round_count = rank, rank_count, 0
        self.store: Any = None
        if rank_count > 1:
            import torch.distributed as dist

            store, *_ = next(dist.rendezvous("env://", rank, rank_count, timeout=_RENDEZVOUS_TIMEOUT))
            # torchrun's store outlives a restart of its workers.
            self.store = dist.PrefixStore(f"trimtab/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    @contextmanager
    def check_rank_consistency(self) -> Iterator[dict[str, Any]]:
        """Yields a dictionary to fill, then waits for all ranks. Raises `UserError` if their values differ.

        If the block raises on one rank, the other ranks raise `UserError` with its message.
        """
        local_values: dict[str, Any] = {}
        try:
            yield local_values
        except Exception as error:
            self._exchange_values({"error": f"Rank {self.rank}: {error}" if self.rank else str(error)})
            raise
        values_by_rank = self._exchange_values(local_values)
        for remote_values in values_by_rank:
            if "error" in remote_values:
                raise UserError(remote_values["error"])
        for rank, remote_values in enumerate(values_by_rank):
            all_keys = values_by_rank[0].keys() | remote_values.keys()
            if keys := sorted(
                key for key in all_keys if values_by_rank[0].get(key) != remote_values.get(key)
            ):
                raise UserError(
                    f"Rank {rank} and rank 0 disagree on {', '.join(keys[:5])}. Start every rank with the "
                    "same command and the same data, and a run_dir on a file system that they all share."
                )

    def _exchange_values(self, local_values: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns every rank's values, in rank order."""
        if self.store is None:
            return [local_values]
        self.round_count += 1
        keys = [f"{self.round_count}/{rank}" for rank in range(self.rank_count)]
        self.store.set(keys[self.rank], json.dumps(local_values))
        self.store.wait(keys, _RENDEZVOUS_TIMEOUT)
        values_by_rank = [json.loads(value) for value in self.store.multi_get(keys)]
        # Rank 0 hosts the store, so it must not exit with an error before the others have read.
        self.store.set(f"read/{keys[self.rank]}", "")
        if self.rank == 0:
            self.store.wait([f"read/{key}" for key in keys], _RENDEZVOUS_TIMEOUT)
        return values_by_rank
