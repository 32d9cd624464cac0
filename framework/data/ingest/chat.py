"""Defines `Chat`, and converts OpenAI and ShareGPT messages to the form that chat templates expect."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from framework.data.ingest.fields import BadRecordError
from framework.data.ingest.readers import parse_json

Message = dict[str, Any]

# Maps each accepted role name to the name that chat templates use.
_TEMPLATE_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}
_CONTENT_KEYS = {"content", "value", "tool_calls", "function_call"}
_METADATA_KEYS = {"name", "tool_call_id", "reasoning_content", "weight", "train"}


@dataclass(slots=True)
class Chat:
    """Normalised messages, and the JSON schemas of the tools that they may call."""

    messages: list[Message]
    tools: list[Any] | None
    first_target: int = 0  # messages before this index are the prompt

    def get_target_turns(self) -> list[int]:
        """Returns the indices of the assistant messages that contribute to the loss."""
        turns = enumerate(self.messages[self.first_target :], self.first_target)
        return [
            index
            for index, message in turns
            if message["role"] == "assistant" and message.get("weight", 1) and message.get("train", True)
        ]


def normalize_messages(messages: Any) -> list[Message]:
    """Returns OpenAI or ShareGPT messages with a template `role`, string `content` and parsed tool calls."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRecordError(
            f"the messages are {messages!r:.60}. Give a list of objects with role and content"
        )
    return [_normalize_message(message) for message in messages]


def _normalize_message(raw_message: Message) -> Message:
    message = {key: value for key, value in raw_message.items() if value is not None and value != []}
    raw_role = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if raw_role not in _TEMPLATE_ROLES:
        raise BadRecordError(f"a message has the role {raw_role!r}. Use system, user, assistant or tool")
    role = _TEMPLATE_ROLES[raw_role]
    # Columnar formats cannot distinguish null content from a missing key, so a missing key is an error only
    # if the message has an unknown key, which may hold its text.
    if not raw_message.keys() & _CONTENT_KEYS and message.keys() - _METADATA_KEYS:
        raise BadRecordError(
            f"a message has no content, only {', '.join(raw_message)}. Name its text `content`"
        )
    content = message.pop("content", message.pop("value", ""))
    if isinstance(content, list) and role != "tool":
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadRecordError("a message has content other than text. Remove it with data.transform")
        content = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        content = orjson.dumps(content).decode()
    if raw_role == "function_call":
        message["function_call"], content = parse_json(content.encode()), ""
    if "function_call" in message:
        calls = message.pop("function_call")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    if "tool_calls" in message:
        if not isinstance(message["tool_calls"], list):
            raise BadRecordError("a message's tool_calls are not a list. Give a list of calls")
        message["tool_calls"] = [_parse_call_arguments(call) for call in message["tool_calls"]]
    return {"role": role, "content": content, **message}


def _parse_call_arguments(call: Any) -> Any:
    """Returns the tool call with its arguments parsed, or unchanged if they are not JSON text.

    OpenAI's format stores arguments as JSON text, which a template would quote a second time.
    """
    try:
        return call | {
            "function": call["function"] | {"arguments": orjson.loads(call["function"]["arguments"])}
        }
    except (KeyError, TypeError, orjson.JSONDecodeError):
        return call


def iterate_strings(value: Any) -> Iterator[str]:
    """Yields every string in nested lists and dict values, depth first."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_strings(item)
