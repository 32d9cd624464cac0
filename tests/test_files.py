import os

import pytest

from framework.files import JsonlLog, read_json, remove_atomically, write_atomically, write_cache_json


def write_content(path, text, as_directory):
    if as_directory:
        path.mkdir()
    (path / "inner" if as_directory else path).write_text(text)


def read_content(path):
    return (path / "inner" if path.is_dir() else path).read_text()


@pytest.mark.parametrize("old_is_directory", [False, True])
@pytest.mark.parametrize("new_is_directory", [False, True])
def test_write_atomically_replaces_completely_or_not_at_all(tmp_path, old_is_directory, new_is_directory):
    path = tmp_path / "entry"
    write_content(path, "old", old_is_directory)
    with pytest.raises(KeyError), write_atomically(path) as partial:
        write_content(partial, "half", new_is_directory)
        raise KeyError
    assert read_content(path) == "old" and list(tmp_path.iterdir()) == [path]
    with write_atomically(path) as partial:
        write_content(partial, "new", new_is_directory)
    assert read_content(path) == "new" and list(tmp_path.iterdir()) == [path]
    remove_atomically(path)
    assert not list(tmp_path.iterdir())


def test_cache_json_allows_overlapping_writers_and_does_not_sync(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "fsync")
    path = tmp_path / "entry.json"
    with write_atomically(path, sync=False, concurrent=True) as partial:
        partial.write_text("1")
        write_cache_json(path, 2)
        assert read_json(path) == 2
    assert read_json(path) == 1 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("step", range(-1, 6))
def test_truncate_after_removes_later_steps_and_incomplete_line(tmp_path, step):
    log, written_steps = JsonlLog(tmp_path / "log.jsonl"), [0, 2, 2, 4]
    assert log.get_last_step() == 0 and not list(log)
    for number in written_steps:
        log.append({"step": number})
    with log.path.open("ab") as file:
        file.write(b'{"step": 5, "lo')
    assert log.get_last_step() == 4 and len(list(log)) == 4
    log.truncate_after(step)
    log.append({"step": 9, "loss": float("nan")})
    assert list(log) == [*({"step": n} for n in written_steps if n <= step), {"step": 9, "loss": None}]
