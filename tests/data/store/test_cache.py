import functools
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from framework.data.ingest.arithmetic import arithmetic, arithmetic_rollouts
from framework.data.ingest.inputs import FileInput
from framework.data.ingest.user_code import compute_code_digest
from framework.data.store import cache, shards
from framework.data.store.index import describe_sources, open_prepared_sources
from framework.errors import UserError

ROOT = Path(__file__).parents[3]
STORED_KEYS = {"name", "weight", "files", "shards", "cell_type", "fingerprint", "excluded", "folder"}


def get_changed_parts(first, second):
    return {part for part in first.fingerprint if first.fingerprint[part] != second.fingerprint[part]}


def start_script(script, *arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.Popen([sys.executable, script, *arguments], env=environment, stdout=subprocess.PIPE)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_warm_start_opens_no_input_and_reads_no_rows(ingest_harness, monkeypatch):
    path = ingest_harness.write_texts("a.jsonl", [f"record {number}" for number in range(50)])
    cold = ingest_harness.prepare_source(path, validation=0.1)
    monkeypatch.delattr(FileInput, "_open_file")
    monkeypatch.delattr(shards.Shard, "summary")
    warm = ingest_harness.prepare_source(path, validation=0.1)
    assert (describe_sources([warm]), ingest_harness.read_token_ids(warm)) == (
        describe_sources([cold]),
        ingest_harness.read_token_ids(cold),
    )


def test_edit_with_same_size_and_mtime_rebuilds_shard(ingest_harness):
    path = ingest_harness.write_texts("a.jsonl", ["one"])
    before, file_status = ingest_harness.prepare_source(path), path.stat()
    ingest_harness.write_texts("a.jsonl", ["two"])
    os.utime(path, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))
    after = ingest_harness.prepare_source(path)
    assert (ingest_harness.decode_sequences(after), get_changed_parts(before, after)) == (
        ["two"],
        {"content"},
    )


def test_each_setting_changes_only_its_fingerprint_part(ingest_harness, sentencepiece_tokenizer):
    path = ingest_harness.write_texts("a.jsonl", "abcd")
    template = ingest_harness.tokenizer.chat_template
    before = ingest_harness.prepare_source(path)
    assert get_changed_parts(before, ingest_harness.prepare_source(path, max_length=9)) == {"encoding"}
    assert get_changed_parts(before, ingest_harness.prepare_source(path, chat_template=template + " ")) == {
        "encoding"
    }
    assert get_changed_parts(before, ingest_harness.prepare_source(path, transform=dict)) == {"encoding"}
    assert get_changed_parts(before, ingest_harness.prepare_source(path, validation=0.1)) == {"selection"}
    assert (
        get_changed_parts(
            before,
            ingest_harness.prepare_source(path, workers=0, cache_dir=ingest_harness.directory / "other"),
        )
        == set()
    )
    ingest_harness.tokenizer = sentencepiece_tokenizer
    assert "tokenizer" in get_changed_parts(before, ingest_harness.prepare_source(path))


def test_new_layout_version_rebuilds_cache_with_same_fingerprint(ingest_harness, monkeypatch):
    path = ingest_harness.write_texts("a.jsonl", "abcd")
    before = ingest_harness.prepare_source(path)
    monkeypatch.setattr(cache, "LAYOUT_VERSION", cache.LAYOUT_VERSION + 1)
    after = ingest_harness.prepare_source(path)
    assert after.shards != before.shards and after.index_directory != before.index_directory
    assert after.fingerprint == before.fingerprint


def test_stored_description_keeps_its_keys_and_opens_cache_of_older_layout(ingest_harness, monkeypatch):
    records = [{"prompt": "p", "completions": ["a", "b"], "rewards": [0, 0.5]}]
    original = ingest_harness.prepare_source(records)
    (description,) = json.loads(json.dumps(describe_sources([original])))
    assert set(description) == STORED_KEYS
    monkeypatch.setattr(cache, "LAYOUT_VERSION", cache.LAYOUT_VERSION + 1)
    assert ingest_harness.prepare_source(records).shards != original.shards
    (reopened,) = open_prepared_sources([description])
    assert describe_sources([reopened]) == [description]
    assert (ingest_harness.decode_sequences(reopened), reopened.rewards) == (["pa", "pb"], original.rewards)


def test_moving_files_changes_only_their_names(ingest_harness):
    for name in "abc":
        ingest_harness.write_texts(f"old/{name}.jsonl", [name])
    before = ingest_harness.prepare_source(ingest_harness.directory / "old")
    (ingest_harness.directory / "old/a.jsonl").rename(ingest_harness.directory / "old/z.jsonl")
    after = ingest_harness.prepare_source(
        (ingest_harness.directory / "old").rename(ingest_harness.directory / "new")
    )
    assert (after.fingerprint, after.shards) == (before.fingerprint, before.shards)
    assert after.files[ingest_harness.decode_sequences(after).index("a")] == str(
        ingest_harness.directory / "new/z.jsonl"
    )


