"""The baselines of the benchmarks: transformers' Trainer, TRL, and plain loops over padded batches."""

import json
import time
from functools import partial
from inspect import signature
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from measuring import DEVICE, Timing, get_peak_bytes, should_use_bf16
from torch.nn.attention.varlen import varlen_attn
from torch.nn.utils.rnn import pad_sequence

from framework import ValueModel
from framework.app.process import keep_freed_memory
from framework.data.store.tokenizer import load_tokenizer
from framework.model.value_head import OutcomeConfig, ValueHead

Steps = list[list[dict[str, Any]]]  # each optimizer step's records


def read_clock() -> float:
    """Returns `time.perf_counter()` after the device has finished its queued work."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_matmul_peak(dtype: torch.dtype, sizes: tuple[int, ...]) -> float:
    """Returns the best FLOP/s of square matrix products of these `sizes`."""
    peak_flops = 0.0
    for size in sizes:
        matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
        for _ in range(5):
            start = read_clock()
            matrix @ matrix
            peak_flops = max(peak_flops, 2 * size**3 / (read_clock() - start))
    return peak_flops


class StepTimer(transformers.TrainerCallback):
    """Records when training begins and when each step ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(read_clock())

    on_train_begin = on_step_end

    def get_timing(self) -> Timing:
        return Timing([end - start for start, end in pairwise(self.times)], get_peak_bytes())


def load_model(model: Any, auto_class: Any) -> Any:
    """Returns an fp32 model from a name, or a newly initialized one from a config."""
    transformers.logging.disable_progress_bar()
    if isinstance(model, str):
        return auto_class.from_pretrained(model, dtype="auto").to(DEVICE).float()
    return auto_class.from_config(model)


def pad_records(records: list[dict[str, Any]], pad_multiple: int = 1) -> dict[str, torch.Tensor]:
    """Returns a batch that is right-padded to a multiple of `pad_multiple` tokens."""

    def pad_column(name: str, padding: int) -> torch.Tensor:
        rows = pad_sequence([torch.tensor(record[name]) for record in records], True, padding)
        return torch.nn.functional.pad(rows, (0, -rows.shape[1] % pad_multiple), value=padding)

    ids = pad_column("input_ids", -1)
    return {
        "input_ids": ids.clamp(min=0),
        "attention_mask": (ids >= 0).long(),
        "labels": pad_column("labels", -100),
    }


