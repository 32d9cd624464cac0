"""Tests of file discovery, and of the exclusions that keep evaluation data out of training."""

import gzip
import json
from pathlib import Path

import pytest

from framework.data.ingest.listing import is_evaluation_name
from framework.errors import UserError

QUESTION = "A baker sells twelve loaves on Monday and twice as many on Tuesday, so how many are sold in all?"


def write_corpus(ingest_harness, *names):
    """Writes files whose only record is the file's name, and returns their directory."""
    for name in names:
        ingest_harness.write_texts(f"corpus/{name}", [name])
    return ingest_harness.directory / "corpus"


@pytest.mark.parametrize(
    "name",
    [
        "test.jsonl",
        "eval/a.txt",
        "validation-00000-of-00002.parquet",
        "gsm8k_test.csv",
        "val2017/a",
        "held-out/a",
        "MathTest.json",
    ],
)
def test_is_evaluation_name_matches_complete_words(name):
    assert is_evaluation_name(name)


@pytest.mark.parametrize(
    "name", ["latest_news.jsonl", "user_profiles/a", "contest", "medieval.txt", "devices"]
)
def test_is_evaluation_name_ignores_substrings(name):
    assert not is_evaluation_name(name)


def test_listing_excludes_evaluation_names_below_the_root_only(ingest_harness):
    for name in ("train.jsonl", "test.jsonl", "eval/a.jsonl", ".hidden.jsonl", "README.md", "picture.png"):
        ingest_harness.write_texts(f"test/{name}", [name])
    root = ingest_harness.directory / "test"
    source = ingest_harness.prepare_source(root)
    assert (
        ingest_harness.decode_sequences(source)
        == ingest_harness.prepare_texts(f"{root}/**/*.jsonl")
        == ["train.jsonl"]
    )
    assert ingest_harness.count_exclusions(source) == {
        ("named like evaluation data", "test.jsonl"): None,
        ("named like evaluation data", "a.jsonl"): None,
        ("unknown file format", "picture.png"): None,
    }
    assert ingest_harness.prepare_texts(root / "test.jsonl") == ["test.jsonl"]
    assert len(ingest_harness.prepare_source({"path": root, "keep_evaluation_names": True}).files) == 3
    with pytest.raises(UserError, match=r"Nothing is left to train on.*keep_evaluation_names"):
        ingest_harness.prepare_source(f"{root}/te*.jsonl")


def test_sidecars_and_exclusion_settings_exclude_files(ingest_harness):
    root = write_corpus(ingest_harness, "a.jsonl", "b.jsonl", "c.jsonl", "d.jsonl", "old/e.jsonl")
    ingest_harness.write_file(
        "corpus/a.jsonl.manifest.json", '{"training_role": "train", "stats": {"examples": 99}}'
    )
    ingest_harness.write_file(
        "corpus/b.jsonl.manifest.json", '{"source": {"training_role": "evaluation_only"}}'
    )
    ingest_harness.write_file("corpus/c.jsonl.manifest.json", '{"source": {"source_id": "forum"}}')
    source = ingest_harness.prepare_source(root, exclude_sources=["forum"], exclude_files=["old", "d.*"])
    assert ingest_harness.decode_sequences(source) == ["a.jsonl"]
    assert set(ingest_harness.count_exclusions(source)) == {
        ("evaluation role in its manifest", "b.jsonl"),
        ("in data.exclude_sources", "c.jsonl"),
        ("in data.exclude_files", "d.jsonl"),
        ("in data.exclude_files", "e.jsonl"),
    }
    direct, _ = ingest_harness.prepare_sources([root / "b.jsonl", root / "a.jsonl"])
    assert (direct.train.tokens, len(direct.train.groups), len(direct.excluded)) == (0, 0, 1)
    with pytest.raises(UserError, match=r"data.exclude_sources has 'froum', which matches nothing"):
        ingest_harness.prepare_source(root, exclude_sources=["froum"])


def test_training_manifest_selects_included_shards(ingest_harness):
    write_corpus(ingest_harness, "a.jsonl", "b.jsonl", "test.jsonl")

    def write_manifest(**included):
        shards = [{"path": f"{name}.jsonl", "include": value} for name, value in included.items()]
        return ingest_harness.write_file("corpus/mix.json", json.dumps({"shards": shards}))

    assert ingest_harness.prepare_texts(write_manifest(a=True, b=False, test=True, missing=False)) == [
        "a.jsonl"
    ]
    with pytest.raises(UserError, match=r"missing.jsonl, which is missing"):
        ingest_harness.prepare_source(write_manifest(a=True, missing=True))
    with pytest.raises(UserError, match="includes no shard"):
        ingest_harness.prepare_source(write_manifest(a=False))


def test_per_splits_an_entry_into_sources(ingest_harness):
    root = write_corpus(ingest_harness, "en/a.jsonl", "en/b.jsonl", "fr/a.jsonl")
    by_directory = ingest_harness.prepare_sources({"web": {"path": root, "per": "folder", "weight": 3}})
    assert [(source.name, source.weight, len(source.files)) for source in by_directory] == [
        ("web/en", 1.5, 2),
        ("web/fr", 1.5, 1),
    ]
    by_file = ingest_harness.prepare_sources({"web": {"path": root, "per": "file"}})
    assert [source.name for source in by_file] == ["web/en/a", "web/en/b", "web/fr/a"]
    same_stem = ingest_harness.prepare_sources([root / "en/a.jsonl", root / "fr/a.jsonl"])
    assert [source.name for source in same_stem] == ["en/a", "fr/a"]


