import random

import pytest

from framework.data.store import shards


def make_numbered_texts(numbers):
    return [f"record {number:05}" for number in numbers]


def decode_splits(ingest_harness, source):
    return ingest_harness.decode_sequences(source), ingest_harness.decode_sequences(source, "validation")


def test_split_depends_on_content_and_not_order(ingest_harness, monkeypatch):
    texts = make_numbered_texts(range(2000))
    train, validation = decode_splits(
        ingest_harness,
        ingest_harness.prepare_source(ingest_harness.write_texts("a.jsonl", texts), validation=0.1),
    )
    assert sorted(train + validation) == texts
    assert 150 < len(validation) < 250
    monkeypatch.setattr(shards, "BLOCK_ROWS", 97)
    doubled = random.Random(0).sample(texts * 2, 4000)
    _, doubled_validation = decode_splits(
        ingest_harness,
        ingest_harness.prepare_source(ingest_harness.write_texts("b.jsonl", doubled), validation=0.1),
    )
    assert sorted(doubled_validation) == sorted(validation * 2)


@pytest.mark.parametrize(("record_count", "validation_count"), [(1, 0), (3, 0), (4, 1), (20, 5), (100, 8)])
def test_small_source_gets_minimum_and_keeps_training_data(ingest_harness, record_count, validation_count):
    source = ingest_harness.prepare_source(
        ingest_harness.write_texts("a.jsonl", make_numbered_texts(range(record_count))), validation=0.01
    )
    assert (len(source.train.groups), len(source.validation.groups)) == (
        record_count - validation_count,
        validation_count,
    )


def test_records_over_max_tokens_stay_in_training(ingest_harness, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_ROWS", 97)
    source = ingest_harness.prepare_source(
        ingest_harness.write_texts("a.jsonl", make_numbered_texts(range(900))),
        validation=0.5,
        validation_max_tokens=135,
    )
    assert (source.validation.tokens, source.train.tokens) == (10 * 13, 890 * 13)


def test_pieces_and_completions_of_one_prompt_stay_in_one_split(ingest_harness):
    records = [{"text": text * 5} for text in make_numbered_texts(range(40))]
    records += [
        {"prompt": text, "completion": end} for end in "ab" for text in make_numbered_texts(range(40))
    ]
    source = ingest_harness.prepare_source(records, validation=0.3, max_length=16)
    lines_by_split = [
        {line if line <= 80 else line - 40 for line in split.sequences["line"].tolist()}
        for split in (source.train, source.validation)
    ]
    assert lines_by_split[1] and not lines_by_split[0] & lines_by_split[1]
    assert len(lines_by_split[0] | lines_by_split[1]) == 80


@pytest.mark.parametrize("max_tokens", [40, 130, 10_000])
def test_validation_record_is_not_trained_on_through_another_source(ingest_harness, max_tokens):
    ranges = {"large": range(600), "part": range(100, 160), "same": range(600), "tiny": range(120, 126)}
    files = {
        name: ingest_harness.write_texts(f"{name}.jsonl", make_numbered_texts(numbers))
        for name, numbers in ranges.items()
    }
    files |= {
        f"single{number}": ingest_harness.write_texts(f"{number}.jsonl", make_numbered_texts([number]))
        for number in range(9)
    }
    sources = ingest_harness.prepare_sources(files, validation=0.2, validation_max_tokens=max_tokens)
    train, validation = zip(*(decode_splits(ingest_harness, source) for source in sources), strict=True)
    assert not set().union(*train) & set().union(*validation)
    assert validation[0] and validation[1]
    for source, source_train, source_validation in zip(sources, train, validation, strict=True):
        total = len(ranges.get(source.name, [0]))
        assert (
            len(source_train)
            + len(source_validation)
            + sum(exclusion["records"] for exclusion in source.excluded)
            == total
        )
        assert 2 * len(source_train) >= total
        assert source.validation.tokens <= max_tokens


def test_one_prompt_with_two_ids_stays_in_one_split(ingest_harness):
    records = [{"id": n, "prompt": f"{n % 50:02}", "completion": "x", "reward": 1} for n in range(100)]
    train, validation = decode_splits(
        ingest_harness, ingest_harness.prepare_source(records, group_by="id", validation=0.1)
    )
    assert validation and not set(train) & set(validation)
    assert len(train) + len(validation) == 100


def test_prompt_common_to_all_tasks_does_not_empty_source(ingest_harness):
    records = [{"id": n, "prompt": "same", "completion": str(n), "reward": 1} for n in range(100)]
    assert len(ingest_harness.prepare_source(records, group_by="id", validation=0.1).train.groups) == 100
