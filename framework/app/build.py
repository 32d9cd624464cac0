"""Builds a job's model config, data, task, callbacks and Trainer from its settings."""

import inspect
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from hydra.errors import InstantiationException
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS, get_class, instantiate
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.nn.parallel import DistributedDataParallel
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from framework.app import distributed
from framework.app.settings import Settings, get_data_arguments, get_run_length
from framework.callbacks.curriculum import Curriculum
from framework.callbacks.progress import StepProgress
from framework.callbacks.spike_guard import SpikeGuard
from framework.callbacks.spike_monitor import SpikeMonitor
from framework.callbacks.step_log import StepLog
from framework.data.datamodule import MixtureDataModule
from framework.data.store.tokenizer import load_tokenizer
from framework.errors import UserError, check_choice, check_setting_names, format_suggestion
from framework.hardware import is_bf16_fast
from framework.model.check import check_config, get_context_length
from framework.model.loading import load_config
from framework.objectives.base import Objective
from framework.train.checkpoints import AtomicCheckpointIO, Checkpoints, FSDP2Strategy
from framework.train.module import TrainingModule
from framework.train.tasks import CausalLM, ValueModel

_IGNORED_WARNINGS = (
    "The number of training batches",
    "Total length of",
    ".*LeafSpec",  # Lightning 2.6 uses a class that torch has deprecated
    "The `srun` command is available",
)


