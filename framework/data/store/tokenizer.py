"""Loads a tokenizer, and encodes text to token ids in bulk.

`tokenizers` is the reference implementation; NumPy and `fastokens` are fast paths that must match it.
"""

import copy
import os
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from framework.errors import UserError
from framework.files import compute_digest

BYTE_EOS, BYTE_PAD = "<|endoftext|>", "<|pad|>"

# Ordinary text and the end token only, so that it suits any vocabulary.
PLAIN_TEMPLATE = r"""
{%- if tools %}{{ '### Tools\n' + (tools | tojson) + '\n' }}{% endif %}
{%- for message in messages %}
    {{- '### ' + (message['role'] | capitalize) + '\n' }}
    {%- if message['reasoning_content'] %}
        {{- '<think>' + message['reasoning_content'] + '</think>' }}
    {%- endif %}
    {{- message['content'] or '' }}
    {%- for call in message['tool_calls'] or [] %}
        {{- '<tool_call>' + ((call['function'] or call) | tojson) + '</tool_call>' }}
    {%- endfor %}
    {%- if message['role'] == 'assistant' %}{{ eos_token }}{% endif %}
    {{- '\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant\n' }}{% endif %}
""".strip()


Span = tuple[int, int]

SAMPLE_CHARACTERS = 1000  # this much of two texts in every batch is compared with the reference


