"""`UserError`, which the command line prints without a traceback, and the checks that raise it."""

import math
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class UserError(ValueError):
    """An error in settings or data. The message names the cause and the remedy."""


def format_suggestion(name: object, candidates: Iterable[object], prefix: str = "") -> str:
    """Returns " Did you mean X?" for the candidate nearest to `name`, or "" if none is similar.

    X starts with `prefix`, which is left out of the comparison. Only strings are compared, ignoring case.
    """
    if not isinstance(name, str):
        return ""
    by_lowercase = {candidate.lower(): candidate for candidate in candidates if isinstance(candidate, str)}
    matches = get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {prefix}{by_lowercase[matches[0]]}?" if matches else ""


def check_setting_names(group: str, names: Iterable[object], valid_names: Collection[str]) -> None:
    """Raises `UserError` for the first of `names` that is not in `valid_names`.

    `group` is the dotted key that holds the names, or "" at the top level. The message suggests the nearest
    valid name, or lists them all if none is similar.
    """
    prefix = f"{group}." if group else ""
    for name in names:
        if name not in valid_names:
            suggestion = format_suggestion(name, valid_names, prefix)
            remedy = suggestion or f" Valid names: {', '.join(valid_names) or 'none'}."
            raise UserError(f"{prefix}{name} is not a setting.{remedy}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raises `UserError` unless `value` is in `choices`. The message suggests the nearest choice."""
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise UserError(
            f"{name} is {value!r}; set it to one of: {listed}.{format_suggestion(value, choices)}"
        )


def check_number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, integer: bool = False
) -> None:
    """Raises `UserError` unless `value` is a finite number in [`low`, `high`]. A bool is not a number."""
    types = (int,) if integer else (int, float)
    if isinstance(value, types) and not isinstance(value, bool) and low <= value <= high and value < math.inf:
        return
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise UserError(f"{name} is {value!r}; set it to {'an integer' if integer else 'a number'} {bounds}.")


def check_format(description: str, version: int, max_version: int) -> None:
    """Raises `UserError` if a stored format `version` is newer than this release can read."""
    if version > max_version:
        raise UserError(
            f"{description} has format version {version}, but this Trimtab reads up to {max_version}; "
            "upgrade it."
        )


def require_extra(module: str, extra: str, setting: str) -> None:
    """Raises `UserError` if the optional `module` that `setting` needs is not installed."""
    if find_spec(module) is None:
        raise UserError(
            f"{setting} needs {module}, which is not installed. Run: pip install {module}\n"
            f"(or install Trimtab with its [{extra}] extra)."
        )
