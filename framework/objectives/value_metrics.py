"""A value head's metrics: how well token values match outcomes, and how well they rank roll-outs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_stat_scores

from framework.data.packed import MicroBatch
from framework.data.sampling.mixture import Step
from framework.model.value_head import ValueHead, reduce_token_values
from framework.step_metrics import sum_over_ranks

_REGRESSION_METRICS = ("mse", "r2", "explained_variance", "count")


class ValueMetrics(Metric):
    """Regression and classification metrics of predictions against labels. An undefined ratio is NaN.

    A prediction or label above 0.5 is positive. AUROC comes from histograms of `bins` bins over [0, 1].
    It keeps its own sums because torchmetrics' regression classes keep fp32, and report 0 when undefined.
    """

    full_state_update = False
    sums: torch.Tensor
    counts: torch.Tensor
    histograms: torch.Tensor

    def __init__(self, bins: int = 4096, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("sums", torch.zeros(4, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(4, dtype=torch.long), dist_reduce_fx="sum")
        self.add_state("histograms", torch.zeros(2, bins, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: torch.Tensor, labels: torch.Tensor) -> None:
        if predictions.shape != labels.shape:
            raise ValueError(
                f"predictions have shape {tuple(predictions.shape)}, labels {tuple(labels.shape)}."
            )
        if not labels.numel():
            return
        predictions, labels = predictions.detach().flatten().double(), labels.flatten().double()
        errors, is_positive = predictions - labels, (labels > 0.5).long()
        self.sums += torch.stack([errors.sum(), errors.square().sum(), labels.sum(), labels.square().sum()])
        self.counts += binary_stat_scores((predictions > 0.5).long(), is_positive, validate_args=False)[:4]
        bins = self.histograms.shape[1]
        bin_indices = (predictions.nan_to_num() * bins).clamp(0, bins - 1).long() + bins * is_positive
        self.histograms += torch.bincount(bin_indices, minlength=2 * bins).view(2, bins)

    def compute(self) -> dict[str, torch.Tensor]:
        tp, fp, tn, fn = self.counts.double()
        count = tp + fp + tn + fn
        bias, mse, mean, mean_square = self.sums / count
        variance = mean_square - mean**2
        variance = torch.where(variance > 1e-12 * mean_square, variance, torch.nan)
        recall, specificity = tp / (tp + fn), tn / (tn + fp)
        negatives, positives = self.histograms.double()
        ordered_pair_count = positives @ (negatives.cumsum(0) - negatives / 2)
        return {
            "mse": mse,
            "r2": 1 - mse / variance,
            "explained_variance": 1 - (mse - bias**2) / variance,
            "accuracy": (tp + tn) / count,
            "precision": tp / (tp + fp),
            "recall": recall,
            "specificity": specificity,
            "f1": 2 * tp / (2 * tp + fp + fn),
            "balanced_accuracy": (recall + specificity) / 2,
            "auroc": ordered_pair_count / (positives.sum() * negatives.sum()),
            "tp": tp,
            "fp": fp,
            "tn": tn,
            "fn": fn,
            "count": count,
        }


class ValueValidation:
    """Accumulates the ranking metrics of one validation, and ValueMetrics for each of `windows`."""

    def __init__(
        self, head: ValueHead, roll_out_value: str, windows: Sequence[tuple[int, int | None]]
    ) -> None:
        self.head, self.roll_out_value = head, roll_out_value
        self.window_metrics = {window: ValueMetrics().to(head.output.weight.device) for window in windows}
        self.roll_outs: list[tuple[np.ndarray, ...]] = []

    def update(self, step: Step, labels: torch.Tensor, scores: list[tuple[MicroBatch, torch.Tensor]]) -> None:
        """Adds one batch. `labels` has an entry per sequence, and one for dummy batches. A collective."""
        labels, values = self.head.outcome.compute_target_values(labels), torch.zeros_like(labels)
        for micro_batch, token_scores in scores:
            token_values, indices = self.head.compute_values(token_scores), micro_batch.sequence_indices
            sequence_indices, counts = indices.unique_consecutive(return_counts=True)
            values[sequence_indices] = reduce_token_values(token_values, counts, self.roll_out_value)
            offsets = (counts.cumsum(0) - counts).repeat_interleave(counts)
            ordinals = torch.arange(1, len(offsets) + 1, device=labels.device) - offsets
            for window, metric in self.window_metrics.items():
                selected = is_in_window(ordinals, *window) & (indices < len(step))
                metric.update(token_values[selected], labels[indices[selected]])
        rewards = torch.tensor(step.sequences["reward"].astype(np.float64))
        rewards, values = self.head.outcome.compute_target_values(rewards), sum_over_ranks(values)[:-1]
        self.roll_outs.append((values.cpu().double().numpy(), rewards.numpy(), step.problem_ids))

    def compute(self) -> dict[str, float]:
        """Returns the metrics over all ranks. A collective."""
        is_regression = not self.head.outcome.is_probability
        results = compute_ranking_metrics(*map(np.concatenate, zip(*self.roll_outs, strict=True)))
        if not is_regression:
            results.pop("rank_correlation", None)
        for (start, end), metric in self.window_metrics.items():
            metric.update(torch.zeros(0), torch.zeros(0))  # a rank may have had no data
            suffix = "" if (start, end) == (1, None) else f"/tokens_{start}_{end or 'end'}"
            if (computed := metric.compute())["count"]:
                names = _REGRESSION_METRICS if is_regression else computed
                results |= {name + suffix: float(computed[name]) for name in names}
        return results


def is_in_window(ordinals: torch.Tensor, start: int, end: int | None) -> torch.Tensor:
    """Returns whether `start <= ordinals < end`, where `ordinals` count a sequence's target tokens from 1."""
    return (ordinals >= start) if end is None else (ordinals >= start) & (ordinals < end)


def compute_ranking_metrics(
    values: np.ndarray, rewards: np.ndarray, problem_ids: np.ndarray
) -> dict[str, float]:
    """Returns means over the problems with several roll-outs. Those tied for the best value are averaged."""
    order = np.argsort(problem_ids, kind="stable")
    groups = [g for g in np.split(order, np.flatnonzero(np.diff(problem_ids[order])) + 1) if len(g) > 1]
    if not groups:
        return {}
    # With a NaN among the values, none is the best and the result is NaN.
    with np.errstate(invalid="ignore"):
        best = [(rewards[g] @ (is_best := values[g] == values[g].max())) / is_best.sum() for g in groups]
    correlations = [
        np.corrcoef(_compute_ranks(values[g]), _compute_ranks(rewards[g]))[0, 1]
        for g in groups
        if np.ptp(values[g]) > 0 and np.ptp(rewards[g]) > 0
    ]
    return {
        "best_of_n": float(np.mean(best)),
        "random_pick": float(np.mean([rewards[g].mean() for g in groups])),
        "oracle": float(np.mean([rewards[g].max() for g in groups])),
        "rank_correlation": float(np.mean(correlations)) if correlations else np.nan,
        "problems": len(groups),
    }


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Returns the ranks of `values`, up to scale and offset. Ties get the mean of their ranks."""
    ordered = np.sort(values)
    return ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")
