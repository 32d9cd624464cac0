import numpy as np
import pytest

from framework import SpikeMonitor
from framework.callbacks.spike_score import SpikeScore

# fmt: off
LOSS = [2.992, 3.005, 2.973, 3.5, 2.932, 2.944, 2.973, 2.943, 2.951, 2.917, 2.912, 2.896, 2.83, 2.896, 4.2,
        2.865, 3.9, 2.778, 2.793, 2.796, 2.809, 2.789, 2.796, 2.751, 2.769, 2.762, 2.72, 2.782, 2.737, 2.746,
        2.681, 2.668, 2.67, 1.0, 2.679, 2.657, 9.0, 2.601, 2.604, 2.647]
NORM = [0.96, 1.012, 1.021, 0.926, 1.002, 1.065, 0.899, 0.984, 0.995, 0.959, 1.025, 0.997, 0.927, 1.041,
        1.033, 1.047, 1.072, 1.018, 1.006, 0.935, 1.031, 0.969, 0.977, 0.937, 0.952, 0.973, 1.064, 2.5, 0.927,
        1.012, 1.072, 1.029, 0.905, 0.874, 1.018, 0.963, 7.0, 1.049, 1.055, 1.008]
# fmt: on


@pytest.mark.parametrize("resume", [False, True])
def test_scores_match_reference_values(resume):
    monitor, spikes, rolling, total = SpikeMonitor(8, 20), [], [], []
    for step, (loss, norm) in enumerate(zip(LOSS, NORM, strict=True), 1):
        if resume:
            state, monitor = monitor.state_dict(), SpikeMonitor(8, 20)
            monitor.load_state_dict(state)
        spikes += [step] * bool(monitor.score.record_step({"loss": loss, "grad_norm": norm}))
        rolling.append(monitor.score.compute_scores().get("spike/SpikeScore"))
        total.append(monitor.score.compute_scores().get("spike/SpikeScore (total)"))
    assert spikes == [15, 28, 37]
    assert rolling == [None] * 19 + [0.05] * 8 + [0.1] * 7 + [0.05] * 2 + [0.1] * 4
    assert total == [None] * 7 + [sum(spike <= step for spike in spikes) / step for step in range(8, 41)]


def test_running_sums_match_direct_formula_after_huge_values():
    rng = np.random.default_rng(0)
    values = 2 + 0.01 * rng.standard_t(2, 2000)
    values[rng.integers(2000, size=10)] = 1e30
    score = SpikeScore(16, metrics=["loss"], threshold_std=3)
    actual = [bool(score.record_step({"loss": value})) for value in values.tolist()]
    expected = [i >= 16 and v > (w := values[i - 16 : i]).mean() + 3 * w.std() for i, v in enumerate(values)]
    assert actual == expected and sum(actual) > 30


def test_constant_window_has_no_spikes_and_nan_is_excluded_from_window():
    score = SpikeScore(4, metrics=["loss"])
    assert not any(score.record_step({"loss": value}) for value in [1, 1, 1, 1, 1.01, float("nan")])
    assert score.record_step({"loss": 2}) == ["loss"]
