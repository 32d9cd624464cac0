"""SpikeDetector in a plain PyTorch loop, and on scripted losses."""

import json
import math
import random
import subprocess
import sys
from copy import deepcopy
from io import BytesIO

import pytest
import torch

from framework import SpikeDetector
from framework.errors import UserError
from tests.support import ROOT


class PlainLoop:
    """The loop of docs/stability.md on a linear regression, with faults at given steps."""

    def __init__(self, gradient_factors=None, corrupted_steps=(), label_noise=lambda step: 0.5):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(16, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02)
        self.detector, self.step = SpikeDetector(), 0
        self.gradient_factors, self.corrupted_steps = gradient_factors or {}, corrupted_steps
        self.label_noise, self.actions, self.losses = label_noise, {}, {}
        self.save_rollback_point()

    def save_rollback_point(self):
        self.saved = deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        self.saved_step = self.step

    def run_until(self, last_step):
        while self.step < last_step:
            self.step += 1
            self.run_step()
        return self

    def run_step(self):
        inputs, errors = torch.randn(256, 17, generator=torch.Generator().manual_seed(self.step)).split(16, 1)
        labels = inputs.mean(1, keepdim=True) + self.label_noise(self.step) * errors
        self.optimizer.zero_grad()
        loss = (self.model(inputs) - labels).square().mean()
        (loss * self.gradient_factors.get(self.step, 1)).backward()
        action = self.detector.select_action(loss, torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1))
        self.losses[self.step] = loss.item()
        if action == "none":
            if self.detector.is_healthy and self.step - self.saved_step >= 20:
                self.save_rollback_point()
            self.optimizer.step()
        else:
            self.actions[self.step] = action
        if action == "rollback":
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(deepcopy(self.saved[1]))
        if self.step in self.corrupted_steps:
            self.model.weight.data += 1

    def serialize(self):
        states = [part.state_dict() for part in (self.model, self.optimizer, self.detector)]
        torch.save([states, self.saved, self.saved_step, self.step], buffer := BytesIO())
        return buffer.getvalue()

    def restore(self, checkpoint):
        states, self.saved, self.saved_step, self.step = torch.load(BytesIO(checkpoint), weights_only=True)
        for part, state in zip((self.model, self.optimizer, self.detector), states, strict=True):
            part.load_state_dict(state)
        return self


def make_skips(*steps):
    return dict.fromkeys(steps, "skip")


def test_clean_training_is_never_interrupted():
    assert PlainLoop().run_until(400).actions == {}


# The rollback point of step 80 is saved before that step's update, so it precedes either corruption.
@pytest.mark.parametrize("step", [79, 80, 83])
def test_spikes_are_skipped_and_corrupted_weights_are_rolled_back(step):
    loop = PlainLoop({50: 300, 52: 30, 55: math.nan, 57: 30}, [step]).run_until(130)
    assert loop.actions == make_skips(50, 52, 55, 57, step + 1, step + 2, step + 3) | {step + 4: "rollback"}
    assert max(loop.losses[later_step] for later_step in range(step + 5, 131)) < 0.4


def test_harder_data_costs_one_rollback_and_later_corruption_is_still_detected():
    loop = PlainLoop(corrupted_steps=[170], label_noise=lambda step: 0.5 if step < 80 else 1.5).run_until(200)
    skips = make_skips(80, 81, 82, 84, 85, 86, 171, 172, 173)
    assert loop.actions == skips | {83: "rollback", 174: "rollback"}
    assert loop.losses[200] < 3


def test_resume_from_every_step_gives_same_actions_and_weights():
    def create_loop():
        return PlainLoop({24: 300, 26: math.inf}, [30], lambda step: 0.5 if step < 42 else 3.0)

    uninterrupted = create_loop()
    checkpoints = [uninterrupted.run_until(step).serialize() for step in range(56)]
    assert list(uninterrupted.actions.values()).count("rollback") == 2
    for step, checkpoint in enumerate(checkpoints):
        resumed = create_loop().restore(checkpoint).run_until(55)
        assert resumed.actions == {key: value for key, value in uninterrupted.actions.items() if key > step}
        assert torch.equal(resumed.model.weight, uninterrupted.model.weight)
        assert resumed.detector.state_dict() == uninterrupted.detector.state_dict()


def run_script(data, corruptions=None, step_count=200, save_interval=20, reload=False):
    """Returns the actions other than "none", and the final loss offset.

    `data(step)` is the loss or (loss, gradient norm). `corruptions` offset the loss until a rollback.
    """
    detector, actions, offset, saved_offset, saved_step = SpikeDetector(), {}, 0, 0, 0
    for step in range(1, step_count + 1):
        if reload:
            state, detector = json.dumps(detector.state_dict()), SpikeDetector()
            detector.load_state_dict(json.loads(state))
        value = data(step)
        loss, norm = value if isinstance(value, tuple) else (value * random.Random(step).gauss(1, 0.01), 1)
        if (action := detector.select_action(loss + offset, norm)) != "none":
            assert detector.signals and not detector.is_healthy
            actions[step] = action
        if action == "rollback":
            offset = saved_offset
        elif detector.is_healthy and step - saved_step >= save_interval:
            saved_offset, saved_step = offset, step
        offset += (corruptions or {}).get(step, 0)
    return actions, offset


