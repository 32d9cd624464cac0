"""The wheel, built and installed offline, and used outside the checkout."""

import os
import subprocess
import sys
import tomllib
from itertools import chain
from zipfile import ZipFile

import pytest
import yaml
from hatchling.builders.wheel import WheelBuilder

from framework.app.run_directory import RunDirectory
from tests.support import ROOT

# Python runs this at startup, in the ranks too. It removes the editable install from `sys.path`, hides the
# trackers, and records which copy of the package each process imports.
SITECUSTOMIZE = """
import os, sys
sys.path[:] = [path for path in sys.path if os.path.realpath(path) != {root!r}]
sys.modules.update(wandb=None, mlflow=None, tensorboard=None)
import framework
with open("package_paths.txt", "a") as file:
    print(os.environ.get("LOCAL_RANK", "command"), framework.__file__, file=file)
"""
SHORT_RUN_OVERRIDES = [
    *("trainer.max_steps=2", "trainer.accelerator=cpu", "data.batch_tokens=1024"),
    *("model.config.hidden_size=16", "model.config.num_hidden_layers=1"),
]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (path,) = WheelBuilder(str(ROOT)).build(
        directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"]
    )
    return path


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-index", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", directory, wheel], check=True
    )
    (directory / "sitecustomize.py").write_text(SITECUSTOMIZE.format(root=str(ROOT.resolve())))
    return directory


@pytest.fixture
def run_installed(site, tmp_path):
    def run_command(*arguments, status=0):
        command, env = [site / "bin" / "trimtab", *arguments], os.environ | {"PYTHONPATH": str(site)}
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        assert result.returncode == status, result.stderr
        assert set(read_package_paths(tmp_path).values()) == {str(site / "framework" / "__init__.py")}
        return result.stderr if status else result.stdout

    return run_command


def read_package_paths(directory):
    return dict(line.split(" ", 1) for line in (directory / "package_paths.txt").read_text().splitlines())


def test_wheel_contains_package_configs_and_licence(wheel):
    with ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (licence,) = (archive.read(name) for name in names if name.endswith(".dist-info/licenses/LICENSE"))
    assert licence.split()[:4] == [b"Apache", b"License", b"Version", b"2.0,"]
    configs = {f"framework/{path.relative_to(ROOT)}" for path in ROOT.glob("conf/**/*.yaml")}
    code = {
        str(path.relative_to(ROOT))
        for suffix in ("py", "html")
        for path in ROOT.glob(f"framework/**/*.{suffix}")
    }
    assert {name for name in names if ".dist-info/" not in name} == {*configs, *code, "framework/py.typed"}


def test_the_demo_trains_on_two_ranks(run_installed, tmp_path):
    counts = [f"data.sources.{name}.count=40" for name in ("help", "code", "arithmetic")]
    run_installed(
        "train", "+experiment=demo", "trainer=ddp", "trainer.devices=2", *counts, *SHORT_RUN_OVERRIDES
    )
    (run,) = tmp_path.glob("runs/demo-*")
    assert set(read_package_paths(tmp_path)) == {"command", "0", "1"}
    assert RunDirectory(run).read_summary()["steps"] == 2
    assert (run / "export" / "model.safetensors").exists()
    assert "Finished after 2 steps." in (run / "report.html").read_text(encoding="utf-8")


def test_config_dir_adds_an_experiment_that_builds_on_a_shipped_one(run_installed, tmp_path):
    (tmp_path / "notes.py").write_text(
        "def note(index, seed, level):\n    return {'text': f'note {index}'}\n"
    )
    sources = {"notes": {"_target_": "notes.note", "count": 300}}
    experiment = yaml.safe_dump({"defaults": ["pretrain"], "data": {"sources": sources}})
    (tmp_path / "user_conf" / "experiment").mkdir(parents=True)
    (tmp_path / "user_conf" / "experiment" / "notes.yaml").write_text(f"# @package _global_\n{experiment}")
    run_installed("train", "--config-dir", "user_conf", "+experiment=notes", *SHORT_RUN_OVERRIDES)
    (run,) = map(RunDirectory, tmp_path.glob("runs/notes-*"))
    assert list(run.read_summary()["source_val_loss"]) == ["notes"]
    assert run.read_settings()["optimizer"]["_target_"].endswith("Muon")


def test_help_shows_the_commands_and_every_config_group(run_installed):
    first_words = {line.split()[0] for line in run_installed("--help").splitlines() if line.strip()}
    assert {"train", "prepare", "inspect", "export", "score", "report"} <= first_words
    lines = run_installed("train", "--help").splitlines()
    for group in (path for path in (ROOT / "conf").iterdir() if path.is_dir() and path.name != "hydra"):
        assert f"{group.name}: {', '.join(sorted(path.stem for path in group.glob('*.yaml')))}" in lines


@pytest.mark.parametrize("tracker", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_tracker_names_its_install_command(run_installed, tracker):
    error = run_installed("train", "+experiment=demo", f"logger={tracker}", status=1)
    assert f"pip install {tracker}" in error and "Traceback" not in error
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"][tracker]
    assert requirement.startswith(f"{tracker}>=")


def test_every_requirement_has_a_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    assert [text for text in requirements if ">=" not in text and not text.startswith("trimtab[")] == []
    assert project["requires-python"] == f">={(ROOT / '.python-version').read_text().strip()}"
