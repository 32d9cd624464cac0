"""Runs one training job on one rank.

1. Every rank prepares the data and builds the task, and the ranks check that they agree.
2. Rank 0 opens the run directory, which decides whether to start, resume or do nothing.
3. Every rank trains.
4. Rank 0 writes the export, the samples, the report and the summary.
"""

import inspect
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from tokenizers.decoders import DecodeStream

from framework.app.build import (
    TimeLimit,
    build_callbacks,
    build_data,
    build_task,
    build_trainer,
    suppress_library_messages,
)
from framework.app.distributed import get_rendezvous
from framework.app.export import load_task, write_export
from framework.app.preview import compute_data_plan, format_data_plan, format_results, list_exclusions
from framework.app.process import translate_resource_errors
from framework.app.report import write_report
from framework.app.run_directory import RunDirectory
from framework.app.settings import (
    Settings,
    check_resumable_changes,
    diff_settings,
    get_node_independent_settings,
    is_run_defining_key,
)
from framework.callbacks.step_log import StepLog
from framework.data.datamodule import MixtureDataModule
from framework.data.sampling.buckets import BUCKETS_FILE
from framework.data.sampling.fingerprint import check_fingerprint, compute_fingerprint
from framework.data.sampling.mixture import Mixture
from framework.data.store.index import describe_sources
from framework.data.store.tables import read_encoded_tokens
from framework.errors import UserError
from framework.files import compute_digest, remove_atomically, write_atomically, write_json
from framework.train.module import TrainingModule
from framework.train.tasks import ValueModel

_MAX_SAMPLE_TOKENS = 60
_SAMPLE_ROLLOUT_COUNT = 4
_OBJECTIVE_CHANGE = "the objective's file"  # a key of changes.jsonl


def train(settings: Settings) -> None:
    """Runs this rank's part of the job that `settings` describe. Every rank must call it."""
    suppress_library_messages()
    run_directory, callbacks = RunDirectory(settings["run_dir"]), build_callbacks(settings)
    trainer = build_trainer(settings, callbacks)
    rendezvous, is_rank_zero = get_rendezvous(trainer), trainer.is_global_zero
    with translate_resource_errors(run_directory.path), ExitStack() as exit_stack:
        with rendezvous.check_rank_consistency() as shared_values:
            # An existing directory is locked before the data is prepared, which can take long. A new one is
            # created only after the settings and the data have been validated.
            if is_locked := is_rank_zero and run_directory.is_initialized:
                exit_stack.enter_context(run_directory.lock())
            data, config = build_data(settings, callbacks)
            settings["data"]["max_length"] = data.settings.max_length
            shared_values |= get_node_independent_settings(settings)
            shared_values["the data"] = [
                compute_fingerprint(data.sources, data.mixture.sampling_config),
                data.mixture.prior.tolist(),
            ]
            task = build_task(settings, config)
        with rendezvous.check_rank_consistency():
            if is_rank_zero and not is_locked:
                exit_stack.enter_context(run_directory.lock())
            if is_rank_zero:
                _open_run(run_directory, settings, data, _hash_objective_file(task))
        with rendezvous.check_rank_consistency() as shared_values:
            shared_values |= {
                "the run directory": run_directory.is_initialized,
                "the checkpoint": run_directory.get_checkpoint_step(),
            }
            shared_values["the summary"] = is_finished = bool(run_directory.read_summary())
        if is_finished:
            return
        _schedule_validation(trainer, data, settings["trainer"]["val_check_interval"])
        results = _train_and_validate(trainer, task, data, run_directory)
        with rendezvous.check_rank_consistency():  # a barrier, so that every rank can read the results
            if is_rank_zero:
                _finish_run(run_directory, data, results)


# Opening the run directory


def _hash_objective_file(task: TrainingModule) -> str | None:
    """Returns a digest of the file that defines the user's objective, or None for a built-in one."""
    objective_class = type(task.objective)
    if objective_class.__module__.startswith("framework."):
        return None
    return compute_digest(Path(inspect.getfile(objective_class)).read_bytes().hex())[:8]


