"""OLMo-core's spike score: the fraction of steps with a metric far above its rolling mean.

It imports neither Lightning nor torch. `SpikeMonitor` is its callback.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from framework.errors import check_number


class RollingWindow:
    """The last `size` finite values. The sums are exact, so a huge value leaves no rounding error behind."""

    def __init__(self, size: int, values: Iterable[float] = ()) -> None:
        self.size = size
        self.values: deque[float] = deque()
        self._sum = self._sum_of_squares = Fraction(0)
        for value in values:
            self.add_value(value)

    def is_spike(self, value: float, threshold_std: float) -> bool:
        """Returns whether the window is full, and `value` exceeds its mean by `threshold_std` deviations."""
        if len(self.values) < self.size:
            return False
        mean = self._sum / self.size
        std = math.sqrt(min(self._sum_of_squares / self.size - mean**2, Fraction(10**300)))
        return std >= 1e-10 and value > float(mean) + threshold_std * std

    def add_value(self, value: float) -> None:
        if math.isfinite(value):
            self.values.append(value)
            new, old = Fraction(value), Fraction(self.values.popleft() if len(self.values) > self.size else 0)
            self._sum += new - old
            self._sum_of_squares += new**2 - old**2


class SpikeScore:
    """Counts the steps in which any of `metrics` spikes. The arguments are those of `SpikeMonitor`."""

    def __init__(
        self,
        window_size: int = 128,
        rolling_window: int = 10_000,
        threshold_std: float = 6.0,
        metrics: Sequence[str] = ("loss", "grad_norm"),
    ) -> None:
        check_number("window_size", window_size, 2, integer=True)
        check_number("rolling_window", rolling_window, 1, integer=True)
        check_number("threshold_std", threshold_std)
        self.window_size, self.rolling_window, self.threshold_std = window_size, rolling_window, threshold_std
        names = [metrics] if isinstance(metrics, str) else metrics
        self.windows = {name: RollingWindow(window_size) for name in names}
        self.step_count = self.spike_count = 0
        self._recent_spike_steps: deque[int] = deque()  # those within the last `rolling_window` steps

    def record_step(self, values: Mapping[str, float]) -> list[str]:
        """Records one step's value of each metric, and returns the names of the metrics that spike."""
        spiking_metrics = []
        for name, window in self.windows.items():
            value = float(values[name])
            if window.is_spike(value, self.threshold_std):
                spiking_metrics.append(name)
            window.add_value(value)
        self.step_count += 1
        if spiking_metrics:
            self.spike_count += 1
            self._recent_spike_steps.append(self.step_count)
        while (
            self._recent_spike_steps and self._recent_spike_steps[0] <= self.step_count - self.rolling_window
        ):
            self._recent_spike_steps.popleft()
        return spiking_metrics

    def compute_scores(self) -> dict[str, float]:
        """Returns the rolling and the total score by their logged names, each once it has enough steps."""
        scores = {}
        if self.step_count >= self.rolling_window:
            scores["spike/SpikeScore"] = len(self._recent_spike_steps) / self.rolling_window
        if self.step_count >= self.window_size:
            scores["spike/SpikeScore (total)"] = self.spike_count / self.step_count
        return scores

    def state_dict(self) -> dict[str, Any]:
        return {
            "windows": {name: list(window.values) for name, window in self.windows.items()},
            "steps": self.step_count,
            "spikes": self.spike_count,
            "recent": list(self._recent_spike_steps),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.windows = {
            name: RollingWindow(self.window_size, state["windows"].get(name, ())) for name in self.windows
        }
        self.step_count, self.spike_count = state["steps"], state["spikes"]
        self._recent_spike_steps = deque(state["recent"])
