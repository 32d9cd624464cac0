"""The checks in framework.errors, and their suggestions for misspelled names."""

import pytest

from framework import MixtureDataModule
from framework.errors import UserError, check_choice, check_setting_names, format_suggestion


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("max_lenght", " Did you mean data.max_length?"),
        ("max_pases", " Did you mean data.max_passes?"),
        ("SEED", " Did you mean data.seed?"),
        ("optimizer", ""),
        ("", ""),
        (1, ""),
        (None, ""),
    ],
)
def test_format_suggestion_returns_nearest_similar_string(name, expected):
    assert format_suggestion(name, [None, 1, "max_passes", "max_length", "seed"], "data.") == expected


@pytest.mark.parametrize(
    ("group", "name", "expected"),
    [
        ("data", "max_lenght", "data.max_lenght is not a setting. Did you mean data.max_length?"),
        ("", "sed", "sed is not a setting. Did you mean seed?"),
        ("data", "xyz", "data.xyz is not a setting. Valid names: seed, max_length."),
        ("data", 3, "data.3 is not a setting. Valid names: seed, max_length."),
    ],
)
def test_check_setting_names_reports_first_unknown_name(group, name, expected):
    with pytest.raises(UserError) as raised:
        check_setting_names(group, ["seed", name, "other"], ["seed", "max_length"])
    assert str(raised.value) == expected


def test_check_choice_suggests_nearest_choice():
    with pytest.raises(UserError) as raised:
        check_choice("data.mix_by", "token", ("tokens", "records"))
    assert (
        str(raised.value) == "data.mix_by is 'token'; set it to one of: tokens, records. Did you mean tokens?"
    )


def test_datamodule_suggests_nearest_keyword_argument():
    with pytest.raises(UserError, match=r"max_lenght.*Did you mean (data\.)?max_length\?"):
        MixtureDataModule("corpus.jsonl", max_lenght=64)
