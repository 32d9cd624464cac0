"""The demo's sources: text that comes with Python, as synthetic sources."""

import sysconfig
from functools import cache
from itertools import islice
from pathlib import Path

_CHARACTERS = 500


def help_text(index: int, seed: int, level: int) -> dict[str, str]:
    return _excerpt(_help_topics(), index)


def library_code(index: int, seed: int, level: int) -> dict[str, str]:
    return _excerpt(_library_source(), index)


def _excerpt(text: str, index: int) -> dict[str, str]:
    start = index % (len(text) // _CHARACTERS) * _CHARACTERS
    return {"text": text[start : start + _CHARACTERS]}


@cache
def _help_topics() -> str:
    from pydoc_data.topics import topics

    # Some topics repeat the paragraphs of others, which would put validation text into training.
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


@cache
def _library_source() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(file.read_text(encoding="utf-8") for file in islice(files, 60))
