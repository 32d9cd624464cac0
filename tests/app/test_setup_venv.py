"""scripts/setup_venv.sh, with a stub for uv so that nothing is downloaded."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT

REQUIRED_VERSION = (ROOT / ".python-version").read_text().strip()
# The file `interpreter` represents an installed Python, and `downloadable` for one on the download server.
UV_STUB = """#!/bin/sh
echo "$*" >> uv.log
case "$1 $2" in
    "python find") test -e interpreter && echo "$PWD/interpreter" ;;
    "python install") cp downloadable interpreter ;;
    venv*) mkdir .venv .venv/bin && cp interpreter .venv/bin/python ;;
    "pip install") test ! -e install_fails ;;
esac
"""


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def write_interpreter(path, version=REQUIRED_VERSION):
    write_executable(path, f"#!/bin/sh\necho {version}\n")


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/setup_venv.sh", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path / name)
    write_executable(tmp_path / "bin/uv", UV_STUB)
    return tmp_path


def run_setup(checkout, *arguments):
    env = os.environ | {"PATH": f"{checkout / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    command = ["sh", checkout / "scripts/setup_venv.sh", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)


def count_uv_calls(checkout, subcommand):
    return sum(line.startswith(subcommand) for line in (checkout / "uv.log").read_text().splitlines())


@pytest.mark.parametrize(("location", "expected_downloads"), [("interpreter", 0), ("downloadable", 1)])
def test_venv_of_another_python_version_is_replaced(checkout, location, expected_downloads):
    write_interpreter(checkout / location)
    write_interpreter(checkout / ".venv/bin/python", "3.11")
    assert run_setup(checkout).returncode == 0
    assert subprocess.check_output([checkout / ".venv/bin/python"], text=True).strip() == REQUIRED_VERSION
    assert count_uv_calls(checkout, "python install") == expected_downloads


def test_failed_download_prints_instructions_and_keeps_existing_venv(checkout):
    write_interpreter(checkout / ".venv/bin/python", "3.11")
    result = run_setup(checkout)
    assert result.returncode == 1 and f"pyenv install {REQUIRED_VERSION}" in result.stderr
    assert (checkout / ".venv/bin/python").exists()


def test_installation_repeats_only_after_a_failure_or_a_change_of_requirements(checkout):
    write_interpreter(checkout / "interpreter")
    (checkout / "install_fails").touch()
    assert run_setup(checkout).returncode == 1
    (checkout / "install_fails").unlink()
    install_counts = []
    for arguments in ([], [], ["dev"], ["dev"], []):
        assert run_setup(checkout, *arguments).returncode == 0
        install_counts.append(count_uv_calls(checkout, "pip install"))
    assert install_counts == [2, 2, 3, 3, 3]
    (checkout / "constraints.txt").write_text("numpy==2.6.0\n")
    assert run_setup(checkout).returncode == 0
    assert (count_uv_calls(checkout, "pip install"), count_uv_calls(checkout, "venv")) == (4, 1)
