"""Validates a record's values, and builds the content to tokenise from them.

1. `RecordContent` is the content of one sequence: text, a prompt and completion, a chat, or token ids.
2. `ContentParser` builds a record's contents from its values by role.
3. The remaining functions parse and validate single values: messages, text, token ids, lists and numbers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import orjson

from framework.data.ingest.chat import Chat, Message, iterate_strings, normalize_messages
from framework.data.ingest.fields import BadRecordError
from framework.data.ingest.readers import parse_json

_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_FLOAT32_MAX = 3.4e38
_IGNORE_INDEX = -100  # the label of a token without loss, as in transformers


@dataclass(slots=True)
class Completion:
    """A prompt and its completion, each as text or token ids."""

    prompt: str | list[int]
    completion: str | list[int]
    is_target: list[bool] | None = None  # one flag per completion id, if the record has a loss mask


@dataclass(slots=True)
class TokenSequence:
    """A sequence that the user has already tokenised."""

    ids: list[int]
    is_target: list[bool] | None  # None for a document, in which no token is masked


RecordContent = str | Completion | Chat | TokenSequence


def extract_texts(content: RecordContent, decode: Callable[[list[int]], str]) -> list[str]:
    """Returns every text in `content`. Token ids are converted with `decode`."""
    if isinstance(content, Chat):
        parts = [[message["content"], message.get("tool_calls")] for message in content.messages]
        return list(iterate_strings(parts))
    if isinstance(content, Completion):
        return [
            part if isinstance(part, str) else decode(part) for part in (content.prompt, content.completion)
        ]
    return [content if isinstance(content, str) else decode(content.ids)]


@dataclass
class ContentParser:
    """Builds contents from a record's values by role, for each form that `fields.assign_roles` returns."""

    vocabulary_size: int

    def parse_contents(self, form: str, values: dict[str, Any]) -> tuple[list[RecordContent], bool]:
        """Returns one content per sequence, and whether the record holds a list of roll-outs.

        An empty record has no contents.
        """
        main_value = values["completion" if form == "instruction" else form]
        if main_value is None or main_value == [] or (main_value == "" and "completion" not in values):
            return [], False
        if form == "text":
            return [_parse_text(main_value, "text")], False
        if form == "input_ids":
            return [self._parse_token_sequence(values)], False
        tools = parse_json_list(values.get("tools") or None)
        if not isinstance(tools, list | None):
            raise BadRecordError(f"the tools are {tools!r:.40}. Give a list of JSON schemas")
        if form == "messages":
            system = _parse_text(values.get("system") or "", "system turn")
            messages = _prepend_system_message(normalize_messages(parse_json_list(main_value)), system)
            return [Chat(messages, tools)] if messages else [], False

        system = values["system"] if isinstance(values.get("system"), str) else ""
        prompt = _build_prompt(form, values)
        mask = parse_json_list(values.get("loss_mask") or None)
        if not _is_rollout_list(main_value):
            return [self._parse_completion(prompt, main_value, mask, system, tools)], False
        rollout_count = len(main_value)
        prompts = prompt if _is_rollout_list(prompt) else [prompt] * rollout_count
        check_length("prompts", prompts, rollout_count)
        masks = [None] * rollout_count if mask is None else mask
        check_length("masks", masks, rollout_count)
        rollouts = zip(prompts, main_value, masks, strict=True)
        return [self._parse_completion(*rollout, system, tools) for rollout in rollouts], True

    def _parse_completion(
        self, prompt: Any, completion: Any, mask: Any, system: str, tools: Any
    ) -> Completion | Chat:
        """Returns a `Chat` if `prompt` or `completion` is a list of messages, else a `Completion`."""
        if mask is not None:
            ids = _check_token_ids(completion, self.vocabulary_size)
            check_length("mask values", mask, len(ids), "ids in the completion")
            return Completion(self._parse_text_or_ids(prompt, "prompt"), ids, [bool(value) for value in mask])
        if not (_is_message_list(prompt) or _is_message_list(completion)):
            if system.strip() and isinstance(prompt, str) and system not in prompt:
                prompt = f"{system}\n\n{prompt}"
            return Completion(
                self._parse_text_or_ids(prompt, "prompt"), self._parse_text_or_ids(completion, "completion")
            )
        prompt_messages = _prepend_system_message(_parse_messages(prompt, "user"), system)
        completion_messages = _parse_messages(completion, "assistant")
        return Chat(prompt_messages + completion_messages, tools, first_target=len(prompt_messages))

    def _parse_text_or_ids(self, value: Any, role: str) -> str | list[int]:
        if isinstance(value, list):
            return _check_token_ids(value, self.vocabulary_size)
        return _parse_text(value, role)

    def _parse_token_sequence(self, values: dict[str, Any]) -> TokenSequence:
        """Returns the attended `input_ids`, with the targets that both `labels` and `loss_mask` allow."""
        ids = _check_token_ids(parse_json_list(values["input_ids"]), self.vocabulary_size)
        masks = {}
        for role in ("labels", "loss_mask", "attention_mask"):
            if isinstance(mask := parse_json_list(values.get(role) or None), list):
                check_length(role, mask, len(ids), "input_ids")
                masks[role] = mask
        is_target = [True] * len(ids)
        if "labels" in masks:
            labels = masks["labels"]
            if any(label not in (_IGNORE_INDEX, token) for label, token in zip(labels, ids, strict=True)):
                raise BadRecordError(
                    f"the labels differ from the input_ids. Give each token's own id, or {_IGNORE_INDEX}"
                )
            is_target = [label != _IGNORE_INDEX for label in labels]
        if "loss_mask" in masks:
            is_target = [
                bool(has_label and has_loss)
                for has_label, has_loss in zip(is_target, masks["loss_mask"], strict=True)
            ]
        if "attention_mask" in masks:
            indices = [index for index, is_attended in enumerate(masks["attention_mask"]) if is_attended]
            ids, is_target = [ids[index] for index in indices], [is_target[index] for index in indices]
        return TokenSequence(ids, None if all(is_target) else is_target)


