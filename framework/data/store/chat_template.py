"""Renders a chat with the tokenizer's template, and finds the spans that the assistant wrote.

The spans never come from searching for turn markers, which a message could contain. The chat is rendered
again with a placeholder for the assistant's content: the difference between the two renderings is the turn.
"""

import re
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import orjson

from framework.data.ingest.chat import Chat, Message
from framework.data.ingest.fields import BadRecordError, UnusableDataError
from framework.data.store.tokenizer import Codec, Span, compile_token_pattern

_TEMPLATE_HINT = "Set data.chat_template to a template that can, or to `plain`"
_NONCHARACTERS = [chr(code_point) for code_point in range(0xFDD0, 0xFDF0)]  # reserved for use as sentinels


class _SampleRendering(NamedTuple):
    """A rendered chat of two messages, from which the template's delimiters are inferred."""

    text: str
    opening: str  # between the generation prompt and the assistant's content
    closing: str  # after the assistant's content


class ChatEncoder:
    def __init__(self, codec: Codec, template: str | dict[str, str]) -> None:
        self.codec = codec
        self.templates = template if isinstance(template, dict) else {"default": template}

    def encode_chat(self, chat: Chat) -> np.ndarray:
        """Returns the encoded tokens of the rendered chat, with its target turns as targets."""
        serialized = orjson.dumps([chat.messages, chat.tools]).decode()
        sentinels = [character for character in _NONCHARACTERS if character not in serialized]
        if len(sentinels) < 2:
            raise BadRecordError("the chat contains too many Unicode noncharacters. Remove them")
        placeholder, separator = sentinels[:2]
        messages, tools = chat.messages, chat.tools
        if self._turn_marker_pattern.search(serialized):
            messages, tools = (
                self._escape_markers(messages, separator),
                self._escape_markers(tools, separator),
            )
        text = self._render_chat(messages, tools)
        self._check_tool_calls_rendered(text, messages, tools)
        turns = chat.get_target_turns()
        spans = self._find_verbatim_spans(text, messages, tools, turns, placeholder) or [
            self._find_turn_span(text, messages, tools, turn, placeholder) for turn in turns
        ]
        parts, offset = [], 0
        for part in text.split(separator):
            parts.append(
                self.codec.encode_spans(part, [(start - offset, end - offset) for start, end in spans])
            )
            offset += len(part) + 1
        return np.concatenate(parts)

    def _escape_markers(self, value: Any, separator: str) -> Any:
        """Returns `value` with `separator` inside each turn marker, so it is encoded as ordinary text."""
        if isinstance(value, str):
            return self._turn_marker_pattern.sub(lambda match: match[0][0] + separator + match[0][1:], value)
        if isinstance(value, dict):
            return {
                self._escape_markers(key, separator): self._escape_markers(item, separator)
                for key, item in value.items()
            }
        return [self._escape_markers(item, separator) for item in value] if isinstance(value, list) else value

    def _check_tool_calls_rendered(self, text: str, messages: list[Message], tools: Any) -> None:
        """Raises UnusableDataError if the chat renders to the same text without its tool calls."""
        if any("tool_calls" in message for message in messages):
            without_calls = [
                {key: value for key, value in message.items() if key != "tool_calls"} for message in messages
            ]
            try:
                drops_calls = self._render_chat(without_calls, tools) == text
            except BadRecordError:  # the template requires the tool calls
                return
            if drops_calls:
                raise UnusableDataError(
                    f"the chat template cannot render tool calls and would drop them. {_TEMPLATE_HINT}"
                )

    def _find_verbatim_spans(
        self, text: str, messages: list[Message], tools: Any, turns: list[int], placeholder: str
    ) -> list[Span] | None:
        """Returns all spans from one more rendering, or None if the template alters a turn's content."""
        if any("tool_calls" in messages[turn] for turn in turns):
            return None
        segments = self._render_chat(_replace_turns(messages, turns, placeholder), tools).split(placeholder)
        if len(segments) != len(turns) + 1:
            return None
        for format_content in (str, str.strip):
            rebuilt_text, spans = segments[0], []
            for turn, after in zip(turns, segments[1:], strict=True):
                start = len(rebuilt_text) - self._get_opening_length(rebuilt_text)
                rebuilt_text += format_content(messages[turn]["content"])
                spans.append((start, len(rebuilt_text) + self._get_closing_length(after)))
                rebuilt_text += after
            if rebuilt_text == text:
                return spans
        return None

    def _find_turn_span(
        self, text: str, messages: list[Message], tools: Any, turn: int, placeholder: str
    ) -> Span:
        """Returns the span of one turn, from a rendering in which only that turn is replaced."""
        replaced_text = self._render_chat(_replace_turns(messages, [turn], placeholder), tools)
        before, match, after = replaced_text.partition(placeholder)
        suffix = after[self._get_closing_length(after) :]
        if not match or not text.endswith(suffix):
            raise UnusableDataError(
                f"the chat template cannot render each assistant turn separately. {_TEMPLATE_HINT}"
            )
        start = _count_common_characters(text, before[: len(before) - self._get_opening_length(before)])
        return start, len(text) - len(suffix)

    def _get_opening_length(self, before: str) -> int:
        """Returns how much of `before` follows the generation prompt. The model must generate that too."""
        opening = self._sample.opening
        return len(opening) if before.endswith(opening) else 0

    def _get_closing_length(self, after: str) -> int:
        """Returns how much of `after` terminates the turn."""
        terminator = self._terminator_pattern.match(after)
        return terminator.end() if terminator else _count_common_characters(after, self._sample.closing)

    @cached_property
    def _sample(self) -> _SampleRendering:
        question = {"role": "user", "content": "?"}
        prompt = self._render_chat([question], None, add_generation_prompt=True)
        text = self._render_chat([question, {"role": "assistant", "content": _NONCHARACTERS[0]}], None)
        before, _, closing = text.partition(_NONCHARACTERS[0])
        has_prompt = before.startswith(prompt) and prompt != self._render_chat([question], None)
        return _SampleRendering(text, before[len(prompt) :] if has_prompt else "", closing)

    @cached_property
    def _terminator_pattern(self) -> re.Pattern[str]:
        tokens = [
            token for token in self.codec.added_tokens if token.strip() and token in self._sample.closing
        ]
        return re.compile(rf"\s*(?:{compile_token_pattern(tokens).pattern})")

    @cached_property
    def _turn_marker_pattern(self) -> re.Pattern[str]:
        """Matches the special tokens that the template can write."""
        text = "".join([self._sample.text, *self.templates.values(), *self.codec.named_tokens.values()])
        return compile_token_pattern(
            token for token, is_special in self.codec.added_tokens.items() if is_special and token in text
        )

    def _render_chat(self, messages: list[Message], tools: Any, add_generation_prompt: bool = False) -> str:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self.templates.get("tool_use" if tools else "default") or self.templates.get("default")
        options: dict[str, Any] = {"add_generation_prompt": add_generation_prompt, **self.codec.named_tokens}
        try:
            return render_jinja_template([messages], tools, chat_template=template, **options)[0][0]
        except TemplateSyntaxError as error:
            raise UnusableDataError(
                f"the chat template is not valid Jinja ({error}). Correct data.chat_template"
            ) from None
        except Exception as error:  # a template can raise any exception
            raise BadRecordError(
                f"the chat template cannot render this chat ({error}). {_TEMPLATE_HINT}"
            ) from None


def _count_common_characters(first: str, second: str) -> int:
    """Returns the length of the common prefix of two strings."""
    return len(commonprefix([first, second]))  # noqa: RUF071 - these are not paths


def _replace_turns(messages: list[Message], turns: list[int], placeholder: str) -> list[Message]:
    """Returns a copy of `messages` in which each of `turns` has only `placeholder` as its content."""
    replaced = list(messages)
    for turn in turns:
        replaced[turn] = {"role": "assistant", "content": placeholder}
    return replaced
