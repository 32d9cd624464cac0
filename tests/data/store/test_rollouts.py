import numpy as np
import pytest

from framework.data.store import shards
from framework.data.store.rollouts import RolloutEncoder, read_rollouts
from framework.data.store.rows import find_common_prefix_length
from framework.data.store.tables import UNITS_PER_RECORD
from framework.errors import UserError

RECORD = {"prompt": "ask", "completions": ["a", "bb", "", "d", "e"], "rewards": [True, 0, 0.5, 1, 0]}


def make_dialogue(answer):
    return [{"role": "user", "content": "hi"}, {"role": "assistant", "content": answer}]


def test_record_is_split_into_groups_with_common_prompt(ingest_harness):
    record = RECORD | {"id": 7, "steps": [1, 2, 3, 4, 5], "note": "text", "answer": "reference"}
    source = ingest_harness.prepare_source([record, RECORD | {"prompt": "other"}], group_size=2)
    groups, columns = source.train.groups, source.train.columns
    assert ingest_harness.decode_with_target_marks(source)[:5] == [
        "ask«a∎»",
        "ask«bb∎»",
        "ask«∎»",
        "ask«d∎»",
        "ask«e∎»",
    ]
    assert groups["count"].tolist() == [2, 2, 1, 2, 2, 1]
    assert groups["first"].tolist() == [0, 2, 4, 5, 7, 9]
    assert groups["prefix"].tolist() == [3, 3, 0, 5, 5, 0]
    assert groups["tokens"].tolist()[:3] == [11, 9, 5]
    assert (groups["problem"] == groups["problem"][0]).tolist() == [True] * 3 + [False] * 3
    assert source.train.sequences["reward"].tolist() == columns["rewards"].tolist() == [1, 0, 0.5, 1, 0] * 2
    assert sorted(columns) == ["id", "rewards", "steps"]
    np.testing.assert_array_equal(columns["id"], [7] * 5 + [np.nan] * 5)
    np.testing.assert_array_equal(columns["steps"][:5], [1, 2, 3, 4, 5])


def test_group_size_raises_if_no_source_has_groups(ingest_harness):
    pairs = ingest_harness.write_file(
        "pairs.jsonl", [{"prompt": "ask", "completion": reply} for reply in "abc"]
    )
    with pytest.raises(UserError, match=r"data\.group_size is set, but no record"):
        ingest_harness.prepare_sources(pairs, group_size=2)
    assert ingest_harness.prepare_source(pairs, group_size=2, group_by="prompt").train.groups[
        "count"
    ].tolist() == [2, 1]
    sources = ingest_harness.prepare_sources(
        [pairs, ingest_harness.write_file("rollouts.jsonl", [RECORD])], group_size=2
    )
    assert [source.train.groups["count"].tolist() for source in sources] == [[1, 1, 1], [2, 2, 1]]


@pytest.mark.parametrize(("roll_in", "prefix"), [([1, 2, 3], 3), ([[1, 2, 3], [1, 9, 3]], 1)])
def test_token_ids_with_common_or_separate_roll_ins(ingest_harness, roll_in, prefix):
    source = ingest_harness.prepare_source(
        [{"roll_in_ids": roll_in, "roll_outs_ids": [[4], [5, 6]], "labels": [2, 0]}]
    )
    assert ingest_harness.read_token_ids(source)[0] == [1, 2, 3, 4]
    assert source.train.sequences[["targets", "reward"]].tolist() == [(1, 2), (2, 0)]
    assert source.train.groups["prefix"].tolist() == [prefix]


def test_csv_fields_can_hold_lists(ingest_harness):
    source = ingest_harness.prepare_source(
        ingest_harness.write_file("a.csv", 'prompt,completions,rewards\n[q],"[""a"", ""b""]","[1, 0]"\n')
    )
    assert ingest_harness.decode_with_target_marks(source) == ["[q]«a∎»", "[q]«b∎»"]
    assert source.train.sequences["reward"].tolist() == [1, 0]


