"""A user's own objective: the ranking loss of docs/examples, and variants of it."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from docs.examples.ranking_loss import RankingLoss
from framework import MixtureDataModule, Objective, SpikeGuard, TrainingModule
from framework.callbacks.spike_detection import SpikePolicy
from framework.data.sampling.mixture import iterate_steps_in_order
from framework.errors import UserError
from framework.objectives.base import TokenObjective
from tests.reference import (
    PlainModel,
    StepRecorder,
    assert_matches_plain_ranking,
    assert_step_matches,
    compute_ranking_losses,
)
from tests.support import create_small_config, create_trainer, make_rollout_records, write_jsonl

CONFIG = create_small_config(initializer_range=0.1, tie_word_embeddings=True)


class ValueRankingLoss(RankingLoss):
    head = "value"


def run_one_step(directory, task, precision="32-true", records=None, **settings):
    path = write_jsonl(directory / "rollouts.jsonl", records or make_rollout_records(30))
    data = MixtureDataModule(path, **{"max_length": 70, "batch_tokens": 1200, "validation": 0} | settings)
    recorder = StepRecorder()
    create_trainer(directory, max_steps=1, precision=precision, callbacks=[recorder]).fit(
        task, datamodule=data
    )
    return data, recorder


def flatten_gradients(recorder):
    return torch.cat([gradient.flatten() for gradient in recorder.grads.values()])


@pytest.mark.parametrize("objective_class", [RankingLoss, ValueRankingLoss])
@pytest.mark.parametrize("share_prefix", [True, False])
@pytest.mark.parametrize("micro_batch_tokens", [70, 4096])
def test_gradient_equals_the_plain_formula(tmp_path, objective_class, share_prefix, micro_batch_tokens):
    task = TrainingModule(CONFIG, objective_class())
    data, recorder = run_one_step(
        tmp_path, task, share_prefix=share_prefix, micro_batch_tokens=micro_batch_tokens
    )
    assert (recorder.batch.split_count > 0) == (micro_batch_tokens == 70)
    assert recorder.batch.split_count < len(recorder.batch.micro_batches)
    assert_matches_plain_ranking(recorder, data, task, CONFIG)


@pytest.mark.parametrize(
    ("model_type", "config_overrides", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 2.0}, {}),
        ("phi", {}, {}),  # a head with a bias
        ("granite", {"logits_scaling": 4.0}, {}),
        ("llama", {}, {"lora": {"r": 2, "init_lora_weights": False}, "activation_checkpointing": True}),
    ],
)
def test_gradient_is_right_for_other_heads_and_for_lora(tmp_path, model_type, config_overrides, settings):
    config = create_small_config(model_type, initializer_range=0.1, **config_overrides)
    task = TrainingModule(config, RankingLoss(), **settings)
    data, recorder = run_one_step(tmp_path, task, micro_batch_tokens=70)
    assert_matches_plain_ranking(recorder, data, task, config)


def test_bf16_gradient_of_split_groups_is_close_to_fp32(tmp_path):
    actual, expected = (
        flatten_gradients(
            run_one_step(tmp_path, TrainingModule(CONFIG, RankingLoss()), *arguments, **settings)[1]
        )
        for arguments, settings in [(["bf16-mixed"], {"micro_batch_tokens": 70}), ([], {})]
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_fp16_keeps_the_tiny_weights_of_split_groups(tmp_path):
    class TinyLoss(RankingLoss):
        def compute_loss(self, group):
            return 1e-6 * super().compute_loss(group)

    path, gradients = write_jsonl(tmp_path / "a.jsonl", make_rollout_records(30)), []
    scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**28))
    for plugins, limit in [([scaler], 70), ([], 4096)]:
        data = MixtureDataModule(
            path, max_length=70, batch_tokens=1200, micro_batch_tokens=limit, validation=0
        )
        trainer = create_trainer(
            tmp_path, max_steps=1, plugins=plugins, callbacks=[recorder := StepRecorder()]
        )
        trainer.fit(TrainingModule(CONFIG, TinyLoss()), datamodule=data)
        gradients.append(flatten_gradients(recorder))
    actual, expected = gradients
    assert (actual - expected).norm() < 0.01 * expected.norm()


def test_guard_sees_the_logged_loss(tmp_path, monkeypatch):
    guarded_losses, select_action = [], SpikePolicy.select_action

    def record_loss(policy, strata, grad_norm):
        guarded_losses.append(sum(stratum.loss * stratum.step_fraction for stratum in strata))
        return select_action(policy, strata, grad_norm)

    monkeypatch.setattr(SpikePolicy, "select_action", record_loss)
    paths = [write_jsonl(tmp_path / f"{seed}.jsonl", make_rollout_records(20, seed)) for seed in range(2)]
    trainer = create_trainer(tmp_path, max_steps=1, callbacks=[SpikeGuard(), recorder := StepRecorder()])
    trainer.fit(TrainingModule(CONFIG, RankingLoss()), datamodule=MixtureDataModule(paths, batch_tokens=1200))
    assert guarded_losses == pytest.approx([recorder.outcome.loss], rel=1e-5)


def test_token_objective_equals_the_plain_formula(tmp_path):
    class SquaredLoss(TokenObjective):
        def compute_token_losses(self, outputs, labels):
            return outputs.square() / 10

    data, recorder = run_one_step(tmp_path, TrainingModule(CONFIG, SquaredLoss()), micro_batch_tokens=70)
    model = PlainModel(CONFIG, recorder.weights)
    losses = [log_probs**2 / 10 for log_probs in model.compute_outputs(data.sources, recorder.step)]
    assert_step_matches(
        recorder, model, torch.cat(losses).mean(), torch.stack([loss.mean() for loss in losses])
    )


def test_both_passes_over_a_split_group_use_the_same_dropout_masks(tmp_path):
    records = [{"prompt": "p" * 30, "completions": ["a" * 30, "b" * 30, "c" * 30], "rewards": [0, 1, 2]}]
    task, outputs = TrainingModule(create_small_config(attention_dropout=0.5), ValueRankingLoss()), []
    task.register_forward_hook(lambda module, inputs, output: outputs.append(output.detach().clone()))
    run_one_step(tmp_path, task, records=records, micro_batch_tokens=70, epochs=1)
    assert len(outputs) == 6
    torch.testing.assert_close(outputs[:3], outputs[3:], rtol=0, atol=0)


def test_group_has_each_roll_outs_target_tokens_and_reward_in_record_order(tmp_path):
    groups = []

    class RecordingLoss(Objective):
        def compute_loss(self, group):
            groups.append(group)
            return torch.tensor(3.0)  # independent of the outputs

    records = [{"prompt": "p" * 40, "completions": ["a", "b" * 25, "c" * 9], "rewards": [5, -1, 2]}]
    task = TrainingModule(CONFIG, RecordingLoss())
    _, recorder = run_one_step(tmp_path, task, records=records, micro_batch_tokens=70, epochs=1)
    (group,) = groups
    assert [ids.tolist() for ids in group.token_ids] == [
        [*text.encode(), 256] for text in records[0]["completions"]
    ]
    assert [len(outputs) for outputs in group.outputs] == [2, 26, 10]
    assert group.rewards.tolist() == [5, -1, 2]
    assert (recorder.outcome.loss, recorder.outcome.grad_norm) == pytest.approx((3, 0))


@pytest.mark.parametrize("objective_class", [RankingLoss, ValueRankingLoss])
def test_validation_loss_is_the_mean_over_groups(tmp_path, objective_class):
    path = write_jsonl(tmp_path / "a.jsonl", make_rollout_records(60))
    task = TrainingModule(CONFIG, objective_class())
    data = MixtureDataModule(path, validation=0.4, max_length=70, micro_batch_tokens=70)
    create_trainer(tmp_path, limit_val_batches=None).validate(task, data)
    (step,) = iterate_steps_in_order([data.sources[0].validation], 1 << 30)
    expected = compute_ranking_losses(PlainModel(CONFIG, task.state_dict()), data.sources, step).mean()
    assert task.validation["val_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert ("best_of_n" in task.validation["metrics"]) == (objective_class is ValueRankingLoss)


@pytest.mark.parametrize(("result", "message"), [(torch.ones(2), r"shape \(2,\)"), (1.0, "a float")])
def test_loss_that_is_not_a_scalar_tensor_raises(tmp_path, result, message):
    class InvalidLoss(Objective):
        def compute_loss(self, group):
            return result

    with pytest.raises(UserError, match=f"InvalidLoss.compute_loss returned {message}"):
        run_one_step(tmp_path, TrainingModule(CONFIG, InvalidLoss()))


def test_invalid_arguments_raise():
    with pytest.raises(UserError, match="give an instance"):
        TrainingModule(CONFIG, RankingLoss)
    with pytest.raises(UserError, match="define its method compute_loss"):
        TrainingModule(CONFIG, Objective())
    with pytest.raises(UserError, match="applies only to an objective with a value head"):
        TrainingModule(CONFIG, RankingLoss(), roll_out_value="mean")