def find_rollbacks(actions):
    return [step for step, action in actions.items() if action == "rollback"]


@pytest.mark.parametrize(
    ("data", "corruptions", "rollback_count"),
    [
        pytest.param(lambda step: 2, {10: 3}, 1, id="early"),
        pytest.param(lambda step: -2, {100: 2}, 1, id="negative loss"),
        pytest.param(lambda step: 2, {100: math.nan}, 1, id="NaN weights"),
        pytest.param(lambda step: 2, {100: 3, 105: 3}, 2, id="again after one update"),
        pytest.param(lambda step: 5 if step == 105 else 2, {100: 3}, 1, id="bad batch after the rollback"),
        pytest.param(lambda step: 2 if step < 95 else 3, {112: 3}, 2, id="soon after harder data"),
        pytest.param(lambda step: 2, dict.fromkeys(range(60, 125), 0.008), 1, id="too slow to spike"),
    ],
)
def test_corruption_is_rolled_back(data, corruptions, rollback_count):
    actions, offset = run_script(data, corruptions, save_interval=40)
    assert len(find_rollbacks(actions)) == rollback_count and offset < 0.2 and max(actions) < 130
    assert run_script(data, corruptions, save_interval=40, reload=True) == (actions, offset)


@pytest.mark.parametrize(
    ("data", "rollback_count"),
    [
        pytest.param(lambda step: 5 if step in (100, 101, 102, 104) else 2, 0, id="burst with a gap"),
        pytest.param(lambda step: 3 if step % 10 == 0 else 2, 0, id="every tenth step is hard"),
        pytest.param(lambda step: (0.3, 1) if step % 6 == 0 else (0, 0), 0, id="most steps have no loss"),
        pytest.param(lambda step: (2 + step % 3 / 50, 1 if step < 80 else 50), 0, id="larger gradients"),
        pytest.param(lambda step: (2, math.inf if step % 100 < 17 else 1), 0, id="loss scaler overflows"),
        pytest.param(lambda step: 1 if 70 <= step < 100 else 2, 1, id="temporarily easier"),
        pytest.param(lambda step: 2 + 0.008 * min(max(step - 40, 0), 75), 1, id="gradually harder"),
        pytest.param(lambda step: math.nan if 60 <= step < 80 else 2, 1, id="burst of NaN"),
    ],
)
def test_data_alone_causes_at_most_one_rollback_and_no_endless_skipping(data, rollback_count):
    actions, _ = run_script(data, step_count=199)
    assert len(find_rollbacks(actions)) == rollback_count and max(actions) < 130
    assert run_script(data, step_count=199, reload=True)[0] == actions


@pytest.mark.parametrize(("value", "first_rollback"), [((math.nan, math.nan), 33), ((2, math.nan), 58)])
def test_endless_non_finite_steps_are_never_applied_and_repeat_the_rollback(value, first_rollback):
    def data(step):
        return 2 if step < 30 else value

    actions, _ = run_script(data)
    assert list(actions) == list(range(30, 201))
    assert find_rollbacks(actions) == list(range(first_rollback, 201, 25))
    assert run_script(data, reload=True)[0] == actions


@pytest.mark.parametrize("restored_loss", [2.9, 8])
def test_higher_loss_of_much_older_weights_causes_no_second_rollback(restored_loss):
    def data(step):
        loss = 2 if step <= 100 else 20 if step <= 104 else restored_loss
        return loss + random.Random(step).gauss(0, 0.2), 1

    actions, _ = run_script(data)
    assert find_rollbacks(actions) == [104] and max(actions) < 110


def test_state_dict_is_a_copy():
    detector = SpikeDetector()
    detector.select_action(math.nan, 1)
    expected = deepcopy(state := detector.state_dict())
    detector.load_state_dict(state)
    for loss in (math.nan, 2, 2):
        detector.select_action(loss, 1)
    assert state == expected


@pytest.mark.parametrize(("name", "value"), [("threshold", 0.5), ("patience", 0)])
def test_invalid_setting_raises(name, value):
    with pytest.raises(UserError, match=name):
        SpikeDetector(**{name: value})


def test_plain_modules_import_neither_torch_nor_lightning():
    code = (
        "import sys; from framework.callbacks import curriculum_policy, rules, spike_detection, spike_score; "
        "assert not {'torch', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