def test_records_are_grouped_by_prompt_across_files(ingest_harness):
    ingest_harness.write_file(
        "runs/a.jsonl", [{"prompt": prompt, "completion": "x", "reward": 1} for prompt in "pqp"]
    )
    ingest_harness.write_file("runs/b.csv", "prompt,completion,reward\nq,y,False\np,y,0\n")
    source = ingest_harness.prepare_source(ingest_harness.directory / "runs")
    texts = ingest_harness.decode_sequences(source)
    groups = [
        sorted(texts[first : first + count]) for first, count in source.train.groups[["first", "count"]]
    ]
    assert sorted(groups) == [["px", "px", "py"], ["qx", "qy"]]
    assert source.train.sequences["reward"].tolist() == [text.endswith("x") for text in texts]


def test_dialogues_without_prompt_require_group_by(ingest_harness):
    records = [{"task": task, "trial": 1, "messages": make_dialogue("ab"), "reward": 1} for task in (1, 2, 1)]
    with pytest.raises(UserError, match=r"data.group_by.*candidates are task, trial"):
        ingest_harness.prepare_source(records)
    source = ingest_harness.prepare_source(records, group_by="task")
    assert source.train.sequences["line"].tolist() == [1, 3, 2]
    assert source.train.groups["prefix"].tolist() == [len("### User\nhi\n### Assistant\n"), 0]


def get_task_numbers(source, split):
    return set(getattr(source, split).columns["number"].tolist())


def test_dialogue_prompt_stays_in_one_split_for_any_group_key(ingest_harness):
    records = [
        {"task": f"{n}{copy}", "number": n, "prompt": f"task {n}", "reward": 1}
        | {"messages": make_dialogue(f"{n} {copy}") + make_dialogue("done")}
        for n in range(40)
        for copy in "ab"
    ]
    source = ingest_harness.prepare_source(records, group_by="task", validation=0.2)
    assert get_task_numbers(source, "validation") and not get_task_numbers(
        source, "validation"
    ) & get_task_numbers(source, "train")
    validation_path = ingest_harness.write_file("held.jsonl", records[1:10:2])
    source = ingest_harness.prepare_source(
        records[::2], group_by="task", validation={"records": validation_path}
    )
    assert get_task_numbers(source, "train") == set(range(5, 40))


def test_group_key_is_equal_as_integer_float_or_string(ingest_harness):
    records = [
        {"task": task, "messages": make_dialogue("a"), "reward": 1}
        for task in (7, 7.0, "7", "7.0", 7.5, "v7.0")
    ]
    assert ingest_harness.prepare_source(records, group_by="task").train.groups["count"].tolist() == [4, 1, 1]
    with pytest.raises(UserError, match=r"records.jsonl:1: data.group_by is 'task', which has no value"):
        ingest_harness.prepare_source([records[0] | {"task": float("nan")}], group_by="task")


def test_numbers_in_completions_field_are_text(ingest_harness):
    source = ingest_harness.prepare_source(
        [{"prompt": "7+5=", "completions": [12, "13", 1.5], "rewards": [1, 0, 0]}]
    )
    assert ingest_harness.decode_with_target_marks(source) == ["7+5=«12∎»", "7+5=«13∎»", "7+5=«1.5∎»"]


def test_two_reward_fields_in_one_file_raise(ingest_harness):
    records = [
        {"prompt": "p", "completion": "c", "score": 7.5} | extra_fields
        for extra_fields in ({"correct": True}, {})
    ]
    with pytest.raises(
        UserError, match=r"jsonl:2: the reward would be 'score' here, but is 'correct' in line 1"
    ):
        ingest_harness.prepare_source(records, rewards="required")
    assert (
        ingest_harness.prepare_source(records, rewards="required", columns={"reward": "score"}).rewards.mean
        == 7.5
    )
    assert (
        ingest_harness.prepare_source([RECORD, {"prompt": "p", "completion": "c", "reward": 1}]).rewards.count
        == 6
    )


@pytest.mark.parametrize("rewards", ["optional", "required"])
@pytest.mark.parametrize("max_length", [3, 5])
def test_rollout_is_truncated_only_on_request(ingest_harness, rewards, max_length):
    records = [{"prompt": "p", "completions": ["a"], "rewards": [1]}, RECORD]
    with pytest.raises(UserError, match=r"records.jsonl:2: .*set data.overlong"):
        ingest_harness.prepare_source(records, max_length=max_length, rewards=rewards)
    assert ingest_harness.prepare_source(
        records, max_length=max_length, rewards=rewards, overlong="truncate"
    ).excluded