def enable_varlen_attention(model: Any) -> None:
    """Runs flat rows through torch's FlashAttention kernel, which stands in for the flash-attn package."""

    options = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}

    def add_offsets(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        starts = (kwargs["position_ids"][0] == 0).nonzero()[:, 0]
        offsets = torch.nn.functional.pad(starts, (0, 1), value=kwargs["position_ids"].shape[1]).int()
        return args, kwargs | {"offsets": offsets, "max_length": int(offsets.diff().max())}

    def compute_attention(
        module: Any, *tensors: Any, scaling: float, offsets: torch.Tensor, max_length: int, **_: Any
    ) -> tuple[torch.Tensor, None]:
        query, key, value = (tensor[0].transpose(0, 1).bfloat16() for tensor in tensors[:3])
        output = varlen_attn(
            query,
            key,
            value,
            offsets,
            offsets,
            max_length,
            max_length,
            scale=scaling,
            window_size=(-1, 0),
            **options,
        )
        return output[None], None

    transformers.AttentionInterface.register("varlen", compute_attention)
    model.config._attn_implementation = "varlen"
    model.base_model.register_forward_pre_hook(add_offsets, with_kwargs=True)


COLLATORS = {
    "flat": transformers.DataCollatorWithFlattening(),
    "padded": pad_records,
    "padded to 32s": partial(pad_records, pad_multiple=32),
}


def fit_with_trainer(
    source: Any,
    steps: Steps,
    batch_size: int,
    collator: str,
    bf16: bool,
    tune_allocator: bool = True,
    varlen: bool = False,
    compile_layers: bool = False,
    lora: bool = False,
    **arguments: Any,
) -> tuple[Any, Timing]:
    """Returns the trained model and its timing.

    `collator` is a key of COLLATORS, "trl" (padding-free, without activation checkpointing) or
    "trl defaults". `tune_allocator` sets the allocator as `train.py` does.
    """
    if tune_allocator:
        keep_freed_memory()
    transformers.set_seed(arguments.get("seed", 0))
    model, timer = load_model(source, transformers.AutoModelForCausalLM), StepTimer()
    model.config.use_cache = False  # or flattened documents attend to each other
    if varlen:
        enable_varlen_attention(model)
    layers = model.base_model.layers if compile_layers else ()
    if lora:
        import peft

        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    for layer in layers:
        layer.compile(dynamic=True)
    records = [{key: record[key] for key in ("input_ids", "labels")} for step in steps for record in step]
    with TemporaryDirectory() as output_directory:
        arguments |= {
            "output_dir": output_directory,
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": len(steps[0]) // batch_size,
            "max_steps": len(steps),
            "train_sampling_strategy": "sequential",
            "bf16": bf16,
            "use_cpu": DEVICE == "cpu",
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
        }
        if DEVICE == "cuda" and collator != "trl defaults":  # otherwise the GPU waits for the host
            arguments |= {"dataloader_num_workers": 2, "logging_nan_inf_filter": False}
        if collator.startswith("trl"):
            import datasets
            import trl

            if collator == "trl":
                arguments |= {"padding_free": True, "activation_checkpointing": False}
            options, tokenizer = trl.SFTConfig(**arguments, max_length=None), load_tokenizer("bytes")
            dataset = datasets.Dataset.from_list(records)
            trainer = trl.SFTTrainer(model, options, train_dataset=dataset, processing_class=tokenizer)
        else:
            trainer = transformers.Trainer(
                model, transformers.TrainingArguments(**arguments), COLLATORS[collator], records
            )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(timer)
        trainer.train()
    return model, timer.get_timing()


def time_trainer(*args: Any, **kwargs: Any) -> Timing:
    """Returns only the timing from `fit_with_trainer`."""
    return fit_with_trainer(*args, **kwargs)[1]


def time_padded_value_loop(source: Any, steps: Steps, batch_size: int, pad_multiple: int) -> Timing:
    """Trains a value model in a plain PyTorch loop over padded batches, and returns its timing."""
    keep_freed_memory()
    backbone = load_model(source, transformers.AutoModel)
    head = ValueHead(backbone.config.hidden_size, OutcomeConfig("bce"))
    model = torch.nn.ModuleList([backbone, head]).to(DEVICE).train()
    optimizer, timer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), StepTimer()

    def collate_batch(records: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        rewards = torch.tensor([[record["reward"]] for record in records])
        batch = pad_records(records, pad_multiple) | {"rewards": rewards}
        return {name: values.to(DEVICE) for name, values in batch.items()}

    batches_by_step = [
        [collate_batch(step[start : start + batch_size]) for start in range(0, len(step), batch_size)]
        for step in steps
    ]
    timer.on_train_begin()
    for step, batches in zip(steps, batches_by_step, strict=True):
        for batch in batches:
            mask, rewards = batch.pop("labels") >= 0, batch.pop("rewards")
            with torch.autocast(DEVICE, torch.bfloat16, should_use_bf16()):
                scores = head(backbone(**batch, use_cache=False).last_hidden_state)
            rewards = rewards.expand_as(scores)
            losses = torch.nn.functional.binary_cross_entropy_with_logits(scores, rewards, reduction="none")
            (((losses * mask).sum(1) / mask.sum(1)).sum() / len(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        timer.on_step_end()
    return timer.get_timing()


@torch.inference_mode()
def score_padded_batches(export: Path, rollouts: Path, batch_size: int, pad_multiple: int) -> list[float]:
    """Returns the value at the last token of each roll-out, computed in padded batches."""
    keep_freed_memory()
    transformers.logging.disable_progress_bar()
    model, tokenizer = (
        ValueModel.from_export(export).to(DEVICE),
        transformers.AutoTokenizer.from_pretrained(export),
    )
    rows, values = [], []
    for record in map(json.loads, rollouts.read_text().splitlines()):
        prompt = tokenizer(record["prompt"])["input_ids"]
        rows += [
            [*prompt, *ids, tokenizer.eos_token_id] for ids in tokenizer(record["completions"])["input_ids"]
        ]
    with torch.autocast(DEVICE, torch.bfloat16, should_use_bf16()):
        for start in range(0, len(rows), batch_size):
            records = [{"input_ids": ids, "labels": ids} for ids in rows[start : start + batch_size]]
            batch = pad_records(records, pad_multiple)
            ids, mask = batch["input_ids"].to(DEVICE), batch["attention_mask"].to(DEVICE)
            values += model.values(ids, mask)[torch.arange(len(ids)), mask.sum(1) - 1].tolist()
    return values