def build_model_config(model: Settings) -> tuple[PreTrainedConfig, Any]:
    """Returns the transformers config and the tokenizer that the `model.*` settings describe."""
    overrides = dict(model["config"] or {})
    if model["name_or_path"]:
        config = load_config(model["name_or_path"])
        return _apply_overrides(config, config.to_dict(), overrides), load_tokenizer(model["tokenizer"])

    tokenizer, kind = load_tokenizer(model["tokenizer"]), overrides.pop("model_type", None)
    if kind not in CONFIG_MAPPING:
        remedy = format_suggestion(kind, CONFIG_MAPPING.keys()) or " Try llama."
        raise UserError(f"model.config.model_type is {kind!r}, which transformers does not know.{remedy}")
    from_tokenizer = {
        "vocab_size": -(-len(tokenizer) // 64) * 64,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,  # its embedding would be frozen, and it is often the end token too
    }
    # From no base, so that sizes which depend on others are derived anew.
    return _apply_overrides(AutoConfig.for_model(kind), {}, from_tokenizer | overrides), tokenizer


def _apply_overrides(config: PreTrainedConfig, base: Settings, overrides: Settings) -> PreTrainedConfig:
    valid_overrides = {}
    for key, value in overrides.items():
        if hasattr(config, key):
            valid_overrides[config.attribute_map.get(key, key)] = value
        elif value is not None:
            raise UserError(
                f"model.config.{key} is not a setting of {config.model_type}; remove it or set it to null."
                + format_suggestion(key, config.to_dict(), "model.config.")
            )
    try:
        return type(config)(**base | valid_overrides) if valid_overrides else config
    except Exception as error:  # transformers validates with exceptions of its own
        raise UserError(f"model.config is not valid: {' '.join(str(error).split())}") from error


def instantiate_settings(group: str, node: Settings, *args: Any, **kwargs: Any) -> Any:
    """Returns the object that `node` describes. A mistake in its settings raises UserError."""
    if "_target_" not in node:
        raise UserError(f"`{group}` does not say what to build; add +{group}._target_=my_module.MyClass.")
    try:
        # Settings are trusted like code: any `_target_` may name a callable of the user, so no fixed
        # whitelist fits. It is passed here because spawned ranks do not run under `hydra.main`.
        constructor = instantiate(
            node, _partial_=True, _convert_="all", _execution_whitelist_=UNSAFE_DISABLE_EXECUTION_CHECKS
        )
        if valid_names := _list_keyword_arguments(constructor.func):
            check_setting_names(group, constructor.keywords, valid_names)
        return constructor(*args, **kwargs)
    except UserError:
        raise
    except (InstantiationException, TypeError, ValueError, MisconfigurationException) as error:
        # When Hydra cannot import a `_target_`, the reason is in `__cause__`.
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        first_line = str(cause).partition("\n")[0]
        raise UserError(f"The settings under `{group}` do not work: {first_line}") from error


def _list_keyword_arguments(target: Any) -> list[str]:
    """Returns the names that the class `target` accepts, or [] if its signatures do not say."""
    names: list[str] = []
    for base in getattr(target, "__mro__", ())[:-1]:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
            names += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            if all(p.kind != p.VAR_KEYWORD for p in parameters):
                return names
            if not base.__module__.startswith("framework."):  # ours pass **kwargs on to their base class
                break
    return []


def build_data(settings: Settings, callbacks: list[Callback]) -> tuple[MixtureDataModule, PreTrainedConfig]:
    """Returns the data as the task and the callbacks need it, and the model's config."""
    config, tokenizer = build_model_config(settings["model"])
    length = get_run_length(settings)
    arguments = get_data_arguments(settings, get_context_length(config))
    arguments["epochs"] = arguments["epochs"] or length["max_epochs"]
    data = MixtureDataModule(tokenizer=tokenizer, layout="packed", max_steps=length["max_steps"], **arguments)
    check_config(config, data.settings.max_length, len(data.tokenizer))
    if _import_task_class(settings["task"]["_target_"]).requires_rewards:
        data.require_settings(rewards="required")
    for callback in callbacks:
        if isinstance(callback, Curriculum):
            data.require_settings(**callback.get_data_requirements(data.settings.keep_columns))
    return data, config


def _import_task_class(name: str) -> Any:
    """Returns the class that `task._target_` names: an objective, or a module that has its own."""
    try:
        task_class = get_class(name)
    except (ImportError, ValueError) as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(f"task._target_ is {name}, which cannot be imported: {cause}") from error
    if not issubclass(task_class, Objective | CausalLM | ValueModel):
        raise UserError(f"task._target_ is {name}; name an importable subclass of framework.Objective.")
    return task_class


def build_task(settings: Settings, config: PreTrainedConfig) -> TrainingModule:
    model, lora = settings["model"], settings["model"]["lora"]
    if not isinstance(lora, dict):
        check_choice("The type of model.lora", type(lora).__name__, ("NoneType", "bool", "int", "dict"))
        lora = None if not lora else {} if lora is True else {"r": lora}
    source = (model["name_or_path"], config) if model["name_or_path"] else config
    arguments = {
        "optimizer": lambda groups: instantiate_settings("optimizer", settings["optimizer"], groups),
        "scheduler": instantiate_settings("scheduler", settings["scheduler"]),
        "lora": lora,
        "activation_checkpointing": model["activation_checkpointing"],
        "compile": model["compile"],
        "seed": settings["seed"],
    }
    node = {key: value for key, value in settings["task"].items() if key != "overlong"}
    if issubclass(_import_task_class(node["_target_"]), Objective):
        arguments["roll_out_value"] = node.pop("roll_out_value", None)
        return TrainingModule(source, instantiate_settings("task", node), **arguments)
    return instantiate_settings("task", node, source, **arguments)


def build_callbacks(settings: Settings) -> list[Callback]:
    """Returns the callbacks in the order in which they must run at the end of a step."""
    run_directory, stability = Path(settings["run_dir"]), settings.get("stability", {})

    def create_builtin(group: str, kind: type, node: Settings, dirpath: Path = run_directory) -> Callback:
        return instantiate_settings(group, {"_target_": kind, **node}, dirpath=dirpath)

    user_callbacks = dict(settings["callbacks"])
    checkpoint = user_callbacks.pop("checkpoint", None) or {}
    callbacks = [
        instantiate_settings(f"callbacks.{name}", node) for name, node in user_callbacks.items() if node
    ]
    for name, kind in {"monitor": SpikeMonitor, "guard": SpikeGuard}.items():
        if name in stability:
            callbacks.append(create_builtin(f"stability.{name}", kind, stability[name]))
    if settings.get("curriculum"):
        callbacks.append(create_builtin("curriculum", Curriculum, settings["curriculum"]))
    callbacks.append(StepLog(run_directory))
    if settings["trainer"]["enable_progress_bar"]:
        callbacks.append(StepProgress())
    return [
        *callbacks,
        create_builtin("callbacks.checkpoint", Checkpoints, checkpoint, run_directory / "checkpoints"),
    ]


class TimeLimit(Timer):
    """`trainer.max_time`, restarted by each command, so that a resumed run makes progress."""

    def state_dict(self) -> dict[str, Any]:
        return {}


def build_trainer(settings: Settings, callbacks: list[Callback]) -> Trainer:
    trainer_settings = settings["trainer"]
    check_setting_names("trainer", trainer_settings, inspect.signature(Trainer).parameters)
    arguments = {"enable_model_summary": False, **trainer_settings}
    if limit := arguments.pop("max_time", None):
        callbacks = [instantiate_settings("trainer.max_time", {"_target_": TimeLimit}, limit), *callbacks]
    arguments |= {
        "accelerator": _choose_accelerator(trainer_settings),
        "strategy": _create_strategy(trainer_settings),
        "precision": choose_precision(trainer_settings),
        "plugins": [AtomicCheckpointIO(), *_create_cluster_plugins(trainer_settings)],
        "callbacks": callbacks,
        "logger": instantiate_settings("logger", settings["logger"]) if settings.get("logger") else False,
        "default_root_dir": settings["run_dir"],
        "max_steps": trainer_settings["max_steps"] or -1,
        "max_epochs": -1,  # the DataModule sets it
        "check_val_every_n_epoch": 1 if isinstance(trainer_settings["val_check_interval"], float) else None,
        "inference_mode": False,
    }
    return instantiate_settings("trainer", {"_target_": Trainer}, **arguments)


def choose_precision(trainer: Settings) -> str:
    device = "cuda" if _choose_accelerator(trainer) != "cpu" and torch.cuda.is_available() else "cpu"
    if trainer["precision"] == "auto":
        return "bf16-mixed" if is_bf16_fast(device) else "32-true"
    aliases: dict[Any, str] = {"bf16": "bf16-mixed", 16: "16-mixed", 32: "32-true"}
    precision: str = aliases.get(trainer["precision"]) or trainer["precision"]
    if precision == "16-mixed" and (device == "cpu" or trainer["strategy"] == "fsdp"):
        raise UserError("trainer.precision=16-mixed needs a GPU and does not work with FSDP; use bf16-mixed.")
    return precision


def suppress_library_messages() -> None:
    """Suppresses the libraries' messages that do not apply to how they are used here."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for text in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", text)


def _choose_accelerator(trainer: Settings) -> str:
    # Apple's GPUs lack the fp64 and autocast that are used here.
    no_gpu = trainer["accelerator"] == "auto" and not torch.cuda.is_available()
    return "cpu" if no_gpu else trainer["accelerator"]


def _create_strategy(trainer: Settings) -> Strategy | str:
    world_size = distributed.get_world_size(trainer)
    if trainer["strategy"] == "fsdp":
        return FSDP2Strategy(data_parallel_size=world_size, tensor_parallel_size=1)
    if trainer["strategy"] == "auto" and world_size == 1:
        return "auto"
    # torch 2.13 deprecated `broadcast_buffers` for `forward_sync_buffers`, which torch 2.11 lacks.
    has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    buffer_options: dict[str, Any] = {"forward_sync_buffers" if has_new_name else "broadcast_buffers": False}
    # Looking for unused parameters also stops DDP from rearranging its buckets after the first step,
    # which would change the order of sums, and so the last bits, after a resume.
    return DDPStrategy(find_unused_parameters=True, gradient_as_bucket_view=True, **buffer_options)


def _create_cluster_plugins(trainer: Settings) -> list[Any]:
    """Returns the cluster environment. Lightning would treat any process in a SLURM allocation as srun's."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return []
    if not distributed.is_started_by_srun():
        return [LightningEnvironment()]
    # Lightning requires this, which SLURM leaves unset after a plain --ntasks.
    os.environ["SLURM_NTASKS_PER_NODE"] = str(distributed.get_devices_per_node(trainer))
    return [SLURMEnvironment(auto_requeue=False)]