def test_reward_statistics_accumulate_over_blocks(ingest_harness, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_ROWS", 2)
    rewards = [3, 1, -2, 0.25, 9, 0.5, 1]
    source = ingest_harness.prepare_source(
        [{"prompt": "p", "completion": "c", "score": r} for r in rewards], rewards="required"
    )
    actual = source.rewards
    assert (actual.count, actual.low, actual.high, actual.all_integers) == (7, -2, 9, False)
    assert (actual.mean, actual.variance) == pytest.approx((np.mean(rewards), np.var(rewards)))
    expected_locations = [f"{source.files[0]}:{line}" for line in (3, 5, 4)]
    assert [actual.low_at, actual.high_at, actual.fraction_at] == expected_locations
    assert source.train.groups["count"].tolist() == [7]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (RECORD | {"rewards": [1]}, "there are 5 completions but 1 rewards"),
        (RECORD | {"completions": []}, "there are 0 completions but 5 rewards"),
        ({"prompt": "p", "completions": None, "labels": [1]}, "there are 0 completions but 1 labels"),
        ({"prompt": " ", "completion": "c", "reward": 1}, "this roll-out has no prompt to group it by"),
        (RECORD | {"prompt": ["a", "b"]}, "there are 5 completions but 2 prompts"),
        (RECORD | {"rewards": [1, 0, None, 1, 1]}, "the reward is None"),
        (RECORD | {"rewards": [1, 0, float("inf"), 1, 1]}, "the reward is inf"),
        (RECORD | {"rewards": [1, 0, "good", 1, 1]}, "the reward is 'good'"),
        ({"prompt": "p", "completion": "c"}, "the record has no reward"),
    ],
)
def test_invalid_reward_raises_with_location(ingest_harness, record, message):
    with pytest.raises(UserError, match=f"records.jsonl:2: {message}"):
        ingest_harness.prepare_source([RECORD, record], rewards="required")


def test_scoring_keeps_input_order_and_training_encoding(ingest_harness):
    expected = ingest_harness.read_encoded_tokens(ingest_harness.prepare_source([RECORD]))
    singles = [{"prompt": prompt, "completion": "x"} for prompt in "zyz"]
    unlabelled = {"prompt": RECORD["prompt"], "completions": RECORD["completions"]}
    path = ingest_harness.write_file("new.jsonl", [singles[0], unlabelled, *singles[1:], unlabelled])
    actual = list(
        read_rollouts(path, ingest_harness.create_settings("unused", group_size=2), ingest_harness.tokenizer)
    )
    assert [prompt.lines for prompt in actual] == [[1, 4], [2] * 5, [3], [5] * 5]
    assert [tokens.tolist() for tokens in actual[1].encoded_tokens] == [
        tokens.tolist() for tokens in expected
    ]
    assert [find_common_prefix_length(prompt.encoded_tokens) for prompt in actual] == [1, 3, 0, 3]


def test_scoring_uses_columns_of_training_source(ingest_harness):
    settings = ingest_harness.create_settings(
        {"a": {"path": "unused", "columns": {"prompt": "q", "completions": "tries"}}}
    )
    (actual,) = read_rollouts(
        ingest_harness.write_file("new.jsonl", [{"q": "a", "tries": ["b"]}]),
        settings,
        ingest_harness.tokenizer,
    )
    assert (actual.encoded_tokens[0] >> 1).tolist() == [97, 98, 256]


def test_scoring_raises_instead_of_dropping_rollouts(ingest_harness):
    with pytest.raises(UserError, match=r"new.jsonl:1: the sequence has 6 tokens"):
        settings = ingest_harness.create_settings("unused", max_length=5, overlong="drop")
        list(
            read_rollouts(
                ingest_harness.write_file("new.jsonl", [RECORD]), settings, ingest_harness.tokenizer
            )
        )
    with pytest.raises(UserError, match=r"new.jsonl:2: a roll-out cannot be scored: empty"):
        path = ingest_harness.write_file("new.jsonl", [RECORD, {"prompt": "p", "completions": []}])
        list(read_rollouts(path, ingest_harness.create_settings("unused"), ingest_harness.tokenizer))


