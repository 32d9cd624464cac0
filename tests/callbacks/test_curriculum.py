import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

from framework import CausalLM, Curriculum, MixtureDataModule, SpikeMonitor
from framework.callbacks.rules import Evidence, Progress, Rule, Softmax, Stages, compute_softmax_weights
from framework.data.ingest.arithmetic import arithmetic
from framework.data.sampling.buckets import Buckets, create_quantile_buckets
from framework.errors import UserError
from tests.callbacks.faults import FaultInjector, fit_with_history
from tests.support import create_small_config, make_text_records, read_jsonl, write_jsonl


def make_evidence(curves, passes=None, prior=None, step=1000):
    times = np.arange(25.0, step, 50)
    losses = np.stack([curve(times) + 0 * times for curve in curves], 1)
    losses += np.random.default_rng(0).normal(0, 0.003, losses.shape)
    prior = np.full(len(curves), 1 / len(curves)) if prior is None else np.array(prior)
    passes = np.array(passes or [0.5] * len(curves))
    return Evidence(
        step, list("abcdef")[: len(curves)], prior, prior, passes, times, losses, np.ones_like(losses)
    )


def learning_curve(t):
    return 1.5 + 6 * t**-0.3


def test_softmax_reference_values():
    losses, norms = np.array([2, 3, np.nan, 1]), np.array([0.5, 1, np.nan, 0.25])
    weights = compute_softmax_weights(losses, np.full(4, 0.25), 1.0, 0.05, norms)
    assert weights == pytest.approx([0.1682, 0.579735, 0.1682, 0.083865], abs=1e-6)


@pytest.mark.parametrize("rule", [Softmax(), Progress(smoothing=0)])
def test_a_prior_of_zero_stays_zero_and_the_rest_have_a_floor(rule):
    weights = rule(make_evidence([learning_curve, lambda t: 40, lambda t: 9], prior=[0.5, 0.5, 0]))
    assert (
        weights[2] == 0
        and weights.sum() == pytest.approx(1)
        and weights[:2].min() == pytest.approx(0.05, abs=1e-3)
    )


def test_progress_lowers_only_noisy_trivial_and_relearned_buckets():
    def relearning_curve(t):
        return np.interp(t, [0, 300, 500, 1000], [4, 4, 4.5, 4])

    curves = [
        learning_curve,
        lambda t: 0.8 * learning_curve(t),
        lambda t: 4.5,
        lambda t: 0.02 + 30 / t,
        relearning_curve,
    ]
    weights = Progress(smoothing=0)(make_evidence(curves, prior=[0.1, 0.2, 0.3, 0.2, 0.2]))
    assert weights[2:] == pytest.approx(0.02, abs=0.005) and weights[1] / weights[0] == pytest.approx(
        2, rel=0.05
    )


def test_progress_does_not_reward_memorising():
    curves = [learning_curve, lambda t: 9 - np.log(t)]
    assert Progress(smoothing=0)(make_evidence(curves, passes=[0.3, 12]))[1] < 0.1


def test_progress_keeps_weights_if_no_loss_falls():
    evidence = make_evidence([lambda t: 2, lambda t: 3 + t / 1e4], prior=[0.3, 0.7])
    assert Progress()(evidence).tolist() == [0.3, 0.7]


def test_stages_open_one_bucket_at_a_time():
    active_counts = [
        np.count_nonzero(Stages(100, 50)(make_evidence([learning_curve] * 3, step=n)))
        for n in (99, 100, 149, 150, 900)
    ]
    assert active_counts == [1, 2, 2, 3, 3]


def test_quantile_buckets_follow_the_definition():
    values = np.random.default_rng(0).integers(20, size=101)
    buckets = create_quantile_buckets("x", [values[:40], None, values[40:]], 4).group_bucket_indices
    assert [*buckets[0], *buckets[2]] == [min(3, int(4 * np.mean(values <= v))) for v in values]


class OutcomeRecorder(Callback):
    def __init__(self):
        self.steps, self.outcomes = {}, {}

    def on_train_batch_end(self, trainer, task, *_):
        self.steps[trainer.global_step], self.outcomes[trainer.global_step] = (
            trainer.datamodule.step,
            task.outcome,
        )


class AlternatingRule(Rule):
    """A user's rule, with state."""

    def __init__(self):
        self.calls = 0

    def __call__(self, evidence):
        self.calls += 1
        return [9, 1] if self.calls % 2 else [1, 3]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.fixture
