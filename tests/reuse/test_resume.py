"""The DataModule and the sampler give the same guarantees under a stock Trainer."""

from functools import partial

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner

from framework.errors import UserError
from tests.reuse.support import (
    RecordingModule,
    assert_continues,
    assert_resumes_from_every_checkpoint,
    fit_module,
    ignore_small_run_warnings,
    make_datamodule_arguments,
    make_sampler_arguments,
    split_into_passes,
    write_numbered_sources,
)
from tests.support import create_trainer

pytestmark = ignore_small_run_warnings


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_numbered_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(params=["datamodule", "sampler"])
def make_data(request, sources):
    return (
        partial(make_datamodule_arguments, sources)
        if request.param == "datamodule"
        else make_sampler_arguments
    )


@pytest.mark.filterwarnings("error:.*(not resumable|callbacks used to create)")
@pytest.mark.parametrize(
    "arguments",
    [
        {"max_epochs": 3, "accumulate_grad_batches": 3, "limit_val_batches": 1},
        {"max_epochs": 2, "accumulate_grad_batches": 2, "estimate_steps": True},
        {"max_steps": 6, "accumulate_grad_batches": 2, "estimate_steps": True},
        {"max_epochs": 2, "limit_train_batches": 4, "accumulate_grad_batches": 2},
        {"max_steps": 9, "max_epochs": 2, "val_check_interval": 3, "limit_val_batches": 1},
        {
            "max_steps": 5,
            "accumulate_grad_batches": 2,
            "val_check_interval": 3,
            "check_val_every_n_epoch": None,
            "limit_val_batches": 1,
        },
    ],
    ids=lambda arguments: ",".join(f"{name}={value}" for name, value in arguments.items()),
)
def test_resume_from_every_checkpoint_is_exact(tmp_path, make_data, arguments):
    assert_resumes_from_every_checkpoint(tmp_path, make_data, **arguments)


def test_every_pass_has_each_record_once_in_a_new_order(tmp_path, make_data):
    orders = split_into_passes(fit_module(tmp_path, make_data(), max_epochs=3, accumulate_grad_batches=3))
    assert [sorted(order) for order in orders] == [list(range(13))] * 3
    assert len({tuple(order) for order in orders}) == 3


class FailingModule(RecordingModule):
    def __init__(self, hook, call_index, error=ZeroDivisionError):
        super().__init__()
        original, calls = getattr(self, hook), iter(range(10**6))

        def call_and_fail(*args, **kwargs):
            result = original(*args, **kwargs)
            if next(calls) == call_index:
                raise error
            return result

        setattr(self, hook, call_and_fail)


@pytest.mark.parametrize(
    ("hook", "call_index"),
    [
        *(("on_after_backward", call_index) for call_index in (0, 1, 2, 6, 7, 8)),
        ("lr_scheduler_step", 1),
        ("on_train_batch_end", 3),
    ],
)
def test_resume_from_a_checkpoint_saved_on_an_exception(tmp_path, make_data, hook, call_index):
    arguments = {"max_epochs": 2, "accumulate_grad_batches": 2}
    failed, saver = FailingModule(hook, call_index), OnExceptionCheckpoint(tmp_path)
    with pytest.raises(ZeroDivisionError):
        fit_module(tmp_path, make_data(), failed, callbacks=[saver], enable_checkpointing=True, **arguments)
    resumed = fit_module(tmp_path, make_data(), ckpt_path=tmp_path / "on_exception.ckpt", **arguments)
    assert_continues(resumed, fit_module(tmp_path, make_data(), **arguments), failed.global_step)


def test_stock_checkpoints_resume_under_another_accumulation(tmp_path, make_data):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    uninterrupted = fit_module(
        tmp_path, make_data(batch_size=4), callbacks=[saver], enable_checkpointing=True, max_epochs=2
    )
    for step in (1, 4, 6):
        path = tmp_path / f"step={step}.ckpt"
        resumed = fit_module(
            tmp_path, make_data(batch_size=1), ckpt_path=path, max_epochs=2, accumulate_grad_batches=4
        )
        assert resumed.get_records_by_step() == {
            key: record_ids for key, record_ids in uninterrupted.get_records_by_step().items() if key >= step
        }
    with pytest.raises(UserError, match="Cannot resume"):
        fit_module(tmp_path, make_data(batch_size=3), ckpt_path=path, max_epochs=2)


