import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn import metrics

from framework import ValueMetrics
from framework.objectives.value_metrics import compute_ranking_metrics, is_in_window


def compute_metrics(predictions, labels, parts=1):
    metric = ValueMetrics()
    for pair in zip(
        torch.as_tensor(predictions).chunk(parts), torch.as_tensor(labels).chunk(parts), strict=True
    ):
        metric.update(*pair)
    return {name: value.item() for name, value in metric.compute().items()}


def test_metrics_equal_reference_values():
    predictions = [0.9, 0.2, 0.65, 0.4, 0.55, 0.1, 0.8, 0.3, 0.7, 0.45, 0.05, 0.95]
    actual = compute_metrics(predictions, [1, 0, 1, 1, 0, 0, 1, 0, 0, 1, 0, 0], parts=3)
    expected = {"count": 12, "explained_variance": 0.115214, "r2": 0.083714, "mse": 0.222708}
    expected |= {
        "accuracy": 0.583333,
        "precision": 0.5,
        "recall": 0.6,
        "specificity": 0.571429,
        "f1": 0.545455,
    }
    expected |= {"balanced_accuracy": 0.585714, "tp": 3, "fp": 3, "tn": 4, "fn": 2, "auroc": 25 / 35}
    assert actual == pytest.approx(expected, abs=1e-6)


def test_scikit_learn_agrees():
    rng = np.random.default_rng(0)
    predictions = rng.random(5000)
    labels = (rng.random(5000) < predictions**2).astype(int)
    actual, predicted_labels = compute_metrics(predictions, labels, parts=7), predictions > 0.5
    assert actual["auroc"] == pytest.approx(metrics.roc_auc_score(labels, predictions), abs=1e-3)
    for name in ("r2", "explained_variance"):
        assert actual[name] == pytest.approx(getattr(metrics, f"{name}_score")(labels, predictions))
    for name in ("accuracy", "precision", "recall", "f1", "balanced_accuracy"):
        assert actual[name] == pytest.approx(getattr(metrics, f"{name}_score")(labels, predicted_labels))


def test_an_undefined_ratio_is_nan():
    actual = compute_metrics([0.1, 0.2], [0, 0])
    undefined = {"r2", "explained_variance", "precision", "recall", "f1", "balanced_accuracy", "auroc"}
    assert {name for name, value in actual.items() if np.isnan(value)} == undefined


def test_position_window_counts_target_tokens_from_one():
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 0], [0, 1, 1, 0, 1, 1, 0, 0]])
    assert (mask & is_in_window(mask.cumsum(1), 2, 4)).int().tolist() == [
        [0, 0, 0, 1, 1, 0, 0, 0],
        [0, 0, 1, 0, 1, 0, 0, 0],
    ]


def test_ranking_metrics_equal_plain_formulas():
    values, rewards = np.array([0.1, 5, 0.9, 5, 0.5, 1, 7]), np.array([0, 1, 2, 0, 2, 4, 9.0])
    actual = compute_ranking_metrics(values, rewards, np.array([3, 8, 3, 8, 3, 8, 1]))
    correlation = np.mean([spearmanr(values[g], rewards[g]).statistic for g in ([0, 2, 4], [1, 3, 5])])
    expected = {
        "best_of_n": 1.25,
        "random_pick": 1.5,
        "oracle": 3,
        "rank_correlation": correlation,
        "problems": 2,
    }
    assert actual == pytest.approx(expected)
