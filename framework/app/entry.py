"""The Hydra entry point of `trimtab train` and `trimtab prepare`.

`run_hydra` composes each job's config. `run_job` resolves it to a plain dictionary, checks it and starts the
job. The functions after them parse overrides and shorten Hydra's error messages.
"""

import os
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from framework.app import launch, process
from framework.app.settings import check_paths, check_settings, compute_run_name, describe_unknown_key
from framework.errors import UserError, format_suggestion
from framework.signals import handle_stop_signals

# conf/ is inside the package in a wheel, and beside it in a checkout.
_WHEEL_CONFIGS = Path(__file__).parents[1] / "conf"
CONFIG_DIRECTORY = _WHEEL_CONFIGS if _WHEEL_CONFIGS.is_dir() else Path(__file__).parents[2] / "conf"

# Forwards stop signals to a Hydra launcher's workers. Closed as soon as a job runs in this process instead.
_signal_forwarding = ExitStack()

OmegaConf.register_resolver("if", lambda test, yes, no: yes if test else no, replace=True)
OmegaConf.register_resolver("basename", lambda path: Path(path).name, replace=True)


def run_hydra(command: str, arguments: list[str]) -> None:
    """Runs `command` ("train" or "prepare") for each job that Hydra composes from `arguments`."""
    arguments = [_quote_unparsable_value(argument) for argument in arguments]
    sys.argv = [f"trimtab {command}", *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises errors instead of printing them
    main_pid = os.getpid()

    @hydra.main(str(CONFIG_DIRECTORY), "config")
    def run_task(config: DictConfig) -> float | None:
        try:
            return run_job(config, command, arguments, main_pid)
        except UserError as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                raise  # Hydra runs the remaining jobs, and then raises this error
            process.exit_with_error(error)

    try:
        with _signal_forwarding:
            _signal_forwarding.enter_context(handle_stop_signals(process.terminate_workers))
            run_task()
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_format_config_error(error)) from error


def run_job(config: DictConfig, command: str, arguments: list[str], main_pid: int) -> float | None:
    """Runs one job, possibly in a launcher's worker, and returns its validation loss for sweepers."""
    hydra_config = HydraConfig.get()
    _signal_forwarding.close()
    if os.getppid() == main_pid:
        process.set_parent_death_signal(main_pid)
    with chdir(hydra_config.runtime.cwd):
        is_sweep = hydra_config.mode == RunMode.MULTIRUN
        swept_keys = _find_swept_keys(arguments, hydra_config) if is_sweep else None
        experiment = hydra_config.runtime.choices.get("experiment") or "train"
        settings = resolve_settings(config, experiment, swept_keys)
        check_settings(settings)
        check_paths(settings)
        if command == "prepare":
            with process.suspend_gc_for_imports():
                from framework.app.preview import prepare
            prepare(settings)
            return None
        return launch.launch_job(settings)


def resolve_settings(
    config: DictConfig, experiment: str, swept_keys: list[str] | None = None
) -> dict[str, Any]:
    """Returns `config` as a plain dictionary, with interpolations resolved and `run_dir` filled in.

    `swept_keys` has the keys that vary in a sweep, and is None outside one.
    """
    run_directory, config.run_dir = config.run_dir, ""

    def resolve_config() -> Any:
        try:
            return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise UserError(_format_config_error(error)) from None

    if run_directory is None or swept_keys is not None:
        swept_values = {key: repr(OmegaConf.select(config, key)) for key in swept_keys or ()}
        run_directory = Path(
            str(run_directory or "runs"),
            compute_run_name(Path(experiment).name, resolve_config(), swept_values),
        )
    config.run_dir = str(Path(str(run_directory)).expanduser())
    return resolve_config()


def _quote_unparsable_value(argument: str) -> str:
    """Returns `argument`, with its value quoted if Hydra's grammar cannot parse it.

    The grammar rejects ordinary paths such as `~/corpus`, `part[0-4].jsonl` and `données/`.
    """
    key, _, value = argument.partition("=")
    if not value or key.startswith("-") or value[0] in "[{" or set(value) & set(",'\"\\"):
        return argument
    try:
        OverridesParser.create().parse_overrides([argument])
    except OverrideParseException:
        return f"{key}='{value}'"
    return argument


def _find_swept_keys(arguments: list[str], hydra_config: Any) -> list[str]:
    """Returns the keys that are swept, on the command line or in `hydra.sweeper.params`."""
    sweeper_params = OmegaConf.select(hydra_config, "sweeper.params") or {}
    texts = [text for text in arguments if "=" in text and text[0] != "-"]
    texts += [f"{key}={value}" for key, value in sweeper_params.items()]
    overrides = OverridesParser.create().parse_overrides(texts)
    return [override.key_or_group for override in overrides if override.is_sweep_override()]


def _format_config_error(error: Exception) -> str:
    """Returns a short message, with a remedy, for an error of Hydra or OmegaConf."""
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no value; set it with {error.full_key}=..."
    if isinstance(error, OverrideParseException):
        cause = str(error).partition("\n")[0]
        return (
            f"Cannot parse the override {error.override}: {cause}\n"
            "Write key=value. A value with spaces or punctuation needs quotes of its own: \"key='a, b'\"."
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        prefix = f"+{group}=" if group == "experiment" else f"{group}="
        suggestion = format_suggestion(option, error.options, prefix)
        return f"{str(error).splitlines()[0]}.{suggestion}\nThe options are: {', '.join(error.options)}."
    key_error = error.__cause__
    if isinstance(key_error, ConfigAttributeError | ConfigKeyError) and key_error.parent_node is not None:
        # An override without `+` names a key that the config lacks. Hydra's last line shows it with the `+`.
        settings: Any = OmegaConf.to_container(key_error.parent_node._get_root())
        return describe_unknown_key(str(key_error.full_key), settings, add_hint=str(error).splitlines()[-1])
    text = str(error).split("Config search path")[0].split("    full_key")[0].strip()
    return f"{text}\n`trimtab train --help` lists the config groups, and `--cfg job` every setting."
