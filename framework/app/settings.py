"""A job's resolved settings, as a plain dictionary. Importing this module does not import torch.

In order: checking the settings, deriving the DataModule's arguments, naming the run from the settings that
define it, and comparing the settings of a resumed run with the stored ones.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import xxhash

from framework.data.ingest.entries import parse_entries
from framework.data.ingest.listing import list_files
from framework.data.settings import NO_ACCUMULATION_MESSAGE, DataSettings
from framework.errors import UserError, check_choice, check_number, format_suggestion, require_extra

Settings = dict[str, Any]

_TOP_LEVEL_KEYS = (
    *("seed", "run_dir", "dry_run", "vars", "data", "model", "task", "optimizer", "scheduler"),
    *("trainer", "curriculum", "stability", "logger", "callbacks"),
)
# Keys of `model` that only supply the defaults of other settings.
_MODEL_DEFAULT_KEYS = ("lr", "weight_decay", "max_length", "pretrain_length", "pretrain_optimizer")
_MODEL_KEYS = (
    *("name_or_path", "tokenizer", "config", "lora", "activation_checkpointing", "compile"),
    *_MODEL_DEFAULT_KEYS,
)
# The seed is a top-level key, the task sets `rewards`, and the other two apply to the padded layout only.
_PYTHON_ONLY_DATA_KEYS = ("seed", "rewards", "batch_size", "pad_to_multiple_of")
# The groups with a fixed set of names. The others hold constructor arguments, which build.py checks.
_VALID_NAMES = {
    "": _TOP_LEVEL_KEYS,
    "model": _MODEL_KEYS,
    "data": tuple(field.name for field in fields(DataSettings) if field.name not in _PYTHON_ONLY_DATA_KEYS),
    "stability": ("monitor", "guard"),
}
# Config groups that are not also top-level keys, as the command line spells them.
_CONFIG_GROUPS = ("+experiment", "hydra/launcher", "hydra/sweeper")
# Never suggested for a key that was put in the wrong group: `lr=1e-3` means optimizer.lr, not model.lr.
_UNSUGGESTED_KEYS = ("hydra", "vars", "logger", *(f"model.{key}" for key in _MODEL_DEFAULT_KEYS))
# These control where and how a run is executed and monitored, not what it computes.
_EXECUTION_KEYS = (
    *("run_dir", "dry_run", "vars", "logger", "callbacks.checkpoint"),
    *("data.micro_batch_tokens", "data.cache_dir", "data.workers", "data.prefetch", "data.fast_tokenizer"),
    *("model.activation_checkpointing", "model.compile"),
    *(
        f"trainer.{key}"
        for key in ("strategy", "accelerator", "devices", "num_nodes", "profiler", "max_time")
    ),
    *(f"trainer.{key}" for key in ("val_check_interval", "num_sanity_val_steps", "log_every_n_steps")),
    "trainer.enable_progress_bar",
)
# Paths may differ between nodes; the data itself is compared by its fingerprint.
_PER_NODE_KEYS = ("data.cache_dir", "data.workers", "data.sources", "data.validation", "data.decontaminate")
# A checkpoint cannot be resumed with another value of these. The data is compared by its fingerprint.
_IMMUTABLE_KEYS = (
    *("seed", "model.name_or_path", "model.config", "model.lora", "optimizer._target_"),
    *("task._target_", "task.loss", "task.classes", "task.positive_class"),
    *("curriculum.buckets", "curriculum.count", "curriculum.rule._target_"),
)
# Trainer arguments that do not apply, each with its remedy.
_UNSUPPORTED_TRAINER_ARGUMENTS = {
    "limit_train_batches": "set trainer.max_steps",
    "overfit_batches": "give a small file and data.epochs",
    "fast_dev_run": "set trainer.max_steps=1, or dry_run=true",
    "callbacks": "add them under `callbacks`",
    "logger": "choose one with logger=",
    "default_root_dir": "set run_dir",
    "enable_checkpointing": "see callbacks.checkpoint",
    "check_val_every_n_epoch": "set trainer.val_check_interval",
    "reload_dataloaders_every_n_epochs": "every epoch is already reshuffled",
    "plugins": "Trimtab sets up the cluster and the checkpoints itself",
    "inference_mode": "validation runs under no_grad",
}
_LOGGER_MODULES = {"TensorBoardLogger": "tensorboard", "WandbLogger": "wandb", "MLFlowLogger": "mlflow"}


def check_settings(settings: Settings) -> None:
    """Raises `UserError` for any invalid setting that can be detected without importing torch."""
    for group, valid_names in _VALID_NAMES.items():
        for name in settings.get(group, ()) if group else settings:
            if name not in valid_names:
                raise UserError(describe_unknown_key(f"{group}.{name}" if group else str(name), settings))
    check_choice("dry_run", settings["dry_run"], (True, False))
    _check_trainer(settings["trainer"])
    check_number("optimizer.lr", settings["optimizer"].get("lr", 0))
    if module := _LOGGER_MODULES.get(settings.get("logger", {}).get("_target_", "").rpartition(".")[2]):
        require_extra(module, module, f"logger={module}")
    # The model's context length is not known yet, so use the minimum valid `max_length`.
    data = DataSettings(**get_data_arguments(settings, context_length=3))
    data.check_micro_batch_capacity(data.max_length)
    data.create_sampling_config(packed=True, batches_per_step=1, **get_run_length(settings))


def check_paths(settings: Settings) -> None:
    """Raises `UserError` if a local path in `data.sources` does not exist.

    This is the most common error, so it is checked before the seconds that importing torch takes.
    """
    for entry in parse_entries("data.sources", settings["data"]["sources"], {}):
        for path in entry.paths:
            if not re.search(r"[*?\[:]", path) and not Path(path).expanduser().exists():
                list_files(path, {})  # raises the error that preparation would


def describe_unknown_key(key: str, settings: Settings, add_hint: str = "") -> str:
    """Returns the error message for a dotted `key` that is misspelled or missing from `settings`.

    It suggests the settings with the same name in other groups, or else the nearest name in the key's group.
    `add_hint` says how to add the key. It is appended unless the key is known to be invalid.
    """
    group, _, name = key.rpartition(".")
    prefix = f"{group}." if group else ""
    if name in _VALID_NAMES.get(group, ()):
        return f"{key} is not in this config. {add_hint}"
    existing_keys = [other for other, _ in flatten_settings(settings) if other != key]
    sibling_names = _VALID_NAMES.get(group) or dict.fromkeys(
        other.removeprefix(prefix).partition(".")[0] for other in existing_keys if other.startswith(prefix)
    )
    same_name_keys = [
        other
        for other in existing_keys
        if other.rpartition(".")[2] == name and not _has_prefix(other, _UNSUGGESTED_KEYS)
    ]
    if same_name_keys:
        suggestion = f" Did you mean {' or '.join(same_name_keys)}?"
    else:
        suggestion = format_suggestion(name, [*sibling_names, *(() if group else _CONFIG_GROUPS)], prefix)
    if not suggestion and sibling_names:
        suggestion = f" The names in {group or 'the top level'} are: {', '.join(sibling_names)}."
    if group not in _VALID_NAMES:
        return f"{key} is not in this config.{suggestion}\n{add_hint}"
    return f"{key} is not a setting.{suggestion}" + ("" if group else "\nPut your own values under `vars`.")


def _check_trainer(trainer: Settings) -> None:
    for key, remedy in _UNSUPPORTED_TRAINER_ARGUMENTS.items():
        if key in trainer:
            raise UserError(f"trainer.{key} does not apply here; {remedy}.")
    check_choice("trainer.strategy", trainer["strategy"], ("auto", "ddp", "fsdp"))
    check_number("trainer.num_nodes", trainer["num_nodes"], 1, integer=True)
    if trainer["devices"] not in ("auto", -1) and not isinstance(trainer["devices"], list):
        check_number("trainer.devices", trainer["devices"], 1, integer=True)
    for key in ("max_steps", "max_epochs"):
        if trainer[key] not in (None, -1):
            check_number(f"trainer.{key}", trainer[key], 1, integer=True)
    if (interval := trainer["val_check_interval"]) is not None and not isinstance(interval, str | dict):
        is_epoch_fraction = isinstance(interval, float)
        check_number("trainer.val_check_interval", interval, *((0, 1) if is_epoch_fraction else (1,)))
    # Weights stay in fp32, because 16-bit weights lose small updates.
    precisions = ("auto", "bf16-mixed", "bf16", "16-mixed", 16, "32-true", 32)
    check_choice("trainer.precision", trainer["precision"], precisions)
    if trainer["accumulate_grad_batches"] != 1:
        raise UserError(NO_ACCUMULATION_MESSAGE)


def get_run_length(settings: Settings) -> dict[str, int | None]:
    """Returns `max_steps` and `max_epochs`, with None in place of Lightning's -1 for no limit."""
    values = {key: settings["trainer"][key] for key in ("max_steps", "max_epochs")}
    return {key: None if value == -1 else value for key, value in values.items()}


