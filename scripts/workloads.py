"""Random-weight models of real shapes, and generated records with the lengths of real data."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging

_SHAPE_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
)
MODEL_SHAPES = {
    "Toy Llama": ("llama", 49152, 32, 64, 2, 2, 1, 16),
    "Llama 124M": ("llama", 49152, 768, 2048, 12, 12, 12, 64),
    "Qwen3 0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "Llama 1B": ("llama", 128256, 2048, 8192, 16, 32, 8, 64),
}
ROLLOUTS_PER_PROMPT = 20


def write_model(name: str, output_directory: Path, device: str) -> None:
    """Saves a model of shape `name` in bf16, as pretrained models are published."""
    shape = dict(zip(_SHAPE_KEYS, MODEL_SHAPES[name], strict=True))
    config = AutoConfig.for_model(**shape, max_position_embeddings=32768, tie_word_embeddings=True)
    logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(output_directory)


class RecordGenerator:
    """Generates records of random byte tokens. Lengths are log-normal, and multiplied by `length_scale`."""

    def __init__(self, length_scale: float) -> None:
        self.length_scale, self.rng = length_scale, np.random.default_rng(0)
        self.system_prompt = self._draw_tokens(1300, 0)

    def generate_question(self) -> dict[str, Any]:
        """Returns a short question and its answer, with GSM8K's lengths."""
        return _join_spans([self._draw_tokens(56, 0.35), self._draw_tokens(108, 0.45)])

    def generate_agent_chat(self) -> dict[str, Any]:
        """Returns a chat of about 4,000 tokens, after a system prompt that all chats share."""
        spans = []
        for _ in range(self.rng.integers(6, 20)):
            spans += [self._draw_tokens(90, 0.9), self._draw_tokens(60, 0.6)]
        return _join_spans([self.system_prompt + spans[0], *spans[1:]])

    def generate_rollouts(self) -> dict[str, Any]:
        """Returns a long few-shot prompt with short roll-outs, with Game24's lengths."""
        return {
            "roll_in_ids": self._draw_tokens(420, 0.01),
            "roll_outs_ids": [self._draw_tokens(72, 0.1) for _ in range(ROLLOUTS_PER_PROMPT)],
            "rewards": self.rng.integers(2, size=ROLLOUTS_PER_PROMPT).tolist(),
        }

    def generate_document(self) -> dict[str, Any]:
        """Returns a full pretraining sequence of 1,024 tokens."""
        return {"input_ids": self._draw_tokens(1024, 0)}

    def _draw_tokens(self, median_length: int, sigma: float) -> list[int]:
        length = round(self.length_scale * median_length * self.rng.lognormal(0, sigma))
        return self.rng.integers(256, size=max(2, length)).tolist()


def write_records(
    generate: Callable[[RecordGenerator], dict[str, Any]], count: int, length_scale: float, path: Path
) -> None:
    """Writes `count` generated records to `path` as JSON Lines."""
    generator = RecordGenerator(length_scale)
    path.write_text("".join(json.dumps(generate(generator)) + "\n" for _ in range(count)))


def _join_spans(spans: list[list[int]]) -> dict[str, Any]:
    """Returns a record in which every second span is a target."""
    return {
        "input_ids": [token for span in spans for token in span],
        "loss_mask": [index % 2 for index, span in enumerate(spans) for _ in span],
    }
