import pytest
import torch
from transformers import AutoModelForCausalLM

from framework.model.loading import get_blocks, materialize_weights, open_model
from tests.support import create_small_config


def build_model(config, seed):
    model = open_model(config, AutoModelForCausalLM)
    materialize_weights(model, seed, lambda block: None)
    return model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_weights_are_drawn_as_transformers_draws_them(kind):
    config = create_small_config(kind, tie_word_embeddings=True, hidden_size=64)
    actual_model, expected_model = build_model(config, 0), AutoModelForCausalLM.from_config(config)
    assert actual_model.lm_head.weight is actual_model.get_input_embeddings().weight
    for (name, actual), expected in zip(
        actual_model.named_parameters(), expected_model.parameters(), strict=True
    ):
        assert actual.std().item() == pytest.approx(expected.std().item(), rel=0.15), name
        assert actual.mean().item() == pytest.approx(expected.mean().item(), abs=0.005), name
    torch.testing.assert_close(dict(actual_model.named_buffers()), dict(expected_model.named_buffers()))


def test_weights_depend_on_the_seed_alone():
    first = build_model(create_small_config(), 1).state_dict()
    torch.manual_seed(99)
    torch.testing.assert_close(build_model(create_small_config(), 1).state_dict(), first, rtol=0, atol=0)
    assert not torch.equal(build_model(create_small_config(), 2).lm_head.weight, first["lm_head.weight"])


def test_materialize_runs_callback_on_each_block_before_allocating_next_block():
    model, allocated = open_model(create_small_config(num_hidden_layers=3), AutoModelForCausalLM), []
    materialize_weights(
        model, 0, lambda _: allocated.append([not next(b.parameters()).is_meta for b in get_blocks(model)])
    )
    assert allocated == [[True, False, False], [True, True, False], [True, True, True]]


def test_pretrained_bf16_weights_become_fp32_unchanged(tmp_path):
    saved = AutoModelForCausalLM.from_config(create_small_config(), dtype=torch.bfloat16)
    saved.save_pretrained(tmp_path)
    expected = {name: value.float() for name, value in saved.state_dict().items()}
    torch.testing.assert_close(build_model(tmp_path, 0).state_dict(), expected, rtol=0, atol=0)


def test_rotary_frequencies_rounded_by_the_user_are_restored():
    model = AutoModelForCausalLM.from_config(create_small_config())
    expected = model.model.rotary_emb.inv_freq.clone()
    assert torch.equal(build_model(model.bfloat16(), 0).model.rotary_emb.inv_freq, expected)