# Prompts and messages


def _build_prompt(form: str, values: dict[str, Any]) -> Any:
    """Returns the prompt, joined with an Alpaca `input`, and as messages if the record has a `history`."""
    prompt = "" if values["prompt"] is None else values["prompt"]
    if form == "instruction":
        parts = (_parse_text(prompt, "instruction"), _parse_text(values.get("input") or "", "input"))
        prompt = "".join(f"{part}\n\n" for part in parts if part.strip())
    if isinstance(prompt, str) and (history := _parse_history(values.get("history"))):
        return [*history, {"role": "user", "content": prompt.rstrip("\n")}]
    return prompt


def _parse_history(history: Any) -> list[Any]:
    """Returns the messages of an Alpaca `history`, which holds [question, answer] pairs or messages.

    Any other value is an unrelated field of the same name, and gives no messages.
    """
    if isinstance(history, str) and history.startswith("["):
        history = parse_json_list(history)
    if _is_message_list(history):
        return history
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        return []
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _parse_messages(value: Any, role: str) -> list[Message]:
    """Returns `value` as normalised messages. Text becomes one message from `role`."""
    messages = value if _is_message_list(value) else [{"role": role, "content": _parse_text(value, role)}]
    return normalize_messages(messages)


def _prepend_system_message(messages: list[Message], system: str) -> list[Message]:
    """Returns `messages` preceded by `system`, unless they already start with a system message."""
    needs_system_message = system and messages and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if needs_system_message else messages


def is_assistant_message_list(value: Any) -> bool:
    """Returns whether `value` is a non-empty list of messages that all come from the assistant."""
    return _is_message_list(value) and all(
        message["role"] == "assistant" for message in normalize_messages(value)
    )


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_rollout_list(value: Any) -> bool:
    """Returns whether `value` has one item per roll-out, as opposed to one sequence's ids or messages."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | list | None)


# Text, token ids and lists


def _parse_text(value: Any, role: str) -> str:
    if isinstance(value, str):
        return value
    if role != "text" and type(value) in (int, float):  # an answer such as 42
        return str(value)
    raise BadRecordError(f"the {role} is {value!r:.40}. Make it a string")


def _check_token_ids(ids: Any, vocabulary_size: int) -> list[int]:
    """Returns `ids`, or raises `BadRecordError` unless it is a list of integers in the vocabulary."""
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise BadRecordError(f"the token ids are {ids!r:.40}. Give a list of integers")
    if ids and not (min(ids) >= 0 and max(ids) < vocabulary_size):
        raise BadRecordError(
            f"token id {min(ids) if min(ids) < 0 else max(ids)} is outside the vocabulary of "
            f"{vocabulary_size}. Use the tokenizer that produced these ids"
        )
    return ids


def parse_json_list(value: Any) -> Any:
    """Parses a string as JSON, which is how CSV stores a list. Returns any other value unchanged."""
    try:
        return parse_json(value.encode()) if isinstance(value, str) else value
    except BadRecordError:
        raise BadRecordError(f"{value!r:.40} is not a list. Write it as JSON, with double quotes") from None


def check_length(name: str, values: Any, expected_length: int, item_name: str = "completions") -> None:
    """Raises `BadRecordError` unless `values` is a list of `expected_length` values, one per `item_name`."""
    if not isinstance(values, list):
        raise BadRecordError(
            f"{name} is {values!r:.40}, but there are {expected_length} {item_name}. "
            "Give a list with one for each"
        )
    if len(values) != expected_length:
        raise BadRecordError(
            f"there are {expected_length} {item_name} but {len(values)} {name}. Give lists of equal length"
        )


# Numbers


def replace_nan_with_none(value: Any) -> Any:
    """Returns None for NaN, which pandas writes for a missing value, and any other value unchanged."""
    return None if isinstance(value, float) and math.isnan(value) else value


def parse_number(value: Any, name: str) -> float:
    """Returns `value` as a float, or NaN if it is missing. Raises `BadRecordError` if it is not numeric."""
    try:
        return math.nan if value is None or value == "" else _convert_to_float(value)
    except (TypeError, ValueError, OverflowError):
        raise BadRecordError(
            f"the {name} is {value!r:.40}. Make it a number such as 0.5, or a boolean"
        ) from None


def parse_reward(value: Any) -> float:
    """Returns `value` as a float. Raises `BadRecordError` unless it is finite in float32."""
    reward = parse_number(value, "reward")
    if not abs(reward) < _FLOAT32_MAX:
        raise BadRecordError(f"the reward is {value!r}. Make it a finite number")
    return reward


def try_parse_numbers(value: Any, parse_strings: bool) -> float | list[float] | None:
    """Returns `value` as a float or a list of floats, or None if it is neither."""
    try:
        if isinstance(value, str) and parse_strings:
            value = orjson.loads(value) if value.startswith("[") else _convert_to_float(value)
        if isinstance(value, list):
            is_numeric = all(isinstance(item, Real | None) for item in value)
            return [math.nan if item is None else float(item) for item in value] if is_numeric else None
        return float(value) if isinstance(value, Real) else None
    except (ValueError, OverflowError):
        return None


def _convert_to_float(value: Any) -> float:
    return float(_BOOLEAN_VALUES.get(value.strip().lower(), value) if isinstance(value, str) else value)
