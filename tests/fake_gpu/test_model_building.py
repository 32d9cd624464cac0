"""Lightning calls `configure_model` with the GPU as the default device."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import SingleDeviceStrategy
from transformers import AutoModelForCausalLM

from framework import CausalLM, MixtureDataModule, ValueModel
from tests.support import create_small_config, create_trainer, make_rollout_records, write_jsonl


class CudaInitStrategy(SingleDeviceStrategy):
    """Trains on the CPU, but builds in the init context of cuda:0. Without a GPU, allocating there raises."""

    def tensor_init_context(self, empty_init=None):
        self.used_cuda_context = True
        return SingleDeviceStrategy(torch.device("cuda", 0)).tensor_init_context(empty_init)


class InitialTensors(Callback):
    def on_train_start(self, trainer, task):
        tensors = [*task.named_parameters(), *task.named_buffers()]
        self.tensors = {name: tensor.detach().clone() for name, tensor in tensors}


def build_tensors(directory, task, strategy):
    path = write_jsonl(directory / "rollouts.jsonl", make_rollout_records(10))
    data = MixtureDataModule(path, max_length=70, batch_tokens=100, validation=0)
    callback = InitialTensors()
    create_trainer(directory, strategy=strategy, max_steps=1, callbacks=[callback]).fit(task, datamodule=data)
    return callback.tensors


@pytest.mark.parametrize("task_class", [CausalLM, ValueModel])
@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("source", ["config", "pretrained"])
def test_cuda_init_context_gives_same_weights_as_cpu(tmp_path, task_class, lora, source):
    model = create_small_config()
    if source == "pretrained":
        AutoModelForCausalLM.from_config(model).save_pretrained(tmp_path / "model")
        model = str(tmp_path / "model")
    strategy = CudaInitStrategy()
    actual = build_tensors(tmp_path, task_class(model, lora=lora), strategy)
    expected = build_tensors(tmp_path, task_class(model, lora=lora), SingleDeviceStrategy())
    assert strategy.used_cuda_context
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
