import copy
import pydoc_data.topics
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from framework.data.store.tokenizer import Codec, load_tokenizer
from framework.errors import UserError

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
EDGE_CASE_STRINGS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "'s",
    "'LL",
    "12",
    "e\u0301",
    "\x04",
    "\xa0",
    "<|endoftext|>",
    "<|im_end|>",
    "<|",
]
TEXT_STRATEGY = st.lists(st.sampled_from(EDGE_CASE_STRINGS) | st.text(max_size=6), max_size=12).map("".join)


@pytest.mark.parametrize("name", ["byte_tokenizer", "gpt2_tokenizer", "smollm_tokenizer"])
def test_fast_paths_match_reference(request, name):
    tokenizer = request.getfixturevalue(name)
    codec = Codec(tokenizer)
    assert codec.is_bytes if name == "byte_tokenizer" else codec.is_fast

    def assert_matches_reference(texts):
        ids, bounds = codec.encode(texts)
        expected = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        assert [ids[start:end].tolist() for start, end in pairwise(bounds)] == expected

    assert_matches_reference(list(pydoc_data.topics.topics.values())[:20])
    deterministic_settings = settings(max_examples=150, deadline=None, derandomize=True, database=None)
    deterministic_settings(given(st.lists(TEXT_STRATEGY, min_size=1, max_size=5))(assert_matches_reference))()


def test_other_tokenizer_types_use_reference(sentencepiece_tokenizer, gpt2_tokenizer):
    assert not Codec(sentencepiece_tokenizer).is_fast
    assert not Codec(gpt2_tokenizer, allow_fast=False).is_fast


def test_mismatch_on_user_data_discards_fast_results(ingest_harness, gpt2_tokenizer, monkeypatch, caplog):
    import fastokens

    class IncorrectTokenizer:
        def encode(self, text):
            return fastokens._native.Encoding([0])

    monkeypatch.setattr(Codec, "_fast_tokenizer", IncorrectTokenizer())
    ingest_harness.tokenizer = gpt2_tokenizer
    assert ingest_harness.read_token_ids(ingest_harness.prepare_source([{"text": "Hello world"}])) == [
        [15496, 995, 50256]
    ]
    assert "disagree" in caplog.text


def test_byte_tokenizer_is_unchanged_by_save_and_load(byte_tokenizer, tmp_path):
    byte_tokenizer.save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    text = "".join(map(chr, range(0x800))) + " . 舵🙂"
    assert loaded(text)["input_ids"] == list(text.encode())
    assert loaded.decode(list(text.encode())) == text
    assert (len(loaded), loaded.eos_token_id, loaded.pad_token_id) == (258, 256, 257)
    assert loaded.apply_chat_template(CHAT, tokenize=False) == "### User\nq\n### Assistant\na<|endoftext|>\n"
    assert Codec(loaded).fingerprint == Codec(byte_tokenizer).fingerprint


def test_load_tokenizer_changes_neither_argument_nor_vocabulary(byte_tokenizer, tmp_path):
    original = copy.deepcopy(byte_tokenizer)
    original.chat_template = original.pad_token = None
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    loaded = load_tokenizer(original, tmp_path / "t.jinja")
    assert (original.chat_template, original.pad_token) == (None, None)
    assert (loaded.chat_template, loaded.pad_token_id, len(loaded)) == ("{{ messages }}", 256, 258)
    with pytest.raises(UserError, match=r"data.chat_template cannot be read"):
        load_tokenizer(original, "absent.jinja")


def test_truncation_state_of_tokenizer_is_ignored(ingest_harness, sentencepiece_tokenizer):
    ingest_harness.tokenizer = copy.deepcopy(sentencepiece_tokenizer)
    ingest_harness.tokenizer("abcdef", truncation=True, max_length=3)
    assert ingest_harness.decode_sequences(ingest_harness.prepare_source([{"text": "abcdef"}])) == ["abcdef"]


def test_bos_is_added_once_and_completion_gets_no_leading_space(ingest_harness, sentencepiece_tokenizer):
    ingest_harness.tokenizer = sentencepiece_tokenizer
    records = [{"text": "a"}, {"text": "<s>a"}, {"prompt": "a", "completion": "a a"}, {"messages": CHAT}]
    source = ingest_harness.prepare_source(records)
    tokens = [
        sentencepiece_tokenizer.convert_ids_to_tokens(ids) for ids in ingest_harness.read_token_ids(source)
    ]
    assert tokens[:3] == [["<s>", "▁a", "</s>"], ["<s>", "a", "</s>"], ["<s>", "▁a", "a", "▁a", "</s>"]]
    assert tokens[3][:2] == ["<s>", "#"]
    # The end token is a target although it is also the padding token.
    assert sentencepiece_tokenizer.pad_token == "</s>"
    assert (ingest_harness.read_encoded_tokens(source)[2] & 1).tolist() == [0, 0, 1, 1, 1]


def test_python_tokenizer_marks_targets(ingest_harness):
    ingest_harness.tokenizer = load_tokenizer(ByT5Tokenizer(extra_ids=0))
    source = ingest_harness.prepare_source(
        [{"text": "ab"}, {"prompt": "p", "completion": "c"}, {"messages": CHAT}]
    )
    assert ingest_harness.decode_with_target_marks(source) == [
        "a«b</s>»",
        "p«c</s>»",
        "### User\nq\n### Assistant\n«a</s>»\n",
    ]
