"""The fingerprint of the data and settings that a saved cursor is valid for, and the check against it."""

from collections.abc import Sequence
from typing import Any

from framework.data.sampling.mixture import SamplingConfig
from framework.data.store.tables import Source
from framework.errors import UserError

_CHANGE_MESSAGES = {
    "tokenizer": "the tokenizer changed",
    "content": "the content of its files changed",
    "encoding": "its encoding changed (data.max_length, columns, overlong, chat_template or transform)",
    "selection": "its choice of records changed (data.validation, grouping, decontamination or exclusions)",
}


def compute_fingerprint(sources: Sequence[Source], sampling_config: SamplingConfig) -> dict[str, Any]:
    """Returns the fingerprint. It has no paths, so the data may move. Its keys and values are stored."""
    unit = "tokens" if sampling_config.batch_unit == "tokens" else "sequences"
    return {
        "sources": [{"name": source.name, **source.fingerprint} for source in sources],
        "order": {
            "seed": sampling_config.seed,
            "data.mix_by": sampling_config.mix_by,
            "the size of a step": f"{sampling_config.batch} {unit}",
            "which sources have weight 0": [
                number for number, source in enumerate(sources, 1) if source.weight == 0
            ],
            "the mode": "whole passes" if sampling_config.epochs else "endless",
        },
    }


def check_fingerprint(saved: dict[str, Any], current: dict[str, Any], purpose: str = "resume") -> None:
    """Raises a UserError, "Cannot `purpose`: ...", that lists how `current` differs from `saved`."""
    changes = [
        f"{name} was {value} and is now {current['order'][name]}"
        for name, value in saved["order"].items()
        if value != current["order"][name]
    ]
    saved_names = [source["name"] for source in saved["sources"]]
    current_names = [source["name"] for source in current["sources"]]
    is_reordered = saved_names != current_names and sorted(saved_names) == sorted(current_names)
    if len(saved_names) != len(current_names) or is_reordered:
        changes.append(f"data.sources were {saved_names} and are now {current_names}")
    else:
        pairs = list(zip(saved["sources"], current["sources"], strict=True))
        # The first part that differs is the cause; the later ones depend on it.
        for part, message in _CHANGE_MESSAGES.items():
            if names := [new["name"] for old, new in pairs if old[part] != new[part]]:
                changes.append(f"for data source {', '.join(names[:5])}, {message}")
                break
    if changes:
        raise UserError(f"Cannot {purpose}: {'; '.join(changes)}. Undo the change, or start a new run.")
