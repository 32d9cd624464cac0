"""Runs the commands in the docs as written, but with small files, a small model and few steps."""

import re
import shlex

import pytest
from huggingface_hub import hf_hub_download

from tests.app.commands import SMALL_OVERRIDES, run_trimtab
from tests.support import ROOT, make_rollout_records, make_text_records, write_jsonl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PRETRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def iterate_commands(page):
    """Yields the `trimtab` arguments of each command in the page's bash blocks."""
    lines = "".join(find_code_blocks(page, "bash")).replace("\\\n", " ").splitlines()
    for arguments in (shlex.split(line, comments=True) for line in lines):
        if arguments[:2] == ["python", "train.py"]:
            yield ["train", *arguments[2:]]
        elif arguments[:1] == ["trimtab"]:
            yield arguments[1:]


def shorten_command(arguments):
    """Returns `arguments` with overrides that make a training command finish quickly."""
    if arguments[0] != "train" or {"--help", "--cfg", "dry_run=true"} & set(arguments):
        return arguments
    if "model=pretrained" in arguments:
        try:
            hf_hub_download(PRETRAINED_MODEL, "config.json")
        except OSError:
            pytest.skip(f"{PRETRAINED_MODEL} cannot be downloaded")
        return [*arguments, "dry_run=true"]
    steps = [
        int(argument.partition("=")[2]) for argument in arguments if argument.startswith("trainer.max_steps=")
    ]
    step_overrides = [] if steps and steps[0] < 10 else ["trainer.max_steps=3"]
    overrides_index = (
        arguments.index("--config-dir") + 2 if "--config-dir" in arguments else 1 + ("-m" in arguments)
    )
    return [*arguments[:overrides_index], *SMALL_OVERRIDES, *arguments[overrides_index:], *step_overrides]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(iterate_commands(page))], ids=lambda page: page.name
)
def test_documented_commands_succeed(tmp_path, monkeypatch, page):
    for seed, name in enumerate(["my/corpus/a", "text/a", "web/a", "code/a", "books"]):
        write_jsonl(tmp_path / f"{name}.jsonl", make_text_records(60, seed))
    turns = [
        [{"role": role, "content": record["text"]} for role in ("user", "assistant")]
        for record in make_text_records(30, high=3)
    ]
    write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages} for messages in turns])
    write_jsonl(tmp_path / "rollouts.jsonl", make_rollout_records(30))
    for experiment in find_code_blocks(page, "yaml") if page.name == "configuration.md" else ():
        (tmp_path / "my_conf/experiment").mkdir(parents=True)
        (tmp_path / "my_conf/experiment/mine.yaml").write_text(experiment)
    if page.name == "objectives.md":
        (tmp_path / "ranking_loss.py").write_text(find_code_blocks(page, "python")[0])

    for arguments in iterate_commands(page):
        expanded = [
            [str(path) for path in tmp_path.glob(argument)] if argument.endswith("/*") else [argument]
            for argument in arguments
        ]
        assert run_trimtab(tmp_path, *shorten_command([argument for part in expanded for argument in part]))
    if page.name == "value-models.md":
        monkeypatch.chdir(tmp_path)
        exec(find_code_blocks(page, "python")[0], namespace := {})
        assert len(namespace["values"]) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
