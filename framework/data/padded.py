"""The padded layout: ordinary batches for users' own modules."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from framework.data.sampling.mixture import Step
from framework.data.store.tables import Source

IGNORE_INDEX = -100  # the label that torch's and transformers' losses skip


def split_into_batches(group_sizes: np.ndarray, batch_count: int) -> list[np.ndarray]:
    """Returns sequence indices per batch. Groups are split only if `len(group_sizes) < batch_count`."""
    sequence_indices = np.arange(group_sizes.sum())
    if len(group_sizes) < batch_count:
        return np.array_split(sequence_indices, batch_count)
    group_ends = np.cumsum([len(part) for part in np.array_split(group_sizes, batch_count)])
    return np.split(sequence_indices, np.cumsum(group_sizes)[group_ends[:-1] - 1])


@dataclass(frozen=True)
class Padder:
    """Collates a step's sequences into a batch that is padded on the right."""

    sources: Sequence[Source]
    split: str  # "train" or "validation"
    pad_id: int
    pad_to_multiple_of: int

    def __call__(self, step: Step, sequence_indices: np.ndarray) -> dict[str, torch.Tensor]:
        """Returns the batch of the step's sequences at `sequence_indices`.

        If there are none, it is a dummy batch: one row without targets.
        """
        is_dummy = not len(sequence_indices)
        sequence_indices = np.zeros(1, int) if is_dummy else sequence_indices
        sequences, source_indices = (
            step.sequences.take(sequence_indices),
            step.source_indices[sequence_indices],
        )
        width = -(-int(sequences["length"].max()) // self.pad_to_multiple_of) * self.pad_to_multiple_of
        is_token = np.arange(width) < sequences["length"][:, None]
        encoded_tokens = np.full(is_token.shape, self.pad_id << 1, np.int64)
        encoded_tokens[is_token] = np.concatenate(step.read_encoded_tokens(self.sources, sequence_indices))
        input_ids, is_target = encoded_tokens >> 1, encoded_tokens & (0 if is_dummy else 1)
        batch = {
            "input_ids": input_ids,
            "attention_mask": is_token.astype(np.int64),
            "labels": np.where(is_target, input_ids, IGNORE_INDEX),
        }
        if any(source.rewards for source in self.sources):
            batch |= {"roll_out_mask": is_target, "rewards": sequences["reward"].copy()}
            # A record's own `labels` are its rewards, and must not replace the batch's.
            batch = self._gather_columns(source_indices, step.rows[sequence_indices]) | batch
        if is_dummy:
            batch["num_items_in_batch"] = np.array(1)  # transformers' loss is then 0, not 0 / 0
        return {name: torch.from_numpy(values) for name, values in batch.items()}

    def _gather_columns(self, source_indices: np.ndarray, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each kept numeric field as float32, with NaN where a source lacks the field."""
        tables = [getattr(source, self.split).columns for source in self.sources]
        table_rows = [
            (tables[source_index], row) for source_index, row in zip(source_indices, rows, strict=True)
        ]
        return {
            name: np.array(
                [table[name][row] if name in table else np.nan for table, row in table_rows], np.float32
            )
            for name in sorted({name for table in tables for name in table})
        }