def sources(tmp_path):
    records = [
        [record | {"hardness": i % 10} for i, record in enumerate(make_text_records(400, seed))]
        for seed in (1, 2)
    ]
    return [write_jsonl(tmp_path / f"{name}.jsonl", part) for name, part in zip("ab", records, strict=True)]


def train_with_curriculum(directory, sources, curriculum, steps, *callbacks, ckpt_path=None, **settings):
    data, recorder = (
        MixtureDataModule(sources, **{"batch_tokens": 1000, "validation": 0} | settings),
        OutcomeRecorder(),
    )
    history = fit_with_history(
        directory, CausalLM(create_small_config()), [*callbacks, curriculum, recorder], steps, ckpt_path, data
    )
    return recorder, read_jsonl(directory / "curriculum_history.jsonl"), history


def test_each_step_follows_the_recorded_weights_and_nothing_is_replayed(tmp_path, sources):
    recorder, entries, _ = train_with_curriculum(
        tmp_path, sources, Curriculum(AlternatingRule(), every_n_steps=3), 12, prefetch=5
    )
    assert [entry["step"] for entry in entries] == [0, 3, 6, 9, 12]
    assert [entry["weights"] for entry in entries[1:3]] == [
        pytest.approx([0.9, 0.1]),
        pytest.approx([0.25, 0.75]),
    ]
    for number, step in recorder.steps.items():
        weights = [entry["weights"] for entry in entries if entry["applies_from"] <= number][-1]
        tokens = np.bincount(step.source_indices, step.sequences["length"], 2)
        assert tokens == pytest.approx(np.array(weights) * tokens.sum(), abs=70)
    drawn = [
        pair for step in recorder.steps.values() for pair in zip(step.source_indices, step.rows, strict=True)
    ]
    assert len(set(drawn)) == len(drawn)


def test_statistics_are_the_steps_own_losses_without_skipped_steps(tmp_path, sources):
    recorder, entries, _ = train_with_curriculum(
        tmp_path, sources, Curriculum(every_n_steps=4), 4, FaultInjector({2: np.nan}), SpikeMonitor()
    )
    parts = [
        (
            recorder.steps[n].source_indices,
            recorder.steps[n].sequences["targets"],
            recorder.outcomes[n].sequence_losses,
        )
        for n in (1, 3, 4)
    ]
    source_indices, targets, losses = map(np.concatenate, zip(*parts, strict=True))
    assert entries[1]["losses"] == pytest.approx(
        [np.average(losses[source_indices == s], weights=targets[source_indices == s]) for s in (0, 1)]
    )


