"""One rank of an FSDP run of any size, on the CPU. The `fake` process group transfers nothing."""

from contextlib import contextmanager

import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.testing._internal.distributed.fake_pg import FakeStore

from framework.train.checkpoints import FSDP2Strategy


class _FakeEnvironment(LightningEnvironment):
    creates_processes_externally = True

    def node_rank(self):
        return dist.get_rank()


class _FakeStrategy(FSDP2Strategy):
    def broadcast(self, obj, src=0):
        """The fake group delivers no object to unpickle."""
        return obj


@contextmanager
def join_fake_world(rank, world_size):
    """Yields the Trainer arguments for FSDP in bf16-mixed, with one rank per node."""
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield {
            "strategy": _FakeStrategy(data_parallel_size=world_size, tensor_parallel_size=1),
            "plugins": [_FakeEnvironment()],
            "precision": "bf16-mixed",
            "devices": 1,
            "num_nodes": world_size,
        }
    finally:
        dist.destroy_process_group()
