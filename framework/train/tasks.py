"""TrainingModule with each built-in objective, and the files of an exported value model."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file

from framework.errors import UserError, check_format
from framework.model.loading import ModelSource
from framework.model.value_head import HEAD_CONFIG_FILE, OutcomeConfig
from framework.objectives.causal_lm import NextTokenLoss
from framework.objectives.value import ValueLoss
from framework.train.module import TrainingModule

_HEAD_FORMAT = 1


class CausalLM(TrainingModule):
    """A language model, trained to predict the next token. See TrainingModule for `settings`."""

    requires_rewards = NextTokenLoss.requires_rewards

    def __init__(self, model: ModelSource, *, average: str = "tokens", **settings: Any) -> None:
        super().__init__(model, NextTokenLoss(average), **settings)


class ValueModel(TrainingModule):
    """A backbone with a per-token value head. See ValueLoss and TrainingModule for the arguments."""

    requires_rewards = ValueLoss.requires_rewards
    objective: ValueLoss

    def __init__(
        self,
        model: ModelSource,
        *,
        average: str = "sequences",
        loss: str = "auto",
        classes: int | None = None,
        positive_class: int = 1,
        windows: Sequence[int] = (1, 17, 65, 257),
        **settings: Any,
    ) -> None:
        super().__init__(model, ValueLoss(average, loss, classes, positive_class, windows), **settings)

    @classmethod
    def from_export(cls, folder: str | PathLike) -> Self:
        """Returns the value model that was exported to the directory `folder`, in evaluation mode."""
        if not (path := Path(folder, HEAD_CONFIG_FILE)).exists():
            raise UserError(f"{folder} is not an exported value model: it has no {path.name}.")
        if Path(folder, "adapter_config.json").exists():
            raise UserError(f"{folder} holds adapters alone. Export the run without --adapters.")
        config = json.loads(path.read_text())
        check_format(str(path), config["format"], _HEAD_FORMAT)
        task = cls(str(folder), roll_out_value=config["roll_out_value"])
        task.add_head(OutcomeConfig(**config["outcome"]))
        task.head.load_state_dict(load_file(path.with_suffix(".safetensors")))
        task.configure_model()
        return task.eval()

    def save_head(self, output_directory: Path) -> None:
        path, outcome = output_directory / HEAD_CONFIG_FILE, asdict(self.head.outcome)
        config = {"format": _HEAD_FORMAT, "outcome": outcome, "roll_out_value": self.roll_out_value}
        path.write_text(json.dumps(config, indent=2))
        save_file(self.head.state_dict(), path.with_suffix(".safetensors"))

    def values(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> torch.Tensor:
        """Returns [batch, length]: the value at each token of an ordinary padded batch."""
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        return self.head.compute_values(self.head(output.last_hidden_state))

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.objective.loss == "auto":
            self.print(f"The rewards call for task.loss={self.head.outcome.loss}")
