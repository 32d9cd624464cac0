"""The output and the errors of `train`, `prepare`, `inspect`, `export` and `score`."""

import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from framework import Scorer, ValueModel
from framework.errors import UserError
from tests.app.commands import (
    SMALL_OVERRIDES,
    TEXT_OVERRIDES,
    load_weights,
    make_probe_override,
    read_steps,
    run_expecting_error,
    run_train,
    run_trimtab,
    write_sources,
)
from tests.reference import PlainModel
from tests.support import ROOT, make_rollout_records, make_text_records, read_jsonl, write_jsonl

RUN_OVERRIDES = [*TEXT_OVERRIDES, "trainer.max_steps=12", "optimizer.lr=1e-2", "run_dir=run"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = write_sources(tmp_path_factory.mktemp("commands"))
    (directory / "output.txt").write_text(
        run_train(directory, *RUN_OVERRIDES, make_probe_override(logits_to="logits.pt"))
    )
    return directory


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_train_prints_plan_then_progress_then_results(directory):
    output = (directory / "output.txt").read_text()
    expected_patterns = [
        r"\AData plan: an endless mix, 12 steps of 512 tokens",
        r"source +records +tokens +held out +share +passes\n +a +\d+ +[\d,]+ +[\d,]+ +50.0% +\d\.\d\d",
        r"step 1/12, loss [\d.]+, [\d,]+ tokens/s, [\d:]+ left",
        r"step 12, validation loss [\d.]+ \(a [\d.]+, b [\d.]+\)",
        "Trained 12 steps",
        "Sample: ",
        "Model: run/export",
    ]
    assert re.search(".*".join(expected_patterns), output, re.DOTALL), output
    assert "warn" not in output.lower() and "\r" not in output
    summary, lines = json.loads((directory / "run/summary.json").read_text()), read_steps(directory / "run")
    assert summary["tokens"] == sum(line["tokens"] for line in lines)
    assert summary["val_loss"] == pytest.approx(sum(summary["source_val_loss"].values()) / 2)
    assert summary["val_loss"] < read_jsonl(directory / "run/validation.jsonl")[0]["val_loss"] - 1


@pytest.mark.parametrize("command", [["prepare"], ["train", "dry_run=true", "trainer=fsdp"]])
def test_prepare_and_dry_run_fill_cache_without_training(tmp_path, command):
    output = run_trimtab(
        write_sources(tmp_path), *command, *TEXT_OVERRIDES, "data.cache_dir=cache", "hydra.job.chdir=true"
    )
    assert output.startswith("Data plan: 1 whole pass")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "b.jsonl", "cache"]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ([], "data.sources"),
        (["data.sources=absent.jsonl"], "absent.jsonl"),
        (["data.sources=bad.jsonl"], "bad.jsonl:2"),
        (["data.sources=a.jsonl", "data.columns.text=body"], "body"),
        (["data.sorces=a.jsonl"], "sorces"),
        (["data.sources=[a.jsonl"], "data.sources=[a.jsonl"),
        (["+experiment=absent"], "absent"),
        (["data.sources=a.jsonl", "model=pretrained"], "model.name_or_path"),
        ([*TEXT_OVERRIDES, "data.micro_batch_tokens=8"], "data.micro_batch_tokens"),
        ([*TEXT_OVERRIDES, "+trainer.gradient_clip=1"], "trainer.gradient_clip"),
        ([*TEXT_OVERRIDES, "trainer.accumulate_grad_batches=2"], "data.batch_tokens"),
        ([*TEXT_OVERRIDES, "trainer.num_nodes=2"], "torchrun"),
        ([*TEXT_OVERRIDES, "trainer.val_check_interval=0"], "trainer.val_check_interval"),
        ([*TEXT_OVERRIDES, "+trainer.max_time=soon"], "trainer.max_time"),
        ([*TEXT_OVERRIDES, "+model.config.hiden_size=8"], "hiden_size"),
        ([*TEXT_OVERRIDES, "+optimizer.momentun=0.9"], "momentun"),
        ([*TEXT_OVERRIDES, "+callbacks.custom._target_=absent.Callback"], "callbacks.custom"),
        ([*TEXT_OVERRIDES, "task._target_=absent.Task"], "task._target_"),
        ([*TEXT_OVERRIDES, "+experiment=value"], "reward"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_prints_short_error_before_training(tmp_path, arguments, expected_text):
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    assert expected_text in run_expecting_error(write_sources(tmp_path), "train", *arguments)
    assert not list(tmp_path.rglob("steps.jsonl"))


@pytest.mark.parametrize("prefix", ["", "+"])
@pytest.mark.parametrize(
    ("override", "unknown_key", "expected_key"),
    [
        ("data.max_lenght=64", "data.max_lenght", "data.max_length"),
        ("model.tokeniser=bytes", "model.tokeniser", "model.tokenizer"),
        ("stability.gaurd.patience=2", "stability.gaurd", "stability.guard"),
        ("sead=1", "sead", "seed"),
        ("optimiser=muon", "optimiser", "optimizer"),
        ("experimnt=sft", "experimnt", "+experiment"),
        ("hydra/launchr=joblib", "hydra/launchr", "hydra/launcher"),
        ("lr=1e-3", "lr", "optimizer.lr"),
        ("data.max_steps=2", "data.max_steps", "trainer.max_steps"),
        ("model.hidden_size=8", "model.hidden_size", "model.config.hidden_size"),
    ],
)
def test_unknown_setting_suggests_nearest_valid_key(tmp_path, prefix, override, unknown_key, expected_key):
    error = run_expecting_error(tmp_path, "train", prefix + override)
    assert error.splitlines()[0] == f"Error: {unknown_key} is not a setting. Did you mean {expected_key}?"


@pytest.mark.parametrize(
    ("arguments", "expected_texts"),
    [
        (["+experiment=sfr"], ["Did you mean +experiment=sft?", "pretrain, sft, value"]),
        (["trainer=dpp"], ["Did you mean trainer=ddp?"]),
        (["-m", "data.max_lenght=32,64"], ["Did you mean data.max_length?"]),
        (["trainer.max_step=2"], ["Did you mean trainer.max_steps?", "+trainer.max_step=2"]),
        (["model.config.hiden_size=8"], ["Did you mean model.config.hidden_size?"]),
        (["data.sources=a.jsonl", "+data.columns.txt=body"], ["Did you mean", "text?"]),
        (["data.sources=a.jsonl", "data.mix_by=token"], ["Did you mean tokens?"]),
        (["model.xyz=1"], ["model.xyz is not a setting", "name_or_path, tokenizer"]),
    ],
)
def test_unknown_name_error_offers_valid_names(tmp_path, arguments, expected_texts):
    error = run_expecting_error(tmp_path, "train", *arguments)
    assert all(text in error for text in expected_texts), error


@pytest.mark.parametrize("override", ["trainer.deterministic=true", "stability.guard.patience=2"])
def test_valid_key_missing_from_config_is_shown_with_plus_prefix(tmp_path, override):
    error = run_expecting_error(tmp_path, "train", override)
    assert f"+{override}" in error and "not a setting" not in error


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["inspect", "absent", "--step", "1"], "not a run directory"),
        (["inspect", "run", "--step", "13"], "steps 1 to 12"),
        (["inspect", "run", "--step", "last"], "a range such as"),
        (["export", "run", "run"], "already exists"),
        (["export", "run", "out", "--adapters"], "model.lora"),
        (["score", "run", "a.jsonl"], "experiment=value"),
    ],
)
def test_invalid_arguments_of_run_commands_print_short_error(directory, arguments, expected_text):
    assert expected_text in run_expecting_error(directory, *arguments)


