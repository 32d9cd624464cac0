"""Scores roll-outs that are in memory, with each prompt computed once. Needs no token cache or Trainer."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np
import torch

from framework.data.packed import pack_groups
from framework.data.sampling.placement import Placement
from framework.data.settings import DEFAULT_MICRO_BATCH_TOKENS
from framework.data.store.rollouts import RolloutEncoder
from framework.data.store.tokenizer import load_tokenizer
from framework.hardware import is_bf16_fast
from framework.model.check import get_context_length
from framework.model.segments import copy_to_device
from framework.model.value_head import reduce_token_values
from framework.train.tasks import ValueModel


class Scorer:
    """An exported value model with its tokenizer. It encodes roll-outs exactly as training did.

    Like training, it computes in bf16 where that is fast, unless `fp32` is set.
    """

    def __init__(
        self, export: str | PathLike, device: str | torch.device = "cpu", fp32: bool = False
    ) -> None:
        self.model, self.fp32 = ValueModel.from_export(export).to(device), fp32
        max_length = get_context_length(self.model.model.config) or 2**31 - 1
        self._encoder = RolloutEncoder(load_tokenizer(export), max_length)

    def __call__(self, prompt: Any, completions: Sequence[Any]) -> list[float]:
        """Returns each completion's value. Both are text, messages or token ids, as in a file."""
        if not (sequences := self._encoder(prompt, completions)):
            return []
        (values,) = score_groups(self.model, [sequences], DEFAULT_MICRO_BATCH_TOKENS, self.fp32)
        return values.tolist()


@torch.inference_mode()
def score_groups(
    task: ValueModel, groups: Sequence[list[np.ndarray]], micro_batch_tokens: int, fp32: bool
) -> list[np.ndarray]:
    """Returns the values of each group of encoded roll-outs. A micro-batch grows to fit the longest one."""
    lengths = [len(sequence) for group in groups for sequence in group]
    values = torch.zeros(len(lengths), device=task.device)
    with torch.autocast(task.device.type, torch.bfloat16, not fp32 and is_bf16_fast(task.device.type)):
        for batch in pack_groups(groups, Placement(max(micro_batch_tokens, *lengths))):
            indices, counts = (copy_to_device(array, task.device) for array in batch.count_targets())
            token_values = task.head.compute_values(task(batch.to(task.device)))
            values[indices] = reduce_token_values(token_values, counts, task.roll_out_value)
    return np.split(values.cpu().numpy(), np.cumsum([len(group) for group in groups])[:-1])
