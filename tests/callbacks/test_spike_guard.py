import math
import random

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from framework import CausalLM, Curriculum, MixtureDataModule, SpikeGuard, SpikeMonitor
from framework.callbacks.rules import Stages
from framework.callbacks.spike_guard import DivergenceError
from tests.callbacks.faults import FaultInjector, RegressionModule, fit_with_history
from tests.support import create_small_config, make_text_records, read_jsonl, write_jsonl


def read_actions(directory):
    return {event["step"]: event["action"] for event in read_jsonl(directory / "spikes.jsonl")}


def make_precision_arguments(name):
    if name != "scaler":
        return {"precision": name}
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))]}


def test_monitor_skips_only_non_finite_steps(tmp_path):
    injector = FaultInjector({20: math.nan, 25: math.inf, 30: 1e3})
    history = fit_with_history(
        tmp_path,
        RegressionModule(),
        [injector, SpikeMonitor(16)],
        35,
        gradient_clip_val=1,
        gradient_clip_algorithm="value",
    )
    assert history.find_unchanged_steps() == [20, 25]
    assert read_actions(tmp_path) == {20: "skip", 25: "skip", 30: "none"}


@pytest.mark.parametrize(
    ("name", "fused"), [("32-true", False), ("bf16-mixed", True), ("scaler", False), ("scaler", True)]
)
def test_guard_skips_spikes_and_rolls_back_corrupted_weights(tmp_path, name, fused):
    # One spike must not hide the next, and a NaN must not disable detection.
    injector, module = (
        FaultInjector({50: 300, 52: 30, 55: math.nan, 57: 30}, weights=[83]),
        RegressionModule(fused=fused),
    )
    history = fit_with_history(
        tmp_path,
        module,
        [injector, SpikeMonitor(), SpikeGuard(rollback_every=20)],
        110,
        **make_precision_arguments(name),
    )
    skips = [50, 52, 55, 57, 84, 85, 86, 87, 88, 89]
    assert read_actions(tmp_path) == dict.fromkeys(skips, "skip") | {90: "rollback"}
    assert history.find_unchanged_steps() == skips
    # The point of step 81 was not yet verified when the weights were corrupted.
    assert torch.equal(history.states[90], history.states[61])
    assert history.learning_rates == pytest.approx({step: 0.02 * (1 - step / 1000) for step in range(1, 111)})
    assert module.training_step(None, 0) < 0.4


def test_harder_data_is_accepted_without_a_rollback(tmp_path):
    module = RegressionModule(noise=lambda step: 0.5 if step < 80 else 3.0)
    history = fit_with_history(tmp_path, module, [SpikeGuard(rollback_every=20)], 200)
    assert history.find_unchanged_steps() == [80, 81, 82, 83, 84, 85]
    assert set(read_actions(tmp_path).values()) == {"skip"}


class ScriptedModule(RegressionModule):
    """`data(step)` is the loss or (loss, gradient). `corruptions` offset the loss until a rollback."""

    def __init__(self, data, corruptions):
        super().__init__()
        self.register_buffer("loss_offset", torch.zeros(()))
        self.data, self.corruptions = data, corruptions

    def training_step(self, batch, batch_idx):
        value = self.data(step := self.global_step + 1)
        loss, slope = value if isinstance(value, tuple) else (value * random.Random(step).gauss(1, 0.01), 1)
        return (self.linear.bias - self.linear.bias.detach()).sum() * slope + loss + self.loss_offset

    def on_train_batch_end(self, *_):
        self.loss_offset += self.corruptions.get(self.global_step, 0)


def run_scripted_module(directory, data, corruptions=None, steps=160):
    module = ScriptedModule(data, corruptions or {})
    fit_with_history(directory, module, [SpikeGuard(rollback_every=40)], steps)
    return read_actions(directory), module.loss_offset.item()


@pytest.mark.parametrize(
    ("data", "corruptions"),
    [
        pytest.param(lambda n: 2, {10: 3}, id="early"),
        pytest.param(lambda n: -2, {100: 2}, id="negative loss"),
        pytest.param(lambda n: 2 if n < 95 else 3, {112: 3}, id="soon after harder data"),
        pytest.param(lambda n: 5 if n == 104 else 2, {100: 3}, id="a bad batch in a trial"),
        pytest.param(lambda n: 2, {100: 3, 107: 3}, id="again at once"),
        pytest.param(lambda n: 2, dict.fromkeys(range(60, 130), 0.008), id="too slow to spike"),
    ],
)
def test_corrupted_weights_are_rolled_back(tmp_path, data, corruptions):
    events, loss_offset = run_scripted_module(tmp_path, data, corruptions)
    assert "rollback" in events.values() and loss_offset < 0.15


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(lambda n: 5 if n in (100, 101, 102, 104) else 2, id="a burst with a gap"),
        pytest.param(lambda n: math.nan if 60 <= n < 120 else 2, id="a long burst of NaN"),
        pytest.param(lambda n: math.nan if n % 15 < 5 < n < 125 else 2, id="many bursts of NaN"),
        pytest.param(lambda n: 1 if 70 <= n < 100 else 2, id="easier for a while"),
        pytest.param(lambda n: 3 if n % 10 == 0 else 2, id="every tenth step is hard"),
        pytest.param(lambda n: (0.3, 1) if n % 6 == 0 else (0, 0), id="most steps have no loss"),
        pytest.param(lambda n: (2 + n % 3 / 50, 1 if n < 80 else 50), id="larger gradients"),
    ],
)
def test_data_alone_causes_no_rollback_and_no_endless_skipping(tmp_path, data):
    events, _ = run_scripted_module(tmp_path, data)
    assert set(events.values()) == {"skip"} and max(events) < 130


