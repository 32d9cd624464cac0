import multiprocessing
import pickle
import tracemalloc
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, DataLoader

from framework import MixtureBatchSampler
from framework.errors import UserError
from tests.reuse.support import (
    RecordingModule,
    assert_resumes_from_every_checkpoint,
    fit_module,
    ignore_small_run_warnings,
    make_datamodule_arguments,
    make_sampler_arguments,
    write_numbered_sources,
)

pytestmark = ignore_small_run_warnings


def flatten_batches(batches):
    return list(chain.from_iterable(batches))


def test_an_epoch_is_a_full_pass():
    sampler = MixtureBatchSampler({"a": range(30), "empty": [], "b": 11}, 4)
    first, second = list(sampler), list(sampler)
    assert [len(batch) for batch in first] == [4] * 10 + [1]
    assert len(sampler) == 11
    assert sorted(flatten_batches(first)) == sorted(flatten_batches(second)) == list(range(41))
    assert first != second
    assert (
        first
        == list(MixtureBatchSampler([30, 0, 11], 4))
        != list(MixtureBatchSampler([30, 0, 11], 4, seed=1))
    )


@pytest.mark.parametrize(
    ("settings", "expected_fraction"),
    [
        ({"weights": [1, 3]}, 0.75),
        ({"weights": np.array([1, 0])}, 0),
        ({"weights": {"small": 0.4}}, 0.4),
        ({"steps": 100}, 0.25),
        ({"temperature": 1}, 0.1),
        ({"temperature": 0}, 0.4),
        ({"temperature": 0, "max_passes": None}, 0.5),
    ],
)
def test_sampling_weights_hold_in_every_window(settings, expected_fraction):
    small = np.array(list(MixtureBatchSampler({"large": 900, "small": 100}, 10, **settings))) >= 900
    assert small.shape == (100 if expected_fraction else 90, 10)
    assert np.abs(small.sum(1).cumsum() - expected_fraction * np.arange(10, small.size + 1, 10)).max() <= 1


def test_order_matches_the_datamodule(tmp_path):
    data = make_datamodule_arguments(write_numbered_sources(tmp_path), mix_by="records")
    assert (
        fit_module(tmp_path, data, max_steps=12).get_records_by_step()
        == fit_module(tmp_path, make_sampler_arguments(steps=12), max_epochs=1).get_records_by_step()
    )


def test_groups_stay_in_one_batch():
    ids = np.random.default_rng(0).integers(0, 12, 40).astype(str)
    batches = list(MixtureBatchSampler({"plain": 7, "grouped": 40}, 6, groups={"grouped": ids}))
    assert sorted(flatten_batches(batches)) == list(range(47))
    batch_counts = Counter(
        group_id for batch in batches for group_id in {ids[index - 7] for index in batch if index >= 7}
    )
    assert set(batch_counts.values()) == {1}


def test_ranks_divide_each_step_and_none_is_left_without_a_batch():
    single_rank_batches = list(MixtureBatchSampler([9, 4], 6))
    ranks = [MixtureBatchSampler([9, 4], 2, rank=rank, world_size=3) for rank in range(3)]
    steps = [flatten_batches(step) for step in zip(*ranks, strict=True)]
    assert steps == [*single_rank_batches[:2], single_rank_batches[2] * 3]
    assert {len(sampler) for sampler in ranks} == {3}


def test_memory_does_not_grow_with_the_datasets():
    tracemalloc.start()
    try:
        batches = list(islice(MixtureBatchSampler([10**11, 10**9], 8), 20))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert len(set(flatten_batches(batches))) == 160


@pytest.mark.parametrize("settings", [{}, {"weights": [1, 2], "steps": 5}, {"groups": [None, [0, 1, 0, 0]]}])
def test_state_resumes_from_every_batch(settings):
    sampler = MixtureBatchSampler([9, 4], 2, **settings)
    states, batches = [sampler.state_dict()], []
    for batch in chain(sampler, sampler, sampler):
        batches.append(batch)
        states.append(sampler.state_dict())
    for batch_count, state in enumerate(states):
        resumed = MixtureBatchSampler([9, 4], 2, **settings)
        resumed.load_state_dict(state)
        assert (
            flatten_batches(resumed for _ in range(4))[: len(batches) - batch_count] == batches[batch_count:]
        )