def get_data_arguments(settings: Settings, context_length: int | None) -> Settings:
    """Returns the arguments of `MixtureDataModule`, except the tokenizer.

    `context_length` is the model's, if known. It caps the default of `max_length`.
    """
    data = dict(settings["data"], seed=settings["seed"])
    if data["max_length"] is None:
        default_length = settings["model"]["max_length"]
        data["max_length"] = min(default_length, context_length or default_length)
    if isinstance(data["columns"], dict):
        data["columns"] = {role: name for role, name in data["columns"].items() if name is not None} or None
    return data


def flatten_settings(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of each leaf. An empty dictionary is a leaf."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _has_prefix(key: str, prefixes: tuple[str, ...]) -> bool:
    return any(key == prefix or key.startswith(prefix + ".") for prefix in prefixes)


def is_run_defining_key(key: str) -> bool:
    """Returns whether the dotted `key` is part of the run's hash."""
    return not _has_prefix(key, _EXECUTION_KEYS)


def get_node_independent_settings(settings: Settings) -> Settings:
    """Returns the flattened settings that must be equal on all nodes."""
    return {key: value for key, value in flatten_settings(settings) if not _has_prefix(key, _PER_NODE_KEYS)}


def compute_run_name(experiment: str, settings: Settings, swept_values: dict[str, str]) -> str:
    """Returns `<experiment>-<hash of the settings that define the run>`.

    Swept keys that do not define the run are hashed too, so that each job of a sweep has its own directory.
    """
    run_items = [(key, value) for key, value in flatten_settings(settings) if is_run_defining_key(key)]
    # Sort, so that the order of overrides does not affect the hash. The order of the sources does.
    sorted_items = sorted(
        run_items, key=lambda item: "data.sources" if item[0].startswith("data.sources") else item[0]
    )
    swept_execution_items = sorted(
        (key, value)
        for key, value in swept_values.items()
        if key == "trainer" or not is_run_defining_key(key)
    )
    digest = xxhash.xxh3_64_hexdigest(json.dumps([sorted_items, swept_execution_items]).encode())
    return f"{experiment}-{digest[:8]}"


def diff_settings(old_settings: Settings, new_settings: Settings) -> dict[str, list[Any]]:
    """Returns `[old value, new value]` for each dotted key whose value differs."""
    old, new = dict(flatten_settings(old_settings)), dict(flatten_settings(new_settings))
    ignored_keys = ("run_dir", "logger", *(f"model.{key}" for key in _MODEL_DEFAULT_KEYS))
    keys = sorted(key for key in old.keys() | new.keys() if not _has_prefix(key, ignored_keys))
    return {key: [old.get(key), new.get(key)] for key in keys if old.get(key) != new.get(key)}


def check_resumable_changes(changes: dict[str, list[Any]]) -> None:
    """Raises `UserError` if `changes` has a setting that must stay the same on resume."""
    immutable_changes = {key: values for key, values in changes.items() if _has_prefix(key, _IMMUTABLE_KEYS)}
    old, new = (Path(str(name)) for name in immutable_changes.get("model.name_or_path", ("", "")))
    if old.name and old.name == new.name and new.is_dir() and not old.exists():
        del immutable_changes["model.name_or_path"]  # the model's directory was moved
    if immutable_changes:
        description = "; ".join(
            f"{key} was {old} and is now {new}" for key, (old, new) in list(immutable_changes.items())[:4]
        )
        raise UserError(
            f"Cannot resume: {description}. Undo the change, or start a new run in another run_dir."
        )