def test_code_digest_follows_helpers_closures_and_arguments():
    def load_function(source):
        namespace = {}
        exec(source, namespace)
        return namespace["f"]

    def make_closure(value):
        return lambda record: value

    source = "WORDS = {'a', 'b'}\ndef helper(x): return x + 1\ndef f(x): return helper(x) in WORDS"
    variants = [
        source,
        source.replace("+ 1", "+ 2"),
        source.replace("'b'", "'c'"),
        source.replace(" in", " not in"),
    ]
    functions = [*map(load_function, variants), make_closure(1), make_closure(2)]
    functions += [functools.partial(functions[0], x=value) for value in (1, 2)]
    assert len({compute_code_digest(function) for function in functions}) == 8
    assert compute_code_digest(load_function("\n\n" + source)) == compute_code_digest(functions[0])


def test_open_prepared_sources_imports_no_heavy_library_and_detects_cleared_cache(ingest_harness):
    path = ingest_harness.write_texts("a.jsonl", ["abc"])
    descriptions = describe_sources([ingest_harness.prepare_source(path)])
    script = ingest_harness.write_file(
        "reopen.py",
        "import json, sys\n"
        "from framework.data.store.index import open_prepared_sources\n"
        "(source,) = open_prepared_sources(json.loads(sys.argv[1]))\n"
        "print(source.train.tokens, {'torch', 'lightning', 'transformers', 'datasets'} & set(sys.modules))",
    )
    assert start_script(script, json.dumps(descriptions)).communicate()[0] == b"4 set()\n"
    for part in ("shards", "indexes"):
        shutil.rmtree(ingest_harness.directory / "cache" / part)
        with pytest.raises(FileNotFoundError):
            open_prepared_sources(descriptions)
        assert ingest_harness.decode_sequences(ingest_harness.prepare_source(path)) == ["abc"]


def test_unusable_cache_directory_raises(ingest_harness):
    with pytest.raises(UserError, match=r"data.cache_dir"):
        ingest_harness.prepare_source([{"text": "a"}], cache_dir=ingest_harness.write_file("file", ""))


def test_cache_inside_data_directory_is_not_read_as_data(ingest_harness):
    ingest_harness.write_texts("a.jsonl", ["abc"])
    assert [
        ingest_harness.decode_sequences(ingest_harness.prepare_source(ingest_harness.directory))
        for _ in range(2)
    ] == [["abc"]] * 2
    assert ingest_harness.decode_sequences(
        ingest_harness.prepare_source(ingest_harness.write_texts("cache/shards/b.jsonl", ["user data"]))
    ) == ["user data"]


# It has no `__main__` guard. The transform blocks on a marked record until the file `release` exists.
BLOCKING_SCRIPT = """
import os, sys, time
from pathlib import Path
from framework.data.store.prepare import prepare_sources
from framework.data.ingest.settings import IngestSettings
from framework.data.store.tokenizer import load_tokenizer

def transform(record):
    directory = Path(os.environ["DATA_DIRECTORY"])
    (directory / f"{record['text']}.{os.getpid()}.seen").touch()
    while record["blocks"] and not (directory / "release").exists():
        time.sleep(0.02)
    return record

directory = os.environ["DATA_DIRECTORY"]
files = [f"{directory}/{name}.jsonl" for name in "abc"]
workers = int(sys.argv[1])
settings = IngestSettings(files, cache_dir=f"{directory}/cache", transform=transform, workers=workers)
sources = prepare_sources(settings, load_tokenizer("bytes"))
print([(source.train.tokens, str(source.index_directory)) for source in sources])
"""


def is_running(process_id):
    state = subprocess.run(["ps", "-o", "stat=", "-p", process_id], capture_output=True, text=True).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