def _open_run(
    run_directory: RunDirectory, settings: Settings, data: MixtureDataModule, objective_digest: str | None
) -> None:
    """Checks that an existing run can resume, then writes the manifest and settings of this job.

    summary.json is removed unless the run has nothing left to train.
    """
    step, changes = run_directory.get_checkpoint_step(), {}
    if run_directory.is_initialized and (step or run_directory.get_log("steps").get_last_step()):
        changes = diff_settings(run_directory.read_settings(), settings)
        check_resumable_changes(changes)
        _check_resumable_data(run_directory, data.mixture)
        if (saved_digest := run_directory.read_manifest().get("objective_digest")) != objective_digest:
            changes[_OBJECTIVE_CHANGE] = [saved_digest, objective_digest]
    else:
        remove_atomically(run_directory.path / BUCKETS_FILE)
    has_changed_settings = any(map(is_run_defining_key, changes))
    if message := _format_finished_message(run_directory.read_summary(), data.mixture, has_changed_settings):
        print(f"{run_directory.path} {message}")
        if _OBJECTIVE_CHANGE in changes:
            print("The objective's file has changed since. To train with the new code, set another run_dir.")
        return
    if not step and (run_directory.path / "export").exists():
        raise UserError(
            f"{run_directory.path} has an exported model but no checkpoint, so training would restart and "
            "replace that model. Set another run_dir. To train that model further, also set "
            f"model=pretrained model.name_or_path={run_directory.path / 'export'}."
        )

    print(format_data_plan(data.mixture))
    if step:
        print(f"Resuming {run_directory.path} after step {step:,}", flush=True)
    else:
        print(f"Run directory: {run_directory.path}", flush=True)
    remove_atomically(run_directory.path / "summary.json")
    if changes:
        print("Changed: " + "; ".join(f"{key} from {old} to {new}" for key, (old, new) in changes.items()))
        run_directory.get_log("changes").append({"step": step, "changes": changes})
    manifest = _create_manifest(data) | ({"objective_digest": objective_digest} if objective_digest else {})
    run_directory.write_manifest_and_settings(manifest, settings)
    if not step:
        with write_atomically(run_directory.path / "tokenizer") as partial_path:
            data.tokenizer.save_pretrained(partial_path)


def _check_resumable_data(run_directory: RunDirectory, mixture: Mixture) -> None:
    """Raises UserError if the data fingerprint changed, or the checkpoint is past the run's last step."""
    manifest = run_directory.read_manifest()
    check_fingerprint(manifest["fingerprint"], compute_fingerprint(mixture.sources, mixture.sampling_config))
    if (step := run_directory.get_checkpoint_step()) > mixture.total_steps:
        raise UserError(
            f"{run_directory.path} is at step {step}, past this run's {mixture.total_steps}. Raise "
            "trainer.max_steps or data.epochs, or start a new run in another run_dir."
        )


def _format_finished_message(
    summary: dict[str, Any], mixture: Mixture, has_changed_settings: bool
) -> str | None:
    """Returns why the run has nothing left to train, or None if it has."""
    if summary.get("steps") == mixture.total_steps:
        note = " Changed settings apply only if the run is extended." * has_changed_settings
        return f"has already finished its {summary['steps']:,} steps; nothing to train.{note}"
    if summary.get("stopped_by") == "callback" and not has_changed_settings:
        return (
            f"has already finished: a callback stopped it at step {summary['steps']:,}; nothing to train. "
            "To continue, change or remove the callback and set run_dir to this directory."
        )
    return None


def _create_manifest(data: MixtureDataModule) -> dict[str, Any]:
    """Returns the contents of run.json."""
    mixture = data.mixture
    return {
        "cwd": str(Path.cwd()),
        "total_steps": mixture.total_steps,
        "recipe": asdict(mixture.sampling_config),
        "plan": compute_data_plan(mixture),
        "excluded": list_exclusions(data.sources),
        "fingerprint": compute_fingerprint(data.sources, mixture.sampling_config),
        "requirements": {"rewards": data.settings.rewards, "keep_columns": data.settings.keep_columns},
        "sources": describe_sources(data.sources),
    }


# Training


