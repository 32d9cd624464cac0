import gc
import tracemalloc
from itertools import islice

import numpy as np
import pytest

from framework import MixtureDataModule
from framework.data.sampling.mixture import compute_sampling_weights
from framework.errors import UserError
from tests.support import make_text_records, write_jsonl


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [(0.0, [0.333333] * 3), (0.5, [0.038462, 0.192308, 0.769231]), (1.0, [0.002347, 0.058685, 0.938967])],
)
def test_temperature_sets_the_sampling_weights(temperature, expected):
    assert compute_sampling_weights([100, 2500, 40000], [None] * 3, temperature) == pytest.approx(
        expected, abs=1e-6
    )


def test_explicit_weights_are_kept_and_must_leave_a_remainder():
    assert compute_sampling_weights([5, 7], [3, 1], 0.5) == pytest.approx([0.75, 0.25])
    assert compute_sampling_weights([1, 100, 400], [0.4, None, None], 0.5) == pytest.approx([0.4, 0.2, 0.4])
    with pytest.raises(UserError, match="leaves nothing"):
        compute_sampling_weights([5, 7], [3, None], 0.5)


@pytest.fixture
def uneven_sources(tmp_path):
    return {
        "small": write_jsonl(tmp_path / "small.jsonl", make_text_records(10, 1)),
        "large": write_jsonl(tmp_path / "large.jsonl", make_text_records(400, 2, 15, 25)),
    }


def count_passes(data):
    mixture = data.mixture
    *_, last = islice(mixture.iterate_steps(data.cursor), mixture.total_steps)
    return last.cursor.drawn / mixture.planner.counts


@pytest.mark.parametrize("mix_by", ["tokens", "records"])
def test_temperature_repeats_no_source_past_the_cap(uneven_sources, mix_by):
    settings = {"temperature": 0, "mix_by": mix_by, "validation": 0, "batch_tokens": 500}
    assert count_passes(MixtureDataModule(uneven_sources, max_steps=60, **settings))[0] == pytest.approx(
        4, abs=0.2
    )
    small, large = count_passes(MixtureDataModule(uneven_sources, max_steps=600, **settings))
    assert small == pytest.approx(large, rel=0.03) and large > 4


def test_an_explicit_weight_is_not_capped(uneven_sources):
    sources = {"small": {"path": uneven_sources["small"], "weight": 0.5}, "large": uneven_sources["large"]}
    data = MixtureDataModule(sources, max_steps=60, validation=0, batch_tokens=500)
    assert data.mixture.sampling_weights.tolist() == [0.5, 0.5] and count_passes(data)[0] > 30


def test_one_pass_gives_every_token_once(tmp_path):
    records = make_text_records(60, 3, 1, 40)
    path = write_jsonl(tmp_path / "a.jsonl", records)
    data = MixtureDataModule(path, layout="packed", validation=0, max_length=32, batch_tokens=200)
    actual = np.concatenate(
        [micro_batch.input_ids for batch in data.train_dataloader() for micro_batch in batch.micro_batches]
    )
    expected = [token for record in records for token in [*record["text"].encode(), 256]]
    assert sorted(actual) == sorted(expected)
    assert len(data.train_dataloader()) == -(-len(expected) // 200)


def test_memory_stays_flat_over_a_long_run(uneven_sources):
    data = MixtureDataModule(uneven_sources, layout="packed", max_steps=10**9, batch_tokens=200, prefetch=0)
    batches = iter(data.train_dataloader())

    def measure_min_memory(step_count):
        """Returns the minimum, because the size of the block that is planned ahead varies."""
        min_bytes = float("inf")
        for _ in islice(batches, step_count):
            min_bytes = min(min_bytes, tracemalloc.get_traced_memory()[0])
        return min_bytes

    gc.collect()
    tracemalloc.start()
    try:
        _, early_bytes, _, late_bytes = map(measure_min_memory, (600, 400, 1200, 400))
    finally:
        tracemalloc.stop()
    assert late_bytes - early_bytes < 16 * 1600  # any object kept per step would exceed this


def test_a_micro_batch_must_hold_the_longest_sequence(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "x" * 99}])
    assert len(MixtureDataModule(path, layout="packed", micro_batch_tokens=100).train_dataloader()) == 1
    with pytest.raises(UserError, match="too few for a sequence of 100"):
        MixtureDataModule(path, layout="packed", micro_batch_tokens=99).train_dataloader()
