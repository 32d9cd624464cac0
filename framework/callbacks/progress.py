"""Shows progress: a bar on a terminal, or plain lines when the output is a file."""

import sys
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from framework.data.loaders import get_mixture_data

_LINE_INTERVAL_SECONDS = 10
_HEADLINE_METRICS = ("best_of_n", "random_pick", "oracle", "auroc", "rank_correlation")


class StepProgress(ProgressBar):
    """Prints the step, loss, throughput and validation results. It needs Trimtab's LightningModule."""

    def __init__(self) -> None:
        super().__init__()
        self.bar: tqdm | None = None
        self.enabled = True

    @property
    def is_enabled(self) -> bool:
        """Whether output is on. `LightningModule.print` checks this before it prints above the bar."""
        return self.enabled

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def print(self, *args: Any, **_: Any) -> None:
        if self.enabled:
            tqdm.write(" ".join(map(str, args)))
            sys.stdout.flush()

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        data = get_mixture_data(trainer)
        assert data is not None
        self.total_steps, self.initial_step = data.mixture.total_steps, trainer.global_step
        self.started_at = self.printed_at = time.monotonic()
        self.token_count, self.step_seconds = 0, 0.0
        if self.enabled and sys.stdout.isatty():
            bar_format = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"
            self.bar = tqdm(
                total=self.total_steps,
                initial=self.initial_step,
                file=sys.stdout,
                bar_format=bar_format,
                dynamic_ncols=True,
            )

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        step, now = trainer.global_step, time.monotonic()
        self.token_count += int(batch.step.sequences["length"].sum())
        self.step_seconds += time.perf_counter() - pl_module.step_started
        status = f"loss {pl_module.outcome.loss:.4f}, {self.token_count / self.step_seconds:,.0f} tokens/s"
        if self.bar is not None:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update()
        elif now - self.printed_at > _LINE_INTERVAL_SECONDS or step in (
            self.initial_step + 1,
            self.total_steps,
        ):
            remaining_seconds = (
                (now - self.started_at) / (step - self.initial_step) * (self.total_steps - step)
            )
            remaining_time = tqdm.format_interval(remaining_seconds)
            self.print(f"step {step}/{self.total_steps}, {status}, {remaining_time} left")
            self.printed_at, self.token_count, self.step_seconds = now, 0, 0.0

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        result = pl_module.validation
        values = dict(list(result["source_val_loss"].items())[:8])
        values |= {name: result["metrics"][name] for name in _HEADLINE_METRICS if name in result["metrics"]}
        details = ", ".join(f"{name} {value:.4f}" for name, value in values.items())
        self.print(f"step {trainer.global_step}, validation loss {result['val_loss']:.4f} ({details})")

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
