"""The `rlray` command."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import rlray
from rlray.cluster.job_context import in_package, lasting_folder, take_secrets
from rlray.commands.export import export
from rlray.config import load_config, run_location
from rlray.errors import RunError, UserError
from rlray.extras import broken_install
from rlray.monitor.diagnosis import Diagnosis
from rlray.store.run_folder import RunFolder
from rlray.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 2 when the user's input is wrong, and 1 for anything else."""
    parser = make_parser()
    # Overrides may stand before and after the options, which argparse takes for two lists.
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        take_secrets()
        if "overrides" in arguments:
            arguments.config = load_config(arguments.config, [*arguments.overrides, *rest])
        return arguments.command(arguments) or 0
    except (UserError, RunError) as error:
        print(printable(f"rlray: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except ImportError as error:
        print(printable(f"rlray: {broken_install(error)}"), file=sys.stderr)
        return 2
    except BrokenPipeError:  # As after `| head`. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        print("rlray: Interrupted.", file=sys.stderr)
        return 1


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlray", description="Train language models with GRPO on Ray.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"rlray {rlray.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str, command: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(command=command)
        return sub

    def on_config(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        sub.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a shipped recipe")
        sub.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in train.lr=1e-5")
        return sub

    def as_job(sub: argparse.ArgumentParser, required: bool) -> argparse.ArgumentParser:
        sub.add_argument("--address", metavar="URL", required=required, help="the dashboard of the cluster to run on")
        sub.add_argument("--runtime-env", metavar="FILE", help="a Ray runtime_env, as a YAML file or as JSON")
        many: dict[str, Any] = {"action": "append", "default": []}
        sub.add_argument("--secret", metavar="NAME", help="an environment variable to hand over unrecorded", **many)
        sub.add_argument("--include", metavar="PATH", type=Path, help="a further file or folder to ship", **many)
        return sub

    def on_run(sub: argparse.ArgumentParser, remote: bool) -> argparse.ArgumentParser:
        sub.add_argument("run", metavar="RUN", help="the run's folder or URI")
        if remote:
            sub.add_argument("--address", metavar="URL", help="ask this cluster's head, where only it sees the folder")
        return sub

    on_config(add("train", "train, or resume the run in the config's output", _train))
    on_config(add("eval", "evaluate the config's model without training", _eval))
    check = as_job(on_config(add("check", "check a config without loading weights", _check)), required=False)
    how = check.add_mutually_exclusive_group()
    how.add_argument("--tasks", action="store_true", help="only print the dataset's rows as parsed, as JSON lines")
    how.add_argument("--smoke", action="store_true", help="run two steps at full length, and report what they need")
    score = add("score", "score the `completion` column of a file", _score)
    score.add_argument("--reward", metavar="NAME", required=True, help="gsm8k, ifeval, math or file.py:function")
    score.add_argument("file", metavar="FILE", help="in any form that a dataset may have")
    submit = as_job(on_config(add("submit", "train as a job on a Ray cluster", _submit)), required=True)
    submit.add_argument("--no-wait", action="store_true", help="return once the job is submitted")
    status = on_run(add("status", "show a run's state, actors, bottleneck and warnings", _status), remote=True)
    status.add_argument("--json", action="store_true", help="print one JSON object")
    on_run(add("report", "write a run's curves, timeline and conversations to RUN/report.html", _report), remote=True)
    scale = on_run(add("scale", "set a running run's generator count", _scale), remote=True)
    scale.add_argument("count", metavar="N", type=int)
    export = on_run(add("export", "write a checkpoint as a Hugging Face model folder", _export), remote=False)
    export.add_argument("target", metavar="DIR", type=Path, help="a new or empty folder")
    export.add_argument("--step", metavar="N", type=int, help="by default the newest checkpoint")
    export.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter for PEFT, without merging")
    return parser


def _train(arguments: argparse.Namespace) -> None:
    rlray.train(arguments.config)


def _eval(arguments: argparse.Namespace) -> None:
    print(json.dumps(rlray.evaluate(arguments.config)))


# From here on, what is slow to import is imported on use, so that the other commands answer at once.
def _check(arguments: argparse.Namespace) -> int | None:
    if (arguments.include or arguments.runtime_env) and not arguments.address:
        raise UserError("--include and --runtime-env are for a job, and need --address")
    if arguments.tasks and arguments.address:
        raise UserError("--tasks reads the rows on this machine, so it takes no --address")
    if arguments.address:
        return _as_job(["check", *["--smoke"] * arguments.smoke], arguments, wait=True)
    config = _with_secrets(arguments)
    if arguments.tasks:
        from rlray.commands.check import parsed_rows

        for row in parsed_rows(config):
            print(json.dumps(row))
    elif arguments.smoke:
        from rlray.commands.smoke import smoke

        for line in smoke(config):
            _say(line)
    else:
        from rlray.commands.check import check

        check(config, _say)
    return None


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _score(arguments: argparse.Namespace) -> None:
    from rlray.commands.score import score_file

    for row in score_file(arguments.reward, arguments.file):
        print(json.dumps(row))


def _submit(arguments: argparse.Namespace) -> int:
    return _as_job(["train"], arguments, wait=not arguments.no_wait)


def _as_job(command: list[str], arguments: argparse.Namespace, wait: bool) -> int:
    from rlray.commands.submit import submit

    return submit(command, _with_secrets(arguments), arguments.address, arguments.runtime_env, arguments.include, wait)


def _with_secrets(arguments: argparse.Namespace) -> rlray.Config:
    config: rlray.Config = arguments.config
    if bad := [name for name in arguments.secret if not name.isidentifier()]:
        raise UserError(f"--secret takes the name of an environment variable, not {bad[0].partition('=')[0]}=...")
    names = list(dict.fromkeys([*config.cluster.secrets, *arguments.secret]))
    return config.model_copy(update={"cluster": config.cluster.model_copy(update={"secrets": names})})


def _ask(address: str, *command: str) -> int:
    from rlray.commands.submit import ask

    return ask(command, address)


@contextlib.contextmanager
def _run_folder(run: str) -> Iterator[RunFolder]:
    try:
        where = run_location(run)
    except ValueError as error:
        raise UserError(f"RUN: {error}") from None
    if isinstance(where, Path) and not where.is_absolute() and in_package():
        where = lasting_folder() / where
    try:
        if not (folder := RunFolder(where)).is_run:
            raise UserError(f"{folder} is no rlray run")
        yield folder
    except OSError as error:
        raise UserError(f"Cannot use {error.filename or run}: {error.strerror or error}") from None


def _status(arguments: argparse.Namespace) -> int:
    if arguments.address:
        return _ask(arguments.address, "status", *["--json"] * arguments.json, "--", arguments.run)
    with _run_folder(arguments.run) as folder:
        status, diagnosis = folder.status.read(), Diagnosis.of(folder.metrics(), folder.saved_config())
    if arguments.json:
        print(json.dumps(status | diagnosis.to_dict()))
        return 0
    lines = [f"{status['state']} at step {status['step']}" + (f" of {status['steps']}" if "steps" in status else "")]
    for actor in status["actors"]:
        version = "" if actor.get("version") is None else f" on version {actor['version']}"
        leaving = ", leaving" if actor["leaving"] else ""
        lines.append(
            f"{actor['name']:<14}{actor['node']:<16}pid {actor['pid']:<9}{actor['activity']}{version}{leaving}"
        )
    print(printable("\n".join([*lines, *diagnosis.lines(), status.get("error", "")]).rstrip()))
    return 0


def _report(arguments: argparse.Namespace) -> int:
    if arguments.address:
        return _ask(arguments.address, "report", "--", arguments.run)
    from rlray.monitor.report import write_report

    with _run_folder(arguments.run) as folder:
        _say(f"Wrote {write_report(folder)}")
    return 0


def _scale(arguments: argparse.Namespace) -> int:
    if arguments.address:
        return _ask(arguments.address, "scale", "--", arguments.run, str(arguments.count))
    with _run_folder(arguments.run) as folder:
        folder.status.request_generators(arguments.count)
    print(f"Asked for {arguments.count} generators.")
    return 0


def _export(arguments: argparse.Namespace) -> None:
    target: Path = arguments.target.absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already holds something. Choose a new or empty folder.")
    with _run_folder(arguments.run) as folder:
        step = export(folder, arguments.step, target, arguments.adapter)
    print(printable(f"Wrote step {step} to {target}"))