def test_scoring_accepts_only_supported_overrides(ingest_harness):
    settings = ingest_harness.create_settings(
        {"a": {"path": "unused", "columns": {"prompt": "q"}, "group_by": "id"}}
    )
    path, overrides = ingest_harness.write_file("new.jsonl", [RECORD]), {"columns": None, "group_by": None}
    (actual,) = read_rollouts(path, settings, ingest_harness.tokenizer, overrides)
    assert len(actual.encoded_tokens) == 5
    for invalid_override, message in [
        ({"overlong": "drop"}, "set it to one of"),
        ({"validation": 0.1}, "does not take data.validation; its data settings are columns"),
    ]:
        with pytest.raises(UserError, match=message):
            list(read_rollouts(path, settings, ingest_harness.tokenizer, overrides | invalid_override))


def test_scoring_logs_truncated_and_skipped_records(ingest_harness, caplog):
    path = ingest_harness.write_file("new.jsonl", [{"prompt": "p", "completions": ["a", {}]}, RECORD])
    settings = ingest_harness.create_settings("unused", max_length=5, overlong="truncate")
    (actual,) = read_rollouts(path, settings, ingest_harness.tokenizer, {"max_bad_records": 1})
    assert actual.lines == [2] * 5
    assert "new.jsonl:1: bad record" in caplog.text and "new.jsonl:2: truncated" in caplog.text


@pytest.mark.parametrize("tokenizer", ["byte_tokenizer", "gpt2_tokenizer", "sentencepiece_tokenizer"])
@pytest.mark.parametrize(
    ("prompt", "completions"),
    [("Is it ", ["a", "Twelve", ""]), (make_dialogue("")[:1], ["a", "b"]), ([1, 2], [[3], [4, 5]])],
)
def test_rollouts_in_memory_are_encoded_as_in_training(
    ingest_harness, request, tokenizer, prompt, completions
):
    ingest_harness.tokenizer = request.getfixturevalue(tokenizer)
    expected = ingest_harness.read_encoded_tokens(
        ingest_harness.prepare_source([{"prompt": prompt, "completions": completions}])
    )
    actual = RolloutEncoder(ingest_harness.tokenizer, 99)(prompt, completions)
    assert [tokens.tolist() for tokens in actual] == [tokens.tolist() for tokens in expected]


@pytest.mark.parametrize(
    ("completions", "message"),
    [
        (["a", "too long"], r"completions\[1\].*context of 5"),
        ([None], r"completions\[0\]"),
        ("ab", "one string"),
    ],
)
def test_invalid_rollouts_in_memory_raise(byte_tokenizer, completions, message):
    with pytest.raises(UserError, match=message):
        RolloutEncoder(byte_tokenizer, 5)("p", completions)


def test_line_counts_as_one_record_for_any_rollout_count(ingest_harness, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_ROWS", 3)
    records = [{"prompt": prompt, "completions": ["a", "bb", "too long", "too long"]} for prompt in "pqrs"]
    source = ingest_harness.prepare_source(
        records,
        group_size=1,
        max_length=5,
        overlong="drop",
        exclude_records=["records.jsonl:2"],
        validation={"records": ingest_harness.write_file("held.jsonl", [{"prompt": "s", "completion": "x"}])},
    )
    assert ingest_harness.decode_sequences(source) == ["pa", "pbb", "ra", "rbb"]
    assert source.train.records == 2 * UNITS_PER_RECORD
    assert source.train.groups["records"] / UNITS_PER_RECORD == pytest.approx([3 / 7, 4 / 7] * 2, abs=1e-4)
    assert {
        exclusion["reason"]: (exclusion["records"], exclusion["lines"]) for exclusion in source.excluded
    } == {
        "longer than data.max_length": (4, [1, 2, 3, 4]),
        "in data.exclude_records": (1, [2]),
        "copy of a validation record": (1, [4]),
    }


def test_each_rollout_has_its_own_loss_mask(ingest_harness):
    record = {"roll_in_ids": [97], "roll_outs_ids": [[98, 99], [98, 99]], "loss_mask": [[1, 0], [0, 1]]}
    assert ingest_harness.decode_with_target_marks(ingest_harness.prepare_source([record])) == [
        "a«b»c",
        "ab«c»",
    ]
