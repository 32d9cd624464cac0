"""The LightningModule that runs every objective. One Lightning batch is one optimizer step.

setup, configure_model: add the head, materialize the weights and shard them
on_fit_start:           compare the packed model with plain transformers
training_step:          forward and backward for each micro-batch ─► per-sequence losses over all ranks
measure_step:           the loss, the gradient norm and those losses reach the host in one copy
callbacks:              may skip the update; then clipping, then the optimizer
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedModel

from framework.data.datamodule import MixtureDataModule
from framework.data.packed import MicroBatch, PackedStep
from framework.data.sampling.mixture import Step
from framework.data.sampling.placement import GroupShapes, measure_prefix_groups
from framework.data.settings import NO_ACCUMULATION_MESSAGE
from framework.errors import UserError, check_choice, check_format
from framework.hardware import get_peak_flops
from framework.lightning_compat import should_update_logs
from framework.model.attention import SEGMENT_ATTENTION, compute_hidden_states
from framework.model.check import check_config, check_packing
from framework.model.cost import Cost
from framework.model.cpu import patch_norm_and_rotary_modules
from framework.model.loading import (
    ModelSource,
    add_adapters,
    check_description,
    describe_model,
    get_blocks,
    materialize_weights,
    open_model,
    shard_module,
)
from framework.model.loss import Head, compute_cross_entropy, compute_log_probs
from framework.model.segments import Segments
from framework.model.value_head import OutcomeConfig, ValueHead
from framework.objectives.base import Objective, TokenObjective
from framework.objectives.rewards import reset_end_token
from framework.optim.optimizers import AdamW, create_parameter_groups
from framework.optim.schedules import Cosine
from framework.step_metrics import StepOutcome, compute_gradient_norm, get_gradients
from framework.train.step_loss import StepLoss

CHECKPOINT_FORMAT = 1
AUTO_CLASSES: dict[str, Any] = {"language": AutoModelForCausalLM, "value": AutoModel}  # by `Objective.head`
# A pretrained model would forget what it knows at a rate that suits training from scratch.
_FINE_TUNING_LR = 2e-5
_ADAPTER_LR = 2e-4
_COMPUTE_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class TrainingModule(LightningModule):
    """Trains a transformers model on `objective`, over a MixtureDataModule's packed steps.

    `model` is a transformers model, a config to initialize, or a name. `optimizer` is a function of the
    parameter groups, and `scheduler` a function of (updates done, total updates) that scales its rate.
    `lora` has the arguments of `peft.LoraConfig`. With a value head, `roll_out_value` makes a roll-out's
    value that of its "last" target token (the default), or the "mean" or "min" over them.
    """

    model: PreTrainedModel
    head: ValueHead  # only if the objective's head is "value"
    adapters: Any  # with LoRA, PEFT's wrapper around `model`

    def __init__(
        self,
        model: ModelSource,
        objective: Objective,
        *,
        optimizer: Callable[[list[dict[str, Any]]], torch.optim.Optimizer] | None = None,
        scheduler: Callable[[int, int], float] | None = None,
        lora: Mapping[str, Any] | None = None,
        roll_out_value: str | None = None,
        activation_checkpointing: bool = False,
        compile: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(objective, Objective):
            raise UserError(
                f"objective is {objective!r}; give an instance of a framework.Objective subclass."
            )
        if (
            not isinstance(objective, TokenObjective)
            and type(objective).compute_loss is Objective.compute_loss
        ):
            raise UserError(
                f"{type(objective).__name__} has no loss; define its method compute_loss(self, group)."
            )
        check_choice(f"{type(objective).__name__}.head", objective.head, AUTO_CLASSES)
        self.objective, self.has_value_head = objective, objective.head == "value"
        self.roll_out_value = "last" if roll_out_value is None else roll_out_value
        check_choice("task.roll_out_value", self.roll_out_value, ("last", "mean", "min"))
        if roll_out_value and not self.has_value_head:
            raise UserError("task.roll_out_value applies only to an objective with a value head; remove it.")
        self.seed, self.lora = seed, None if lora is None else dict(lora)
        self.make_optimizer, self.schedule = optimizer, scheduler or Cosine()
        self.activation_checkpointing, self.compile_blocks = activation_checkpointing, compile
        model = getattr(model, "base_model", model) if self.has_value_head else model
        self.model = open_model(model, AUTO_CLASSES[objective.head])
        self.is_pretrained = bool(self.model.name_or_path) and self.model.device.type != "meta"
        self.outcome: StepOutcome | None = None
        self.validation: dict[str, Any] = {}
        self.step_started = 0.0  # by time.perf_counter; saving and validation come before it
        self._is_set_up = self._is_built = self._is_checked = False

    def forward(self, batch: MicroBatch, weights: torch.Tensor | None = None) -> Any:
        """Returns each target token's output: its log-probability, or the value head's score.

        With `weights`, a language head returns the result of `compute_cross_entropy` instead.
        """
        segments = Segments(batch.lengths, batch.parents, batch.positions)
        hidden = compute_hidden_states(self.model, batch.input_ids, segments)
        if self.has_value_head:
            return self.head(hidden.index_select(0, batch.target_indices))
        hidden, labels = hidden.index_select(0, batch.context_indices), batch.input_ids[batch.target_indices]
        if weights is None:
            return compute_log_probs(hidden, Head.from_model(self.model), labels)
        return compute_cross_entropy(hidden, Head.from_model(self.model), labels, weights)

    @property
    def data(self) -> MixtureDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, MixtureDataModule):
            raise UserError(f"{type(self).__name__} needs `datamodule=MixtureDataModule(...)`.")
        return data

    # Building

    def setup(self, stage: str) -> None:
        if self.trainer.accumulate_grad_batches != 1:
            raise UserError(NO_ACCUMULATION_MESSAGE)
        check_choice("trainer.precision", self.trainer.precision, _COMPUTE_DTYPES)
        self.data.layout, self._is_set_up = "packed", True
        if self.objective.requires_rewards:
            self.data.require_settings(rewards="required")
        check_config(self.model.config, self.data.settings.max_length, len(self.data.tokenizer))
        if self.has_value_head:
            if not hasattr(self, "head"):
                self.add_head(self.objective.choose_outcome(self.data.sources))
                if self.is_pretrained:
                    reset_end_token(self.model, self.data.tokenizer.eos_token_id, self.data.sources)
            self.objective.prepare_labels(self.data.sources, self.head.outcome)

    def add_head(self, outcome: OutcomeConfig) -> None:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(self.seed)
            config = self.model.config.get_text_config()
            self.head = ValueHead(getattr(config, "word_embed_proj_dim", config.hidden_size), outcome)

    def configure_model(self) -> None:
        """Materializes the weights, and shards them if the strategy is FSDP."""
        if not self._is_built:
            # Lightning makes the GPU the default device here, but weights are drawn from a CPU generator.
            with torch.device("cpu"):
                self._build_model(self.device_mesh)
            self._is_built = True
        if self._is_set_up:
            self.data.placement = replace(
                self.data.placement,
                attention_cost=self.cost.attention_cost,
                lockstep=self.device_mesh is not None,
                keep_groups=not isinstance(self.objective, TokenObjective),
            )

    def _build_model(self, mesh: Any) -> None:
        model = self.model
        bf16 = mesh is not None and self.trainer.precision == "bf16-mixed"
        if self.lora is not None:
            if any(parameter.is_meta for parameter in model.parameters()):
                materialize_weights(model, self.seed, lambda block: None)
            vars(self)["adapters"] = add_adapters(model, self.lora, self.seed)  # not a second submodule
        if self.activation_checkpointing:
            model.activation_checkpointing_enable()
        if not self.compile_blocks:  # the compiler fuses the plain code itself
            patch_norm_and_rotary_modules(model)
        self.cost = Cost.from_model(model)
        materialize_weights(
            model, self.seed, lambda block: None if mesh is None else shard_module(block, mesh, bf16)
        )
        model.config._attn_implementation = SEGMENT_ATTENTION
        if mesh is not None:
            shard_module(self, mesh, bf16)
            register_fsdp_forward_method(self, "_check_packing")
        self.train()

    def cpu(self) -> Self:
        """Lightning calls this after any error, even while the weights are on the meta device."""
        return super().cpu() if self._is_built else self

    def estimate_cost(self) -> Cost:
        """Returns the model's cost without materializing its weights."""
        meta_model = open_model(self.model.config, AUTO_CLASSES[self.objective.head])
        if self.lora is not None:
            with torch.device("meta"):
                add_adapters(meta_model, self.lora, self.seed)
        return Cost.from_model(meta_model)

    def on_fit_start(self) -> None:
        if self._is_checked:
            return
        was_training = self.training
        self.eval()
        with torch.no_grad():
            self._check_packing(_COMPUTE_DTYPES[self.trainer.precision])
        self.train(was_training)
        self._reshard_root()
        self._is_checked = True
        for block in get_blocks(self.model) if self.compile_blocks else ():
            block.compile(dynamic=True)

    on_validation_start = on_fit_start

    def _check_packing(self, dtype: torch.dtype) -> None:
        """Runs as an FSDP forward method, which under torch 2.11 must have an argument."""
        check_packing(self.model, self.data.settings.max_length, self.device, dtype, not self.has_value_head)

    def _reshard_root(self) -> None:
        """FSDP leaves the root's weights gathered after a forward pass with no backward pass."""
        if self.device_mesh is not None:
            self.reshard()  # type: ignore[operator]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = create_parameter_groups(self, get_blocks(self.model))
        if self.make_optimizer is not None:
            optimizer = self.make_optimizer(groups)
        elif self.is_pretrained:
            optimizer = AdamW(groups, _FINE_TUNING_LR if self.lora is None else _ADAPTER_LR, weight_decay=0.0)
        else:
            optimizer = AdamW(groups)
        # The current settings override those that a checkpoint restores.
        self._group_settings = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
        return optimizer

    # Training

    def on_train_start(self) -> None:
        self.step_started = time.perf_counter()

    def training_step(self, batch: PackedStep, batch_idx: int) -> torch.Tensor:
        self._begin_step(self.trainer.optimizers[0])
        step_loss = StepLoss(self, self.objective, batch, self.device)
        for count, loss in enumerate(step_loss.iterate_losses(self.trainer.world_size), 1):
            # Lightning runs the last backward pass, in which DDP reduces the gradients.
            if count < len(batch.micro_batches):
                with torch.autocast(self.device.type, enabled=False):
                    self.trainer.strategy.backward(loss, None)
        value, loss_sums = step_loss.reduce_losses()
        self._measurements = torch.cat([value[None], loss_sums])
        self._group_weights = (
            None if isinstance(self.objective, TokenObjective) else step_loss.sequence_weights
        )
        return loss - loss.detach() + value  # this rank's gradient, with the value of the entire step

    def _begin_step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        self.outcome = None
        factor = self.schedule(self.global_step, self.data.mixture.total_steps)
        for group, settings in zip(optimizer.param_groups, self._group_settings, strict=True):
            group.update(settings, lr=settings["lr"] * factor)
        # Dropout depends on the step alone, so no generator's state has to be saved.
        seed = int(
            np.random.SeedSequence([self.seed, self.global_step, self.global_rank]).generate_state(1)[0]
        )
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def optimizer_zero_grad(self, *_: Any) -> None:
        """Lightning calls this after `training_step`, which would lose all but the last micro-batch."""

    def measure_step(self, optimizer: torch.optim.Optimizer) -> StepOutcome:
        """Returns this step's outcome, once its gradients are complete."""
        if self.outcome is None:
            norm = compute_gradient_norm(self.trainer, optimizer)
            values = torch.cat([norm[None].to(self.device), self._measurements]).cpu().double().numpy()
            assert self.data.step is not None
            losses = values[2:] / self.data.step.sequences["targets"]
            self.outcome = StepOutcome(
                float(values[1]), float(values[0]), losses, sequence_weights=self._group_weights
            )
        return self.outcome

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        outcome = self.measure_step(optimizer)
        if not gradient_clip_val or outcome.skipped:
            return
        if gradient_clip_algorithm == "value":
            for grad in get_gradients(optimizer):
                grad.clamp_(-gradient_clip_val, gradient_clip_val)
        elif outcome.grad_norm > gradient_clip_val:
            torch._foreach_mul_(get_gradients(optimizer), gradient_clip_val / (outcome.grad_norm + 1e-6))

    def on_train_batch_end(self, outputs: Any, batch: PackedStep, batch_idx: int) -> None:
        seconds = time.perf_counter() - self.step_started
        if should_update_logs(self.trainer):
            self.log_dict(self._compute_step_metrics(batch.step, seconds), batch_size=1)
        self.step_started = time.perf_counter()

    def _compute_step_metrics(self, step: Step, seconds: float) -> dict[str, float]:
        assert self.outcome is not None
        metrics = {
            "train/loss": self.outcome.loss,
            "train/grad_norm": self.outcome.grad_norm,
            "train/lr": self.trainer.optimizers[0].param_groups[0]["lr"],
            "train/tokens_per_second": float(step.sequences["length"].sum()) / seconds,
        }
        if peak := get_peak_flops(self.device):
            metrics["train/mfu"] = self.count_flops(step) / seconds / peak / self.trainer.world_size
        return metrics

    def count_flops(self, step: Step) -> float:
        """Returns the FLOPs of a training step over all ranks, with each shared prefix counted once."""
        shapes = GroupShapes.from_step(step)
        tokens, squares = measure_prefix_groups(shapes, self.data.placement.build_prefix_groups(shapes))
        return float(
            self.cost.estimate_flops(tokens.sum(), step.sequences["targets"].sum(), squares.sum() / 2)
        )

    # Validation

    def sequence_losses(self, batch: PackedStep) -> np.ndarray:
        """Returns the loss of each of the step's sequences. All ranks must call this together."""
        return self._evaluate_batch(batch)[1]

    @torch.no_grad()
    def _evaluate_batch(self, batch: PackedStep) -> tuple[StepLoss, np.ndarray]:
        step_loss = StepLoss(self, self.objective, batch, self.device)
        list(step_loss.iterate_losses(self.trainer.world_size))
        self._reshard_root()
        return step_loss, step_loss.reduce_losses()[1].cpu().double().numpy() / step_loss.target_counts

    def on_validation_epoch_start(self) -> None:
        self._validation_sums = np.zeros((2, len(self.data.sources)))
        self._value_validation = (
            self.objective.create_validation(self.head, self.roll_out_value) if self.has_value_head else None
        )

    def validation_step(self, batch: PackedStep, batch_idx: int) -> None:
        step_loss, losses = self._evaluate_batch(batch)
        weights, source_count = step_loss.sequence_weights, len(self.data.sources)
        self._validation_sums[0] += np.bincount(batch.step.source_indices, losses * weights, source_count)
        self._validation_sums[1] += np.bincount(batch.step.source_indices, weights, source_count)
        if self._value_validation:
            self._value_validation.update(batch.step, step_loss.labels, step_loss.outputs)

    def on_validation_epoch_end(self) -> None:
        sums = zip(self.data.sources, *self._validation_sums.tolist(), strict=True)
        by_source = {source.name: loss / weight for source, loss, weight in sums if weight}
        mean = float(np.mean(list(by_source.values())))
        metrics = self._value_validation.compute() if self._value_validation else {}
        self.validation = {"val_loss": mean, "source_val_loss": by_source, "metrics": metrics}
        logged = {"loss": mean, **{f"loss/{name}": loss for name, loss in by_source.items()}, **metrics}
        # Every rank has the same numbers; `sync_dist` only tells Lightning not to warn.
        self.log_dict({f"val/{key}": value for key, value in logged.items()}, batch_size=1, sync_dist=True)

    def on_validation_end(self) -> None:
        self.step_started = time.perf_counter()

    # Checkpoints

    def _describe_model(self) -> dict[str, Any]:
        """Returns enough to rebuild the model and its head without the settings or the original files."""
        head = {"outcome": asdict(self.head.outcome)} if self.has_value_head else {}
        return (
            describe_model(self.model, task=AUTO_CLASSES[self.objective.head].__name__, lora=self.lora) | head
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["trimtab"] = {"format": CHECKPOINT_FORMAT, "model": self._describe_model()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format("The checkpoint", checkpoint["trimtab"]["format"], CHECKPOINT_FORMAT)
        description = checkpoint["trimtab"]["model"]
        if self.has_value_head and not hasattr(self, "head"):  # in `load_from_checkpoint`, with no data
            self.add_head(OutcomeConfig(**description["outcome"]))
        check_description(description, self._describe_model())
