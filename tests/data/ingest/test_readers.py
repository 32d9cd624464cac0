"""Tests of the file formats, datasets and remote files, and of the errors for malformed input."""

import bz2
import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from framework.data.ingest import readers
from framework.errors import UserError

TEXTS = ["plain", 'a comma, a "quote"\nand a second line', "舵 é 🙂", "007", "null"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
EXPECTED_IDS = [[*text.encode(), 256] for text in TEXTS]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TABLE = pa.Table.from_pylist(RECORDS)


def make_csv(delimiter=",", header=("id", "text"), newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows([header, *enumerate(TEXTS)])
    return text.getvalue()


def write_to_bytes(write):
    sink = io.BytesIO()
    write(sink)
    return sink.getvalue()


def make_arrow(create_writer):
    def write(sink):
        with create_writer(sink, TABLE.schema) as writer:
            writer.write_table(TABLE, max_chunksize=2)

    return write_to_bytes(write)


def compress_zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


FILE_CONTENTS = {
    "a.jsonl": JSON_LINES,
    "a.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "a.jsonl.bz2": bz2.compress(JSON_LINES.encode()),
    "two_frames.jsonl.zst": compress_zstd(JSON_LINES[:30]) + compress_zstd(JSON_LINES[30:]),
    "lines.json": JSON_LINES,
    "array.json": json.dumps(RECORDS),
    "indented.json.gz": gzip.compress(json.dumps(RECORDS, indent=2).encode()),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a.parquet": write_to_bytes(lambda sink: pq.write_table(TABLE, sink, row_group_size=2)),
    "file.arrow": make_arrow(pa.ipc.new_file),
    "stream.arrow": make_arrow(pa.ipc.new_stream),
    "a.csv": make_csv(),
    "a.tsv": make_csv("\t"),
    "windows.JSONL": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "mixed_types.jsonl": JSON_LINES.replace('"id": 0', '"id": [NaN]').replace('"id": 1', '"id": "x"'),
    "windows.json": "\ufeff\r\n" + json.dumps(RECORDS, indent=1).replace("\n", "\r\n"),
    "windows.csv": "\ufeff" + make_csv().replace("\n", "\r\n") + ",\r\n\r\n",
    "semicolons.csv": make_csv(";", ("ID", " Text ")),
    "title.csv": "Export of May, final\n\n" + make_csv(),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_every_format_gives_the_same_tokens(ingest_harness, name):
    assert (
        ingest_harness.prepare_token_ids(ingest_harness.write_file(name, FILE_CONTENTS[name])) == EXPECTED_IDS
    )


def test_text_file_is_one_document(ingest_harness):
    for number, text in enumerate(TEXTS):
        ingest_harness.write_file(
            f"corpus/{number}.{'md' if number % 2 else 'txt'}", "\ufeff" + text.replace("\n", "\r\n")
        )
    assert sorted(ingest_harness.prepare_token_ids(ingest_harness.directory / "corpus")) == sorted(
        EXPECTED_IDS
    )


def test_long_text_file_is_read_in_parts_with_one_end_token(ingest_harness, monkeypatch):
    monkeypatch.setattr(readers, "TEXT_PART_CHARACTERS", 40)
    text = "".join(f"line {number}\n" for number in range(1, 60)) + "x" * 200
    source = ingest_harness.prepare_source(ingest_harness.write_file("book.txt", text))
    assert [token for ids in ingest_harness.read_token_ids(source) for token in ids] == [*text.encode(), 256]
    assert ingest_harness.decode_sequences(source)[1].startswith(
        f"\nline {source.train.sequences['line'][1]}\n"
    )


def test_json_array_larger_than_read_buffer_is_read_completely(ingest_harness):
    texts = [f"{number} " + "é" * 900 for number in range(1500)]
    path = ingest_harness.write_file("big.json", json.dumps([{"text": text} for text in texts]))
    assert ingest_harness.prepare_token_ids(path, max_length=2000) == [
        [*text.encode(), 256] for text in texts
    ]


def test_line_numbers_are_one_based_positions_in_the_file(ingest_harness):
    jsonl_source = ingest_harness.prepare_source(
        ingest_harness.write_file("a.jsonl", '\n{"text": "a"}\n\n{"text": "b"}')
    )
    csv_source = ingest_harness.prepare_source(ingest_harness.write_file("a.csv", "Title\n" + make_csv()))
    assert jsonl_source.train.sequences["line"].tolist() == [2, 4]
    assert csv_source.train.sequences["line"].tolist() == [3, 4, 6, 7, 8]
    assert ingest_harness.count_exclusions(csv_source) == {("title above the header", "a.csv"): 1}


def test_datasets_objects_and_saved_directories_are_read(ingest_harness):
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS)
    splits = datasets.DatasetDict(train=dataset, test=datasets.Dataset.from_list([{"text": "secret"}]))
    splits.save_to_disk(ingest_harness.directory / "saved")
    datasets.load_from_disk(ingest_harness.directory / "saved").map(lambda record: {"text": "cached by map"})
    assert ingest_harness.prepare_token_ids(dataset) == EXPECTED_IDS
    assert ingest_harness.prepare_token_ids(dataset.with_format("numpy")) == EXPECTED_IDS
    assert ingest_harness.prepare_token_ids(dataset.select([2, 0])) == [
        EXPECTED_IDS[2],
        EXPECTED_IDS[0],
    ]
    assert ingest_harness.prepare_token_ids(ingest_harness.directory / "saved") == EXPECTED_IDS
    assert [ingest_harness.read_token_ids(source) for source in ingest_harness.prepare_sources(splits)] == [
        EXPECTED_IDS,
        [],
    ]


def test_hub_dataset_is_loaded_by_config_and_split(ingest_harness, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", ingest_harness.directory / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    card = "---\nconfigs:\n- config_name: small\n  data_files:\n  - split: extra\n    path: a.jsonl\n---\n"
    ingest_harness.write_file("repository/README.md", card)
    ingest_harness.write_file("repository/a.jsonl", JSON_LINES)
    entry = {"hub": str(ingest_harness.directory / "repository"), "config": "small", "split": "extra"}
    assert ingest_harness.prepare_token_ids({"example": entry}) == EXPECTED_IDS
    with pytest.raises(UserError, match=r"cannot be loaded.*split"):
        ingest_harness.prepare_source({"example": entry | {"split": "absent"}})


def test_json_typed_columns_are_parsed(ingest_harness):
    turns = [json.dumps({"role": role, "content": "hi"}) for role in ("user", "assistant")]
    column = pa.ListArray.from_arrays([0, 2], pa.array(turns, pa.json_()))
    pq.write_table(pa.table({"messages": column}), ingest_harness.directory / "chat.parquet")
    assert ingest_harness.prepare_marked_texts(ingest_harness.directory / "chat.parquet") == [
        "### User\nhi\n### Assistant\n«hi∎»\n"
    ]


def test_s3_files_are_listed_read_and_reread_after_a_change(ingest_harness, monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
        options["client_kwargs"] = {"region_name": "eu-west-1"}
        # The writer uses a separate file system instance, as another process would.
        s3 = fsspec.filesystem("s3", skip_instance_cache=True, **options)
        s3.mkdir("bucket")
        for name in ("a.jsonl.gz", "a.parquet", "a.csv"):
            content = FILE_CONTENTS[name]
            s3.pipe(f"bucket/corpus/{name}", content.encode() if isinstance(content, str) else content)
        s3.pipe("bucket/corpus/test.jsonl", b'{"text": "secret"}')

        def prepare_url(url):
            return ingest_harness.prepare_source({"path": url, "storage_options": options})

        source = prepare_url("s3://bucket/corpus")
        assert ingest_harness.read_token_ids(source) == EXPECTED_IDS * 3
        assert "s3://bucket/corpus/a.parquet" in source.files
        assert ingest_harness.read_token_ids(prepare_url("s3://bucket/corpus/*.parquet")) == EXPECTED_IDS
        s3.pipe("bucket/corpus/a.csv", make_csv().replace("plain", "PLAIN").encode())
        assert "PLAIN" in ingest_harness.decode_sequences(prepare_url("s3://bucket/corpus"))
        with pytest.raises(UserError, match="No data files at s3://bucket/absent"):
            prepare_url("s3://bucket/absent")
    finally:
        server.stop()


MALFORMED_FILES = {
    "a.jsonl": ('{"text": "a"}\n{"text": \n', r"a.jsonl:2: invalid JSON"),
    "latin.jsonl": (b'{"text": "a"}\n{"text": "caf\xe9"}\n', r"latin.jsonl:2: .*not UTF-8"),
    "surrogate.jsonl": ('{"prompt": "a", "completion": "\\ud800"}', r"surrogate.jsonl:1: .*surrogate"),
    "array.jsonl": ('[{"text": "a"}]', r"array.jsonl:1: .*must end in .json"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 100_000, r"deep.jsonl:1: .*nested too deeply"),
    "deep.json": ("[" * 100_000, r"deep.json:1: .*nested too deeply"),
    "cut.json": ('[{"text": "a"}, {"text": "b"}', r"cut.json:3: .*never closed"),
    "comma.json": ('[{"text": "a"}\n{"text": "b"}]', r"comma.json:2: .*comma"),
    "cut.jsonl.gz": (FILE_CONTENTS["a.jsonl.gz"][:-12], r"cut.jsonl.gz cannot be read.*truncated"),
    "cut.jsonl.zst": (compress_zstd(JSON_LINES)[:-5], r"cut.jsonl.zst cannot be read.*truncated"),
    "cut.parquet": (FILE_CONTENTS["a.parquet"][:-20], r"cut.parquet cannot be read"),
    "cut.arrow": (FILE_CONTENTS["stream.arrow"][:-20], r"cut.arrow cannot be read"),
    "ragged.csv": ("id,text\n1,a\n2,b,c\n", r"ragged.csv:3: the row has 3 cells and the header has 2"),
    "quote.csv": ('id,text\n1,"a\n2,b\n', r"quote.csv:2: invalid CSV"),
    "twice.csv": ("text,text\na,b\n", r"twice.csv:1: .*'text' twice"),
    "headless.csv": ("1,a\n2,b\n", r"headless.csv:2: .*fields found are 1, a"),
    "utf16.txt": ("hello".encode("utf-16"), r"utf16.txt is not UTF-8"),
    "empty.jsonl": ("\n", r"'empty' .* is empty"),
    "a.docx": ("?", r"format of .*a.docx is unknown"),
}


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_malformed_file_raises_with_file_name_and_cause(ingest_harness, name):
    content, message = MALFORMED_FILES[name]
    with pytest.raises(UserError, match=message):
        ingest_harness.prepare_source(ingest_harness.write_file(name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_record_over_size_limit_raises(ingest_harness, monkeypatch, name):
    monkeypatch.setattr(readers, "MAX_RECORD_BYTES", 100)
    with pytest.raises(UserError, match=rf"{name}:2: .*larger than the limit"):
        ingest_harness.prepare_source(ingest_harness.write_file(name, "\n" + "x" * 101))


def test_max_bad_records_limits_the_total_over_all_files(ingest_harness):
    ingest_harness.write_file("corpus/a.jsonl", '{"text": "a"}\nnonsense\n{"text": 5}\n{"text": " "}\n')
    ingest_harness.write_file("corpus/b.jsonl", '{"other": 1}\n{"text": "b"}\n')
    source = ingest_harness.prepare_source(ingest_harness.directory / "corpus", max_bad_records=3)
    assert sorted(ingest_harness.decode_sequences(source)) == ["a", "b"]
    assert sorted((exclusion["reason"], exclusion["lines"]) for exclusion in source.excluded) == [
        ("bad record", [1]),
        ("bad record", [2, 3]),
        ("empty", [4]),
    ]
    with pytest.raises(UserError, match=r"jsonl:\d: .*max_bad_records=2"):  # also from a warm cache
        ingest_harness.prepare_source(ingest_harness.directory / "corpus", max_bad_records=2)


def prepare_in_every_format(ingest_harness, records):
    """Returns the marked texts of `records`, after asserting that every tabular format gives the same."""
    import datasets

    table, csv_text = pa.Table.from_pylist(records), io.StringIO()
    writer = csv.DictWriter(csv_text, records[0])
    writer.writeheader()
    for record in records:
        writer.writerow(
            {key: json.dumps(value) if isinstance(value, list) else value for key, value in record.items()}
        )
    expected = ingest_harness.prepare_marked_texts(records)
    for source in (
        ingest_harness.write_file("a.csv", csv_text.getvalue()),
        ingest_harness.write_file("a.parquet", write_to_bytes(lambda sink: pq.write_table(table, sink))),
        datasets.Dataset(table),
        datasets.Dataset.from_list(records),
    ):
        assert ingest_harness.prepare_marked_texts(source) == expected
    return expected


def test_tool_calls_do_not_get_argument_keys_of_other_rows(ingest_harness):
    def make_record(name):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {name: 1}}}]}
        messages = [{"role": "user", "content": "q"}, call, {"role": "tool", "content": None}]
        return {"messages": messages, "tools": [{"properties": {name: "int"}}]}

    assert prepare_in_every_format(ingest_harness, [make_record("x"), make_record("y")])[1] == (
        '### Tools\n[{"properties": {"y": "int"}}]\n### User\nq\n### Assistant\n'
        '«<tool_call>{"name": "f", "arguments": {"y": 1}}</tool_call>∎»\n### Tool\n\n'
    )


def test_empty_field_does_not_change_the_record_form(ingest_harness):
    rows = [{"prompt": "p", "completion": text, "answer": "reference", "reward": 0} for text in ("c", "")]
    assert prepare_in_every_format(ingest_harness, rows) == ["p«c∎»", "p«∎»"]
    rows = [{"prompt": "p", "completion": text, "answer": "reference"} for text in ("c", None)]
    assert prepare_in_every_format(ingest_harness, rows) == ["p«c∎»"]
    rows = [{"question": "q", "context": text, "answer": "a"} for text in ("c", "", None)]
    assert prepare_in_every_format(ingest_harness, rows) == ["q\n\nc\n\n«a∎»", "q\n\n«a∎»", "q\n\n«a∎»"]


def test_list_values_are_parsed_in_every_format(ingest_harness):
    rows = [{"prompt": [{"role": "user", "content": "q"}], "completion": "[a]"}]
    assert prepare_in_every_format(ingest_harness, rows) == ["### User\nq\n### Assistant\n«[a]∎»\n"]
    rows = [{"prompt": "p", "response": ["a", "b"], "labels": [1, 0]}]
    assert prepare_in_every_format(ingest_harness, rows) == ["p«a∎»", "p«b∎»"]


def test_data_row_is_not_detected_as_header(ingest_harness):
    path = ingest_harness.write_file("a.csv", "id,kind,body\n1,text,first\n2,code,second\n")
    with pytest.raises(UserError, match=r"a.csv:2: .*fields found are id, kind, body"):
        ingest_harness.prepare_source(path)
    assert ingest_harness.prepare_texts(path, transform=lambda row: row["body"]) == ["first", "second"]


def test_space_after_delimiter_inside_quoted_header_does_not_strip_values(ingest_harness):
    assert ingest_harness.prepare_texts(
        ingest_harness.write_file("a.csv", '"city, state",text\nx,  indented\n')
    ) == ["  indented"]


@pytest.mark.parametrize("literal", ["NaN", "-Infinity", "1e999", "0.1", str(2**70), r'"a\ud800b"'])
def test_json_array_values_parse_as_with_json_module(literal):
    content = f'[{{"value": {literal}}}]'.encode()
    ((_, actual, _),) = readers.read_file(lambda: io.BytesIO(content), "json", {})
    assert repr([actual]) == repr(json.loads(content))


def test_json_array_error_names_row_and_line_beyond_first_buffer(ingest_harness):
    rows = [json.dumps({"text": "a" * 1000})] * 1100
    path = ingest_harness.write_file("a.json", "[\n" + ",\n".join([*rows, '{"text": }']) + "\n]")
    with pytest.raises(UserError, match=r"a.json:1101: invalid JSON .*line 1102 of the file"):
        ingest_harness.prepare_source(path)
