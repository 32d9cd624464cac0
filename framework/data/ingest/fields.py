"""Determines a record's form, and the role of each of its fields, from the field names and `data.columns`.

A role is what a field means, such as `prompt`. A form is a combination of roles that can be trained on. A new
form needs its roles in `FIELD_NAMES_BY_ROLE`, an entry in `FORMS`, and a branch in `contents.ContentParser`.
Its name in `FORMS` must be one of its required roles.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from framework.errors import UserError, check_choice


class Form(NamedTuple):
    required_roles: tuple[str, ...]
    optional_roles: tuple[str, ...] = ()


# The default field names of each role, in tiers. A later tier applies only if no earlier name is present, so
# that a roll-out's `completions` are not confused with the reference `answer` in the same record.
FIELD_NAMES_BY_ROLE: dict[str, tuple[tuple[str, ...], ...]] = {
    "text": (("text",), ("content",)),
    "prompt": (
        ("prompt", "roll_in_ids", "prompt_ids"),
        ("question", "instruction", "problem", "query"),
        ("input",),
    ),
    "completion": (
        ("completion", "completions", "responses", "roll_outs_ids", "completion_ids"),
        ("answer", "response", "output", "solution"),
    ),
    "input": (("input", "context"),),
    "messages": (("messages", "conversations", "conversation"),),
    "system": (("system",), ("system_prompt",)),
    "history": (("history",),),
    "tools": (("tools",),),
    "input_ids": (("input_ids",), ("token_ids",)),
    "labels": (("labels",),),
    "loss_mask": (("loss_mask", "completion_mask", "assistant_masks"),),
    "attention_mask": (("attention_mask",),),
    "reward": (("reward", "rewards"),),
    # A fallback for the reward. Outside roll-outs, these names more often hold a topic or a quality rating.
    "outcome": (("label", "labels", "correct", "is_correct"), ("score", "scores")),
}
FORMS = {
    "text": Form(("text",)),
    "completion": Form(("prompt", "completion"), ("input", "system", "history", "tools", "loss_mask")),
    "messages": Form(("messages",), ("system", "tools", "prompt")),
    "input_ids": Form(("input_ids",), ("labels", "loss_mask", "attention_mask")),
}
# Alternative keys that `data.columns` accepts for a role.
ROLE_ALIASES = {
    **dict.fromkeys(("question", "instruction", "roll_in_ids"), "prompt"),
    **dict.fromkeys(("completions", "answer", "output", "roll_outs_ids"), "completion"),
    "rewards": "reward",
}
# The name of a form, and the field for each role. The name is a key of `FORMS`, or "instruction" for the
# Alpaca variant of "completion".
Layout = tuple[str, dict[str, str]]


class BadRecordError(Exception):
    """A record that cannot be used. The message gives cause and fix; the handler adds the file and line."""


class UnusableDataError(BadRecordError):
    """The settings do not fit the data, so `data.max_bad_records` does not allow skipping the record."""


def check_columns(key: str, columns: Any) -> dict[str, str]:
    """Validates the `columns` setting named `key`, and returns it with role aliases resolved."""
    if columns is None:
        return {}
    if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns.values()):
        raise UserError(f"{key} is {columns!r}; set it to a mapping from role to field, as in {{text:body}}.")
    valid_keys = [*(role for role in FIELD_NAMES_BY_ROLE if role != "outcome"), *ROLE_ALIASES]
    for role in columns:
        check_choice(f"A key of {key}", role, valid_keys)
    resolved: dict[Any, str] = {ROLE_ALIASES.get(role, role): name for role, name in columns.items()}
    if len(forms := _get_configured_forms(resolved)) > 1:
        raise UserError(f"{key} names fields for both {forms[0]} and {forms[1]}; keep one of them.")
    return resolved


def find_field(name: str, fields: Iterable[str]) -> str | None:
    """Returns the field called `name`. Without an exact match, case and outer whitespace are ignored."""
    matches = [field for field in fields if str(field).strip().lower() == name.lower()]
    return name if name in matches else next(iter(matches), None)


def choose_layout(
    fields: tuple[str, ...], non_null_fields: tuple[str, ...], columns: dict[str, str]
) -> Layout:
    """Returns the layout of a record in which only `non_null_fields` have values.

    A table that mixes forms has nulls, or empty CSV cells, in the fields that a row does not use, so those
    are ignored. But a row that has a prompt keeps the form of all its fields: an empty `completion` is never
    replaced by a reference `answer`.
    """
    with suppress(BadRecordError):
        form, roles = assign_roles(fields, columns)
        if roles.get("prompt") in non_null_fields or roles.get("input") in non_null_fields:
            nullable_roles = ("prompt", "completion", "input") if form != "messages" else (form,)
            return form, {
                role: field
                for role, field in roles.items()
                if role in nullable_roles or field in non_null_fields
            }
    try:
        return assign_roles(non_null_fields, columns)
    except UnusableDataError:
        raise
    except BadRecordError:
        return assign_roles(fields, columns)


def assign_roles(fields: tuple[str, ...], columns: dict[str, str]) -> Layout:
    """Returns the form of a record that has `fields`, and the field for each role.

    Raises `BadRecordError` if no form fits, and `UnusableDataError` if the form or a role is ambiguous.
    """
    candidates = _find_candidate_fields(fields, columns)
    form = _choose_form(candidates, fields, columns)
    required_roles, optional_roles = FORMS[form]
    for role in (*required_roles, "reward"):
        if len(candidates[role]) > 1:
            options = [{role: field} for field in candidates[role]]
            raise _make_ambiguity_error(f"the {role}", fields, columns, options)
    roles = {
        role: candidates[role][0] for role in (*required_roles, *optional_roles, "reward") if candidates[role]
    }
    prompt_field = roles.get("prompt", "").strip().lower()
    if "input" not in columns and prompt_field not in FIELD_NAMES_BY_ROLE["prompt"][1]:
        roles.pop("input", None)  # unlike an `instruction` or a `question`, a `prompt` is already complete
    outcome_fields = [field for field in candidates["outcome"] if field not in roles.values()]
    if len(outcome_fields) == 1 and "reward" not in columns:
        roles["outcome"] = outcome_fields[0]
    is_alpaca = form == "completion" and ("input" in roles or prompt_field == "instruction")
    return "instruction" if is_alpaca else form, roles


def _find_candidate_fields(fields: tuple[str, ...], columns: dict[str, str]) -> dict[str, list[str]]:
    """Returns the fields that could have each role: the one in `columns`, else those with default names."""
    configured_fields = {}
    for role, name in columns.items():
        if (field := find_field(name, fields)) is not None:
            configured_fields[role] = field
        elif any(role in form.required_roles for form in FORMS.values()):
            raise BadRecordError(
                f"data.columns asks for the field {name!r}, but {_describe_fields(fields)}. "
                "Correct it, or give each source its own `columns`"
            )
    unassigned_fields = [field for field in fields if field not in configured_fields.values()]
    # One pass over the fields, with the matching rule of `find_field`: this runs for each new set of fields.
    fields_by_name: dict[str, str] = {}
    for field in unassigned_fields:
        name = str(field).strip().lower()
        if field == name or name not in fields_by_name:
            fields_by_name[name] = field
    candidates = {}
    for role, tiers in FIELD_NAMES_BY_ROLE.items():
        if role in columns:
            candidates[role] = [configured_fields[role]] if role in configured_fields else []
        else:
            matches = ([fields_by_name[name] for name in tier if name in fields_by_name] for tier in tiers)
            candidates[role] = next(filter(None, matches), [])
    return candidates


def _choose_form(candidates: dict[str, list[str]], fields: tuple[str, ...], columns: dict[str, str]) -> str:
    """Returns the only form whose required roles all have a candidate field."""
    forms = [
        form
        for form in _get_configured_forms(columns) or FORMS
        if all(candidates[role] for role in FORMS[form].required_roles)
    ]
    if not forms:
        raise BadRecordError(
            f"no text, prompt and completion, messages or input_ids; {_describe_fields(fields)}. "
            "Name yours: 'data.columns={text:FIELD}' or 'data.columns={prompt:FIELD,completion:FIELD}'"
        )
    if len(forms) > 1:
        options = [{role: candidates[role][0] for role in FORMS[form].required_roles} for form in forms]
        raise _make_ambiguity_error("what to train on", fields, columns, options)
    # Next to a completion field, the messages may be either the complete chat or only its prompt.
    completion_fields = [
        field for field in candidates["completion"] if field.lower().startswith(("completion", "response"))
    ]
    if forms == ["messages"] and completion_fields and "messages" not in columns:
        messages_field = candidates["messages"][0]
        options = [
            {"messages": messages_field},
            {"prompt": messages_field, "completion": completion_fields[0]},
        ]
        raise _make_ambiguity_error("what to train on", fields, columns, options)
    return forms[0]


def _get_configured_forms(columns: dict[str, str]) -> list[str]:
    """Returns the forms that the roles in `columns` select, or an empty list if they select none."""
    forms = [form for form in FORMS if form in columns]
    return forms or (["completion"] if "prompt" in columns else [])


def _describe_fields(fields: tuple[str, ...]) -> str:
    return f"the fields found are {', '.join(map(str, fields[:30])) or 'none'}"


def _make_ambiguity_error(
    subject: str, fields: tuple[str, ...], columns: dict[str, str], options: list[dict[str, str]]
) -> UnusableDataError:
    """Returns an error that shows, for each of `options`, the `data.columns` override that selects it."""
    overrides = (
        ",".join(f"{role}:{field}" for role, field in (columns | option).items()) for option in options
    )
    choices = " or ".join(f"'data.columns={{{override}}}'" for override in overrides)
    return UnusableDataError(f"{subject} is ambiguous; {_describe_fields(fields)}. Choose with {choices}")
