import numpy as np
import pytest
import torch
from transformers import AutoModel

from framework import MixtureDataModule, ValueMetrics, ValueModel
from framework.errors import UserError
from framework.model.value_head import OutcomeConfig
from tests.reference import PlainModel, StepRecorder, assert_matches_plain_transformers
from tests.support import create_small_config, create_trainer, make_rollout_records, write_jsonl

CONFIG = create_small_config(initializer_range=0.1)
REWARDS = {
    "booleans": (lambda rng: rng.random() < 0.5, "bce"),
    "soft": (lambda rng: rng.random(), "bce"),
    "constant": (lambda rng: 1, "bce"),
    "classes": (lambda rng: rng.randint(0, 2), "classes"),
    "two scores": (lambda rng: rng.choice([0, 2]), "regression"),
    "ratings": (lambda rng: rng.randint(1, 5), "regression"),
    "scores": (lambda rng: rng.gauss(50, 20), "regression"),
}


def run_one_step(directory, records, task_settings=None, **settings):
    path = write_jsonl(directory / "rollouts.jsonl", records)
    data = MixtureDataModule(path, **{"max_length": 70, "batch_tokens": 900, "validation": 0} | settings)
    task, recorder = ValueModel(CONFIG, **task_settings or {}), StepRecorder()
    create_trainer(directory, max_steps=1, callbacks=[recorder]).fit(task, datamodule=data)
    return task, data, recorder


@pytest.mark.parametrize("kind", REWARDS)
def test_each_kind_of_reward_gets_a_loss_that_fits(tmp_path, kind):
    reward, loss = REWARDS[kind]
    records = make_rollout_records(30, reward=reward)
    task, data, recorder = run_one_step(tmp_path, records)
    assert task.head.outcome.loss == loss
    if loss == "regression":
        rewards = [reward for record in records for reward in record["rewards"]]
        assert (task.head.outcome.mean, task.head.outcome.std) == pytest.approx(
            (np.mean(rewards), np.std(rewards))
        )
    assert_matches_plain_transformers(recorder, data, task, CONFIG)


@pytest.mark.parametrize("average", ["sequences", "tokens"])
@pytest.mark.parametrize(("share_prefix", "micro_batch_tokens"), [(True, 70), (True, 4096), (False, 200)])
def test_sharing_and_splitting_groups_keep_the_gradient(tmp_path, average, share_prefix, micro_batch_tokens):
    settings = {"share_prefix": share_prefix, "micro_batch_tokens": micro_batch_tokens}
    task, data, recorder = run_one_step(tmp_path, make_rollout_records(30), {"average": average}, **settings)
    assert (recorder.token_count < recorder.step.sequences["length"].sum()) == share_prefix
    assert_matches_plain_transformers(recorder, data, task, CONFIG)


@pytest.mark.parametrize(
    "settings", [{}, {"share_prefix": False, "micro_batch_tokens": 70}, {"group_size": 3}, {"group_size": 1}]
)
def test_advantages_are_taken_within_each_prompt_however_it_is_split(tmp_path, settings):
    task, data, recorder = run_one_step(tmp_path, make_rollout_records(30), {"loss": "advantage"}, **settings)
    assert_matches_plain_transformers(recorder, data, task, CONFIG)


def test_a_prompts_difficulty_does_not_reach_the_advantage_loss(tmp_path):
    records = make_rollout_records(30, reward=REWARDS["ratings"][0])
    shifted = [row | {"rewards": [r + 10 * (n % 3) for r in row["rewards"]]} for n, row in enumerate(records)]
    labels = []
    for rows in (records, shifted):
        task, _, recorder = run_one_step(
            tmp_path, rows, {"loss": "advantage"}, batch_tokens=100_000, epochs=1
        )
        labels.append(torch.from_numpy(task.objective.get_labels(recorder.step)).sort().values)
        assert task.head.outcome.std == pytest.approx(
            labels[-1].square().sum().div(len(recorder.step)).sqrt()
        )
    torch.testing.assert_close(*labels)
    assert labels[0].std() > 0.5


