"""The callbacks with a user's own module."""

import numpy as np
import pytest

from framework import Curriculum, SpikeGuard, SpikeMonitor
from framework.errors import UserError
from tests.reuse.support import (
    Bigram,
    RecordingModule,
    fit_module,
    fit_with_callbacks,
    ignore_small_run_warnings,
    make_datamodule_arguments,
    make_sampler_arguments,
    write_numbered_sources,
)
from tests.support import read_jsonl

pytestmark = ignore_small_run_warnings


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return write_numbered_sources(tmp_path_factory.mktemp("sources"))


def test_accumulation_and_resume_do_not_change_callback_inputs(tmp_path, sources):
    baseline = fit_with_callbacks(tmp_path / "baseline", sources, 4)
    weight_sums = baseline["weight_sums"]
    assert weight_sums[2] != weight_sums[3] == weight_sums[4] != weight_sums[5]
    [event] = read_jsonl(tmp_path / "baseline/spikes.jsonl")
    assert (event["step"], event["action"]) == (4, "skip")
    assert len(event["suspects"]) == len(set(baseline["steps"][3]))

    accumulated = fit_with_callbacks(tmp_path / "accumulated", sources, 1, accumulate_grad_batches=4)
    resumed = fit_with_callbacks(
        tmp_path / "baseline", sources, 2, tmp_path / "baseline/step=5.ckpt", accumulate_grad_batches=2
    )
    assert accumulated["steps"] == baseline["steps"]
    assert resumed["steps"] == {step: baseline["steps"][step] for step in (5, 6, 7)}
    for name in ("measured", "history", "weights"):
        np.testing.assert_allclose([accumulated[name], resumed[name]], [baseline[name]] * 2, rtol=1e-5)


@pytest.mark.parametrize("callback_class", [SpikeMonitor, SpikeGuard])
@pytest.mark.parametrize("clipping", ["norm", "value"])
def test_returned_loss_suffices_to_skip_a_non_finite_step(tmp_path, callback_class, clipping):
    class InfiniteLossModule(RecordingModule):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (np.inf if batch_idx == 2 else 1)

    arguments = {"gradient_clip_val": 1, "gradient_clip_algorithm": clipping, "accumulate_grad_batches": 2}
    module = fit_module(
        tmp_path,
        make_sampler_arguments(),
        InfiniteLossModule(),
        callbacks=[callback_class()],
        max_epochs=1,
        **arguments,
    )
    assert module.weight.isfinite()
    assert [(event["step"], event["action"]) for event in read_jsonl(tmp_path / "spikes.jsonl")] == [
        (2, "skip")
    ]


class ScalarLossModule(Bigram):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)["loss"]
        return {"loss": loss, "sequence_losses": loss}


@pytest.mark.parametrize(
    ("module", "buckets", "message"),
    [
        (RecordingModule, "source", 'Return them from training_step as {"loss": loss, "sequence_losses"'),
        (RecordingModule, "loss", r"a method `sequence_losses\(batch\)`"),
        (ScalarLossModule, "source", "one mean loss for each"),
    ],
)
def test_curriculum_error_names_what_the_module_lacks(tmp_path, sources, module, buckets, message):
    with pytest.raises(UserError, match=message):
        fit_module(
            tmp_path,
            make_datamodule_arguments(sources),
            module(),
            callbacks=[Curriculum(buckets=buckets)],
            max_steps=2,
        )


def test_curriculum_needs_the_datamodule(tmp_path):
    with pytest.raises(UserError, match="steers a MixtureDataModule"):
        fit_module(tmp_path, make_sampler_arguments(), callbacks=[Curriculum()], max_steps=2)
