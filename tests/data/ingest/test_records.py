"""Tests of the record forms, and of the settings that control how records are parsed."""

from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

from framework.data.ingest.fields import FIELD_NAMES_BY_ROLE, ROLE_ALIASES
from framework.data.store.tables import UNITS_PER_RECORD
from framework.errors import UserError


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "abc", "label": "sport"}, "a«bc∎»"),
        ({"text": "abc<|endoftext|>"}, "a«bc∎»"),
        ({"prompt": "a ", "completion": "b\n"}, "a «b\n∎»"),
        ({"Question": "q", "Answer": 42}, "q«42∎»"),
        ({"prompt": "p", "completion": "c", "answer": "unused", "text": None}, "p«c∎»"),
        ({"instruction": "do", "input": "", "output": "ok"}, "do\n\n«ok∎»"),
        ({"instruction": "do", "input": "this", "output": "ok"}, "do\n\nthis\n\n«ok∎»"),
        ({"system": "be", "instruction": "do", "output": "ok"}, "be\n\ndo\n\n«ok∎»"),
        ({"system_prompt": "be", "question": "q", "response": "a"}, "be\n\nq«a∎»"),
        ({"system": "be", "prompt": "[be] q", "completion": "a"}, "[be] q«a∎»"),
        ({"system": [1], "prompt": None, "instruction": "do", "output": "ok"}, "do\n\n«ok∎»"),
        ({"text": "abc", "_part": [False, False]}, "a«bc∎»"),
        ({"instruction": "do", "input": float("nan"), "output": "ok"}, "do\n\n«ok∎»"),
        ({"prompt_ids": [97], "completion_ids": [98, 99, 100], "completion_mask": [1, 0, 1]}, "a«b»c«d»"),
        ({"input": "i", "output": "o"}, "i«o∎»"),
        ({"input_ids": [97, 98, 99]}, "a«bc»"),
        ({"input_ids": [97, 98, 99], "labels": [-100, -100, 99]}, "ab«c»"),
        (
            {"input_ids": [97, 98, 99, 257], "loss_mask": [0, 1, 0, 1], "attention_mask": [1, 1, 1, 0]},
            "a«b»c",
        ),
    ],
)
def test_default_field_names_select_the_form(ingest_harness, record, expected):
    source = ingest_harness.prepare_source([record])
    assert ingest_harness.decode_with_target_marks(source) == [expected]
    assert source.train.sequences["targets"].tolist() == [
        (ingest_harness.read_encoded_tokens(source)[0] & 1).sum()
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"body": "a", "title": "b"}, r"fields found are body, title.*data.columns=\{text:FIELD\}"),
        (
            {"text": "t", "instruction": "i", "output": "o"},
            r"ambiguous.*\{text:text\}' or 'data.columns=\{prompt:instruction,completion:output\}",
        ),
        (
            {"question": "q", "answer": "a", "solution": "s"},
            r"\{completion:answer\}.*\{completion:solution\}",
        ),
        ({"input_ids": [1, 258]}, "token id 258 is outside the vocabulary of 258"),
        ({"input_ids": [1, 2.5]}, "list of integers"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "labels differ"),
        ({"messages": [], "response": "r"}, r"ambiguous.*\{prompt:messages,completion:response\}"),
        ({"prompt": "p", "completions": [None, "b"]}, "the completion is None"),
        (
            {"prompt_ids": [1], "completion_ids": [2], "loss_mask": [0, 1]},
            "1 ids in the completion but 2 mask",
        ),
        ({"input_ids": [1, 2], "loss_mask": "0,1"}, "'0,1' is not a list"),
        ({"text": ["a", "b"]}, "Make it a string"),
    ],
)
def test_invalid_record_raises_with_line_and_cause(ingest_harness, record, message):
    with pytest.raises(UserError, match=rf"records.jsonl:1: .*{message}"):
        ingest_harness.prepare_source([record])