@pytest.mark.parametrize(
    "loader_arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_state_follows_the_batches_received_not_those_that_workers_fetched(loader_arguments):
    def create_loader():
        return DataLoader(
            ConcatDataset([range(9), range(9, 13)]),
            batch_sampler=MixtureBatchSampler([9, 4], 2),
            **loader_arguments,
        )

    reference = MixtureBatchSampler([9, 4], 2)
    expected, loader = flatten_batches([reference] * 3), create_loader()
    initial_children = set(multiprocessing.active_children())
    states = [loader.batch_sampler.state_dict() for _ in loader]
    assert [state["cursor"]["step"] for state in states] == list(range(1, 8))
    assert [batch.tolist() for batch in islice(loader, 2)] == expected[7:9]
    assert (
        loader_arguments.get("persistent_workers")
        or set(multiprocessing.active_children()) <= initial_children
    )
    assert next(iter(pickle.loads(pickle.dumps(loader.batch_sampler)))) == expected[9]
    assert [batch.tolist() for batch in loader] == expected[9:14]
    resumed = create_loader()
    resumed.batch_sampler.load_state_dict(states[2])
    assert [batch.tolist() for batch in resumed] == expected[3:7]


@pytest.mark.parametrize("estimate_steps", [False, True])
def test_a_trainer_resumes_exactly_although_workers_prefetch(tmp_path, estimate_steps):
    assert_resumes_from_every_checkpoint(
        tmp_path,
        lambda: make_sampler_arguments(workers=2),
        estimate_steps,
        stride=4,
        max_epochs=2,
        accumulate_grad_batches=2,
    )


def test_a_module_may_create_a_sampler_for_each_epoch_and_read_it_in_a_hook(tmp_path):
    class LoaderHookModule(RecordingModule):
        def train_dataloader(self):
            return make_sampler_arguments()["train_dataloaders"]

        def on_train_batch_end(self, *_):
            next(iter(self.trainer.train_dataloader))

    module = fit_module(tmp_path, {}, LoaderHookModule(), max_epochs=2, reload_dataloaders_every_n_epochs=1)
    assert (
        module.trained_batches == fit_module(tmp_path, make_sampler_arguments(), max_epochs=2).trained_batches
    )


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"datasets": [9, 5]}, {"groups": [None, [0, 0, 1, 1]]}, {"steps": 3}, {"batch_size": 3}],
)
def test_loading_a_state_of_another_order_raises(change):
    settings = {"datasets": [9, 4], "batch_size": 2}
    sampler, changed = MixtureBatchSampler(**settings), MixtureBatchSampler(**settings | change)
    next(iter(sampler))
    with pytest.raises(UserError, match="Cannot resume"):
        changed.load_state_dict(sampler.state_dict())
        iter(changed)


def test_new_weights_take_effect_on_resume():
    sampler, changed = (MixtureBatchSampler([50, 50], 4, weights=weights) for weights in ([1, 1], [1, 3]))
    before = flatten_batches(islice(sampler, 5))
    changed.load_state_dict(sampler.state_dict())
    after = flatten_batches(islice(changed, 10))
    assert sum(index >= 50 for index in after) == 30
    assert not set(before) & set(after)


@pytest.mark.parametrize(
    ("invalid_arguments", "message"),
    [
        ({"datasets": range(5)}, r"pass \[dataset\]"),
        ({"datasets": [iter([1])]}, "no length"),
        ({"datasets": [0]}, "no training records"),
        ({"batch_size": 0}, "batch_size"),
        ({"weights": [1]}, "one for each of the 2"),
        ({"weights": [1, -1]}, r"weights\[1\]"),
        ({"weights": {"typo": 1}}, "typo"),
        ({"weights": [1, 2], "temperature": 0.3}, "no effect"),
        ({"groups": [None, [1, 2]]}, "each of its 4 items"),
        ({"rank": 1}, "world_size"),
        ({"rank": 2, "world_size": 2}, "rank"),
    ],
)
def test_invalid_arguments_raise(invalid_arguments, message):
    with pytest.raises(UserError, match=message):
        MixtureBatchSampler(**{"datasets": [9, 4], "batch_size": 2} | invalid_arguments)


@pytest.mark.filterwarnings("ignore:.*_MultiProcessingDataLoaderIter.__del__")  # of the iterator that raised
def test_loaders_whose_position_cannot_be_tracked_raise(tmp_path):
    with pytest.raises(UserError, match="runs it as rank 0 of 1"):
        fit_module(tmp_path, make_sampler_arguments(rank=0, world_size=2), max_epochs=1)
    train, other = (make_sampler_arguments()["train_dataloaders"] for _ in range(2))
    with pytest.raises(UserError, match="the only training"):
        fit_module(tmp_path, {"train_dataloaders": [train, other]}, max_epochs=1)
    with pytest.raises(UserError, match="ordinary DataLoader"):
        fit_module(
            tmp_path, make_sampler_arguments() | {"val_dataloaders": other}, max_epochs=1, limit_val_batches=1
        )
    with pytest.raises(UserError, match="in_order"):
        iter(DataLoader(range(9), batch_sampler=MixtureBatchSampler([9], 2), num_workers=1, in_order=False))


def test_a_trainer_can_continue_on_other_data(tmp_path):
    trainer, module = fit_module(tmp_path, make_sampler_arguments(), max_steps=3).trainer, RecordingModule()
    trainer.fit_loop.epoch_loop.max_steps = 10
    trainer.fit(module, **make_sampler_arguments(seed=1))
    assert [record_ids for *_, record_ids in module.trained_batches] == list(
        MixtureBatchSampler([9, 4], 2, seed=1)
    )
