"""Connects a `CurriculumPolicy` to a Trainer and its MixtureDataModule.

load_or_create_buckets   assigns the training groups to buckets: by length, by a field, or by initial loss
Curriculum               maps strata to buckets, passes each step's losses to the policy, applies its weights
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm import tqdm

from framework.callbacks.curriculum_policy import CurriculumPolicy
from framework.callbacks.observer import StepObserver, ensure_callback, resolve_output_directory
from framework.callbacks.rules import Evidence, Progress
from framework.data.loaders import MixtureData, get_mixture_data
from framework.data.padded import split_into_batches
from framework.data.sampling.buckets import (
    BUCKETS_FILE,
    Buckets,
    compute_column_means,
    compute_group_means,
    create_quantile_buckets,
    create_value_buckets,
)
from framework.data.sampling.mixture import Step, compute_weight_limits, iterate_steps_in_order
from framework.errors import UserError, check_number
from framework.files import JsonlLog
from framework.lightning_compat import should_update_logs
from framework.step_metrics import sum_over_ranks

_BUILT_IN_KEYS = ("source", "length", "loss", "perplexity")  # any other bucket key is a field of the records
_SCORING_TOKENS = 1 << 15


def load_or_create_buckets(
    trainer: Trainer, data: MixtureData, key: str, count: int, path: Path, is_resuming: bool
) -> Buckets:
    """Returns the buckets at `path`, first creating them unless they match these settings and this data."""
    sources = [[*source.fingerprint.values(), source.weight == 0] for source in data.mixture.sources]
    origin = f"{key} {count} {xxhash.xxh3_64_hexdigest(repr(sources).encode())}"
    # `origin` does not identify the model, so only the run that scored the records may reuse the scores.
    is_reusable = (
        path.exists()
        and (is_resuming or key not in ("loss", "perplexity"))
        and Buckets.load(path).origin == origin
    )
    if not trainer.strategy.broadcast(is_reusable):
        if is_resuming:
            raise UserError(
                f"Cannot resume: {path} is missing, or has other buckets than the curriculum now requests. "
                "Undo the change, or start a new run."
            )
        buckets = replace(_create_buckets(trainer, data, key, count), origin=origin)
        if trainer.is_global_zero:
            buckets.save(path)
        trainer.strategy.barrier()
    return Buckets.load(path)


def _create_buckets(trainer: Trainer, data: MixtureData, key: str, count: int) -> Buckets:
    sources = data.mixture.sources
    trained_indices = set(data.mixture.stratum_source.tolist())
    if key not in _BUILT_IN_KEYS:
        values = compute_column_means(
            [source if index in trained_indices else None for index, source in enumerate(sources)], key
        )
        distinct_values = np.unique(np.concatenate([means for means in values if means is not None]))
        # Quantiles of a few distinct values would put two of them in one bucket, and leave another empty.
        if key == "level" or len(distinct_values) <= count:
            return create_value_buckets(key, values, distinct_values)
        return create_quantile_buckets(key, values, count)
    losses = None if key == "length" else _compute_initial_losses(trainer, data, trained_indices)

    def compute_group_values(source_index: int) -> np.ndarray:
        split = sources[source_index].train
        return compute_group_means(
            split, split.sequences["length"].astype(float) if losses is None else losses[source_index]
        )

    values = [
        compute_group_values(index) if index in trained_indices else None for index in range(len(sources))
    ]
    return create_quantile_buckets(key, values, count)


@torch.no_grad()
def _compute_initial_losses(
    trainer: Trainer, data: MixtureData, source_indices: set[int]
) -> list[np.ndarray]:
    """Returns each source's per-sequence mean losses; zeros for a source not in `source_indices`."""
    module: Any = trainer.lightning_module
    if not hasattr(module, "sequence_losses"):
        raise UserError(
            "Buckets by loss need a method `sequence_losses(batch)` on your module, which returns the mean "
            "loss of each row."
        )
    splits = [source.train for source in data.mixture.sources]
    losses = [np.zeros(len(split.sequences)) for split in splits]
    steps = (
        step
        for step in iterate_steps_in_order(splits, _SCORING_TOKENS * trainer.world_size)
        if step.source_indices[0] in source_indices
    )
    training_modes = {submodule: submodule.training for submodule in module.modules()}
    module.eval()
    with trainer.precision_plugin.forward_context():
        for step in tqdm(steps, "Scoring records", disable=None if trainer.is_global_zero else True):
            losses[step.source_indices[0]][step.rows] = _compute_sequence_losses(trainer, data, step)
    for submodule, training in training_modes.items():
        submodule.training = training
    return losses