def test_validation_sources_and_their_copies_are_not_trained_on(ingest_harness):
    ingest_harness.write_texts("corpus/a.jsonl", ["one", "two", "three"])
    validation_path = ingest_harness.write_texts("corpus/b.jsonl", ["two", "four"])
    training, validation = ingest_harness.prepare_sources(
        ingest_harness.directory / "corpus", validation=validation_path
    )
    assert ingest_harness.decode_sequences(training) == ["one", "three"]
    assert ingest_harness.count_exclusions(training) == {
        ("also a validation source", "b.jsonl"): None,
        ("copy of a validation record", "a.jsonl"): 1,
    }
    assert (validation.train.tokens, ingest_harness.decode_sequences(validation, "validation")) == (
        0,
        ["two", "four"],
    )
    merged = ingest_harness.prepare_source(
        ingest_harness.directory / "corpus", validation={"corpus": validation_path}
    )
    assert (
        ingest_harness.decode_sequences(merged),
        ingest_harness.decode_sequences(merged, "validation"),
    ) == (["one", "three"], ["two", "four"])
    with pytest.raises(UserError, match=r"validation source .*none.jsonl is empty"):
        ingest_harness.prepare_source(
            validation_path, validation={"b": ingest_harness.write_file("none.jsonl", "")}
        )


def test_decontaminate_excludes_records_that_overlap_a_benchmark(ingest_harness):
    short_question = "Name the three largest moons of the planet Saturn"
    chinese_question = "白日依山尽黄河入海流欲穷千里目更上一层楼"
    benchmark = ingest_harness.write_file(
        "benchmark.jsonl",
        [{"question": text, "answer": "36"} for text in (QUESTION, short_question, chinese_question)],
    )
    words = QUESTION.split()
    records = [
        {"text": "Homework: " + "\n  ".join(words[2:15]).upper()},
        {"prompt": "Solve.", "completions": ["no", QUESTION]},
        {
            "messages": [
                {"role": "user", "content": short_question + "!"},
                {"role": "assistant", "content": "Titan"},
            ]
        },
        {"input_ids": list(QUESTION.encode())},
        {"text": f"诗曰：{chinese_question[:10]}，{chinese_question[10:]}"},
        {"text": " ".join(words[2:14]) + " 36"},
    ]
    source = ingest_harness.prepare_source(records, decontaminate=benchmark)
    assert source.train.sequences["line"].tolist() == [6]
    assert ingest_harness.count_exclusions(source) == {("overlaps a benchmark", "records.jsonl"): 5}
    with pytest.raises(UserError, match=r"Nothing is left to train on.*overlaps a benchmark \(records: 3\)"):
        ingest_harness.prepare_source(benchmark, decontaminate=benchmark)


def test_exclude_records_excludes_listed_lines(ingest_harness, monkeypatch):
    path = ingest_harness.write_texts("data/a.jsonl", ["one", "two, which is cut in pieces", "three"])
    suspect = {"source": "a", "file": "/moved/data/a.jsonl", "line": 2, "loss": 9.0}
    spikes = ingest_harness.write_file(
        "spikes.jsonl", [{"step": 4, "suspects": [suspect]}, {"step": 5, "suspects": []}]
    )
    monkeypatch.chdir(ingest_harness.directory)
    for setting in (spikes, ["data/a.jsonl:2"], [{"file": Path(path), "line": 2}]):
        source = ingest_harness.prepare_source(path, exclude_records=setting, max_length=8)
        assert ingest_harness.decode_sequences(source) == ["one", "three"]
        assert ingest_harness.count_exclusions(source) == {("in data.exclude_records", "a.jsonl"): 1}
    for setting, message in (("b.jsonl:1", "no source reads"), ("a.jsonl:4", "no record starts")):
        with pytest.raises(UserError, match=message):
            ingest_harness.prepare_source(path, exclude_records=[setting])


@pytest.mark.parametrize("sidecar", ["b.jsonl.gz", "b.jsonl", "b"])
def test_sidecar_name_may_omit_file_extensions(ingest_harness, sidecar):
    ingest_harness.write_file("corpus/b.jsonl.gz", gzip.compress(b'{"text": "secret"}'))
    ingest_harness.write_file(f"corpus/{sidecar}.manifest.json", '{"training_role": "evaluation_only"}')
    assert ingest_harness.prepare_texts(write_corpus(ingest_harness, "a.jsonl")) == ["a.jsonl"]


def test_evaluation_role_in_training_manifest_excludes_shard(ingest_harness):
    write_corpus(ingest_harness, "a.jsonl", "b.jsonl")
    roles = {"a.jsonl": "train", "b.jsonl": "evaluation_only"}
    shards = [{"path": path, "include": True, "training_role": role} for path, role in roles.items()]
    assert ingest_harness.prepare_texts(
        ingest_harness.write_file("corpus/mix.json", json.dumps({"shards": shards}))
    ) == ["a.jsonl"]


def test_brackets_are_wildcards_except_in_existing_directory_names(ingest_harness):
    root = write_corpus(ingest_harness, "v[1]/a1.jsonl", "v[1]/a2.jsonl", "v2/b.jsonl")
    assert ingest_harness.prepare_texts(f"{root}/v[1]/a[01].jsonl") == ["v[1]/a1.jsonl"]
    assert ingest_harness.prepare_texts(f"{root}/v[1]/*2.jsonl") == ["v[1]/a2.jsonl"]
    assert ingest_harness.prepare_texts(f"{root}/v[23]/*.jsonl") == ["v2/b.jsonl"]
