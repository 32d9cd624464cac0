from itertools import pairwise

import numpy as np
import pytest

from framework.data.sampling.placement import GroupShapes, Placement, balance_ranks


def make_shapes(rng):
    group_sizes = rng.choice([1, 1, 2, 9], rng.integers(1, 30))
    prefix_lengths = rng.integers(1, 40, len(group_sizes)) * (group_sizes > 1)
    lengths = np.repeat(prefix_lengths, group_sizes) + rng.integers(2, 60, group_sizes.sum())
    return GroupShapes(lengths, group_sizes, prefix_lengths)


@pytest.mark.parametrize("keep_groups", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_is_assigned_once_within_the_limit(seed, keep_groups):
    rng = np.random.default_rng(seed)
    shapes, limit, world_size = make_shapes(rng), int(rng.integers(100, 400)), int(rng.integers(1, 9))
    placement = Placement(limit, seed % 3 > 0, world_size, 0.01, seed % 2 == 0, keep_groups)
    assignments = [placement.assign_to_rank(shapes, rank) for rank in range(world_size)]
    indices, locations = [], {}
    for rank, (prefix_groups, counts, split_count) in enumerate(assignments):
        for batch_index, bounds in enumerate(pairwise([0, *np.cumsum(counts)])):
            token_count = 0
            for start, size, prefix_length in zip(*prefix_groups.select(slice(*bounds)), strict=True):
                indices += range(start, start + size)
                token_count += prefix_length + (shapes.lengths[start : start + size] - prefix_length).sum()
                location = rank, "split" if batch_index < split_count else batch_index
                locations |= dict.fromkeys(range(start, start + size), location)
            assert token_count <= limit
    assert sorted(indices) == list(range(len(shapes.lengths)))
    pass_counts = {(len(assignment.counts), assignment.split_count) for assignment in assignments}
    assert min(pass_counts)[0] >= 1 and (len(pass_counts) == 1 or not placement.lockstep)
    for start, size in zip(shapes.group_starts, shapes.group_sizes, strict=True) if keep_groups else ():
        ((_, batch),) = {locations[index] for index in range(start, start + size)}
        assert batch != "split" or shapes.lengths[start : start + size].sum() > limit


def test_heavy_tailed_costs_are_balanced():
    costs = (np.random.default_rng(0).pareto(1.2, 4000) * 100).clip(8, 8000)
    loads = [costs[indices].sum() for indices in balance_ranks(costs, 64)]
    assert max(loads) <= 1.02 * max(np.mean(loads), costs.max())