@pytest.mark.parametrize(("rule", "buckets"), [(AlternatingRule, "source"), (Softmax, "loss")])
def test_resume_in_mid_interval_is_bit_identical(tmp_path, sources, rule, buckets):
    class SaveCheckpoint(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 4:
                trainer.save_checkpoint(tmp_path / "saved.ckpt")

    def run_training(*callbacks, **resume):
        return train_with_curriculum(
            tmp_path, sources, Curriculum(rule(), buckets, every_n_steps=3), 10, *callbacks, **resume
        )

    _, entries, uninterrupted = run_training(SaveCheckpoint())
    _, resumed_entries, resumed = run_training(ckpt_path=tmp_path / "saved.ckpt")
    assert resumed_entries == entries and list(resumed.states) == list(range(5, 11))
    assert torch.equal(resumed.states[10], uninterrupted.states[10])


def test_an_online_rule_cannot_push_a_source_past_the_cap(tmp_path, sources):
    small = write_jsonl(tmp_path / "small.jsonl", make_text_records(20, 3))
    recorder, *_ = train_with_curriculum(
        tmp_path, [small, sources[0]], Curriculum(lambda evidence: [99, 1], every_n_steps=1), 15
    )
    assert 3.7 < recorder.steps[15].cursor.drawn[0] / 20 < 4.1


def test_stages_change_only_the_order_in_epoch_mode(tmp_path, sources):
    curriculum = Curriculum(Stages(5, 5), "hardness", count=3)
    recorder, entries, _ = train_with_curriculum(tmp_path, sources, curriculum, -1, epochs=1)
    lines = [step.sequences["line"] for step in recorder.steps.values()]
    assert entries[0]["buckets"] == ["hardness_0", "hardness_1", "hardness_2"]
    assert set((np.concatenate(lines[:5]) - 1) % 10) == {0, 1, 2}
    assert sorted(np.concatenate(lines)) == sorted([*range(1, 401)] * 2)


def test_buckets_by_loss_are_quantiles_of_the_starting_model(tmp_path, sources):
    train_with_curriculum(tmp_path, sources[0], Curriculum(Stages(), "perplexity", count=2), 1)
    initial_task, data = CausalLM(create_small_config()), MixtureDataModule(sources[0], validation=0)
    initial_task.configure_model()
    records, (buckets,) = read_jsonl(sources[0]), Buckets.load(tmp_path / "buckets.npz").group_bucket_indices
    rows = [
        torch.tensor([[*records[line - 1]["text"].encode(), 256]])
        for line in data.sources[0].train.sequences["line"]
    ]
    losses = np.array([initial_task.model(ids, labels=ids).loss.item() for ids in rows])
    assert losses[buckets == 0].max() <= losses[buckets == 1].min() + 1e-5 and buckets.sum() == 201


def test_levels_open_in_stages_while_real_data_keeps_its_fraction(tmp_path, sources):
    mixture = {
        "real": {"path": sources[0], "weight": 0.3},
        "sums": {"_target_": arithmetic, "count": 900, "levels": 3},
    }
    recorder, entries, _ = train_with_curriculum(tmp_path, mixture, Curriculum(Stages(2, 2), "level"), 6)
    assert entries[0]["buckets"] == ["level_0", "level_1", "level_2", "real"]
    assert entries[0]["weights"] == pytest.approx([0.7, 0, 0, 0.3])
    for number, step in recorder.steps.items():
        assert len(set(step.stratum_indices[step.source_indices == 1])) == (number + 1) // 2
        assert step.sequences["length"][step.source_indices == 0].sum() == pytest.approx(300, abs=70)


@pytest.mark.parametrize(
    ("curriculum", "cause"),
    [
        (Curriculum(lambda evidence: [1, -1], every_n_steps=1), "none negative"),
        (Curriculum(Stages(schedule=[[500, [1, 2, 3]]])), r"buckets are \['a', 'b'\]"),
        (Curriculum(buckets="level"), "no record has"),
    ],
)
def test_invalid_settings_raise_with_their_cause(tmp_path, sources, curriculum, cause):
    with pytest.raises(UserError, match=cause):
        train_with_curriculum(tmp_path, sources, curriculum, 2)


def test_another_runs_buckets_are_not_used(tmp_path, sources):
    train_with_curriculum(
        tmp_path, write_jsonl(tmp_path / "few.jsonl", make_text_records(20)), Curriculum(buckets="length"), 1
    )
    train_with_curriculum(tmp_path, sources[0], Curriculum(buckets="length"), 1)
    assert len(Buckets.load(tmp_path / "buckets.npz").group_bucket_indices[0]) == 400


def test_a_few_distinct_values_get_a_bucket_each(tmp_path, sources):
    _, entries, _ = train_with_curriculum(tmp_path, sources, Curriculum(buckets="hardness", count=10), 1)
    assert entries[0]["weights"] == pytest.approx([0.1] * 10, abs=0.02)


def test_progress_does_not_raise_a_tiny_configured_weight():
    assert Progress()(make_evidence([learning_curve, learning_curve], prior=[0.001, 0.999]))[
        0
    ] == pytest.approx(0.001)


def test_resume_with_new_prior_keeps_rule_factors_and_logs_weights(tmp_path, sources):
    def make_weighted_sources(*weights):
        return {
            name: {"path": path, "weight": w} for name, path, w in zip("ab", sources, weights, strict=True)
        }

    class SaveCheckpoint(Callback):
        def on_train_end(self, trainer, *_):
            trainer.save_checkpoint(tmp_path / "saved.ckpt")

    train_with_curriculum(
        tmp_path,
        make_weighted_sources(1, 1),
        Curriculum(lambda evidence: [1, 3], every_n_steps=2),
        2,
        SaveCheckpoint(),
    )
    _, entries, _ = train_with_curriculum(
        tmp_path,
        make_weighted_sources(3, 1),
        Curriculum(every_n_steps=9),
        3,
        ckpt_path=tmp_path / "saved.ckpt",
    )
    assert [(entry["step"], entry["weights"]) for entry in entries] == [(0, [0.5, 0.5]), (2, [0.5, 0.5])]
