from copy import deepcopy
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from framework import CausalLM, MixtureDataModule
from framework.errors import UserError
from framework.model import attention, loss
from framework.optim.schedules import Constant
from tests.reference import StepRecorder, assert_matches_plain_transformers
from tests.support import (
    create_small_config,
    create_trainer,
    make_rollout_records,
    make_text_records,
    write_jsonl,
)

WIDE = {"initializer_range": 0.1}  # so that attention and logits are far from uniform
MODELS = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 7, "num_experts": 3, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},  # a window in the mask alone
    "olmo": {"sliding_window": 7},  # an entry that the architecture ignores
    "phi": {},  # a head with a bias
}


@pytest.fixture
def sources(tmp_path):
    return [
        write_jsonl(tmp_path / "text.jsonl", make_text_records(30, high=30)),
        write_jsonl(tmp_path / "rollouts.jsonl", make_rollout_records(30)),
    ]


def run_one_step(directory, sources, config, task_settings=None, trainer=None, **settings):
    data = MixtureDataModule(sources, **{"max_length": 64, "batch_tokens": 900, "validation": 0} | settings)
    task, recorder = CausalLM(config, **task_settings or {}), StepRecorder()
    create_trainer(directory, **{"max_steps": 1, "callbacks": [recorder]} | (trainer or {})).fit(
        task, datamodule=data
    )
    return task, data, recorder


@pytest.mark.parametrize("micro_batch_tokens", [64, 150, 4096])
@pytest.mark.parametrize("kind", MODELS)
def test_loss_and_gradients_equal_plain_transformers(tmp_path, sources, kind, micro_batch_tokens):
    config = create_small_config(kind, **MODELS[kind], **WIDE)
    task, data, recorder = run_one_step(tmp_path, sources, config, micro_batch_tokens=micro_batch_tokens)
    assert_matches_plain_transformers(recorder, data, task, config)


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (attention, "_MAX_KEYS_FOR_MATMUL", 0),
        (attention, "_QUERY_CHUNK_SIZE", 9),
        (loss, "_CHUNK_LOGITS", {"cpu": 9000}),
    ],
)
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_code_paths_for_large_inputs_equal_plain_transformers(
    tmp_path, sources, monkeypatch, kind, module, name, value
):
    monkeypatch.setattr(module, name, value)
    config = create_small_config(kind, **MODELS[kind], **WIDE)
    task, data, recorder = run_one_step(tmp_path, sources, config)
    assert_matches_plain_transformers(recorder, data, task, config)


@pytest.mark.parametrize("settings", [{"average": "sequences"}, {"activation_checkpointing": True}])
def test_task_settings_keep_the_gradient_right(tmp_path, sources, settings):
    config = create_small_config(tie_word_embeddings=True, **WIDE)
    task, data, recorder = run_one_step(tmp_path, sources, config, settings, micro_batch_tokens=200)
    assert_matches_plain_transformers(recorder, data, task, config)


def test_lora_trains_adapters_alone_with_the_right_gradient(tmp_path, sources):
    config, lora = create_small_config(**WIDE), {"r": 2, "init_lora_weights": False}
    task, data, recorder = run_one_step(
        tmp_path, sources, config, {"lora": lora, "activation_checkpointing": True}
    )
    assert recorder.grads and all("lora_" in name for name in recorder.grads)
    assert_matches_plain_transformers(recorder, data, task, config)


def test_lora_on_tied_embeddings_raises(tmp_path, sources):
    lora = {"target_modules": {"embed_tokens"}}
    with pytest.raises(UserError, match="tied to the head"):
        run_one_step(tmp_path, sources, create_small_config(tie_word_embeddings=True), {"lora": lora})


def test_a_long_window_that_is_not_handled_raises(tmp_path, sources, monkeypatch):
    monkeypatch.setattr(attention, "_get_configured_window", lambda module: None)
    config = create_small_config("qwen2_moe", **MODELS["qwen2_moe"] | {"sliding_window": 512})
    with pytest.raises(UserError, match="outputs differ"):
        run_one_step(tmp_path, sources, config, max_length=1024)


def test_shared_prefix_is_computed_once(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "p" * 30, "completions": ["ab", "cde", "f"]}])
    token_counts = {}
    for share_prefix in (True, False):
        task, data, recorder = run_one_step(
            tmp_path, path, create_small_config(**WIDE), share_prefix=share_prefix, epochs=1
        )
        assert_matches_plain_transformers(recorder, data, task, create_small_config(**WIDE))
        token_counts[share_prefix] = recorder.token_count
    assert token_counts == {True: 30 + 9, False: 90 + 9}


def test_clipping_scales_the_whole_step_to_the_norm(tmp_path, sources):
    settings = {"optimizer": partial(torch.optim.SGD, lr=1.0), "scheduler": Constant(0)}
    trainer = {"gradient_clip_val": 0.01}
    task, _, recorder = run_one_step(
        tmp_path, sources, create_small_config(), settings, trainer, micro_batch_tokens=64
    )
    moved = [recorder.weights[name] - parameter for name, parameter in task.named_parameters()]
    assert recorder.outcome.grad_norm > 0.1
    assert torch.nn.utils.get_total_norm(moved).item() == pytest.approx(0.01, rel=1e-3)


def test_validation_loss_is_per_source_and_their_plain_mean(tmp_path, sources):
    model = AutoModelForCausalLM.from_config(create_small_config(**WIDE))
    task = CausalLM(deepcopy(model))  # a task patches its model
    create_trainer(tmp_path, limit_val_batches=None).validate(
        task, MixtureDataModule(sources, validation=0.3)
    )
    expected = {}
    for name, batch in zip(
        ["text", "rollouts"],
        MixtureDataModule(sources, validation=0.3, batch_size=999).val_dataloader(),
        strict=True,
    ):
        expected[name] = model(
            batch["input_ids"], batch["attention_mask"], labels=batch["labels"]
        ).loss.item()
    assert task.validation["source_val_loss"] == pytest.approx(expected, rel=1e-5)
    assert task.validation["val_loss"] == pytest.approx(sum(expected.values()) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "overrides", "cause"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers of kind conv"),
        ("mamba", {}, "next one's outputs|fails on one|layers of kind"),
        ("gpt_neo", {"attention_types": [[["global"], 2]]}, "fails on one|next one's outputs"),
        ("llama", {"max_position_embeddings": 32}, "context is 32"),
        ("llama", {"vocab_size": 100}, "only 100"),
    ],
)
def test_a_model_that_cannot_be_packed_raises(tmp_path, sources, kind, overrides, cause):
    with pytest.raises(UserError, match=cause):
        run_one_step(
            tmp_path, sources, AutoModelForCausalLM.from_config(create_small_config(kind, **overrides))
        )


def test_an_unknown_logit_scaling_raises(tmp_path, sources):
    model = AutoModelForCausalLM.from_config(create_small_config())
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.1)
    with pytest.raises(UserError, match="transforms its logits"):
        run_one_step(tmp_path, sources, model)


def test_varying_lengths_stop_recompiling(tmp_path, sources, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    counts = []

    class GraphCounter(StepRecorder):
        def on_train_batch_end(self, *_):
            counts.append(len(graphs))

    recorder, config = GraphCounter(), create_small_config(**WIDE)
    trainer = {"max_steps": 6, "callbacks": [recorder]}
    task, data, _ = run_one_step(
        tmp_path, sources, config, {"compile": True}, trainer, micro_batch_tokens=300
    )
    assert 0 < counts[1] == counts[-1]
    assert_matches_plain_transformers(recorder, data, task, config)