def test_sigkill_keeps_finished_shards_and_concurrent_processes_divide_remaining_shards(ingest_harness):
    for name in "abc":
        ingest_harness.write_file(f"{name}.jsonl", [{"text": name, "blocks": name != "a"}])
    script = ingest_harness.write_file("blocking.py", BLOCKING_SCRIPT)

    def get_reader_pids(name):
        return {path.name.split(".")[1] for path in ingest_harness.directory.glob(f"{name}.*.seen")}

    processes = [start_script(script, "1", DATA_DIRECTORY=str(ingest_harness.directory))]
    try:
        wait_until(
            lambda: (
                get_reader_pids("b") and list(ingest_harness.directory.glob("cache/shards/*[0-9a-f]/cells"))
            )
        )
        (worker_pid,) = get_reader_pids("b")
        assert worker_pid != str(processes[0].pid)
        processes[0].send_signal(signal.SIGKILL)
        wait_until(lambda: not is_running(worker_pid))

        processes += [
            start_script(script, "0", DATA_DIRECTORY=str(ingest_harness.directory)) for _ in range(2)
        ]
        wait_until(lambda: len(get_reader_pids("b")) == 2 and get_reader_pids("c"))
        ingest_harness.write_file("release", "")
        first, second = (process.communicate()[0] for process in processes[1:])
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert first == second and first.count(b"(2, ") == 3
    assert get_reader_pids("a") == {worker_pid}
    assert (get_reader_pids("b") | get_reader_pids("c")) - {worker_pid} == {
        str(process.pid) for process in processes[1:]
    }
    assert len(get_reader_pids("b")) + len(get_reader_pids("c")) == 3
    assert not list(ingest_harness.directory.glob("cache/**/*.partial"))


def test_worker_exit_raises_with_exit_code(ingest_harness):
    with pytest.raises(UserError, match="worker exited with code 3"):
        ingest_harness.prepare_source([{"text": "a"}], transform=lambda record: os._exit(3), workers=1)


def test_synthetic_sources_do_not_depend_on_worker_count(ingest_harness):
    def generate_text(index, seed, level, word):
        print("noise on standard output" * (index == 0), end="")
        return f"{word} {index} {seed} {level}"

    entry = {"_target_": generate_text, "count": 1200, "levels": 3, "seed": 5, "word": "w"}
    for workers in (0, 2):
        source = ingest_harness.prepare_source(
            {"synthetic": entry}, workers=workers, cache_dir=ingest_harness.directory / f"cache{workers}"
        )
        assert ingest_harness.decode_sequences(source) == [
            f"w {index} 5 {index % 3}" for index in range(1200)
        ]
        assert source.train.sequences["line"].tolist() == list(range(1, 1201))
        assert source.train.columns["level"].tolist() == [0, 1, 2] * 400
    other = ingest_harness.prepare_source(
        {"synthetic": entry | {"word": "v"}}, cache_dir=ingest_harness.directory / "cache0"
    )
    assert (ingest_harness.decode_sequences(other)[0], get_changed_parts(source, other)) == (
        "v 0 5 0",
        {"content"},
    )


def test_arithmetic_generators_return_correct_answers(ingest_harness):
    for index in range(60):
        record = arithmetic(index, 0, index % 3)
        assert eval(record["prompt"].rstrip("=")) == int(record["completion"])
        assert len(record["prompt"].split()[0]) == index % 3 + 1
        row = arithmetic_rollouts(index, 0, index % 3)
        answer = eval(row["prompt"].removeprefix("What is").rstrip("?"))
        assert [int(text.split()[-1].rstrip(".")) == answer for text in row["completions"]] == row["rewards"]
    entry = {"_target_": "framework.data.ingest.arithmetic.arithmetic_rollouts", "count": 100}
    source = ingest_harness.prepare_source(entry, rewards="required")
    assert source.train.groups["count"].tolist() == [4] * 100
    assert 0.4 < source.rewards.mean < 0.6


@pytest.mark.parametrize(
    "source",
    [
        "import middle\ndef f(x): return middle.clean(x)",
        "def f(x):\n    from middle import clean\n    return clean(x)",
        "def f(x):\n    import middle\n    return middle.clean(x)",
    ],
)
def test_code_digest_follows_user_modules(ingest_harness, monkeypatch, source):
    monkeypatch.syspath_prepend(ingest_harness.directory)
    ingest_harness.write_file("middle.py", "import bottom\ndef clean(x): return x[: bottom.LIMIT]")
    digests = []
    for limit in (1, 20, 1):
        ingest_harness.write_file("bottom.py", f"LIMIT = {limit}")
        importlib.invalidate_caches()
        namespace = {}
        exec(source, namespace)
        digests.append(compute_code_digest(namespace["f"]))
        del sys.modules["middle"], sys.modules["bottom"]
    assert digests[0] == digests[2] != digests[1]


def test_code_digest_of_annotated_class_ignores_line_number_and_annotation_cache(ingest_harness, monkeypatch):
    monkeypatch.syspath_prepend(ingest_harness.directory)
    source = "class Truncate:\n    limit: int = {}\n    def __call__(self, text): return text[: self.limit]\n"
    digests = []
    for text in (source.format(1), "\n\n" + source.format(1), source.format(20000)):
        ingest_harness.write_file("annotated.py", text)
        importlib.invalidate_caches()
        transform = importlib.import_module("annotated").Truncate()
        digests.append(compute_code_digest(transform))
        assert type(transform).__annotations__ == {"limit": int}
        assert compute_code_digest(transform) == digests[-1]
        del sys.modules["annotated"]
    assert digests[0] == digests[1] != digests[2]
