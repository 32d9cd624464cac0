"""FSDP in bf16-mixed on a fake process group: its collectives, and the checks before step 1."""

import math
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework import CausalLM, MixtureDataModule, ValueModel
from framework.errors import UserError
from tests.fake_gpu.fake_world import join_fake_world
from tests.fake_gpu.process import start_subprocess
from tests.support import create_small_config, create_trainer, write_jsonl

WORLD_SIZE, LAYER_COUNT, SEQUENCE_LENGTH = 256, 3, 24
CONFIG = create_small_config(num_hidden_layers=LAYER_COUNT)
COLLECTIVE_NAMES = {"allgather": "all_gather", "reducescatter": "reduce_scatter", "allreduce": "all_reduce"}


class CollectiveRecorder(TorchDispatchMode):
    """Records (name, bytes of the unsharded buffer) for each collective."""

    def __init__(self):
        super().__init__()
        self.collectives = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor dispatches again, with local tensors and collectives
        result = op(*args, **(kwargs or {}))
        op_name = op.name().replace("_", "")
        if "c10d" in op.namespace and "wait" not in op_name and "wrap" not in op_name:
            name = next((name for key, name in COLLECTIVE_NAMES.items() if key in op_name), op.name())
            tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
            buffer = max(tensors, key=lambda tensor: tensor.nbytes)
            self.collectives.append((name, buffer.nbytes))
            if name == "all_gather":  # the checks before step 1 need the same valid weights in every pass
                buffer.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
        return result


class StepRecorder(Callback):
    def __init__(self, collectives):
        self.collectives = collectives

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        self.first_index = len(self.collectives)
        self.token_counts = [len(micro_batch.input_ids) for micro_batch in batch.micro_batches]

    def on_train_batch_end(self, *_):
        self.step_collectives = self.collectives[self.first_index :]


def create_data(directory, sequence_count):
    """Each sequence fills one micro-batch."""
    records = [
        {"prompt": f"{index:011}", "completion": "x" * 12, "reward": index % 2} for index in range(600)
    ]
    return MixtureDataModule(
        write_jsonl(directory / "records.jsonl", records),
        max_length=SEQUENCE_LENGTH + 1,
        micro_batch_tokens=SEQUENCE_LENGTH + 1,
        global_batch_size=sequence_count,
        validation=0,
    )


def fit_rank(directory, task_class, rank, sequence_count):
    task = task_class(CONFIG)
    with join_fake_world(rank, WORLD_SIZE) as arguments, CollectiveRecorder() as mode:
        recorder = StepRecorder(mode.collectives)
        trainer = create_trainer(
            directory, max_steps=1, gradient_clip_val=1.0, callbacks=[recorder], **arguments
        )
        trainer.fit(task, datamodule=create_data(directory, sequence_count))
    return SimpleNamespace(
        collectives=mode.collectives,
        step_collectives=recorder.step_collectives,
        sequence_count=sum(count > 2 for count in recorder.token_counts),  # a dummy batch has 2 tokens
        parameter_shapes={name: tuple(parameter.shape) for name, parameter in task.named_parameters()},
    )


def count_padded_elements(shapes):
    """FSDP pads dimension 0 of each parameter to a multiple of the world size."""
    return sum(math.ceil(shape[0] / WORLD_SIZE) * WORLD_SIZE * math.prod(shape[1:]) for shape in shapes)


def list_forward_argument_counts(directory, task_class):
    """Returns the number of arguments of each call of `forward` or of a registered forward method."""
    argument_counts, pre_forward = [], FSDPState._pre_forward

    def record_arguments(state, module, args, kwargs):
        argument_counts.append(len(args) + len(kwargs))
        return pre_forward(state, module, args, kwargs)

    with patch.object(FSDPState, "_pre_forward", record_arguments), join_fake_world(0, 1) as arguments:
        trainer = create_trainer(directory, max_steps=1, **arguments)
        trainer.fit(task_class(CONFIG), datamodule=create_data(directory, 1))
    return argument_counts


def fit_with_packing_error(directory, task_class, relative_error):
    """Scales the hidden states of packed rows, which are the only calls with `position_ids`."""

    def scale_packed_output(module, args, kwargs, output):
        if kwargs.get("position_ids") is not None:
            output.last_hidden_state = output.last_hidden_state * (1 + relative_error)

    task = task_class(CONFIG)
    task.model.base_model.register_forward_hook(scale_packed_output, with_kwargs=True)
    with join_fake_world(0, 1) as arguments:
        trainer = create_trainer(directory, max_steps=1, **arguments)
        trainer.fit(task, datamodule=create_data(directory, 1))
    return trainer.global_step


@pytest.fixture(scope="module")
def call_in_subprocess():
    with start_subprocess() as call:
        yield call


@pytest.mark.parametrize("task_class", [CausalLM, ValueModel])
def test_step_collectives_match_formula(call_in_subprocess, tmp_path, task_class):
    micro_batch_count = 2
    sequence_count = micro_batch_count * WORLD_SIZE
    run = call_in_subprocess(fit_rank, tmp_path, task_class, 0, sequence_count)
    shapes = run.parameter_shapes
    layer_size = count_padded_elements(shape for name, shape in shapes.items() if ".layers.0." in name)
    root_size = count_padded_elements(shape for name, shape in shapes.items() if ".layers." not in name)
    # Weights are gathered in bf16, and gradients reduced in fp32. Only the root stays gathered for backward.
    assert Counter(run.step_collectives) == {
        ("all_gather", 2 * layer_size): micro_batch_count * LAYER_COUNT * 2,
        ("all_gather", 2 * root_size): micro_batch_count,
        ("reduce_scatter", 4 * layer_size): micro_batch_count * LAYER_COUNT,
        ("reduce_scatter", 4 * root_size): micro_batch_count,
        ("all_reduce", 4 * (sequence_count + 1)): 1,  # the loss of each sequence and of the dummy batches
        ("all_reduce", 4 * len(shapes)): 1,  # the gradient norm of each parameter
    }


@pytest.mark.parametrize("task_class", [CausalLM, ValueModel])
@pytest.mark.parametrize(
    ("sequence_count", "expected_counts"),
    [(100, [1, 0]), (WORLD_SIZE + 100, [2, 1])],
    ids=["rank-without-data", "rank-with-fewer-micro-batches"],
)
def test_ranks_issue_same_collectives(
    call_in_subprocess, tmp_path, task_class, sequence_count, expected_counts
):
    first, last = (
        call_in_subprocess(fit_rank, tmp_path, task_class, rank, sequence_count)
        for rank in (0, WORLD_SIZE - 1)
    )
    assert [first.sequence_count, last.sequence_count] == expected_counts
    assert first.step_collectives
    assert first.collectives == last.collectives


@pytest.mark.parametrize("task_class", [CausalLM, ValueModel])
def test_every_forward_method_receives_an_argument(call_in_subprocess, tmp_path, task_class):
    """FSDP in torch 2.11 raises on a call with no argument."""
    assert min(call_in_subprocess(list_forward_argument_counts, tmp_path, task_class)) > 0


@pytest.mark.parametrize("task_class", [CausalLM, ValueModel])
def test_model_check_raises_for_two_percent_error(call_in_subprocess, tmp_path, task_class):
    assert call_in_subprocess(fit_with_packing_error, tmp_path, task_class, 0.0) == 1
    with pytest.raises(UserError, match="outputs differ"):
        call_in_subprocess(fit_with_packing_error, tmp_path, task_class, 0.02)
