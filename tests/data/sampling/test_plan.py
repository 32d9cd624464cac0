import json
from itertools import islice

import numpy as np
import pytest

from framework.data.sampling.plan import Cursor, Planner, Stratum, derive_shuffle_keys, permute_indices
from framework.data.store.tables import GROUP_DTYPE, UNITS_PER_RECORD

SEEDS = range(12)


def make_planner(seed, epoch_mode=False, step_size=None, batch_unit="tokens", mix_unit="tokens"):
    rng, strata = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 6)):
        groups = np.zeros(rng.integers(1, 80), GROUP_DTYPE)
        groups["tokens"] = (rng.pareto(1.5, len(groups)) * rng.integers(2, 30) + 2).clip(max=300)
        groups["count"], groups["records"] = rng.integers(1, 4, len(groups)), UNITS_PER_RECORD
        strata.append(
            Stratum(groups, None, {unit: int(groups[unit].sum()) for unit in ("tokens", "records", "count")})
        )
    step_size = step_size or int(rng.integers(20, 900))
    planner = Planner(
        strata,
        step_size=step_size,
        batch_unit=batch_unit,
        mix_unit=mix_unit,
        epoch_mode=epoch_mode,
        seed=seed,
    )
    return planner, rng.dirichlet(np.ones(len(strata)))


def draw_steps(planner, cursor, steps):
    return list(islice(planner.iterate_steps(cursor), steps))


def get_group_ids(draws):
    return [list(zip(draw.stratum_indices.tolist(), draw.rows.tolist(), strict=True)) for draw in draws]


def sum_by_stratum(planner, draws, unit="tokens"):
    return np.array(
        [np.bincount(draw.stratum_indices, draw.groups[unit], len(planner.strata)) for draw in draws]
    )


@pytest.mark.parametrize("size", [1, 2, 3, 17, 1000, 4097])
def test_the_shuffle_is_a_permutation(size):
    images = permute_indices(np.arange(size), np.full(size, size), derive_shuffle_keys(3, np.zeros(size)))
    assert sorted(images) == list(range(size))


def test_shuffle_is_global_and_uncorrelated_between_passes():
    size = 20_000
    first, second = (
        permute_indices(np.arange(size), np.full(size, size), derive_shuffle_keys(0, np.full(size, p)))
        for p in (0, 1)
    )
    for one, other in [(np.arange(size), first), (first, second), (first[1:], first[:-1])]:
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.03
    assert len(set(first[:200] * 10 // size)) == 10


@pytest.mark.parametrize("seed", SEEDS)
def test_block_planning_matches_drawing_one_group_at_a_time(seed):
    planner, weights = make_planner(seed)
    drawn, tokens, expected = [0] * len(weights), [0] * len(weights), []

    def get_next_group(index):
        pass_index, index_in_pass = divmod(drawn[index], count := len(planner.strata[index]))
        key = derive_shuffle_keys(seed, np.array([index]), np.array([pass_index]))
        row = int(permute_indices(np.array([index_in_pass]), np.array([count]), key)[0])
        return row, int(planner.strata[index].groups["tokens"][row])

    next_groups = [get_next_group(index) for index in range(len(weights))]
    for step in range(1, 13):
        expected.append([])
        while not expected[-1] or sum(tokens) < step * planner.step_size:
            index = min(
                range(len(weights)),
                key=lambda index: (tokens[index] + next_groups[index][1] / 2) / weights[index],
            )
            expected[-1].append((index, next_groups[index][0]))
            drawn[index], tokens[index] = drawn[index] + 1, tokens[index] + next_groups[index][1]
            next_groups[index] = get_next_group(index)
    assert get_group_ids(draw_steps(planner, planner.create_initial_cursor(weights), 12)) == expected


@pytest.mark.parametrize("unit", ["tokens", "records"])
@pytest.mark.parametrize("seed", SEEDS)
def test_sampling_weights_hold_in_every_window(seed, unit):
    planner, weights = make_planner(seed, mix_unit=unit)
    per_step = sum_by_stratum(planner, draw_steps(planner, planner.create_initial_cursor(weights), 150), unit)
    surplus = np.vstack([0 * weights, np.cumsum(per_step - np.outer(per_step.sum(1), weights), 0)])
    longest = np.array([stratum.groups[unit].max() for stratum in planner.strata])
    # The worst window runs from a source's lowest surplus to its highest.
    assert (
        np.ptp(surplus, axis=0) <= longest * (1 - weights) + weights * (longest.sum() - longest) + 1e-6
    ).all()


@pytest.mark.parametrize("batch_unit", ["tokens", "count"])
@pytest.mark.parametrize("seed", SEEDS)
def test_each_pass_has_every_group_once_for_any_weights(seed, batch_unit):
    planner, weights = make_planner(seed, True, 5 if batch_unit == "count" else None, batch_unit)
    all_groups = [(index, row) for index, stratum in enumerate(planner.strata) for row in range(len(stratum))]
    assert planner.steps_per_pass == min(
        np.ceil(planner.batch_unit_totals.sum() / planner.step_size), len(all_groups)
    )
    rng, cursor = np.random.default_rng(seed), planner.create_initial_cursor(weights)
    for _ in range(3):
        drawn_groups = []
        for _ in range(planner.steps_per_pass):
            if rng.random() < 0.3:
                cursor = planner.reweight(
                    cursor, rng.dirichlet(weights + 1) * (rng.random(len(weights)) < 0.7)
                )
            (draw,) = draw_steps(planner, cursor, 1)
            assert len(draw.rows)
            drawn_groups, cursor = drawn_groups + get_group_ids([draw])[0], draw.cursor
        assert sorted(drawn_groups) == all_groups


@pytest.mark.parametrize("epoch_mode", [False, True])
@pytest.mark.parametrize("seed", SEEDS[:6])
def test_resume_from_every_step_yields_the_remaining_steps(seed, epoch_mode):
    planner, weights = make_planner(seed, epoch_mode)
    draws = draw_steps(planner, planner.create_initial_cursor(weights), 30)
    for index, draw in enumerate(draws):
        cursor = Cursor.from_dict(json.loads(json.dumps(draw.cursor.to_dict())))
        assert get_group_ids(draw_steps(planner, cursor, 29 - index)) == get_group_ids(draws[index + 1 :])


@pytest.mark.parametrize("seed", SEEDS)
def test_reweighting_follows_new_weights_without_repeating_or_skipping_groups(seed):
    planner, weights = make_planner(seed)
    rng, cursor, draws, expected_tokens = (
        np.random.default_rng(seed),
        planner.create_initial_cursor(weights),
        [],
        0,
    )
    for _ in range(25):
        draws += (new_draws := draw_steps(planner, cursor, 3))
        expected_tokens += sum_by_stratum(planner, new_draws).sum() * cursor.weights
        cursor = planner.reweight(new_draws[-1].cursor, rng.dirichlet(np.ones(len(weights))))
    assert np.abs(sum_by_stratum(planner, draws).sum(0) - expected_tokens).max() <= 300 * len(weights)
    for index, stratum in enumerate(planner.strata):
        rows = [row for step in get_group_ids(draws) for stratum_index, row in step if stratum_index == index]
        single_stratum_draws = draw_steps(
            planner, planner.create_initial_cursor(np.eye(len(weights))[index]), len(rows)
        )
        assert rows == [row for step in get_group_ids(single_stratum_draws) for _, row in step][: len(rows)]
        assert len(set(rows[: len(stratum)])) == len(rows[: len(stratum)])
