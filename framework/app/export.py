"""`trimtab export`: a Hugging Face directory from a run's latest checkpoint."""

from pathlib import Path
from shutil import copytree

import transformers
from transformers import GenerationConfig

from framework.app.process import translate_resource_errors
from framework.app.run_directory import RunDirectory
from framework.errors import UserError, check_format
from framework.files import write_atomically
from framework.model.loading import create_config_from_description, open_model
from framework.model.value_head import OutcomeConfig
from framework.train.checkpoints import load_full_tensors, read_checkpoint
from framework.train.module import AUTO_CLASSES, CHECKPOINT_FORMAT, TrainingModule
from framework.train.tasks import CausalLM, ValueModel


def export(run: Path, out: Path, adapters: bool = False) -> None:
    run_directory = RunDirectory.open_existing(run)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty directory; give a new one.")
    with translate_resource_errors(out):
        write_export(load_task(run_directory), run_directory, out.resolve(), adapters)
    print(f"Exported step {run_directory.get_checkpoint_step()} to {out}")


def load_task(run: RunDirectory, for_scoring: bool = False) -> TrainingModule:
    """Returns the latest checkpoint's model on the CPU. The run's objective is not imported."""
    if (path := run.find_latest_checkpoint()) is None:
        raise UserError(
            f"{run.path} has no checkpoint yet; let it train until callbacks.checkpoint saves one."
        )
    transformers.logging.disable_progress_bar()
    checkpoint = read_checkpoint(path)
    check_format(str(path), checkpoint["trimtab"]["format"], CHECKPOINT_FORMAT)
    description = checkpoint["trimtab"]["model"]
    has_value_head = "outcome" in description
    if for_scoring and not has_value_head:
        raise UserError(
            f"{run.path} trained a language model; `score` needs a run of +experiment=value, "
            'or of an objective with head = "value".'
        )
    state = load_full_tensors(checkpoint["state_dict"])
    config = create_config_from_description(description)
    backbone = {
        key.removeprefix("model.").replace(".base_layer.", "."): value
        for key, value in state.items()
        if key.startswith("model.") and ".lora_" not in key
    }
    model_class = type(open_model(config, AUTO_CLASSES["value" if has_value_head else "language"]))
    model = model_class.from_pretrained(None, config=config, state_dict=backbone)
    model.name_or_path = description["name"]
    if description["generation"]:
        model.generation_config = GenerationConfig.from_dict(description["generation"])
    task: TrainingModule
    if has_value_head:
        roll_out_value = run.read_settings()["task"].get("roll_out_value")
        task = ValueModel(model, lora=description["lora"], roll_out_value=roll_out_value)
        task.add_head(OutcomeConfig(**description["outcome"]))
    else:
        task = CausalLM(model, lora=description["lora"])
    task.configure_model()
    # A subclass may have trained further parameters, which are no part of an export.
    task.load_state_dict({key: state[key] for key in task.state_dict()})
    return task.eval()


def write_export(task: TrainingModule, run: RunDirectory, out: Path, adapters: bool = False) -> None:
    if adapters and task.lora is None:
        raise UserError("--adapters needs a run that was trained with model.lora; leave it out.")
    with write_atomically(out) as partial_path:
        copytree(run.path / "tokenizer", partial_path)
        if adapters:
            # A value model's end token may have another embedding than its base model's.
            with_embeddings = isinstance(task, ValueModel) or "auto"
            task.adapters.save_pretrained(partial_path, save_embedding_layers=with_embeddings)
        else:
            (task.model if task.lora is None else task.adapters.merge_and_unload()).save_pretrained(
                partial_path
            )
        if isinstance(task, ValueModel):
            task.save_head(partial_path)