def test_guard_stops_with_a_good_checkpoint_when_rollbacks_fail(tmp_path):
    module = RegressionModule()
    with pytest.raises(DivergenceError, match=r"after 2 rollbacks.*step-00000041.ckpt"):
        fit_with_history(
            tmp_path,
            module,
            [FaultInjector(weights=range(63, 999)), SpikeGuard(rollback_every=20, max_rollbacks=2)],
            300,
        )
    (checkpoint_path,) = tmp_path.glob("rollback-*/step-00000041.ckpt")
    assert torch.equal(
        torch.load(checkpoint_path, weights_only=True)["state_dict"]["linear.weight"], module.linear.weight
    )


def test_endless_nan_stops_the_run(tmp_path):
    with pytest.raises(DivergenceError, match="200 steps in a row were not finite"):
        fit_with_history(
            tmp_path, RegressionModule(noise=lambda step: 0.5 if step < 30 else math.nan), [SpikeGuard()], 300
        )


def test_resume_during_skips_and_trials_gives_same_decisions(tmp_path):
    class SaveAt(Callback):
        def __init__(self, step):
            self.step = step

        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == self.step:
                trainer.save_checkpoint(tmp_path / "saved.ckpt")

    def run_training(*callbacks, ckpt_path=None):
        guard = SpikeGuard(rollback_every=20, dirpath=tmp_path)
        return fit_with_history(
            tmp_path, RegressionModule(), [FaultInjector(weights=[70]), guard, *callbacks], 125, ckpt_path
        ), read_actions(tmp_path)

    for step in (50, 71, 73, 74, 76, 77):
        uninterrupted, events = run_training(SaveAt(step))
        resumed, resumed_events = run_training(ckpt_path=tmp_path / "saved.ckpt")
        assert resumed_events == events and "rollback" in events.values()
        assert all(torch.equal(state, uninterrupted.states[n]) for n, state in resumed.states.items())
    assert len(list((tmp_path / "rollback").iterdir())) <= 4


def test_a_checkpoint_saved_on_an_exception_in_a_trial_has_the_current_weights(tmp_path):
    class FailInTrial(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.weight = module.linear.weight.detach().clone()

        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step > 70 and not torch.equal(module.linear.weight, self.weight):
                raise MemoryError

    failure = FailInTrial()
    callbacks = [
        FaultInjector(weights=[70]),
        SpikeGuard(rollback_every=20),
        failure,
        OnExceptionCheckpoint(tmp_path),
    ]
    with pytest.raises(MemoryError):
        fit_with_history(tmp_path, RegressionModule(), callbacks, 80, enable_checkpointing=True)
    saved = torch.load(tmp_path / "on_exception.ckpt")
    assert torch.equal(saved["state_dict"]["linear.weight"], failure.weight)


def make_noise_records(count, seed):
    rng = random.Random(seed)
    return [{"text": "".join(chr(rng.randrange(0x400, 0x9000)) for _ in range(40))} for _ in range(count)]


def test_first_suspect_deviates_most_from_its_own_source(tmp_path):
    def create_datamodule():
        paths = [
            write_jsonl(tmp_path / "easy.jsonl", easy),
            write_jsonl(tmp_path / "hard.jsonl", make_noise_records(300, 0)),
        ]
        return MixtureDataModule(paths, layout="packed", max_steps=70, batch_tokens=600, validation=0)

    easy = make_text_records(1000, low=20, high=22)
    plan = create_datamodule()
    step = next(step for step in plan.mixture.iterate_steps(plan.cursor) if step.cursor.step == 60)
    line = int(step.sequences["line"][step.source_indices == 0][0])
    easy[line - 1] = {"text": "Q" * len(easy[line - 1]["text"])}
    fit_with_history(
        tmp_path,
        CausalLM(create_small_config()),
        [SpikeMonitor(8, threshold_std=0), SpikeGuard()],
        70,
        datamodule=create_datamodule(),
    )
    (event,) = (event for event in read_jsonl(tmp_path / "spikes.jsonl") if event["step"] == 60)
    first = event["suspects"][0]
    assert (first["source"], first["file"], first["line"]) == ("easy", str(tmp_path / "easy.jsonl"), line)


def test_new_curriculum_stage_is_not_a_spike(tmp_path):
    data = create_easy_and_hard_mixture(tmp_path)
    fit_with_history(
        tmp_path, CausalLM(create_small_config()), [SpikeGuard(), Curriculum(Stages(45))], 70, datamodule=data
    )
    assert data.cursor.drawn.all() and not read_actions(tmp_path)


def create_easy_and_hard_mixture(directory, weight=None):
    easy = write_jsonl(directory / "easy.jsonl", make_text_records(3000))
    hard = write_jsonl(directory / "hard.jsonl", make_noise_records(200, 0))
    sources = {"easy": easy, "hard": {"path": hard, "weight": weight}}
    return MixtureDataModule(sources, batch_tokens=300, validation=0)


def test_a_rare_and_harder_source_is_trained_on(tmp_path):
    data = create_easy_and_hard_mixture(tmp_path, weight=0.02)
    fit_with_history(
        tmp_path, CausalLM(create_small_config(num_hidden_layers=1)), [SpikeGuard()], 200, datamodule=data
    )
    assert data.cursor.drawn[1] >= 9 and not read_actions(tmp_path)


def test_corruption_at_start_of_stage_is_rolled_back(tmp_path):
    callbacks = [FaultInjector(weights=[45]), SpikeGuard(), Curriculum(Stages(45))]
    fit_with_history(
        tmp_path,
        CausalLM(create_small_config()),
        callbacks,
        60,
        datamodule=create_easy_and_hard_mixture(tmp_path),
    )
    assert read_actions(tmp_path)[52] == "rollback"
