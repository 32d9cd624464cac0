"""Small data, models and Trainers for the tests."""

import json
import random
from pathlib import Path

from lightning.pytorch import Trainer
from transformers import AutoConfig

ROOT = Path(__file__).parents[1]
WORDS = ["the", "wind", "sail", "turns", "a", "small", "tab", "moves", "rudder", "ship", "north", "slowly"]


def write_jsonl(path, records):
    """Writes `records` to `path`, creating its directory, and returns the path as a string."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def make_sentence(rng, low=2, high=10):
    """Returns between `low` and `high` random words."""
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def make_text_records(count, seed=0, low=2, high=10):
    """Returns `count` distinct text records of `low` to `high` words each."""
    rng = random.Random(seed)
    return [{"text": f"{make_sentence(rng, low, high)} {seed}.{index}"} for index in range(count)]


def make_rollout_records(count, seed=0, reward=lambda rng: rng.randint(0, 1)):
    """Returns `count` prompts with one to five roll-outs each."""
    rng, records = random.Random(seed), []
    for index in range(count):
        completions = [make_sentence(rng, 1, 4) for _ in range(rng.randint(1, 5))]
        prompt = f"{index} {make_sentence(rng, 2, 5)}? "
        records.append(
            {"prompt": prompt, "completions": completions, "rewards": [reward(rng) for _ in completions]}
        )
    return records


def create_small_config(model_type="llama", **overrides):
    """Returns the config of a two-layer model for the byte tokenizer."""
    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
    }
    if model_type != "gpt2":
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    vocabulary = {"vocab_size": 260, "bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
    return AutoConfig.for_model(model_type, **shape | vocabulary | overrides)


def create_trainer(output_directory, **arguments):
    """Returns a CPU Trainer without logging, checkpoints or validation, unless `arguments` enable them."""
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "limit_val_batches": 0,
    }
    return Trainer(default_root_dir=output_directory, **defaults | arguments)
