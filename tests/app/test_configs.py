"""Every shipped config composes, and what it describes can be built."""

import sys
from importlib.util import find_spec

import pytest
import torch
from hydra import compose, initialize_config_dir
from transformers import AutoModelForCausalLM

from framework.app import distributed
from framework.app.build import build_callbacks, build_data, build_task, build_trainer, instantiate_settings
from framework.app.entry import CONFIG_DIRECTORY, resolve_settings
from framework.app.settings import check_settings
from framework.data.store.tokenizer import load_tokenizer
from framework.errors import UserError
from tests.support import create_small_config

OPTIONS = sorted((path.parent.name, path.stem) for path in CONFIG_DIRECTORY.glob("*/*.yaml"))
EXPERIMENTS = [name for group, name in OPTIONS if group == "experiment"]


@pytest.fixture(scope="module")
def pretrained_overrides(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    AutoModelForCausalLM.from_config(create_small_config(max_position_embeddings=100)).save_pretrained(
        directory
    )
    load_tokenizer("bytes").save_pretrained(directory)
    return ["model=pretrained", f"model.name_or_path={directory}"]


def compose_config(*overrides, **options):
    with initialize_config_dir(str(CONFIG_DIRECTORY)):
        return compose("config", list(overrides), **options)


def compose_settings(*overrides):
    config = compose_config(*overrides)
    config.data.sources = config.data.sources or "corpus.jsonl"
    settings = resolve_settings(config, "test")
    check_settings(settings)
    return settings


def build_components(settings):
    callbacks = build_callbacks(settings)
    data, config = build_data(settings, callbacks)
    task = build_task(settings, config)
    optimizer = instantiate_settings(
        "optimizer", settings["optimizer"], [{"params": [torch.nn.Parameter(torch.ones(2, 2))]}]
    )
    distributed.resolve_topology(settings["trainer"])
    build_trainer(settings, callbacks)
    return data, task, optimizer


@pytest.mark.parametrize(("group", "name"), OPTIONS)
def test_a_shipped_config_can_be_built(tmp_path, monkeypatch, pretrained_overrides, group, name):
    monkeypatch.chdir(tmp_path)
    overrides = {
        "model=pretrained": pretrained_overrides,
        "curriculum=custom": [
            "curriculum=custom",
            "curriculum.rule._target_=framework.callbacks.rules.Softmax",
        ],
        "task=custom": ["task=custom", "task._target_=docs.examples.ranking_loss.RankingLoss"],
    }.get(f"{group}={name}", [f"{'+' * (group == 'experiment')}{group}={name}"])
    if name in ("wandb", "mlflow", "tensorboard") and not find_spec(name):
        with pytest.raises(UserError, match=f"pip install {name}"):
            compose_settings(*overrides)
    else:
        build_components(compose_settings(*overrides))


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_a_pretrained_model_is_fine_tuned_under_every_experiment(pretrained_overrides, experiment):
    data, _, optimizer = build_components(
        compose_settings(f"+experiment={experiment}", *pretrained_overrides, "logger=none")
    )
    assert type(optimizer).__name__ == "AdamW" and optimizer.defaults["lr"] == 2e-5
    assert data.settings.max_length == 100


@pytest.mark.parametrize("experiment", ["sft", "value"])
def test_fine_tuning_defaults_to_one_epoch(experiment):
    data, *_ = build_components(compose_settings(f"+experiment={experiment}", "logger=none"))
    sampling_config = data.settings.create_sampling_config(
        packed=True, batches_per_step=1, max_steps=data.max_steps, max_epochs=None
    )
    assert sampling_config.epochs == 1


def test_slurm_launcher_requests_one_task_per_device():
    overrides = ["hydra/launcher=slurm", "trainer=fsdp", "trainer.devices=4", "trainer.num_nodes=2"]
    launcher = compose_config(*overrides, return_hydra_config=True).hydra.launcher
    assert launcher._target_.endswith("SlurmLauncher")
    assert (launcher.nodes, launcher.tasks_per_node, launcher.gpus_per_node) == (2, 4, 4)


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    (tmp_path / "user_targets.py").write_text(
        "from framework.errors import UserError\n"
        "def make_scaler(factor): return lambda value: factor * value\n"
        "def collect_arguments(*args, **kwargs): return args, kwargs\n"
        "def raise_error(name): raise {'user': UserError, 'value': ValueError, 'key': KeyError}[name](name)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield "user_targets"
    sys.modules.pop("user_targets", None)


@pytest.mark.filterwarnings("error")
def test_instantiate_settings_builds_nested_user_targets_outside_hydra_main(user_module):
    scaler = {"_target_": f"{user_module}.make_scaler", "factor": 3}
    node = {"_target_": f"{user_module}.collect_arguments", "scalers": [scaler]}
    args, kwargs = instantiate_settings("callbacks.custom", node, "${not_an_interpolation}")
    assert args == ("${not_an_interpolation}",)
    assert kwargs["scalers"][0](2) == 6


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("name", "expected_type", "expected_message"),
    [
        ("user", UserError, "user"),
        ("value", UserError, "The settings under `callbacks.custom` do not work: value"),
        ("key", KeyError, "'key'"),
    ],
)
def test_instantiate_settings_converts_only_errors_in_settings(
    user_module, is_nested, name, expected_type, expected_message
):
    node = {"_target_": f"{user_module}.raise_error", "name": name}
    if is_nested:
        node = {"_target_": f"{user_module}.collect_arguments", "argument": node}
    with pytest.raises(expected_type) as raised:
        instantiate_settings("callbacks.custom", node)
    assert str(raised.value) == expected_message
