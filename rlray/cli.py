"""The `rlray` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import rlray
from rlray.config import load_config
from rlray.errors import RunError, UserError
from rlray.monitor.progress import printable
from rlray.store.run_folder import RunFolder


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 2 when the user's input is wrong, and 1 for anything else."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
    except (UserError, RunError) as error:
        print(printable(f"rlray: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("rlray: Interrupted.", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlray", description="Train language models with GRPO on Ray.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, summary in (
        ("train", _train, "train, or resume the run in the config's output"),
        ("eval", _eval, "evaluate the config's model without training"),
    ):
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a shipped recipe")
        sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in train.lr=1e-5")
        sub.set_defaults(command=command)

    def on_run(name: str, summary: str, **defaults: object) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("run", metavar="RUN", type=Path, help="the run's folder")
        sub.set_defaults(**defaults)
        return sub

    status = on_run("status", "show a run's state, step and actors", command=_status)
    status.add_argument("--json", action="store_true", help="print one JSON object")
    scale = on_run("scale", "set a running run's generator count", command=_scale)
    scale.add_argument("count", metavar="N", type=int)
    export = on_run("export", "write a checkpoint as a Hugging Face model folder", command=_export)
    export.add_argument("target", metavar="DIR", type=Path, help="a new or empty folder")
    export.add_argument("--step", metavar="N", type=int, help="by default the newest checkpoint")
    return parser


def _train(arguments: argparse.Namespace) -> None:
    rlray.train(load_config(arguments.config, arguments.overrides))


def _eval(arguments: argparse.Namespace) -> None:
    print(json.dumps(rlray.evaluate(load_config(arguments.config, arguments.overrides))))


def _run_folder(path: Path) -> RunFolder:
    folder = RunFolder(path)
    if not folder.is_run:
        raise UserError(f"{path} is no rlray run")
    return folder


def _status(arguments: argparse.Namespace) -> None:
    status = _run_folder(arguments.run).status.read()
    if arguments.json:
        print(json.dumps(status))
        return
    lines = [f"{status['state']} at step {status['step']}" + (f" of {status['steps']}" if "steps" in status else "")]
    for actor in status["actors"]:
        version = "" if actor.get("version") is None else f" on version {actor['version']}"
        leaving = ", leaving" if actor["leaving"] else ""
        lines.append(
            f"{actor['name']:<14}{actor['node']:<16}pid {actor['pid']:<9}{actor['activity']}{version}{leaving}"
        )
    print(printable("\n".join([*lines, status.get("error", "")]).rstrip()))


def _scale(arguments: argparse.Namespace) -> None:
    _run_folder(arguments.run).status.request_generators(arguments.count)
    print(f"Asked for {arguments.count} generators.")


def _export(arguments: argparse.Namespace) -> None:
    target: Path = arguments.target.absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already holds something. Choose a new or empty folder.")
    try:
        step = _run_folder(arguments.run).export(arguments.step, target)
    except OSError as error:
        raise UserError(f"Cannot write to {target}: {error.strerror}") from None
    print(printable(f"Wrote step {step} to {target}"))