def test_columns_setting_selects_fields_or_raises(ingest_harness):
    record = {"text": "t", "q": "a", "r": "b"}
    assert ingest_harness.prepare_marked_texts([record], columns={"prompt": "q", "completion": "r"}) == [
        "a«b∎»"
    ]
    with pytest.raises(UserError, match="asks for the field 'body'"):
        ingest_harness.prepare_source([record], columns={"text": "body"})
    with pytest.raises(UserError, match="No record uses the field 'maks' as its loss_mask"):
        ingest_harness.prepare_source([{"input_ids": [1, 2], "mask": [0, 1]}], columns={"loss_mask": "maks"})
    path = ingest_harness.write_file("a.jsonl", [record])
    sources = ingest_harness.prepare_sources(
        {"a": path, "b": {"path": path, "columns": {"text": "r"}}}, columns={"text": "q"}
    )
    assert [ingest_harness.decode_sequences(source) for source in sources] == [["a"], ["b"]]


@pytest.mark.parametrize("max_length", [3, 4, 7])
def test_split_documents_keep_all_tokens_and_have_no_single_token_piece(ingest_harness, max_length):
    texts = ["abcdefghijklmnopqrstuvwxyz"[:length] for length in range(1, 25)]
    source = ingest_harness.prepare_source(
        ingest_harness.write_texts("a.jsonl", texts), max_length=max_length
    )
    rows, pieces = source.train.sequences, ingest_harness.read_token_ids(source)
    for line, text in enumerate(texts, 1):
        row_indices = np.flatnonzero(rows["line"] == line)
        assert [token for row in row_indices for token in pieces[row]] == [*text.encode(), 256]
        assert len(row_indices) == -(-(len(text) + 1) // max_length)
        assert source.train.groups["records"][row_indices].sum() == UNITS_PER_RECORD
    assert (rows["length"].min(), source.train.longest) == (2, max_length)
    assert (rows["targets"] == rows["length"] - 1).all()
    assert source.train.tokens == sum(len(text) + 1 for text in texts)


def test_overlong_setting_truncates_drops_or_raises(ingest_harness):
    pairs = [("a", "b"), ("ab", "cdefg"), ("abcdefg", "h")]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    truncated = ingest_harness.prepare_source(records, max_length=4)
    assert ingest_harness.decode_with_target_marks(truncated) == ["a«b∎»", "ab«cd»"]
    assert [(exclusion["reason"], exclusion["lines"]) for exclusion in truncated.excluded] == [
        ("truncated to data.max_length", [2]),
        ("no target within data.max_length", [3]),
    ]
    dropped = ingest_harness.prepare_source(records, max_length=4, overlong="drop")
    assert ingest_harness.decode_with_target_marks(dropped) == ["a«b∎»"]
    assert ingest_harness.count_exclusions(dropped) == {("longer than data.max_length", "records.jsonl"): 2}
    with pytest.raises(UserError, match=r"records.jsonl:2: the sequence has 8 tokens"):
        ingest_harness.prepare_source(records, max_length=4, overlong="error", max_bad_records=9)


def test_transform_returns_zero_or_more_records(ingest_harness):
    def split_words(record):
        for word in record["words"].split():
            yield {"text": word.upper()}

    source = ingest_harness.prepare_source(
        [{"words": "a b"}, {"words": ""}, {"words": "c"}], transform=split_words
    )
    assert ingest_harness.decode_sequences(source) == ["A", "B", "C"]
    assert source.train.sequences["line"].tolist() == [1, 1, 3]
    assert source.train.records == 2 * UNITS_PER_RECORD
    assert ingest_harness.count_exclusions(source) == {("dropped by the transform", "records.jsonl"): 1}
    arrays = ingest_harness.prepare_source(
        [{"n": 3}], transform=lambda record: {"input_ids": np.arange(record["n"])}
    )
    assert ingest_harness.read_token_ids(arrays) == [[0, 1, 2]]


@pytest.mark.parametrize("workers", [0, 1])
def test_transform_exception_is_chained_as_cause(ingest_harness, workers):
    with pytest.raises(UserError, match=r"records.jsonl:1: data.transform raised StopIteration") as raised:
        ingest_harness.prepare_source(
            [{"text": "a"}], transform=lambda record: next(iter(())), workers=workers, max_bad_records=5
        )
    assert isinstance(raised.value.__cause__, StopIteration)


def test_keep_columns_stores_numeric_fields(ingest_harness):
    records = [{"text": "abcde", "hard": 2, "other": 1}, {"text": "f"}]
    columns = ingest_harness.prepare_source(records, keep_columns=["hard"], max_length=3).train.columns
    assert list(columns) == ["hard"]
    np.testing.assert_array_equal(columns["hard"], [2, 2, np.nan])
    with pytest.raises(UserError, match="No record has the numeric field 'hrad'"):
        ingest_harness.prepare_source(records, keep_columns=["hrad"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sources": None}, "data.sources"),
        (
            {"sources": {"a": {"path": "a", "wieght": 1}}},
            "data.sources.a has the unknown key 'wieght'.*Did you mean weight",
        ),
        ({"sources": {"a": {"path": "a", "weight": -1}}}, "data.sources.a.weight"),
        ({"sources": {"a": {"_target_": "a.b"}}}, "data.sources.a.count"),
        ({"sources": ["x/a.jsonl", "x/a.csv"]}, "2 sources called 'x/a'"),
        ({"max_length": 1}, "data.max_length"),
        ({"overlong": "split"}, "data.overlong"),
        ({"validation": 0.9}, "data.validation"),
        ({"columns": {"txet": "a"}}, "data.columns"),
        ({"columns": {"text": "a", "messages": "b"}}, "both text and messages"),
        ({"group_size": 0}, "data.group_size"),
        ({"transform": 3}, "data.transform"),
    ],
)
def test_invalid_setting_raises(ingest_harness, settings, message):
    with pytest.raises(UserError, match=message):
        ingest_harness.create_settings(**{"sources": "a.jsonl"} | settings)


def test_every_role_can_be_set_on_the_command_line():
    config = OmegaConf.load(Path(__file__).parents[3] / "conf/data/default.yaml")
    assert set(config.columns) == {*FIELD_NAMES_BY_ROLE, *ROLE_ALIASES} - {"outcome"}


def test_path_and_hub_config_parsed_as_integers_are_accepted(ingest_harness, monkeypatch):
    monkeypatch.chdir(ingest_harness.directory)
    ingest_harness.write_texts("2024/a.jsonl", ["a"])
    assert ingest_harness.prepare_texts(2024) == ["a"]
    (entry,) = ingest_harness.create_settings(
        {"hub": "owner/set", "config": 2020, "split": None}
    ).get_training_entries()
    assert entry.hub == {"path": "owner/set", "name": "2020", "split": "train"}
    with pytest.raises(UserError, match=r"No data files at owner/set.*\{hub:owner/set\}"):
        ingest_harness.prepare_source("owner/set")


def test_records_with_evaluation_split_field_are_excluded(ingest_harness):
    path = ingest_harness.write_file(
        "a.jsonl", [{"text": split * 2, "split": split} for split in ("train", "test", "latest", "dev")]
    )
    source = ingest_harness.prepare_source(path)
    assert ingest_harness.decode_sequences(source) == ["traintrain", "latestlatest"]
    assert ingest_harness.count_exclusions(source) == {
        ("its split field names evaluation data", "a.jsonl"): 2
    }
    assert len(ingest_harness.prepare_texts({"a": {"path": path, "keep_evaluation_names": True}})) == 4


def test_alpaca_history_becomes_earlier_turns(ingest_harness):
    rows = [{"instruction": "c", "output": "d", "history": history} for history in ([["a", "b"]], [])]
    chat = "### User\na\n### Assistant\nb∎\n### User\nc\n### Assistant\n«d∎»"
    assert [text.rstrip("\n") for text in ingest_harness.prepare_marked_texts(rows)] == [chat, "c\n\n«d∎»"]
