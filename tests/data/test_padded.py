import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from framework import MixtureDataModule
from framework.data.padded import split_into_batches
from tests.support import create_small_config, make_rollout_records, make_text_records, write_jsonl


@pytest.mark.parametrize(
    ("group_sizes", "batch_count", "expected"),
    [
        ([1, 1, 1], 2, [[0, 1], [2]]),
        ([3, 1], 2, [[0, 1, 2], [3]]),
        ([4], 2, [[0, 1], [2, 3]]),
        ([1], 3, [[0], [], []]),
    ],
)
def test_split_into_batches_splits_groups_only_if_they_are_too_few(group_sizes, batch_count, expected):
    assert [
        indices.tolist() for indices in split_into_batches(np.array(group_sizes), batch_count)
    ] == expected


TOKEN_ID_RECORDS = [
    {"roll_in_ids": [10, n], "roll_outs_ids": [[1, 256], [3, 4, 256]], "labels": [1, 0]} for n in range(3)
]


@pytest.mark.parametrize(
    "records",
    [make_text_records(6), make_rollout_records(3), TOKEN_ID_RECORDS],
    ids=["text", "roll-outs", "ids"],
)
def test_a_batch_can_be_passed_directly_to_a_model(tmp_path, records):
    data = MixtureDataModule(write_jsonl(tmp_path / "a.jsonl", records), batch_size=4, validation=0)
    model = AutoModelForCausalLM.from_config(create_small_config())
    batch = next(iter(data.train_dataloader()))
    loss_sum = total_target_count = 0
    for ids, mask, labels in zip(
        batch["input_ids"], batch["attention_mask"].bool(), batch["labels"], strict=True
    ):
        assert (labels[~mask] == -100).all()
        assert labels[mask][-1] == data.tokenizer.eos_token_id
        target_count = (labels != -100).sum()
        loss_sum = loss_sum + model(ids[mask][None], labels=labels[mask][None]).loss * target_count
        total_target_count = total_target_count + target_count
    torch.testing.assert_close(model(**batch).loss, loss_sum / total_target_count)

    dummy_loss = model(**data.create_padder("train")(data.step, np.zeros(0, int))).loss
    dummy_loss.backward()
    assert dummy_loss == 0
    assert all(not parameter.grad.any() for parameter in model.parameters())


def test_roll_out_batches(tmp_path):
    records = [record | {"difficulty": index / 2} for index, record in enumerate(make_rollout_records(9))]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    data = MixtureDataModule(
        path, batch_size=6, validation=0, keep_columns="difficulty", pad_to_multiple_of=8
    )
    actual, batch_index_by_prompt = [], {}
    for batch_index, batch in enumerate(data.train_dataloader()):
        assert batch["input_ids"].shape[1] % 8 == 0
        assert batch["rewards"].dtype == batch["difficulty"].dtype == torch.float32
        assert torch.equal(batch["roll_out_mask"].bool(), batch["labels"] != -100)
        for row, ids in enumerate(batch["input_ids"]):
            is_token, roll_out = batch["attention_mask"][row].bool(), batch["roll_out_mask"][row].bool()
            prompt, completion = (
                data.tokenizer.decode(ids[mask & (ids < 256)]) for mask in (is_token & ~roll_out, roll_out)
            )
            actual.append((prompt, completion, batch["rewards"][row].item(), batch["difficulty"][row].item()))
            assert batch_index_by_prompt.setdefault(prompt, batch_index) == batch_index
    assert sorted(actual) == sorted(
        (record["prompt"], completion, reward, record["difficulty"])
        for record in records
        for completion, reward in zip(record["completions"], record["rewards"], strict=True)
    )
