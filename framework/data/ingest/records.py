"""Parses a record of any form into an `Example`: the contents to tokenise, and the metadata to store.

`RecordParser.parse_record` chooses the layout (`fields`), builds the contents (`contents`), and then adds the
rewards, the group and the numeric columns.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import orjson
from xxhash import xxh3_64_intdigest

from framework.data.ingest.contents import (
    Completion,
    ContentParser,
    RecordContent,
    TokenSequence,
    check_length,
    is_assistant_message_list,
    parse_json_list,
    parse_number,
    parse_reward,
    replace_nan_with_none,
    try_parse_numbers,
)
from framework.data.ingest.fields import BadRecordError, Layout, UnusableDataError, choose_layout, find_field
from framework.data.ingest.readers import DOCUMENT_BOUNDARIES_FIELD

_MAX_CACHED_LAYOUTS = 1000
# A field whose name has one of these suffixes holds a list.
_TEXT_LIST_SUFFIXES = ("completions", "responses")
_LIST_SUFFIXES = ("_ids", *_TEXT_LIST_SUFFIXES)
_INTEGRAL_FLOAT_PATTERN = re.compile(r"-?\d+\.0")
_SERIALIZED_MESSAGES_PATTERN = re.compile(r"""(\[\s*)+\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(slots=True)
class Example:
    """A parsed record. `keys`, `rewards` and each of `columns` have one value per content."""

    contents: list[RecordContent]  # one per sequence, before documents are split; none for an empty record
    keys: list[int]  # a hash of each content's prompt or text, equal for duplicates
    problem: int  # equal for examples that must stay on one side of the validation split
    roles: Iterable[str] = ()  # the roles that the record's fields have
    joins_group: bool = False  # whether it forms one group with the other examples of its `problem`
    is_rollout: bool = False
    rewards: list[float] | None = None
    reward_field: str | None = None
    columns: dict[str, list[float]] | None = None
    document_boundaries: tuple[bool, bool] = (True, True)  # whether it starts, and ends, its document


@dataclass
class RecordParser:
    """Parses records under one source's settings."""

    columns: dict[str, str]
    group_by: tuple[str, ...]
    keep_columns: tuple[str, ...]
    rewards: str  # "optional", "required", or "ignored" for roll-outs that are to be scored
    vocabulary_size: int
    cells_are_text: bool  # whether every value is a string, as in CSV

    def __post_init__(self) -> None:
        self._layout_cache: dict[tuple[tuple[str, ...], ...], Layout] = {}
        self._content_parser = ContentParser(self.vocabulary_size)

    def parse_record(self, record: Any) -> Example:
        """Returns the record as an `Example`. Raises `BadRecordError` if it is invalid."""
        if not isinstance(record, dict):
            hint = "; a file that holds one JSON array must end in .json" if isinstance(record, list) else ""
            raise BadRecordError(f"the record is {record!r:.40}. Make it an object with named fields{hint}")
        form, roles = self._get_layout(record)
        values = {role: replace_nan_with_none(record[field]) for role, field in roles.items()}
        if self.cells_are_text and "completion" in roles:
            values |= _parse_serialized_lists(values, roles)
        if isinstance(values.get("completion"), list):
            values["completion"] = _normalize_completion_list(values, roles)
        contents, is_list = self._content_parser.parse_contents(form, values)
        if not contents:
            reward_role = "outcome" if self.rewards == "required" and "reward" not in roles else "reward"
            if self.rewards != "ignored" and isinstance(values.get(reward_role), list):
                check_length(roles[reward_role], values[reward_role], 0)
            return Example([], [], 0)
        keys = [_compute_content_key(content) for content in contents]
        example = Example(contents, keys, keys[0], roles, is_rollout=is_list or self.rewards != "optional")
        if len(roles) > 1 or example.is_rollout:
            self._add_rewards(example, record, roles, is_list)
        if not example.is_rollout and _is_blank_content(contents[0]):
            return Example([], [], 0)
        if self.group_by or (example.is_rollout and not is_list):
            self._assign_group(example, record, roles, values.get("prompt") if form == "messages" else None)
        if self.keep_columns or example.rewards:
            example.columns = self._extract_columns(example, record, roles, is_list)
        if DOCUMENT_BOUNDARIES_FIELD in record:
            example.document_boundaries = record[DOCUMENT_BOUNDARIES_FIELD]
        return example

    def _get_layout(self, record: dict[str, Any]) -> Layout:
        """Returns the record's layout, cached by its field names and by which of them are null."""
        null_value = "" if self.cells_are_text else None
        non_null_fields = [field for field, value in record.items() if value != null_value]
        key = tuple(record), tuple(non_null_fields)
        if key not in self._layout_cache:
            if len(self._layout_cache) > _MAX_CACHED_LAYOUTS:
                self._layout_cache.clear()
            self._layout_cache[key] = choose_layout(*key, self.columns)
        return self._layout_cache[key]

    def _add_rewards(
        self, example: Example, record: dict[str, Any], roles: dict[str, str], is_list: bool
    ) -> None:
        """Sets the example's rewards and marks it as a roll-out, if the record has a reward field."""
        if self.rewards == "ignored":
            return
        field = roles.get("reward")
        if field is None and (
            self.rewards == "required" or (is_list and self._has_outcome_list(record, roles))
        ):
            field = roles.get("outcome")
        if field is None:
            if self.rewards == "required":
                raise BadRecordError(
                    f"the record has no reward; the fields found are {', '.join(map(str, record))}. "
                    "Add one, or name it with 'data.columns={reward:FIELD}'"
                )
            return
        raw_rewards = parse_json_list(record[field]) if is_list else [record[field]]
        check_length(field, raw_rewards, len(example.contents))
        is_optional = self.rewards == "optional"
        example.rewards = [
            math.nan if is_optional and value is None else parse_reward(value) for value in raw_rewards
        ]
        example.is_rollout, example.reward_field = True, str(field)

    def _has_outcome_list(self, record: dict[str, Any], roles: dict[str, str]) -> bool:
        return "outcome" in roles and isinstance(
            try_parse_numbers(record[roles["outcome"]], self.cells_are_text), list
        )

    def _assign_group(
        self, example: Example, record: dict[str, Any], roles: dict[str, str], chat_prompt: Any
    ) -> None:
        """Groups the example by its `group_by` fields, or else by its prompt.

        `chat_prompt` is the value of the prompt field of a record in the messages form, if it has one.
        """
        example.joins_group, content = True, example.contents[0]
        if self.group_by:
            example.problem = _hash_value([_get_group_value(record, name) for name in self.group_by])
            if not _is_empty_prompt(chat_prompt):  # a chat's default key includes its sampled turns
                example.keys = [_hash_value(chat_prompt)]
        elif not _is_empty_prompt(chat_prompt):
            example.problem = _hash_value(chat_prompt)
        elif "completion" not in roles or (
            isinstance(content, Completion) and _is_empty_prompt(content.prompt)
        ):
            raise _make_missing_group_by_error(record, roles)

    def _extract_columns(
        self, example: Example, record: dict[str, Any], roles: dict[str, str], is_list: bool
    ) -> dict[str, list[float]]:
        """Returns the values of `keep_columns` and, if the example has rewards, of all numeric fields."""
        sequence_count, columns = len(example.contents), {}
        if example.rewards:
            content_fields = {field for role, field in roles.items() if role not in ("reward", "outcome")}
            for field in record:
                if field in content_fields:
                    continue
                numbers = try_parse_numbers(record[field], self.cells_are_text)
                if isinstance(numbers, float):
                    columns[str(field)] = [numbers] * sequence_count
                elif numbers is not None and is_list and len(numbers) == sequence_count:
                    columns[str(field)] = numbers
        for name in self.keep_columns:
            value = record.get(find_field(name, record) or name)
            if isinstance(value, list):
                check_length(name, value, sequence_count)
                columns[name] = [parse_number(item, name) for item in value]
            elif value is not None:
                columns[name] = [parse_number(value, name)] * sequence_count
        return columns


def _parse_serialized_lists(values: dict[str, Any], roles: dict[str, str]) -> dict[str, Any]:
    """Returns the parsed prompt and completion of a CSV row, for those of the two that hold a JSON list.

    Ordinary text may start with a bracket too. So a list also needs a field name with a list suffix, text
    that looks like messages, or a list of rewards in the same row.
    """
    list_roles = [
        role
        for role in ("prompt", "completion")
        if roles[role].lower().endswith(_LIST_SUFFIXES)
        or _SERIALIZED_MESSAGES_PATTERN.match(str(values[role]))
    ]
    if str(values.get("reward", values.get("outcome"))).startswith("["):
        list_roles.append("completion")
    return {role: parse_json_list(values[role]) for role in list_roles if str(values[role]).startswith("[")}


def _normalize_completion_list(values: dict[str, Any], roles: dict[str, str]) -> list[Any]:
    """Returns the completion list in a shape that `ContentParser` reads unambiguously.

    Under a plural field name, assistant messages or numbers are one roll-out each, and not the turns or the
    token ids of a single completion.
    """
    items, field = values["completion"], roles["completion"].lower()
    if field.endswith(_LIST_SUFFIXES) and is_assistant_message_list(items):
        return [[message] for message in items]
    if field.endswith(_TEXT_LIST_SUFFIXES) and isinstance(values["prompt"], str):
        return [str(item) if type(item) in (int, float) else item for item in items]
    return items


def _compute_content_key(content: RecordContent) -> int:
    """Returns a hash of the content's prompt, or of the entire content if it has no prompt."""
    if isinstance(content, str):
        return xxh3_64_intdigest(content.strip().encode())
    if isinstance(content, Completion):
        completion_hash = _hash_value(content.completion)  # also raises for text that is not valid Unicode
        return _hash_value(content.prompt) if content.prompt else completion_hash
    if isinstance(content, TokenSequence):
        is_target = content.is_target
        prompt_length = is_target.index(True) if is_target and True in is_target else 0
        return _hash_value(content.ids[:prompt_length] if prompt_length > 1 else content.ids)
    messages = content.messages
    prompt_length = content.first_target or max(content.get_target_turns(), default=0) or len(messages)
    return _hash_value("\n".join(message["content"] for message in messages[:prompt_length]))


def _hash_value(value: Any) -> int:
    return xxh3_64_intdigest(value.strip().encode() if isinstance(value, str) else orjson.dumps(value))


def _is_blank_content(content: RecordContent) -> bool:
    text = content.completion if isinstance(content, Completion) else content
    return isinstance(text, str) and (not text or text.isspace())


def _is_empty_prompt(prompt: Any) -> bool:
    return prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip())


def _get_group_value(record: dict[str, Any], name: str) -> str:
    """Returns the value of the `group_by` field `name` as a string."""
    value = replace_nan_with_none(record.get(find_field(name, record) or name))
    if value is None or value == "":
        field_names = ", ".join(map(str, record))
        raise BadRecordError(
            f"data.group_by is {name!r}, which has no value here; the fields found are {field_names}"
        )
    # 7 in JSON, "7" in CSV and the 7.0 that pandas converts it to must all identify the same group.
    return text[:-2] if _INTEGRAL_FLOAT_PATTERN.fullmatch(text := str(value)) else text


def _make_missing_group_by_error(record: dict[str, Any], roles: dict[str, str]) -> BadRecordError:
    """Returns the error for a roll-out without a prompt. It is skippable only if there is a prompt field."""
    candidates = ", ".join(
        str(field)
        for field, value in record.items()
        if isinstance(value, str | int) and field not in roles.values()
    )
    error_type = BadRecordError if "prompt" in roles else UnusableDataError
    return error_type(
        "this roll-out has no prompt to group it by, and the roll-outs of one task must stay together. "
        f"Set data.group_by to the field that names the task; the candidates are {candidates or 'none'}"
    )
