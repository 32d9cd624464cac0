"""Learning-rate schedules: functions from (completed steps, total steps) to a factor of the peak rate.

They are stateless, so resuming and rolling back need not restore anything.
"""

import math
from dataclasses import dataclass

from framework.errors import check_number


@dataclass(frozen=True)
class Constant:
    """Linear warm-up from 0, over `warmup_steps` or else `warmup_fraction` of the run, then the peak."""

    warmup_steps: int | None = None
    warmup_fraction: float = 0.05

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("_steps") and value is not None:
                check_number(f"scheduler.{name}", value, integer=True)
            elif not name.endswith("_steps"):
                check_number(f"scheduler.{name}", value, 0, 1)

    def __call__(self, step: int, total_steps: int) -> float:
        """Returns the factor of the peak rate after `step` completed steps."""
        warmup_steps = (
            int(self.warmup_fraction * total_steps) if self.warmup_steps is None else self.warmup_steps
        )
        return (
            step / warmup_steps
            if step < warmup_steps
            else self.compute_factor_after_warmup(step, warmup_steps, total_steps)
        )

    def compute_factor_after_warmup(self, step: int, warmup_steps: int, total_steps: int) -> float:
        return 1.0


@dataclass(frozen=True)
class Cosine(Constant):
    """Warm-up, then cosine decay to `floor` × peak at the run's end or `decay_steps`, then constant."""

    floor: float = 0.1
    decay_steps: int | None = None

    def compute_factor_after_warmup(self, step: int, warmup_steps: int, total_steps: int) -> float:
        progress = min(1.0, (step - warmup_steps) / max(1, (self.decay_steps or total_steps) - warmup_steps))
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class WarmupStableDecay(Constant):
    """Warm-up, the peak, then linear decay to `floor` × peak over the run's last `decay_fraction`."""

    floor: float = 0.0
    decay_fraction: float = 0.2

    def compute_factor_after_warmup(self, step: int, warmup_steps: int, total_steps: int) -> float:
        remaining_fraction = max(0, total_steps - step) / max(
            1.0, min(self.decay_fraction * total_steps, total_steps - warmup_steps)
        )
        return self.floor + (1 - self.floor) * min(1.0, remaining_fraction)