def test_advantages_raise_where_all_in_training_would_be_zero(tmp_path):
    constant_rewards = write_jsonl(tmp_path / "alike.jsonl", make_rollout_records(10, reward=lambda rng: 0.1))
    unused = {"path": write_jsonl(tmp_path / "mixed.jsonl", make_rollout_records(10, seed=1)), "weight": 0}
    data = MixtureDataModule({"alike": constant_rewards, "unused": unused}, validation=0)
    with pytest.raises(UserError, match="no prompt in training has two with different rewards"):
        create_trainer(tmp_path, max_steps=1).fit(ValueModel(CONFIG, loss="advantage"), datamodule=data)


def test_under_advantages_errors_are_of_the_advantage_and_picks_of_the_reward(tmp_path):
    records = [{"prompt": f"{n}?", "completions": ["a", "b", "c"], "rewards": [7, 7, 10]} for n in range(20)]
    task = ValueModel(CONFIG, loss="advantage")
    data = MixtureDataModule(write_jsonl(tmp_path / "a.jsonl", records), validation=0.4)
    create_trainer(tmp_path, limit_val_batches=None).validate(task, data)
    (batch,) = MixtureDataModule(tmp_path / "a.jsonl", validation=0.4, batch_size=999).val_dataloader()
    scores = PlainModel(CONFIG, task.state_dict()).compute_scores(batch["input_ids"], batch["attention_mask"])
    errors = scores[..., 0] * task.head.outcome.std - (batch["rewards"][:, None] - 8)
    actual = task.validation["metrics"]
    assert actual["mse"] == pytest.approx(errors[batch["roll_out_mask"].bool()].square().mean().item(), 1e-4)
    assert (actual["random_pick"], actual["oracle"]) == (8, 10) and "auroc" not in actual


@pytest.mark.parametrize(
    ("reward", "settings", "cause"),
    [
        (1.5, {"loss": "bce"}, "1.5"),
        (-1, {"loss": "bce"}, "-1"),
        (0.5, {"loss": "classes"}, "a fraction"),
        (3, {"classes": 3}, "3"),
        (123456, {"loss": "classes"}, "123456"),
    ],
)
def test_a_reward_that_the_loss_cannot_take_is_named(tmp_path, reward, settings, cause):
    records = make_rollout_records(10)
    records[6]["rewards"][0] = reward
    with pytest.raises(UserError, match=rf"rollouts.jsonl:7: the reward is {cause},"):
        run_one_step(tmp_path, records, settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"positive_class": 0}, "task.positive_class is set, but task.loss is bce"),
        ({"classes": 3, "positive_class": 2}, "task.positive_class is 2, but no reward in training is"),
        *(
            ({"windows": windows}, "task.windows is")
            for windows in (5, ["a"], [0, 3], [1, 2.5], [3, 3], [9, 1])
        ),
    ],
)
def test_a_setting_that_cannot_apply_raises(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        run_one_step(tmp_path, make_rollout_records(10), settings)


def make_chat_record(turns):
    messages = [{"role": role, "content": "hi"} for role in ["user", "assistant"] * turns]
    return {"prompt": messages[:-1], "completion": messages[-1:], "reward": 1}


def make_id_records(*roll_outs):
    return [{"roll_in_ids": [n], "roll_outs_ids": [ids], "rewards": [1]} for n, ids in enumerate(roll_outs)]


@pytest.mark.parametrize(
    ("records", "from_export", "expected_reset_ids"),
    [
        pytest.param(make_rollout_records(10), False, [256], id="text"),
        pytest.param(make_rollout_records(10), True, [], id="a value model's export"),
        pytest.param([make_chat_record(1)], False, [256], id="one turn"),
        pytest.param([make_chat_record(1), make_chat_record(2)], False, [], id="it ends each turn"),
        pytest.param(make_id_records([5, 6], [5, 256]), False, [256], id="the first was cut short"),
        pytest.param(make_id_records([5, 6], [5, 7]), False, [], id="unused"),
    ],
)
def test_a_pretrained_end_token_is_reset_unless_it_has_another_use(
    tmp_path, records, from_export, expected_reset_ids
):
    (pretrained := AutoModel.from_config(CONFIG)).save_pretrained(tmp_path / "base")
    if from_export:
        (exported_task := ValueModel(CONFIG)).add_head(OutcomeConfig("bce"))
        exported_task.save_head(tmp_path / "base")
    data = MixtureDataModule(write_jsonl(tmp_path / "a.jsonl", records), max_length=90, validation=0)
    task, recorder = ValueModel(tmp_path / "base"), StepRecorder()
    create_trainer(tmp_path, max_steps=1, callbacks=[recorder]).fit(task, datamodule=data)
    before, after = pretrained.embed_tokens.weight, recorder.weights["model.embed_tokens.weight"]
    assert (before != after).any(1).nonzero().flatten().tolist() == expected_reset_ids
    for token in expected_reset_ids:
        torch.testing.assert_close(after[token], before.mean(0))
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "base").embed_tokens.weight, before)


