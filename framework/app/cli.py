"""The `trimtab` command. Subcommands are imported on demand, so those without torch start quickly."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from framework.app import process
from framework.errors import UserError

_EXAMPLES = """examples:
  trimtab train +experiment=demo
  trimtab train +experiment=pretrain data.sources=my/corpus
  trimtab inspect runs/NAME --step 120 --text

`trimtab train --help` lists the config groups: experiment, model, task, optimizer, scheduler,
trainer, curriculum, stability and logger."""


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trimtab",
        description="Train language models and value models on a mix of your own files.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("train", help="train, resume or sweep; takes Hydra overrides")
    commands.add_parser("prepare", help="fill the token cache without training; takes the same overrides")

    def add_run_command(
        name: str, summary: str, run_help: str = "a run directory"
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("run", type=Path, nargs="+" if name == "report" else None, help=run_help)
        return command

    inspect = add_run_command("inspect", "list the sequences of past steps, as JSON Lines")
    inspect.add_argument("--step", required=True, help="a step, or a range such as 1-500")
    inspect.add_argument("--text", action="store_true", help="include the decoded text")
    export = add_run_command("export", "write a Hugging Face model directory from the newest checkpoint")
    export.add_argument("out", type=Path, help="a new or empty directory")
    export.add_argument("--adapters", action="store_true", help="write only the LoRA adapters, unmerged")
    score = add_run_command(
        "score", "rank roll-outs with a value model, as JSON Lines", "a run directory or an export directory"
    )
    score.add_argument("rollouts", help="a file of prompts and roll-outs; rewards are not needed")
    score.add_argument(
        "overrides", nargs="*", help="data settings for reading the file, such as data.group_by=id"
    )
    report = add_run_command("report", "write report.html for a run, or compare several")
    report.add_argument("--out", type=Path, help="the output file")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a subcommand, and prints a `UserError` without a traceback. `arguments` defaults to `sys.argv`."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # As under `python train.py`, a `_target_` may name a module in the working directory.
    sys.path.append(str(Path.cwd()))
    try:
        if arguments[:1] in (["train"], ["prepare"]):
            from framework.app.entry import run_hydra

            run_hydra(arguments[0], arguments[1:])
        else:
            options = vars(_create_parser().parse_args(arguments))
            command = options.pop("command")
            getattr(import_module(f"framework.app.{command}"), command)(**options)
            sys.stdout.flush()
    except UserError as error:
        process.exit_with_error(error)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # the reader of stdout has exited, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