def _schedule_validation(trainer: Trainer, data: MixtureDataModule, interval: Any) -> None:
    """Disables validation if there is no validation data, and sets the default for `interval=None`."""
    if not any(len(source.validation.groups) for source in data.sources):
        trainer.limit_val_batches = 0
    if interval is None:
        trainer.val_check_interval = min(1000, max(10, -(-data.mixture.total_steps // 5)))


def _train_and_validate(
    trainer: Trainer, task: TrainingModule, data: MixtureDataModule, run_directory: RunDirectory
) -> dict[str, Any]:
    """Trains from the latest checkpoint, validates the final weights, and returns the summary's values."""
    (step_log,) = _find_callbacks(trainer, StepLog)
    if checkpoint := run_directory.find_latest_checkpoint():
        trainer.num_sanity_val_steps = 0  # Lightning would repeat it when resuming at an epoch's end
    trainer.fit(task, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    if trainer.limit_val_batches and step_log.last_validation_step != trainer.global_step:
        trainer.validate(task, datamodule=data, verbose=False)
    timed_out = any((limit.time_remaining() or 0) <= 0 for limit in _find_callbacks(trainer, TimeLimit))
    stopped_by = "max_time" if timed_out else "callback"
    token_counts = zip(data.sources, step_log.state_dict()["source_tokens"], strict=True)
    source_tokens = {source.name: count for source, count in token_counts if len(source.train.groups)}
    return {
        "steps": trainer.global_step,
        "stopped_by": stopped_by if trainer.global_step < data.mixture.total_steps else None,
        "tokens": sum(source_tokens.values()),
        "source_tokens": source_tokens,
        "skipped_steps": step_log.skipped_step_count,
        **({"val_loss": None, "source_val_loss": {}, "metrics": {}} | task.validation),
    }


def _find_callbacks[C](trainer: Any, callback_type: type[C]) -> list[C]:
    return [callback for callback in trainer.callbacks if isinstance(callback, callback_type)]


# Finishing


def _finish_run(run_directory: RunDirectory, data: MixtureDataModule, results: dict[str, Any]) -> None:
    """Writes the export, the samples, the report and the summary, and prints the results."""
    manifest = run_directory.read_manifest()
    task = load_task(run_directory)
    write_export(task, run_directory, run_directory.path / "export")
    samples = (
        _compute_rollout_values(task, data)
        if isinstance(task, ValueModel)
        else _generate_sample(task.model, data)
    )
    write_json(run_directory.path / "samples.json", samples)
    summary = {**results, "excluded": manifest["excluded"]}
    write_report([run_directory], run_directory.path / "report.html", summary)
    # Written last, because a run with a summary counts as finished.
    write_json(run_directory.path / "summary.json", summary)
    print(format_results(manifest["plan"], summary))
    if "continuation" in samples:
        print(f"Sample: {samples['prompt']!r} -> {samples['continuation']!r}")
    if summary["stopped_by"] == "max_time":
        print("Stopped by trainer.max_time. The same command resumes.")
    print(f"Model: {run_directory.path / 'export'}\nReport: {run_directory.path / 'report.html'}")


def _read_example_sequences(data: MixtureDataModule, count: int) -> list[tuple[float, np.ndarray]]:
    """Returns the reward and encoded tokens of the first `count` sequences, preferring validation data."""
    splits = [
        (index, getattr(source, name))
        for name in ("validation", "train")
        for index, source in enumerate(data.sources)
    ]
    source_index, split = next((index, split) for index, split in splits if len(split.sequences))
    sequences = split.sequences[:count]
    encoded_tokens = read_encoded_tokens(data.sources, np.full(len(sequences), source_index), sequences)
    return [
        (float(reward), row.astype(np.int64))
        for reward, row in zip(sequences["reward"], encoded_tokens, strict=True)
    ]


@torch.no_grad()
def _generate_sample(model: Any, data: MixtureDataModule) -> dict[str, str]:
    """Returns a prompt from the data and a sampled continuation, or {} if a weight is not finite."""
    ((_, encoded_tokens),) = _read_example_sequences(data, 1)
    first_target_index = int(np.argmax(encoded_tokens & 1))
    prompt = (
        encoded_tokens[: first_target_index if first_target_index > 1 else min(24, len(encoded_tokens) - 1)]
        >> 1
    )
    max_new_tokens = min(_MAX_SAMPLE_TOKENS, data.settings.max_length - len(prompt))
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        return {}
    torch.default_generator.manual_seed(0)
    input_ids = torch.from_numpy(prompt)[None]
    eos_token_id = data.tokenizer.eos_token_id
    options = {
        "do_sample": True,
        "temperature": 0.7,
        "eos_token_id": eos_token_id,
        "pad_token_id": eos_token_id,
        "max_time": 15,
    }
    output = model.generate(
        input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=max_new_tokens, **options
    )
    new_ids = output[0, len(prompt) :]
    # A padded vocabulary has ids that the tokenizer lacks.
    new_ids = new_ids[new_ids < len(data.tokenizer)]
    return {"prompt": data.tokenizer.decode(prompt)[-200:], "continuation": data.tokenizer.decode(new_ids)}


@torch.no_grad()
def _compute_rollout_values(task: ValueModel, data: MixtureDataModule) -> dict[str, Any]:
    """Returns a few roll-outs with the predicted value of each token, for the report."""
    rollouts = []
    for reward, encoded_tokens in _read_example_sequences(data, _SAMPLE_ROLLOUT_COUNT):
        first_target_index, input_ids = int(np.argmax(encoded_tokens & 1)), encoded_tokens >> 1
        values = task.values(torch.from_numpy(input_ids)[None])[0, first_target_index:].tolist()
        # A token may hold part of a character, so the text is decoded as a stream.
        stream, backend = DecodeStream(skip_special_tokens=False), data.tokenizer.backend_tokenizer
        texts = [stream.step(backend, token) or "" for token in input_ids.tolist()]
        rollouts.append(
            {
                "prompt": "".join(texts[:first_target_index]),
                "reward": reward,
                "tokens": texts[first_target_index:],
                "values": values,
            }
        )
    return {"roll_outs": rollouts, "advantages": task.head.outcome.loss == "advantage"}
