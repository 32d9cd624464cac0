"""Builds a transformers model: loading, FSDP2 sharding, LoRA adapters, and its description in checkpoints.

Weights are allocated one block at a time, so that FSDP can shard each before the next exists.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from os import PathLike
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from framework.errors import UserError, require_extra

# A model; a config, to start from scratch; or the name of a pretrained model, perhaps with another config.
ModelSource = PreTrainedModel | PreTrainedConfig | str | PathLike | tuple[str, PreTrainedConfig]

_DEFAULT_LORA_RANK = 16
_IGNORED_CONFIG_KEYS = {"_name_or_path", "transformers_version", "dtype", "architectures"}


def load_config(source: str | PathLike) -> PreTrainedConfig:
    try:
        return AutoConfig.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the model {str(source)!r}: {str(error).splitlines()[0]}\n"
            "Set model.name_or_path to a Hugging Face name or to a directory with a config.json."
        ) from error


def open_model(source: ModelSource, auto_class: Any) -> PreTrainedModel:
    """Returns a model that takes no memory yet: its weights are memory-mapped or on the meta device."""
    if isinstance(source, PreTrainedModel):
        return source
    if isinstance(source, PreTrainedConfig):
        with torch.device("meta"):
            return auto_class.from_config(deepcopy(source), dtype=torch.float32)
    if isinstance(source, nn.Module):
        raise UserError(
            f"The model is a {type(source).__name__}; give a transformers model, and `lora=` for adapters."
        )
    name, config = source if isinstance(source, tuple) else (source, load_config(source))
    try:
        return auto_class.from_pretrained(name, config=config, dtype="auto")
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot load {str(name)!r} as a language model: {str(error).splitlines()[0]}"
        ) from error


def get_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the transformer layers."""
    module_lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(module_lists, key=lambda module_list: sum(p.numel() for p in module_list.parameters())))


def materialize_weights(model: PreTrainedModel, seed: int, on_block: Callable[[nn.Module], None]) -> None:
    """Gives `model` allocated fp32 weights. They depend on `seed` alone, whatever the rank or `on_block`."""
    blocks = get_blocks(model)
    in_blocks = {module for block in blocks for module in block.modules()}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        _materialize_modules(
            model, [module for module in _iterate_post_order(model) if module not in in_blocks]
        )
        for block in blocks:
            _materialize_modules(model, list(_iterate_post_order(block)))
            on_block(block)
    model.config.dtype = torch.float32


def _iterate_post_order(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _iterate_post_order(child)
    yield module


@torch.no_grad()
def _materialize_modules(model: PreTrainedModel, modules: list[nn.Module]) -> None:
    allocated: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights stay tied
    rounded_modules = set()
    for module in modules:
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.is_meta:
                if tensor not in allocated:
                    placeholder = torch.full_like(
                        tensor, torch.nan if tensor.is_floating_point() else 0, device="cpu"
                    )
                    is_parameter = isinstance(tensor, nn.Parameter)
                    allocated[tensor] = (
                        nn.Parameter(placeholder, tensor.requires_grad) if is_parameter else placeholder
                    )
                setattr(module, name, allocated[tensor])
            elif isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
            elif tensor.element_size() == 2 and name.endswith("inv_freq"):
                # Rounded by `model.bfloat16()`, and not saved: the export would have other frequencies.
                setattr(module, name, tensor.float())
                rounded_modules.add(module)
    for module in rounded_modules:
        model._init_weights(module)
    if allocated:
        for module in modules:
            model._init_weights(module)
        if any(tensor.isnan().any() for tensor in allocated.values()):
            raise UserError(
                f"transformers does not initialize every weight of {type(model).__name__} layer by layer. "
                "Build the model yourself and pass the object, or start from pretrained weights."
            )


def shard_module(module: nn.Module, mesh: Any, bf16: bool) -> None:
    """Applies FSDP2. With `bf16`, weights are gathered in bf16, but stored and reduced in fp32."""
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    fully_shard(module, mesh=mesh["data_parallel"], mp_policy=policy)


def add_adapters(model: PreTrainedModel, settings: Mapping[str, Any], seed: int) -> Any:
    """Freezes `model` and inserts adapters, in place. Returns PEFT's wrapper, which saves and merges."""
    require_extra("peft", "lora", "model.lora")
    import peft

    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    tied = head is not None and head.weight is embeddings.weight
    task_type = None if head is None else "CAUSAL_LM"
    try:
        rank = settings.get("r", _DEFAULT_LORA_RANK)
        defaults = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear", "task_type": task_type}
        config = peft.LoraConfig(**{**defaults, **settings})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            wrapper = peft.get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise UserError(f"model.lora takes the arguments of peft.LoraConfig: {error}") from error
    if model.get_output_embeddings() is not head:
        raise UserError("model.lora cannot adapt the output head; leave it out of target_modules.")
    if tied and model.get_input_embeddings() is not embeddings:  # merging would change the head too
        raise UserError("model.lora cannot adapt embeddings that are tied to the head; leave them out.")
    return wrapper


def describe_model(model: PreTrainedModel, **extra_entries: Any) -> dict[str, Any]:
    """Returns the plain description of `model` that a checkpoint stores."""
    config = json.loads(model.config.to_json_string(use_diff=False))
    generation = getattr(model, "generation_config", None)
    return {
        "config": {key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS},
        "generation": generation and json.loads(generation.to_json_string()),
        "name": model.name_or_path,
        **json.loads(json.dumps(extra_entries, default=sorted)),
    }


def create_config_from_description(description: dict[str, Any]) -> PreTrainedConfig:
    settings = dict(description["config"], name_or_path=description["name"])
    return AutoConfig.for_model(settings.pop("model_type"), **settings)


def check_description(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Raises UserError if a checkpoint's description is of another model."""
    # A key on one side only comes from another version of transformers, not from another model.
    saved_values, current_values = ({**side["config"], **side} for side in (saved, current))
    keys = sorted(saved_values.keys() & current_values.keys() - {"config", "generation", "name"})
    if changes := [
        f"{key} was {saved_values[key]} and is now {current_values[key]}"
        for key in keys
        if saved_values[key] != current_values[key]
    ]:
        raise UserError(
            f"Cannot resume: the model changed ({'; '.join(changes[:4])}). "
            "Undo the change, or start a new run in another run_dir."
        )
