import pickle
import threading
from itertools import islice

import pytest
from lightning.pytorch import Callback

from framework import MixtureDataModule
from framework.data.padded import Padder
from framework.data.sampling.mixture import Mixture
from framework.errors import UserError
from tests.reuse.support import (
    RecordingModule,
    assert_resumes_from_every_checkpoint,
    fit_module,
    get_record_ids,
    ignore_small_run_warnings,
    make_datamodule_arguments,
    write_numbered_sources,
)
from tests.support import create_trainer

pytestmark = ignore_small_run_warnings


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_numbered_sources(tmp_path_factory.mktemp("sources"))


def get_prefetch_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("trimtab-prefetch")}


@pytest.fixture(autouse=True)
def check_no_prefetch_thread_leaks():
    before = get_prefetch_threads()
    yield
    assert get_prefetch_threads() <= before


def read_record_ids(data, count=None):
    return [get_record_ids(batch) for batch in islice(data.train_dataloader(), count)]


def test_a_plain_loop_gets_the_trainers_order_and_resumes(tmp_path, sources):
    data, resumed = (make_datamodule_arguments(sources)["datamodule"] for _ in range(2))
    expected = list(
        fit_module(tmp_path, make_datamodule_arguments(sources), max_epochs=2).get_records_by_step().values()
    )
    assert read_record_ids(data, 3) == expected[:3]
    resumed.load_state_dict(data.state_dict())
    assert (
        read_record_ids(resumed) + read_record_ids(resumed)
        == read_record_ids(data) + read_record_ids(data)
        == expected[3:]
    )


def test_a_plain_loop_before_and_after_fit(tmp_path, sources):
    data = make_datamodule_arguments(sources)
    reference = fit_module(tmp_path, make_datamodule_arguments(sources), max_epochs=2)
    expected = list(reference.get_records_by_step().values())
    read_record_ids(data["datamodule"], 2)
    assert list(fit_module(tmp_path, data, max_epochs=1).get_records_by_step().values()) == expected[:7]
    assert read_record_ids(data["datamodule"], 20) == expected[7:]


def test_reading_a_batch_in_a_hook_skips_no_step(tmp_path, sources):
    class BatchReadingModule(RecordingModule):
        def on_train_batch_end(self, *_):
            read_record_ids(self.trainer.datamodule, 1)

    assert (
        fit_module(tmp_path, make_datamodule_arguments(sources), BatchReadingModule()).trained_batches
        == fit_module(tmp_path, make_datamodule_arguments(sources)).trained_batches
    )