def _compute_sequence_losses(trainer: Trainer, data: MixtureData, step: Step) -> np.ndarray:
    module: Any = trainer.lightning_module
    if data.layout == "packed":
        return module.sequence_losses(trainer.strategy.batch_to_device(data.pack_step(step)))
    losses, world_size = torch.zeros(len(step), device=module.device), trainer.world_size
    batches_per_rank = -(-len(step) // (world_size * (data.settings.batch_size or 8)))
    batch_indices = split_into_batches(step.groups["count"], batches_per_rank * world_size)
    for indices in batch_indices[trainer.global_rank :: world_size]:
        batch = trainer.strategy.batch_to_device(data.create_padder("train")(step, indices))
        losses[torch.from_numpy(indices)] = module.sequence_losses(batch).float()[: len(indices)]
    return sum_over_ranks(losses).cpu().numpy()


class Curriculum(Callback):
    """Sets a MixtureDataModule's sampling weights from the training losses, as `rule` decides.

    Weights selected after step n first apply to step n + 1, on every rank, whatever was prefetched.
    `buckets` is "source", "level" (of synthetic sources), or what to take `count` quantiles of: "length",
    "loss", "perplexity" or a numeric field. A source without that field keeps its configured weight.
    In your own module, return `{"loss": loss, "sequence_losses": mean loss of each row}` from
    `training_step`. The history and the buckets go in `dirpath`, by default the Trainer's log directory.
    """

    def __init__(
        self,
        rule: Callable[[Evidence], Any] | None = None,
        buckets: str = "source",
        count: int = 4,
        every_n_steps: int = 50,
        dirpath: str | Path | None = None,
    ) -> None:
        check_number("curriculum.count", count, 1, 10_000, integer=True)
        check_number("curriculum.every_n_steps", every_n_steps, 1, integer=True)
        self.rule = rule or Progress()
        self.bucket_key, self.bucket_count = buckets, count
        self.every_n_steps, self.dirpath = every_n_steps, dirpath
        # The policy needs the buckets, which may need the model, so it is created in `on_train_start`.
        self._has_policy = False
        self._loaded_state: dict[str, Any] | None = None

    @property
    def weights(self) -> np.ndarray:
        return self.policy.weights

    @property
    def history(self) -> np.ndarray:
        return self.policy.history

    def get_data_requirements(self, kept_columns: Sequence[str]) -> dict[str, Any]:
        """Returns the data settings that the buckets need, given the columns that are kept anyway."""
        if self.bucket_key in (*_BUILT_IN_KEYS, "level", *kept_columns):
            return {}
        return {"keep_columns": (*kept_columns, self.bucket_key)}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if (data := get_mixture_data(trainer)) is None:
            raise UserError("Curriculum steers a MixtureDataModule; pass one as `datamodule=`.")
        data.require_settings(**self.get_data_requirements(data.settings.keep_columns))
        self.data, self.observer = data, ensure_callback(trainer, StepObserver, StepObserver, self)
        self.output_directory = resolve_output_directory(trainer, self.dirpath)
        self.decision_log = JsonlLog(self.output_directory / "curriculum_history.jsonl")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state, self._loaded_state = self._loaded_state, None
        self.policy, self._has_policy = self._create_policy(self._assign_buckets(trainer, state)), True
        if state:
            self.policy.load_state_dict(state | {"step": trainer.global_step})
            is_new_decision = state["prior"] != self.policy.prior.tolist()
        else:
            self.policy.step, is_new_decision = trainer.global_step, True
            self.policy.select_weights(self._count_passes())
        self._apply_weights()
        if trainer.is_global_zero:
            self.decision_log.truncate_after(trainer.global_step - is_new_decision if state else -1)
        if is_new_decision:
            self._log_decision(trainer, self.policy.summarize_interval())

    def _assign_buckets(self, trainer: Trainer, state: dict[str, Any] | None) -> list[str]:
        """Splits the sources into buckets, and returns their names; none if the buckets are the sources."""
        self.buckets_path = self.output_directory.absolute() / BUCKETS_FILE
        if self.bucket_key == "source":
            return []
        if state and not self.dirpath:
            self.buckets_path = Path(state["buckets_path"])
        buckets = load_or_create_buckets(
            trainer, self.data, self.bucket_key, self.bucket_count, self.buckets_path, bool(state)
        )
        self.data.set_buckets(buckets.group_bucket_indices)
        return buckets.names

    def _create_policy(self, bucket_names: list[str]) -> CurriculumPolicy:
        """Returns a policy for these buckets and one more per unsplit source, and maps the strata to them."""
        mixture = self.data.mixture
        unsplit_indices = [
            index
            for index, source in enumerate(mixture.sources)
            if len(source.train.groups) and (not mixture.buckets or mixture.buckets[index] is None)
        ]
        self._names = bucket_names + [mixture.sources[index].name for index in unsplit_indices]
        source_buckets = len(bucket_names) + np.searchsorted(unsplit_indices, mixture.stratum_source)
        self._stratum_buckets = np.where(mixture.stratum_bucket >= 0, mixture.stratum_bucket, source_buckets)
        prior = self._sum_by_bucket(mixture.prior)
        is_capped = getattr(self.rule, "online", True) and mixture.sampling_config.epochs is None
        return CurriculumPolicy(
            self._names,
            self.rule,
            prior=prior,
            every_n_steps=self.every_n_steps,
            controlled_count=len(bucket_names) or None,
            weight_limits=prior * self._compute_growth_limits() if is_capped else None,
        )

    def _compute_growth_limits(self) -> np.ndarray:
        """Returns the factor by which each bucket can grow until one of its strata reaches `max_passes`."""
        mixture = self.data.mixture
        budget = mixture.compute_budget(mixture.sampling_weights)
        limits = compute_weight_limits(mixture.planner.sizes, budget, mixture.sampling_config.max_passes)
        growth_limits = np.full(len(self._names), 1e12)
        # At least 1, because a configured weight may exceed the limit.
        np.minimum.at(growth_limits, self._stratum_buckets, np.maximum(limits / mixture.prior, 1))
        return growth_limits

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not self.observer.step_ended:
            return
        self._record_step(trainer)
        policy, ends_interval = self.policy, self.policy.is_interval_complete
        if ends_interval or not policy.online:
            previous_weights, summary = policy.weights, policy.summarize_interval()
            weights = policy.select_weights(self._count_passes(), trainer.strategy.broadcast)
            if ends_interval or not np.array_equal(weights, previous_weights):
                self._apply_weights()
                self._log_decision(trainer, summary)
        if ends_interval or should_update_logs(trainer):
            named_weights = zip(policy.names, policy.weights.tolist(), strict=True)
            pl_module.log_dict({f"curriculum/{name}": weight for name, weight in named_weights}, batch_size=1)

    def _record_step(self, trainer: Trainer) -> None:
        outcome, step = self.observer.outcome, self.data.step
        losses = None if outcome is None else outcome.sequence_losses
        if losses is None and self.policy.online:
            raise UserError(
                "Curriculum needs each sequence's loss. Return them from training_step as "
                '{"loss": loss, "sequence_losses": tensor with the mean loss of each row of the batch}.'
            )
        if outcome is None or outcome.skipped or losses is None or step is None:
            self.policy.record_step(step=trainer.global_step)
        else:
            bucket_indices = self._stratum_buckets[step.stratum_indices]
            self.policy.record_step(
                bucket_indices, losses, step.sequences["targets"], step=trainer.global_step
            )

    def _sum_by_bucket(self, stratum_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._stratum_buckets, stratum_values, len(self._names))

    def _count_passes(self) -> np.ndarray:
        group_counts = self._sum_by_bucket(self.data.mixture.planner.counts)
        return self._sum_by_bucket(self.data.cursor.drawn) / np.maximum(group_counts, 1)

    def _apply_weights(self) -> None:
        factors = self.policy.weights[self._stratum_buckets] / self.policy.prior[self._stratum_buckets]
        self.data.reweight(self.data.mixture.prior * factors)

    def _log_decision(self, trainer: Trainer, interval_summary: dict[str, list[float]]) -> None:
        if trainer.is_global_zero:
            step, weights = trainer.global_step, self.policy.weights.tolist()
            entry = {"step": step, "applies_from": step + 1, "buckets": self._names, "weights": weights}
            self.decision_log.append(entry | interval_summary)

    def state_dict(self) -> dict[str, Any]:
        if not self._has_policy:
            return self._loaded_state or {}
        state = self.policy.state_dict()
        del state["step"]  # the Trainer stores it
        return state | {"buckets_path": str(self.buckets_path)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_state = state_dict