@pytest.mark.parametrize("roll_out_value", ["last", "mean", "min"])
def test_validation_metrics_equal_those_of_padded_batches(tmp_path, roll_out_value):
    path = write_jsonl(tmp_path / "a.jsonl", make_rollout_records(60))
    task = ValueModel(CONFIG, windows=[1, 3, 9], roll_out_value=roll_out_value)
    data = MixtureDataModule(path, validation=0.4, max_length=70, micro_batch_tokens=100, group_size=2)
    create_trainer(tmp_path, limit_val_batches=None).validate(task, data)
    actual = task.validation["metrics"]

    unsplit_data = MixtureDataModule(path, validation=0.4, batch_size=999)
    (batch,) = unsplit_data.val_dataloader()
    with torch.no_grad():
        inputs, mask = (batch["input_ids"], batch["attention_mask"]), batch["roll_out_mask"].bool()
        values = PlainModel(CONFIG, task.state_dict()).compute_scores(*inputs)[..., 0].sigmoid()
        torch.testing.assert_close(task.values(*inputs)[mask], values[mask])
    labels = batch["rewards"][:, None].expand_as(values)
    for suffix, selected in [
        ("", mask),
        ("/tokens_3_9", mask & (mask.cumsum(1) >= 3) & (mask.cumsum(1) < 9)),
    ]:
        for name, value in ValueMetrics()(values[selected], labels[selected]).items():
            assert actual[name + suffix] == pytest.approx(value.item(), abs=1e-3, nan_ok=True)

    reduce_values = {"last": lambda v: v[-1], "mean": torch.mean, "min": torch.min}[roll_out_value]
    scores = torch.stack([reduce_values(row[keep]) for row, keep in zip(values, mask, strict=True)])
    counts = unsplit_data.sources[0].validation.groups["count"].tolist()
    groups = [
        (s, r.float())
        for s, r in zip(scores.split(counts), batch["rewards"].split(counts), strict=True)
        if len(s) > 1
    ]
    assert actual["best_of_n"] == pytest.approx(np.mean([r[s > s.max() - 1e-6].mean() for s, r in groups]))
    assert actual["random_pick"] == pytest.approx(np.mean([r.mean() for _, r in groups]))
    assert actual["oracle"] == pytest.approx(np.mean([r.max() for _, r in groups]))


def test_real_scores_get_rank_correlation_instead_of_classification(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", make_rollout_records(40, reward=REWARDS["scores"][0]))
    task = ValueModel(CONFIG)
    create_trainer(tmp_path, limit_val_batches=None).validate(task, MixtureDataModule(path, validation=0.4))
    metrics = task.validation["metrics"]
    assert -1 <= metrics["rank_correlation"] <= 1 and 30 < metrics["best_of_n"] < 70
    assert "r2" in metrics and "auroc" not in metrics
