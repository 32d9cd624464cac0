"""CurriculumPolicy and the rules in a plain loop."""

import json

import numpy as np
import pytest

from framework.callbacks.curriculum_policy import CurriculumPolicy
from framework.callbacks.rules import Progress, Softmax, Stages
from framework.errors import UserError

NAMES = ["text", "code", "noise"]


class CountingRule:
    """A rule with state, which keeps its last argument."""

    def __init__(self):
        self.call_count = 0

    def __call__(self, evidence):
        self.call_count, self.evidence = self.call_count + 1, evidence
        return np.arange(len(evidence.names)) + self.call_count

    def state_dict(self):
        return {"call_count": self.call_count}

    def load_state_dict(self, state):
        self.call_count = state["call_count"]


def run_loop(policy, last_step):
    """Returns the weights of each step. The loss of "noise" is constant, and the other two fall."""
    weight_history = []
    for step in range(policy.step + 1, last_step + 1):
        rng, weights = np.random.default_rng(step), policy.select_weights()
        bucket_indices = rng.choice(3, size=64, p=weights)
        losses = np.where(bucket_indices == 2, 9, 1.5 + 6 * step**-0.3) + rng.normal(0, 0.02, 64)
        policy.record_step(bucket_indices, losses)
        weight_history.append(weights.tolist())
    return weight_history


def test_progress_lowers_the_weight_of_noise_and_softmax_raises_it():
    progress, softmax = (CurriculumPolicy(NAMES, rule, every_n_steps=20) for rule in (Progress(), Softmax()))
    assert run_loop(progress, 400)[-1] == pytest.approx([0.483, 0.483, 0.033], abs=0.01)
    assert run_loop(softmax, 400)[-1][2] > 0.85


def test_stages_apply_from_the_first_step_and_between_intervals():
    weight_history = run_loop(CurriculumPolicy(NAMES, Stages(2, 3)), 7)
    assert np.count_nonzero(weight_history, axis=1).tolist() == [1, 1, 2, 2, 2, 3, 3]


@pytest.mark.parametrize("create_rule", [Progress, Softmax, CountingRule, lambda: Stages(4, 7)])
@pytest.mark.parametrize("save_after_selection", [False, True])
def test_resume_from_every_step_gives_same_weights(create_rule, save_after_selection):
    def create_policy():
        return CurriculumPolicy(NAMES, create_rule(), prior=[0.5, 0.3, 0.2], every_n_steps=3)

    expected, policy = run_loop(create_policy(), 20), create_policy()
    for step in range(20):
        run_loop(policy, step)
        if save_after_selection:
            policy.select_weights()
        resumed = create_policy()
        resumed.load_state_dict(json.loads(json.dumps(policy.state_dict())))
        assert run_loop(resumed, 20) == expected[step:]


def test_evidence_has_token_weighted_means_without_skipped_steps_and_non_finite_losses():
    policy = CurriculumPolicy(NAMES, rule := CountingRule(), every_n_steps=3)
    policy.record_step([0, 0, 1], [1.0, 4.0, np.nan], [2, 1, 5])
    policy.record_step()
    policy.record_step([1], [3.0])
    assert policy.select_weights(passes=[1, 2, 3]) == pytest.approx([1 / 6, 2 / 6, 3 / 6])
    evidence = rule.evidence
    np.testing.assert_equal(evidence.losses, [[2, 3, np.nan]])
    assert evidence.tokens.tolist() == [[3, 1, 0]]
    assert (evidence.step, evidence.times.tolist(), evidence.passes.tolist()) == (3, [2], [1, 2, 3])


def test_merged_history_keeps_every_target():
    policy = CurriculumPolicy(NAMES, rule := CountingRule(), every_n_steps=1)
    run_loop(policy, 301)
    assert len(rule.evidence.times) <= 128 and rule.evidence.tokens.sum() == 300 * 64


def test_weights_respect_limits_and_uncontrolled_buckets_keep_their_prior():
    policy = CurriculumPolicy(
        NAMES,
        lambda evidence: [99, 1],
        prior=[2, 2, 1],
        every_n_steps=1,
        controlled_count=2,
        weight_limits=[3, 9, 9],
    )
    policy.record_step()
    assert policy.select_weights() == pytest.approx([3, 1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: CurriculumPolicy(NAMES, prior=[1, 1]), "one weight for each"),
        (lambda policy: CurriculumPolicy(NAMES, prior=[0, 0, 0]), "at least one positive"),
        (lambda policy: CurriculumPolicy(NAMES, weight_limits=[1, 1]), "one limit for each"),
        (lambda policy: CurriculumPolicy(NAMES, controlled_count=4), "controlled_count"),
        (lambda policy: policy.record_step([0, 1], 2.5), "one value of each per sequence"),
        (lambda policy: policy.record_step([3], [2.5]), "from 0 to 2"),
        (lambda policy: policy.load_state_dict(CurriculumPolicy(["a"]).state_dict()), "had 1 buckets"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(UserError, match=message):
        call(CurriculumPolicy(NAMES))