class StopAtStep(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == self.step


def test_a_run_stopped_within_its_last_epoch_resumes_there(tmp_path, make_data):
    stopped = fit_module(tmp_path, make_data(), callbacks=[StopAtStep(3)], max_epochs=1)
    stopped.trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit_module(tmp_path, make_data(), ckpt_path=tmp_path / "last.ckpt", max_epochs=1)
    assert_continues(resumed, fit_module(tmp_path, make_data(), max_epochs=1), 3)


def test_a_finished_run_can_be_extended(tmp_path, make_data):
    fit_module(tmp_path, make_data(), max_steps=3).trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit_module(tmp_path, make_data(), ckpt_path=tmp_path / "last.ckpt", max_steps=9)
    assert_continues(resumed, fit_module(tmp_path, make_data(), max_steps=9), 3)


@pytest.mark.parametrize(("limit", "first", "second"), [("max_steps", 3, 9), ("max_epochs", 1, 2)])
def test_a_second_fit_continues_and_a_new_trainer_starts_at_step_zero(
    tmp_path, make_data, limit, first, second
):
    data, module, trainer = make_data(), RecordingModule(), create_trainer(tmp_path, **{limit: first})
    trainer.fit(module, **data)
    setattr(trainer.fit_loop.epoch_loop if limit == "max_steps" else trainer.fit_loop, limit, second)
    trainer.fit(module, **data)
    uninterrupted = fit_module(tmp_path, make_data(), **{limit: second})
    assert (
        module.trained_batches
        == uninterrupted.trained_batches
        == fit_module(tmp_path, data, **{limit: second}).trained_batches
    )


@pytest.mark.parametrize("hook", ["on_after_backward", "on_train_batch_end", "on_validation_batch_end"])
def test_stop_iteration_in_user_code_is_an_error(tmp_path, make_data, hook):
    with pytest.raises(RuntimeError) as error_info:
        fit_module(
            tmp_path,
            make_data(),
            FailingModule(hook, 1, StopIteration("from user code")),
            max_epochs=1,
            limit_val_batches=2,
        )
    assert str(error_info.value.__cause__) == "from user code"


def test_a_module_may_end_an_epoch_early_without_losing_records(tmp_path, make_data):
    class EarlyEpochEndModule(RecordingModule):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    steps = fit_module(tmp_path, make_data(), EarlyEpochEndModule(), max_epochs=3).get_records_by_step()
    assert (
        list(steps.values())
        == list(fit_module(tmp_path, make_data(), max_epochs=1).get_records_by_step().values())[:6]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overfit_batches": 2}, "overfit_batches"),
        ({"limit_train_batches": 3, "accumulate_grad_batches": 2}, "multiple of accumulate_grad_batches"),
        ({"callbacks": [GradientAccumulationScheduler({1: 2})]}, "accumulate_grad_batches"),
    ],
)
def test_trainer_settings_that_would_lose_or_repeat_data_raise(tmp_path, make_data, arguments, message):
    with pytest.raises(UserError, match=message):
        fit_module(tmp_path, make_data(), max_epochs=2, **arguments)


def test_fast_dev_run(tmp_path, make_data):
    assert (
        len(fit_module(tmp_path, make_data(), fast_dev_run=True, accumulate_grad_batches=2).trained_batches)
        == 1
    )


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 9}])
def test_the_learning_rate_finder_advances_through_the_data_and_restores_the_position(
    tmp_path, make_data, limit
):
    data, module, trainer = make_data(), RecordingModule(), create_trainer(tmp_path, **limit)
    Tuner(trainer).lr_find(module, **data, num_training=5, early_stop_threshold=None, update_attr=False)
    assert len({tuple(record_ids) for record_ids in module.get_records_by_step().values()}) == 5
    module.trained_batches.clear()
    trainer.fit(module, **data)
    assert module.trained_batches == fit_module(tmp_path, make_data(), **limit).trained_batches
