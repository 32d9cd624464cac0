"""The planner's order over map-style datasets, of which only the sizes are known."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import xxhash

from framework.data.sampling.mixture import (
    DEFAULT_TEMPERATURE,
    compute_sampling_weights,
    compute_weight_limits,
    concatenate_ranges,
    group_indices_by_value,
)
from framework.data.sampling.plan import Draw, Planner, Stratum
from framework.errors import UserError, check_number

_GROUP_DTYPE = np.dtype([("first", "<i8"), ("count", "<i8")])


class _Grouping(NamedTuple):
    """The groups of one dataset."""

    groups: np.ndarray  # _GROUP_DTYPE; "first" and "count" select a range of `item_indices`
    item_indices: np.ndarray


class IndexMixture:
    """A mixture of indices into the concatenated `datasets`, with the arguments of MixtureBatchSampler."""

    def __init__(
        self,
        datasets: Sequence[Sized | int] | Mapping[str, Sized | int],
        *,
        weights: Sequence[float | None] | Mapping[str, float] | None = None,
        temperature: float | None = None,
        max_passes: float | None = 4,
        groups: Sequence[Any] | Mapping[str, Any] | None = None,
        steps: int | None = None,
        seed: int = 0,
    ) -> None:
        sizes = _get_dataset_sizes(datasets)
        names = list(sizes)
        self.epoch_mode = weights is None and temperature is None and steps is None
        self.temperature = DEFAULT_TEMPERATURE if temperature is None else temperature
        self.weights = _list_by_dataset("weights", weights, names)
        self.max_passes, self.steps, self.seed = max_passes, steps, seed
        self._check_arguments(names, temperature)

        self.sizes = np.array(list(sizes.values()))
        self._offsets = np.cumsum(self.sizes) - self.sizes
        # Each dataset with a weight above 0 is a stratum.
        self._stratum_datasets = np.flatnonzero(
            compute_sampling_weights(self.sizes, self.weights, self.temperature)
        )
        self._groupings = [
            _create_grouping(name, sizes[name], group_ids)
            for name, group_ids in zip(names, _list_by_dataset("groups", groups, names), strict=True)
        ]
        self.fingerprint = self._compute_fingerprint()

    def create_planner(self, step_size: int) -> Planner:
        """Returns the planner for steps of `step_size` items."""
        strata = []
        for index in self._stratum_datasets:
            size, grouping = int(self.sizes[index]), self._groupings[index]
            # Groups of one item are all equal, so a single row is broadcast to any number.
            groups = (
                np.broadcast_to(np.array((0, 1), _GROUP_DTYPE), size) if grouping is None else grouping.groups
            )
            strata.append(Stratum(groups, None, {"count": size}))
        return Planner(
            strata,
            step_size=step_size,
            batch_unit="count",
            mix_unit="count",
            epoch_mode=self.epoch_mode,
            seed=self.seed,
        )

    def count_epoch_steps(self, planner: Planner) -> int:
        return self.steps or planner.steps_per_pass

    def compute_prior(self, planner: Planner) -> np.ndarray:
        """Returns the configured weight of each stratum."""
        budget = self.count_epoch_steps(planner) * planner.step_size
        limits = compute_weight_limits(planner.sizes, budget, self.max_passes)
        weights = [self.weights[index] for index in self._stratum_datasets]
        temperature = 1.0 if self.epoch_mode else self.temperature  # in a pass, all datasets end together
        return compute_sampling_weights(planner.sizes, weights, temperature, limits)

    def expand_draw(self, draw: Draw) -> np.ndarray:
        """Returns the index of every item of the groups in `draw`, in the concatenated datasets."""
        counts = draw.groups["count"]
        dataset_indices = np.repeat(self._stratum_datasets[draw.stratum_indices], counts)
        item_indices = np.repeat(draw.rows, counts)
        member_indices = concatenate_ranges(draw.groups["first"], counts)
        for dataset_index, indices in group_indices_by_value(dataset_indices):
            if (grouping := self._groupings[dataset_index]) is not None:
                item_indices[indices] = grouping.item_indices[member_indices[indices]]
        return item_indices + self._offsets[dataset_indices]

    def _compute_fingerprint(self) -> dict[str, Any]:
        """Returns what a saved cursor is valid for. Its keys and values are stored."""
        digest = xxhash.xxh3_64()
        for index, grouping in enumerate(self._groupings):
            if grouping is not None:
                for array in (np.array([index]), grouping.groups["count"], grouping.item_indices):
                    digest.update(array.astype("<i8").tobytes())
        order = {
            "seed": self.seed,
            "the size of each dataset": self.sizes.tolist(),
            "the list of datasets with a weight above 0": self._stratum_datasets.tolist(),
            "the digest of the groups": digest.hexdigest(),
            "an epoch": "a whole pass" if self.epoch_mode else f"{self.steps or 'a pass of'} steps",
        }
        return {"sources": [], "order": order}

    def _check_arguments(self, names: list[Any], explicit_temperature: float | None) -> None:
        check_number("temperature", self.temperature, 0, 1)
        check_number("seed", self.seed, 0, 2**32 - 1, integer=True)
        for name, weight in zip(names, self.weights, strict=True):
            if weight is not None:
                check_number(f"weights[{name!r}]", weight)
        if explicit_temperature is not None and None not in self.weights:
            raise UserError(
                "temperature has no effect when every dataset has a weight; omit it, or a weight."
            )
        if self.max_passes is not None:
            check_number("max_passes", self.max_passes, 1)
        if self.steps is not None:
            check_number("steps", self.steps, 1, integer=True)


def _get_dataset_sizes(datasets: Any) -> dict[Any, int]:
    """Returns each dataset's size by its name, or by its index if `datasets` is a list."""
    if not isinstance(datasets, Mapping | list | tuple) or not datasets:
        raise UserError("datasets must be a list or a mapping of datasets; for just one, pass [dataset].")
    sizes = {}
    for name, dataset in datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets):
        size = len(dataset) if isinstance(dataset, Sized) else dataset
        if not isinstance(size, int | np.integer) or size < 0:
            raise UserError(f"datasets[{name!r}] has no length; pass a map-style dataset or its size.")
        sizes[name] = int(size)
    return sizes


def _list_by_dataset(parameter: str, values: Any, names: list[Any]) -> list[Any]:
    """Returns one entry of `values` (a list, a mapping or None) for each dataset, or None if it has none."""
    if values is None or isinstance(values, Mapping):
        if unknown_names := [name for name in values or () if name not in names]:
            raise UserError(f"{parameter} names {unknown_names}, but the datasets are {names}.")
        return [(values or {}).get(name) for name in names]
    if len(values) != len(names):
        raise UserError(
            f"{parameter} has {len(values)} entries; give one for each of the {len(names)} datasets."
        )
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _create_grouping(name: Any, size: int, group_ids: Any) -> _Grouping | None:
    if group_ids is None:
        return None
    if (group_ids := np.asarray(group_ids)).shape != (size,):
        raise UserError(
            f"groups[{name!r}] has shape {group_ids.shape}; give an id for each of its {size} items."
        )
    _, group_indices, counts = np.unique(group_ids, return_inverse=True, return_counts=True)
    groups = np.empty(len(counts), _GROUP_DTYPE)
    groups["first"], groups["count"] = np.cumsum(counts) - counts, counts
    return _Grouping(groups, np.argsort(group_indices, kind="stable"))