def test_help_settings_errors_and_inspect_import_neither_torch_nor_lightning(directory):
    script = """
import sys
from framework.app.cli import main
for arguments, expected_status in [
    (["--help"], 0),
    (["train", "--help"], 0),
    (["train", "data.sources=a.jsonl", "data.temperature=7"], "Error: data.temperature"),
    (["train", "data.sorces=a.jsonl"], "Error: "),
    (["inspect", "run", "--step", "3", "--text"], 0),
]:
    try:
        actual_status = main(arguments)
    except SystemExit as stop:
        actual_status = stop.code
    assert str(actual_status or 0).startswith(str(expected_status)), (arguments, actual_status)
    assert not {"torch", "lightning"} & sys.modules.keys(), arguments
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_exports_load_with_auto_classes_and_give_the_trained_logits(directory):
    run_trimtab(directory, "export", "run", "again")
    ids, trained_logits = torch.load(directory / "run/logits.pt")
    for export in (directory / "run/export", directory / "again"):
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(export)(ids).logits
        torch.testing.assert_close(logits, trained_logits, atol=1e-5, rtol=1e-5)
        tokenizer = AutoTokenizer.from_pretrained(export)
        assert tokenizer.decode(tokenizer.encode("naïve 風", add_special_tokens=False)) == "naïve 風"


@pytest.mark.parametrize("lora", ["null", "4"])
def test_an_export_can_be_fine_tuned_and_exported_again(directory, lora):
    pretrained = ["model=pretrained", "model.name_or_path=run/export", f"model.lora={lora}"]
    settings = [
        "data.sources=a.jsonl",
        "data.batch_tokens=512",
        "trainer.precision=32-true",
        "optimizer.lr=1e-2",
    ]
    run_train(
        directory, *pretrained, *settings, f"run_dir=tuned-{lora}", make_probe_override(logits_to="logits.pt")
    )
    ids, trained_logits = torch.load(directory / f"tuned-{lora}/logits.pt")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(directory / f"tuned-{lora}/export")(ids).logits
    torch.testing.assert_close(logits, trained_logits, atol=1e-5, rtol=1e-5)
    assert not torch.allclose(trained_logits, torch.load(directory / "run/logits.pt")[1], atol=1e-3)


@pytest.mark.parametrize("buckets", ["source", "length"])
def test_inspect_lists_trained_records_under_curriculum(tmp_path, buckets):
    settings = [
        *TEXT_OVERRIDES,
        "trainer.max_steps=9",
        "run_dir=run",
        "data.cache_dir=cache",
        "data.max_length=128",
    ]
    settings += ["curriculum=softmax", f"curriculum.buckets={buckets}", "curriculum.every_n_steps=2"]
    settings += ["curriculum.rule.temperature=0.02", make_probe_override(batches_to="seen.jsonl")]
    run_train(write_sources(tmp_path), *settings)
    assert len({str(line["weights"]) for line in read_jsonl(tmp_path / "run/curriculum_history.jsonl")}) > 2

    output = run_trimtab(tmp_path, "inspect", "run", "--step", "1-9", "--text")
    rows, inspected = parse_json_lines(output), Counter()
    for row in rows:
        text = read_jsonl(tmp_path / row["file"])[row["line"] - 1]["text"]
        assert text in row["text"] and row["file"].endswith(f"{row['source']}.jsonl")
        inspected[row["step"], text] += 1
    assert inspected == Counter(map(tuple, read_jsonl(tmp_path / "run/seen.jsonl")))

    shutil.rmtree(tmp_path / "cache")
    uncached_output = run_trimtab(tmp_path / "run", "inspect", ".", "--step", "6", "--text")
    assert parse_json_lines(uncached_output) == [row for row in rows if row["step"] == 6]


def test_value_model_adapters_on_base_model_equal_merged_model(directory, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", make_rollout_records(40))
    model = [
        "model=pretrained",
        f"model.name_or_path={directory}/run/export",
        "model.lora=4",
        "optimizer.lr=1e-2",
    ]
    run_train(tmp_path, "+experiment=value", *model, "data.sources=train.jsonl", "run_dir=run")
    run_trimtab(tmp_path, "export", "run", "adapters", "--adapters")
    merged, ids = ValueModel.from_export(tmp_path / "run/export"), torch.tensor([[72, 105, 256]])
    adapted = PeftModel.from_pretrained(
        AutoModel.from_pretrained(directory / "run/export"), tmp_path / "adapters"
    )
    tolerances = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(
        adapted(ids).last_hidden_state, merged.model(ids).last_hidden_state, **tolerances
    )
    with pytest.raises(UserError, match="holds adapters alone"):
        ValueModel.from_export(tmp_path / "adapters")


@pytest.mark.parametrize("loss", ["auto", "advantage"])
def test_score_gives_the_exported_models_values(tmp_path, loss):
    write_jsonl(tmp_path / "train.jsonl", make_rollout_records(40))
    run_train(
        tmp_path,
        "+experiment=value",
        *SMALL_OVERRIDES,
        "data.sources=train.jsonl",
        f"task.loss={loss}",
        "run_dir=run",
    )
    records = [
        {key: record[key] for key in ("prompt", "completions")} for record in make_rollout_records(6, seed=1)
    ]
    write_jsonl(tmp_path / "new.jsonl", records)
    rows = parse_json_lines(run_trimtab(tmp_path, "score", "run", "new.jsonl"))

    model = PlainModel(AutoConfig.from_pretrained(tmp_path / "run/export"), load_weights(tmp_path / "run"))
    outcome = json.loads((tmp_path / "run/export/value_head.json").read_text())["outcome"]
    scorer, fast_scorer = Scorer(tmp_path / "run/export", fp32=True), Scorer(tmp_path / "run/export")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/export")
    for row, record in zip(rows, records, strict=True):
        ids = [
            [*tokenizer.encode(record["prompt"] + text), tokenizer.eos_token_id]
            for text in record["completions"]
        ]
        with torch.no_grad():
            scores = torch.cat([model.compute_scores(torch.tensor([sequence]))[0, -1] for sequence in ids])
        values = (scores * outcome["std"] if loss == "advantage" else scores.sigmoid()).tolist()
        assert row["values"] == pytest.approx(values, abs=1e-5)
        assert row["values"][row["best"]] == max(row["values"])
        assert scorer(**record) == pytest.approx(values, abs=1e-5)
        assert fast_scorer(**record) == pytest.approx(values, rel=0.01, abs=0.01)

    write_jsonl(tmp_path / "long.jsonl", [{"q": "a", "tries": ["b" * 5000]}])
    columns = "data.columns={prompt:q,completion:tries}"
    assert "long.jsonl:1: the sequence has 5002" in run_expecting_error(
        tmp_path, "score", "run", "long.jsonl", columns
    )
    (row,) = parse_json_lines(
        run_trimtab(tmp_path, "score", "run", "long.jsonl", columns, "data.max_length=5002")
    )
    assert row["values"] == pytest.approx(scorer("a", ["b" * 5000]), abs=1e-5)
    assert "not a data setting" in run_expecting_error(
        tmp_path, "score", "run", "long.jsonl", "task.loss=bce"
    )


@pytest.mark.parametrize("path", ["données/a.jsonl", "données/[a-c].jsonl", "~/données"])
def test_path_outside_hydra_grammar_needs_no_quotes(tmp_path, path):
    write_jsonl(tmp_path / "données/a.jsonl", make_text_records(7))
    output = run_trimtab(
        tmp_path, "prepare", f"data.sources={path}", "data.validation=0", env={"HOME": str(tmp_path)}
    )
    assert output.splitlines()[2].split()[1] == "7"


@pytest.mark.parametrize("overrides", [[], ["trainer=ddp"], ["trainer=fsdp"]], ids=["single", "ddp", "fsdp"])
def test_demo_writes_nothing_to_stderr(tmp_path, overrides):
    """Uses a new interpreter, because some libraries print only at import or at interpreter exit."""
    counts = [f"data.sources.{name}.count=40" for name in ("help", "code", "arithmetic")]
    short_run = [*SMALL_OVERRIDES, *counts, "trainer.max_steps=2", "trainer.accelerator=cpu"]
    command = [sys.executable, ROOT / "train.py", "+experiment=demo", *short_run, *overrides]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Trained 2 steps" in result.stdout and "warn" not in result.stdout.lower()