def load_tokenizer(tokenizer: Any, chat_template: Any = None) -> Any:
    """Returns a transformers tokenizer that has end and padding tokens and a chat template.

    `tokenizer` is a name, a directory, "bytes" or an object, which is copied. The vocabulary is not changed.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(tokenizer, PreTrainedTokenizerBase):
        loaded = copy.deepcopy(tokenizer)
    elif tokenizer == "bytes":
        loaded = _create_byte_tokenizer()
    elif isinstance(tokenizer, str | os.PathLike):
        try:
            loaded = AutoTokenizer.from_pretrained(os.fspath(tokenizer))
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            hint = 'Give a Hugging Face name, a directory or "bytes"'
            raise UserError(f"The tokenizer {str(tokenizer)!r} cannot be loaded: {cause}. {hint}.") from error
    else:
        raise UserError(f'The tokenizer is {tokenizer!r:.80}; give a transformers one, a name or "bytes".')
    if loaded.eos_token is None:
        if loaded.sep_token is None:
            raise UserError("The tokenizer has no end token. Set its `eos_token` to one of its tokens.")
        loaded.eos_token = loaded.sep_token
    if loaded.pad_token is None:
        loaded.pad_token = loaded.eos_token
    loaded.chat_template = choose_template(loaded, chat_template)
    return loaded


def choose_template(tokenizer: Any, override: Any) -> str | dict[str, str]:
    """Returns the chat template, or a tokenizer's named templates.

    `override` is Jinja text, a template file or "plain". None selects the tokenizer's own, if it has one.
    """
    if override is None and tokenizer.chat_template:
        return tokenizer.chat_template
    if override is None or override == "plain":
        leading_tokens = tokenizer.convert_ids_to_tokens(get_leading_ids(tokenizer))
        return "".join(f"{{{{ {token!r} }}}}" for token in leading_tokens) + PLAIN_TEMPLATE
    if "{%" in str(override) or "{{" in str(override):
        return str(override)
    try:
        return Path(override).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        hint = 'Set it to a template file, to Jinja text or to "plain"'
        raise UserError(f"data.chat_template cannot be read: {error}. {hint}.") from None


def get_leading_ids(tokenizer: Any) -> list[int]:
    """Returns the ids that the tokenizer adds before a text: usually BOS or none."""
    text_ids, all_ids = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    starts = (start for start in range(len(all_ids)) if all_ids[start : start + len(text_ids)] == text_ids)
    return all_ids[: next(starts, 0)]


def create_byte_vocabulary() -> dict[str, int]:
    """Returns each byte value, keyed by the printable character that represents it in byte-level BPE."""
    from tokenizers.pre_tokenizers import ByteLevel

    alphabet = sorted(ByteLevel.alphabet())
    printable = {character: ord(character) for character in alphabet if ord(character) < 256}
    unprintable = sorted(set(range(256)) - set(printable.values()))
    return printable | dict(zip(alphabet[len(printable) :], unprintable, strict=True))


def _create_byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE(create_byte_vocabulary(), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([BYTE_EOS, BYTE_PAD])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=BYTE_EOS,
        pad_token=BYTE_PAD,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


class FastTokenizerMismatchError(Exception):
    """`fastokens` returned different ids than the reference, so all of its output is invalid."""


class Codec:
    """Encodes and decodes text like a transformers tokenizer, in a form that workers unpickle quickly."""

    def __init__(self, tokenizer: Any, allow_fast: bool = True) -> None:
        self.eos_id: int = tokenizer.eos_token_id
        self.leading_ids = get_leading_ids(tokenizer)
        vocabulary = tokenizer.get_vocab()
        self.vocabulary_size = max(vocabulary.values()) + 1
        self.token_dtype = "<u2" if self.vocabulary_size <= 1 << 15 else "<u4"
        self.named_tokens = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        self.added_tokens = {
            token.content: token.special for token in tokenizer.added_tokens_decoder.values()
        }
        self.split_special_tokens = bool(tokenizer.split_special_tokens)
        joined_ids = [token for text in "ab" for token in tokenizer.encode(text, add_special_tokens=False)]
        # False where each text gets a leading space, as with SentencePiece.
        self.joins_verbatim = tokenizer.decode(joined_ids) == "ab"
        self.python_tokenizer = None
        self.is_bytes = self.is_fast = False
        if hasattr(tokenizer, "backend_tokenizer"):
            spec = _read_spec(tokenizer.backend_tokenizer)
            self.spec = orjson.dumps(spec).decode()
            self.is_bytes = _is_byte_level(spec) and _has_only_bytes(spec)
            self.is_fast = (
                allow_fast and not (self.is_bytes or self.split_special_tokens) and _supports_fast_path(spec)
            )
        else:
            self.python_tokenizer = tokenizer
            self.spec = compute_digest(
                type(tokenizer).__name__, vocabulary, tokenizer.encode("Trim Tab, 12 é 舵")
            )
        self.fingerprint = compute_digest(self.spec, self.eos_id, self.leading_ids, self.split_special_tokens)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_reference_tokenizer", "_fast_tokenizer")
        }

    def encode(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """Returns all ids in one array, and bounds such that text i has `ids[bounds[i]:bounds[i + 1]]`."""
        if self.is_bytes and not any(map(self._added_token_pattern.search, texts)):
            encoded = [text.encode() for text in texts]
            return np.frombuffer(b"".join(encoded), np.uint8), _compute_bounds(encoded)
        if self.is_fast and texts:
            self._check_sample(texts)
            return self._encode_fast(texts)
        return self.encode_reference(texts)

    def encode_reference(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """Returns the same as `encode`, without using a fast path."""
        if self.python_tokenizer is not None:
            id_lists = [self.python_tokenizer.encode(text, add_special_tokens=False) for text in texts]
        else:
            encodings = self._reference_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            id_lists = [encoding.ids for encoding in encodings]
        bounds = _compute_bounds(id_lists)
        return np.fromiter(chain.from_iterable(id_lists), np.uint32, bounds[-1]), bounds

    def encode_spans(self, text: str, spans: list[Span]) -> np.ndarray:
        """Returns the encoded tokens of `text`. A token is a target if it overlaps a character span."""
        if self.python_tokenizer is not None:  # it reports no offsets
            boundaries = [0, *(min(max(offset, 0), len(text)) for offset in chain(*spans)), len(text)]
            ids, bounds = self.encode_reference([text[start:end] for start, end in pairwise(boundaries)])
            return ids << 1 | np.repeat(np.arange(len(boundaries) - 1) % 2, np.diff(bounds))
        encoding = self._reference_tokenizer.encode(text, add_special_tokens=False)
        encoded_tokens = np.array(encoding.ids, np.uint32) << 1
        starts, ends = np.fromiter(chain.from_iterable(encoding.offsets), np.int64).reshape(-1, 2).T
        for start, end in spans:
            encoded_tokens[(ends > start) & (starts < end)] |= 1
        return encoded_tokens

    def decode(self, ids: list[int]) -> str:
        tokenizer = self._reference_tokenizer if self.python_tokenizer is None else self.python_tokenizer
        return tokenizer.decode(ids)

    def _encode_fast(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        try:
            raw_ids, raw_bounds = self._fast_tokenizer.encode_batch_flat(texts)
        except ValueError:  # for a byte that is not in the vocabulary; the reference skips it
            parts = [self._encode_single_text(text) for text in texts]
            return np.fromiter(chain.from_iterable(parts), np.uint32), _compute_bounds(parts)
        return np.frombuffer(raw_ids, "<u4"), np.frombuffer(raw_bounds, "<u8").tolist()

    def _encode_single_text(self, text: str) -> list[int]:
        try:
            return self._fast_tokenizer.encode(text).ids
        except ValueError:
            return self._reference_tokenizer.encode(text, add_special_tokens=False).ids

    def _check_sample(self, texts: list[str]) -> None:
        """Raises FastTokenizerMismatchError if the fast path differs from the reference on a sample."""
        for text in dict.fromkeys((texts[0][:SAMPLE_CHARACTERS], texts[len(texts) // 2][:SAMPLE_CHARACTERS])):
            expected_ids = self._reference_tokenizer.encode(text, add_special_tokens=False).ids
            if self._encode_single_text(text) != expected_ids:
                raise FastTokenizerMismatchError

    @cached_property
    def _added_token_pattern(self) -> re.Pattern[str]:
        return compile_token_pattern(self.added_tokens)

    @cached_property
    def _reference_tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        reference = Tokenizer.from_str(self.spec)
        reference.encode_special_tokens = self.split_special_tokens
        return reference

    @cached_property
    def _fast_tokenizer(self) -> Any:
        from fastokens import Tokenizer

        try:
            return Tokenizer.from_json_str(self.spec)
        except ValueError as error:
            raise FastTokenizerMismatchError from error


def compile_token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of `tokens`, longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _compute_bounds(parts: list[Any]) -> list[int]:
    return [0, *np.cumsum([len(part) for part in parts], dtype=np.int64).tolist()]


def _read_spec(backend: Any) -> dict[str, Any]:
    """Returns the tokenizer's JSON definition, without the parts that vary between calls."""
    # A BPE's merges come last. Left as text, they do not trigger a full garbage collection.
    head, separator, merges = backend.to_str().partition(',"merges":[')
    spec = orjson.loads(head + "}}" if separator else head)
    if separator:
        spec["model"] |= {
            "dropout": None,
            "merges": [] if merges == "]}}" else orjson.Fragment(f"[{merges[:-2]}"),
        }
    # Truncation and padding persist from earlier calls, and the encoder adds special tokens itself.
    return spec | {"truncation": None, "padding": None, "post_processor": None}


def _is_byte_level(spec: dict[str, Any]) -> bool:
    model, pre_tokenizer = spec["model"], spec["pre_tokenizer"] or {}
    return (
        spec["normalizer"] is None
        and model["type"] == "BPE"
        and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"])
        and pre_tokenizer.get("type") == "ByteLevel"
        and not pre_tokenizer["add_prefix_space"]
    )


def _has_only_bytes(spec: dict[str, Any]) -> bool:
    return (
        spec["model"]["merges"] == [] and create_byte_vocabulary().items() <= spec["model"]["vocab"].items()
    )


def _supports_fast_path(spec: dict[str, Any]) -> bool:
    """Returns whether the tokenizer is of GPT-2's type, the only one on which `fastokens` is tested."""
    return (
        _is_byte_level(spec)
        and spec["pre_tokenizer"]["use_regex"]
        and not any(
            token[flag] for token in spec["added_tokens"] for flag in ("lstrip", "rstrip", "single_word")
        )
    )
