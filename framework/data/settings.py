"""The `data.*` settings, checked without importing torch."""

from dataclasses import dataclass

from framework.data.ingest.settings import IngestSettings
from framework.data.sampling.mixture import DEFAULT_TEMPERATURE, SamplingConfig
from framework.errors import UserError, check_choice, check_number

_DEFAULT_BATCH_TOKENS = 8192
DEFAULT_MICRO_BATCH_TOKENS = 4096
_DEFAULT_BATCH_SIZE = 8
NO_ACCUMULATION_MESSAGE = (
    "trainer.accumulate_grad_batches must be 1: set the size of a step with data.batch_tokens, "
    "and of a forward pass with data.micro_batch_tokens."
)


@dataclass(kw_only=True)
class DataSettings(IngestSettings):
    """Adds the settings for sampling and batching. docs/mixing.md and docs/reuse.md describe them."""

    temperature: float = DEFAULT_TEMPERATURE
    mix_by: str = "tokens"
    max_passes: float | None = 4
    epochs: int | None = None
    batch_tokens: int | None = None
    global_batch_size: int | None = None
    batch_size: int | None = None
    micro_batch_tokens: int | None = None
    share_prefix: bool = True
    pad_to_multiple_of: int = 1
    prefetch: int = 2
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("data.temperature", self.temperature, 0, 1)
        check_choice("data.mix_by", self.mix_by, ("tokens", "records"))
        check_choice("data.share_prefix", self.share_prefix, (True, False))
        check_number("data.pad_to_multiple_of", self.pad_to_multiple_of, 1, integer=True)
        check_number("data.prefetch", self.prefetch, 0, integer=True)
        check_number("seed", self.seed, 0, 2**32 - 1, integer=True)
        if self.max_passes is not None:
            check_number("data.max_passes", self.max_passes, 1)
        step_size_names = ("batch_tokens", "global_batch_size", "batch_size")
        for name in (*step_size_names, "epochs", "micro_batch_tokens"):
            if getattr(self, name) is not None:
                check_number(f"data.{name}", getattr(self, name), 1, integer=True)
        size_keys = [f"data.{name}" for name in step_size_names if getattr(self, name)]
        if len(size_keys) > 1:
            raise UserError(
                f"{' and '.join(size_keys)} each set the size of a step; set all but one to null."
            )

    def check_micro_batch_capacity(self, sequence_length: int) -> None:
        """Raises `UserError` if a sequence of `sequence_length` tokens does not fit in a micro-batch."""
        if self.micro_batch_limit < sequence_length:
            raise UserError(
                f"data.micro_batch_tokens is {self.micro_batch_tokens}, too few for a sequence of "
                f"{sequence_length} tokens. Raise it, or lower data.max_length."
            )

    @property
    def micro_batch_limit(self) -> int:
        """The maximum number of tokens in one forward pass."""
        return self.micro_batch_tokens or max(DEFAULT_MICRO_BATCH_TOKENS, self.max_length)

    def create_sampling_config(
        self, *, packed: bool, batches_per_step: int, max_steps: int | None, max_epochs: int | None
    ) -> SamplingConfig:
        """Returns the settings that determine the data order, with their defaults filled in.

        `batches_per_step` is the number of loader batches in a step, over all ranks.
        """
        if self.epochs and max_epochs and self.epochs != max_epochs:
            raise UserError(
                f"data.epochs is {self.epochs} but trainer.max_epochs is {max_epochs}; set only one of them."
            )
        if self.batch_tokens or (packed and not self.global_batch_size and not self.batch_size):
            step_size, unit = self.batch_tokens or _DEFAULT_BATCH_TOKENS, "tokens"
        else:
            step_size = self.global_batch_size or (self.batch_size or _DEFAULT_BATCH_SIZE) * batches_per_step
            unit = "count"
        epochs = self.epochs or max_epochs or (None if max_steps else 1)
        return SamplingConfig(
            step_size, unit, self.mix_by, self.temperature, self.max_passes, epochs, max_steps, self.seed
        )
