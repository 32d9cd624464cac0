"""Fits a value model to the stored roll-outs: the loss for their rewards, advantages, and the end token."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from framework.data.sampling.mixture import Step, compute_problem_ids
from framework.data.store.tables import Source, read_encoded_tokens
from framework.errors import UserError
from framework.model.value_head import HEAD_CONFIG_FILE, OutcomeConfig

_MAX_CLASSES = 1024  # unless task.classes is larger: a higher class id is probably a mistake
_END_TOKEN_SAMPLE_SIZE = 512  # sequences of each source, evenly spaced


def choose_outcome(
    sources: Sequence[Source], loss: str, classes: int | None, positive_class: int
) -> OutcomeConfig:
    """Returns the value head's configuration for `loss`, or raises UserError if a reward does not fit it.

    `loss="auto"` reads rewards in [0, 1] as probabilities, 0/1/2 as classes, and others as scores.
    """
    minima, maxima, fraction_locations = zip(*_iterate_extremes(sources), strict=True)
    (low, low_location), (high, high_location) = min(minima), max(maxima)
    fraction_location = next(filter(None, fraction_locations), None)
    if loss == "auto":
        is_ternary = not fraction_location and low == 0 and high == 2
        if classes or (is_ternary and _has_reward(sources, positive_class)):
            loss = "classes"
        else:
            loss = "bce" if low >= 0 and high <= 1 else "regression"
    if loss != "classes" and (classes or positive_class != 1):
        setting = "classes" if classes else "positive_class"
        raise UserError(f"task.{setting} is set, but task.loss is {loss}; set task.loss=classes.")

    if loss == "advantage":
        return OutcomeConfig(loss, std=Advantages(sources).std)
    if loss == "regression":
        statistics = [source.rewards for source in sources if source.rewards and source.rewards.count]
        counts = [rewards.count for rewards in statistics]
        mean = np.average([rewards.mean for rewards in statistics], weights=counts)
        variance = np.average([r.variance + (r.mean - mean) ** 2 for r in statistics], weights=counts)
        return OutcomeConfig(loss, mean=float(mean), std=float(variance**0.5) or 1.0)

    class_count = 1 if loss == "bce" else classes or min(max(2, int(high) + 1), _MAX_CLASSES)
    max_reward = 1 if loss == "bce" else class_count - 1
    valid_range = "rewards from 0 to 1" if loss == "bce" else f"integer class ids from 0 to {max_reward}"
    for is_invalid, reward, location in [
        (low < 0, f"{low:g}", low_location),
        (high > max_reward, f"{high:g}", high_location),
        (loss == "classes" and fraction_location, "a fraction", fraction_location),
    ]:
        if is_invalid:
            raise UserError(
                f"{location}: the reward is {reward}, but task.loss={loss} takes {valid_range}. "
                "Correct the record, or set task.loss=regression."
            )
    if loss == "classes" and not _has_reward(sources, positive_class):
        raise UserError(
            f"task.positive_class is {positive_class}, but no reward in training is; they range from "
            f"{low:g} to {high:g}. Set it to the class that means success."
        )
    return OutcomeConfig(loss, class_count, positive_class)


class Advantages:
    """Rewards less the mean of all their prompt's, however its roll-outs are divided among steps."""

    def __init__(self, sources: Sequence[Source]) -> None:
        columns = []
        for index, source in enumerate(sources):
            for split in (source.train, source.validation):
                problem_ids = compute_problem_ids(split.groups, index)
                is_trained = np.full(len(problem_ids), split is source.train and source.weight != 0)
                columns.append((problem_ids, split.sequences["reward"], is_trained))
        problem_ids, rewards, is_trained = map(np.concatenate, zip(*columns, strict=True))
        self.problem_ids, firsts, inverse = np.unique(problem_ids, return_index=True, return_inverse=True)
        self.means = np.bincount(inverse, rewards) / np.bincount(inverse)
        if not (is_trained & (rewards != rewards[firsts][inverse])).any():
            raise UserError(
                "task.loss=advantage compares the roll-outs of a prompt, but no prompt in training has two "
                "with different rewards. Set data.group_by, or choose another loss."
            )
        self.std = float((rewards - self.means[inverse])[is_trained].std())

    def compute_for_step(self, step: Step) -> np.ndarray:
        """Returns the advantage of each of the step's sequences."""
        means = self.means[self.problem_ids.searchsorted(step.problem_ids)]
        return (step.sequences["reward"] - means).astype(np.float32)


def _has_reward(sources: Sequence[Source], reward: int) -> bool:
    return any((source.train.sequences["reward"] == reward).any() for source in sources)


def _iterate_extremes(
    sources: Sequence[Source],
) -> Iterator[tuple[tuple[float, str], tuple[float, str], str | None]]:
    """Yields each split's lowest and highest reward with their locations, and the location of a fraction."""
    for source in sources:
        if (rewards := source.rewards) and rewards.count:
            yield (rewards.low, rewards.low_at), (rewards.high, rewards.high_at), rewards.fraction_at
        if len(sequences := source.validation.sequences):
            values = sequences["reward"]
            low, high, fraction = sequences[[values.argmin(), values.argmax(), (values % 1).argmax()]]
            yield (
                (float(low["reward"]), source.format_location(low)),
                (float(high["reward"]), source.format_location(high)),
                source.format_location(fraction) if fraction["reward"] % 1 else None,
            )


@torch.no_grad()
def reset_end_token(model: PreTrainedModel, token_id: int, sources: Sequence[Source]) -> None:
    """Gives the end token of a pretrained `model` the mean embedding, as a new token would get.

    Pretraining teaches a model to forget the document at that token, where a roll-out's value is read. The
    embedding is kept if the model is an exported value model, or the token has another use in `sources`.
    """
    is_export = Path(model.name_or_path or "", HEAD_CONFIG_FILE).exists()
    if not is_export and _is_only_terminator(token_id, sources):
        embeddings: Any = model.get_input_embeddings().weight
        embeddings[token_id] = embeddings.mean(0)


def _is_only_terminator(token_id: int, sources: Sequence[Source]) -> bool:
    """Returns whether the token ends roll-outs, and has no other use such as ending each turn."""
    is_used = False
    for source in sources:
        sample = source.train.sequences[:: len(source.train.sequences) // _END_TOKEN_SAMPLE_SIZE + 1]
        for encoded_tokens in read_encoded_tokens([source], np.zeros(len(sample), int), sample):
            indices = np.flatnonzero(encoded_tokens >> 1 == token_id).tolist()
            if indices and indices != [np.flatnonzero(encoded_tokens & 1)[-1]]:
                return False
            is_used |= bool(indices)
    return is_used
