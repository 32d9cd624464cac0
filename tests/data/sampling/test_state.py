"""The sampling state in a plain loop, with no Trainer, DataModule or DataLoader."""

import json
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from framework.data.sampling.index_mixture import IndexMixture
from framework.data.sampling.mixture import Mixture, SamplingConfig
from framework.data.sampling.state import IndexSamplingState, SamplingState
from framework.data.settings import DataSettings
from framework.data.store.prepare import prepare_sources
from framework.data.store.tokenizer import load_tokenizer
from framework.errors import UserError
from tests.support import make_text_records, write_jsonl

ENDLESS = SamplingConfig(
    batch=4,
    batch_unit="count",
    mix_by="records",
    temperature=0.5,
    max_passes=None,
    epochs=None,
    max_steps=12,
    seed=0,
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    paths = {
        name: write_jsonl(directory / f"{name}.jsonl", make_text_records(record_count, seed=record_count))
        for name, record_count in {"a": 13, "b": 6}.items()
    }
    return prepare_sources(DataSettings(sources=paths, validation=0), load_tokenizer("bytes", None))


def create_state(mixture, state_dict=None):
    state = SamplingState(lambda: mixture)
    if state_dict is not None:
        state.load_state_dict(state_dict)
    return state


def begin_next_step(state, mixture):
    step = next(mixture.iterate_steps(state.cursor))
    state.begin_step(step)
    return step


def run_steps(state, mixture, saved_states):
    """Returns the remaining steps' digests. Appends (step count, state) before, in and after each step."""

    def save_state():
        saved_states.append((state.cursor.step, json.loads(json.dumps(state.state_dict()))))

    digests = []
    while state.cursor.step < mixture.total_steps:
        if state.cursor.step == 3:
            state.reweight([1, 9])
        save_state()
        digests.append(begin_next_step(state, mixture).digest)
        if state.cursor.step == 6:
            state.reweight([5, 1])
        save_state()
        state.commit_step()
        save_state()
    return digests


@pytest.mark.parametrize("epochs", [None, 3], ids=["endless", "epoch mode"])
def test_resume_from_every_position_yields_the_remaining_steps(sources, epochs):
    mixture, saved_states = Mixture(sources, replace(ENDLESS, epochs=epochs)), []
    state = create_state(mixture)
    expected = run_steps(state, mixture, saved_states)
    assert len(saved_states) == 36
    for step_count, state_dict in saved_states:
        resumed = create_state(mixture, state_dict)
        assert run_steps(resumed, mixture, []) == expected[step_count:]
        assert resumed.state_dict() == state.state_dict()


def test_state_dict_has_the_stored_keys_and_no_uncommitted_step(sources):
    mixture = Mixture(sources, ENDLESS)
    state = create_state(mixture)
    expected = state.state_dict()
    assert list(expected) == ["format", "fingerprint", "cursor", "prior"]
    begin_next_step(state, mixture)
    state.reweight([0, 1])
    assert state.state_dict() == expected
    state.abort_step()
    state.commit_step()
    assert state.state_dict() == expected


def test_reweight_applies_at_once_between_steps_and_at_the_commit_during_one(sources):
    mixture = Mixture(sources, ENDLESS)
    state = create_state(mixture)
    state.reweight([1, 0])
    assert begin_next_step(state, mixture).source_indices.tolist() == [0] * 4
    state.reweight([0, 1])
    assert state.cursor.weights.tolist() == [1, 0]
    state.commit_step()
    assert begin_next_step(state, mixture).source_indices.tolist() == [1] * 4


def test_cursor_is_the_committed_steps_cursor_until_the_weights_change(sources):
    mixture = Mixture(sources, ENDLESS)
    state = create_state(mixture)
    step = begin_next_step(state, mixture)
    assert state.cursor is not step.cursor
    state.commit_step()
    state.reweight(mixture.prior)
    assert state.cursor is step.cursor
    state.reweight([1, 9])
    assert state.cursor is not step.cursor


def test_a_changed_prior_replaces_the_saved_weights(sources):
    mixture = Mixture(sources, ENDLESS)
    state = create_state(mixture)
    state.reweight([1, 9])
    assert create_state(mixture, state.state_dict()).cursor.weights.tolist() == [1, 9]
    changed = Mixture(sources, replace(ENDLESS, temperature=0))
    assert create_state(changed, state.state_dict()).cursor.weights.tolist() == [0.5, 0.5]


def test_buckets_may_be_set_after_loading_and_must_match(sources):
    mixture, stratified = Mixture(sources, ENDLESS), Mixture(sources, ENDLESS, [np.arange(13) % 2, None])
    state_dict = create_state(stratified).state_dict()
    with pytest.raises(UserError, match="buckets changed"):
        _ = create_state(mixture, state_dict).cursor
    state = SamplingState(lambda: mixture)
    state.load_state_dict(state_dict)
    mixture = stratified
    assert state.cursor.to_dict() == state_dict["cursor"]


def test_reset_returns_to_the_initial_weights_or_to_a_loaded_state(sources):
    mixture = Mixture(sources, ENDLESS)
    state = create_state(mixture)
    begin_next_step(state, mixture)
    state.commit_step()
    state_dict, state.initial_weights = state.state_dict(), np.array([1.0, 3.0])
    state.reset_cursor()
    assert (state.cursor.step, state.cursor.weights.tolist()) == (0, [1, 3])
    state.load_state_dict(state_dict)
    state.reset_cursor()
    assert state.cursor.step == 1


def test_loading_another_order_or_a_newer_format_raises(sources):
    mixture = Mixture(sources, ENDLESS)
    state_dict = create_state(mixture).state_dict()
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        create_state(Mixture(sources, replace(ENDLESS, seed=1)), state_dict)
    with pytest.raises(UserError, match="format version 2"):
        create_state(mixture, state_dict | {"format": 2})


def test_index_state_resumes_from_every_consumed_step_although_all_were_drawn():
    mixture = IndexMixture([9, 4], groups=[None, [0, 1, 0, 0]])
    planner = mixture.create_planner(step_size=3)

    def draw_steps(state, step_count):
        cursor, steps = state.begin_iteration(planner, mixture.compute_prior(planner)), []
        for draw in islice(planner.iterate_steps(cursor), step_count):
            state.begin_step(draw.cursor)
            steps.append(mixture.expand_draw(draw).tolist())
        return steps

    state = IndexSamplingState(mixture.fingerprint)
    expected = draw_steps(state, 12)
    assert list(state.state_dict()) == ["format", "fingerprint", "step_size", "cursor"]
    for consumed_count in range(12):
        state.commit_consumed_steps(consumed_count)
        resumed = IndexSamplingState(mixture.fingerprint)
        resumed.load_state_dict(json.loads(json.dumps(state.state_dict())))
        assert draw_steps(resumed, 12 - consumed_count) == expected[consumed_count:]