class StopAfterTwentySteps(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 20


@pytest.mark.parametrize(
    ("settings", "arguments", "steps"),
    [
        ({}, {}, 7),
        ({"epochs": 2}, {}, 14),
        ({"epochs": 2}, {"max_steps": 30}, 14),
        ({"max_steps": 9}, {}, 9),
        ({"max_steps": 9}, {"max_epochs": 2}, 9),
        ({}, {"max_epochs": 1000}, 20),
        ({}, {"max_epochs": -1}, 20),
        ({}, {"max_time": "01:00:00:00"}, 20),
    ],
)
def test_the_length_of_a_run(tmp_path, sources, settings, arguments, steps):
    data = make_datamodule_arguments(sources, **settings)
    assert fit_module(tmp_path, data, callbacks=[StopAfterTwentySteps()], **arguments).global_step == steps


def test_validation_has_each_sequence_once_and_does_not_move_training(tmp_path, sources):
    data, module = make_datamodule_arguments(sources), RecordingModule()
    trainer = create_trainer(tmp_path, max_epochs=1, limit_val_batches=1.0)
    for run in (trainer.validate, trainer.validate, trainer.fit, trainer.validate):
        run(module, **data)
    assert sorted(module.validated_ids) == sorted(list(range(13, 21)) * 4)
    assert module.trained_batches == fit_module(tmp_path, make_datamodule_arguments(sources)).trained_batches


def test_a_trainer_can_continue_on_other_data(tmp_path, sources):
    first = fit_module(tmp_path, make_datamodule_arguments(sources), max_steps=3)
    trainer, second = first.trainer, RecordingModule()
    trainer.fit_loop.epoch_loop.max_steps = 6
    trainer.fit(second, **make_datamodule_arguments(sources))
    assert list(second.get_records_by_step().values()) == list(first.get_records_by_step().values())


@pytest.mark.parametrize("error", [OSError, StopIteration])
@pytest.mark.parametrize(("patched_class", "method"), [(Padder, "__call__"), (Mixture, "expand_draw")])
def test_a_failure_in_the_prefetcher_reaches_the_user(
    tmp_path, sources, monkeypatch, patched_class, method, error
):
    original, calls, module = getattr(patched_class, method), iter(range(100)), RecordingModule()

    def call_or_fail(*args):
        if next(calls) == 3:
            raise error("the cause")
        return original(*args)

    monkeypatch.setattr(patched_class, method, call_or_fail)
    with pytest.raises((OSError, RuntimeError)) as error_info:
        fit_module(tmp_path, make_datamodule_arguments(sources), module)
    assert str(error_info.value.__cause__ or error_info.value) == "the cause"
    assert module.global_step == 3


def test_stop_iteration_while_packing_validation_is_an_error(sources, monkeypatch):
    data = make_datamodule_arguments(sources, layout="packed")["datamodule"]
    monkeypatch.setattr(data, "pack_step", lambda step: next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(data.val_dataloader())


class ReweightToSecondSource(Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == self.batch:
            trainer.datamodule.reweight([0, 1])


@pytest.mark.parametrize("batch", [4, 5], ids=["mid-step", "at the step's end"])
def test_new_weights_apply_from_the_next_step_at_any_prefetch_depth(tmp_path, sources, batch):
    arguments = {"max_steps": 6, "accumulate_grad_batches": 2}
    baseline = fit_module(tmp_path, make_datamodule_arguments(sources), **arguments).get_records_by_step()
    runs = [
        fit_module(
            tmp_path,
            make_datamodule_arguments(sources, prefetch=depth),
            callbacks=[ReweightToSecondSource(batch)],
            **arguments,
        )
        for depth in (0, 8)
    ]
    assert runs[0].trained_batches == runs[1].trained_batches
    for step, record_ids in runs[1].get_records_by_step().items():
        assert record_ids == baseline[step] if step < 3 else min(record_ids) >= 9


def test_new_weights_survive_resume(tmp_path, sources):
    class ReweightingDataModule(MixtureDataModule):
        def commit_step(self):
            super().commit_step()
            if self.cursor.step == 2:
                self.reweight([1, 9])

    assert_resumes_from_every_checkpoint(
        tmp_path, lambda: make_datamodule_arguments(sources, ReweightingDataModule), max_steps=4
    )


def test_weights_set_before_fit_apply_and_invalid_weights_raise(tmp_path, sources):
    data = make_datamodule_arguments(sources)
    for weights in ([1], [0, 0], [2, -1], [1, float("nan")]):
        with pytest.raises(UserError, match="give 2 weights"):
            data["datamodule"].reweight(weights)
    data["datamodule"].reweight([0, 1])
    assert (
        min(
            min(record_ids)
            for record_ids in fit_module(tmp_path, data, max_steps=4).get_records_by_step().values()
        )
        >= 9
    )


def test_a_pickled_copy_has_the_position_and_not_the_store(sources):
    data = make_datamodule_arguments(sources)["datamodule"]
    batches = iter(data.train_dataloader())
    next(batches)
    copy = pickle.loads(pickle.dumps(data))
    assert "sources" not in vars(copy)
    assert read_record_ids(copy) == [get_record_ids(batch) for batch in batches]


def test_passing_the_loader_without_its_datamodule_raises(tmp_path, sources):
    loader = make_datamodule_arguments(sources)["datamodule"].train_dataloader()
    with pytest.raises(UserError, match="datamodule=data"):
        fit_module(tmp_path, {"train_dataloaders": loader}, max_epochs=1)
