"""The `rlray` command: parses the arguments, and calls the command that they name.

Each command's module is imported on use, so that `--help` and the quick commands wait for neither torch nor Ray.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import rlray
from rlray.cluster.job_context import take_secrets
from rlray.config import Config, load_config
from rlray.errors import RunError, UserError
from rlray.extras import broken_install
from rlray.planning.hardware import GIB, Hardware
from rlray.planning.workload import PROMPT_TOKENS
from rlray.text import printable

Handler = Callable[[argparse.Namespace], int]
"""Runs a command, and returns its exit status."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0 when done, 2 when the user's input is wrong, and 1 for anything else."""
    parser = make_parser()
    # Overrides may stand before and after the options. argparse leaves the later ones in `rest`.
    arguments, rest = parser.parse_known_args(argv)
    takes_config = "overrides" in arguments
    if rest and (not takes_config or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        take_secrets()
        if takes_config:
            arguments.config = load_config(arguments.config, [*arguments.overrides, *rest])
        return arguments.command(arguments)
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

    def add_command(name: str, summary: str, handler: Handler) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=handler)
        return command

    _add_config_arguments(add_command("train", "train, or resume the run in the config's output", _train))
    _add_config_arguments(add_command("eval", "evaluate the config's model without training", _eval))
    _add_check_arguments(add_command("check", "check a config without loading weights", _check))
    _add_plan_arguments(add_command("plan", "size a run for some GPUs, without a GPU or weights", _plan))
    _add_score_arguments(add_command("score", "score the `completion` column of a file", _score))
    _add_submit_arguments(add_command("submit", "train as a job on a Ray cluster", _submit))
    _add_status_arguments(add_command("status", "show a run's state, actors, bottleneck and warnings", _status))
    _add_run_arguments(
        add_command("report", "write a run's curves, timeline and conversations to RUN/report.html", _report)
    )
    _add_logs_arguments(add_command("logs", "show what a run's driver, or one of its actors, has printed", _logs))
    _add_compare_arguments(add_command("compare", "compare runs in a table and on a page of curves", _compare))
    _add_stop_arguments(add_command("stop", "stop a running run after a checkpoint", _stop))
    _add_scale_arguments(add_command("scale", "set a running run's generator count", _scale))
    _add_export_arguments(add_command("export", "write a checkpoint as a Hugging Face model folder", _export))
    return parser


def _add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="as in train.lr=1e-5")


def _add_job_arguments(parser: argparse.ArgumentParser, needs_address: bool) -> None:
    parser.add_argument(
        "--address", metavar="URL", required=needs_address, help="the dashboard of the cluster to run on"
    )
    parser.add_argument("--runtime-env", metavar="FILE", help="a Ray runtime_env, as a YAML file or as JSON")
    parser.add_argument(
        "--secret", metavar="NAME", action="append", default=[], help="an environment variable to pass on unrecorded"
    )
    parser.add_argument(
        "--include", metavar="PATH", type=Path, action="append", default=[], help="a further file or folder to ship"
    )


def _add_run_arguments(parser: argparse.ArgumentParser, takes_address: bool = True) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or URI")
    if takes_address:
        parser.add_argument("--address", metavar="URL", help="ask this cluster's head, where only it sees the folder")


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    _add_config_arguments(parser)
    _add_job_arguments(parser, needs_address=False)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tasks", action="store_true", help="only print the dataset's rows as parsed, as JSON lines")
    mode.add_argument("--smoke", action="store_true", help="run two steps at full length, and report what they need")


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    _add_config_arguments(parser)
    parser.add_argument("--gpus", metavar="N", type=int, required=True, help="for the learner and the generators")
    parser.add_argument("--gpu-memory", metavar="GIB", type=float, required=True, help="of each GPU")
    parser.add_argument("--gpus-per-node", metavar="N", type=int, default=8, help="by default 8")
    parser.add_argument(
        "--prompt-tokens", metavar="N", type=int, default=PROMPT_TOKENS, help="of the longest prompt, by default 1024"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _add_score_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reward", metavar="NAME", required=True, help="gsm8k, math, ifeval, code or file.py:function")
    parser.add_argument("file", metavar="FILE", help="in any form that a dataset may have")


def _add_submit_arguments(parser: argparse.ArgumentParser) -> None:
    _add_config_arguments(parser)
    _add_job_arguments(parser, needs_address=True)
    parser.add_argument("--no-wait", action="store_true", help="return once the job is submitted")


def _add_status_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--job", help=argparse.SUPPRESS)  # With --address, it tells the head of a job that is waiting.


def _add_logs_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("name", metavar="NAME", nargs="?", help="as in learner or generator-3; by default the driver")
    parser.add_argument("--lines", metavar="N", type=int, default=200, help="of each log's end, by default 200")
    parser.add_argument("--follow", action="store_true", help="go on until the run ends")


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder or URI")
    parser.add_argument("--output", metavar="FILE", type=Path, default="compare.html", help="by default compare.html")


def _add_stop_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("--no-wait", action="store_true", help="return before the run has ended")


def _add_scale_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser)
    parser.add_argument("count", metavar="N", type=int)


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_run_arguments(parser, takes_address=False)
    parser.add_argument("target", metavar="DIR", type=Path, help="a new or empty folder")
    parser.add_argument("--step", metavar="N", type=_step, help="a step or `best`; by default the newest checkpoint")
    parser.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter for PEFT, without merging")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="bfloat16 is rounded to keep the training"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="let a LoRA merge run the model's own code")


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError("should be a step's number, or best")
    return text if text == "best" else int(text)


def _train(arguments: argparse.Namespace) -> int:
    rlray.train(arguments.config)
    return 0


def _eval(arguments: argparse.Namespace) -> int:
    print(json.dumps(rlray.evaluate(arguments.config)))
    return 0


def _check(arguments: argparse.Namespace) -> int:
    if (arguments.include or arguments.runtime_env) and not arguments.address:
        raise UserError("--include and --runtime-env are for a job, and need --address")
    if arguments.tasks and arguments.address:
        raise UserError("--tasks reads the rows on this machine, so it takes no --address")
    if arguments.address:
        command = ["check", "--smoke"] if arguments.smoke else ["check"]
        return _run_as_job(command, arguments, wait=True)

    config = _config_with_secrets(arguments)
    if arguments.tasks:
        from rlray.envs.tasks import parsed_rows

        for row in parsed_rows(config):
            print(json.dumps(row))
    elif arguments.smoke:
        from rlray.commands.smoke import smoke

        for line in smoke(config):
            _print_line(line)
    else:
        from rlray.commands.check import check

        check(config, _print_line)
    return 0


def _plan(arguments: argparse.Namespace) -> int:
    limits = {"gpus": 4096, "gpu_memory": 4096, "gpus_per_node": 4096, "prompt_tokens": 2**24}
    for name, limit in limits.items():
        if not 1 <= vars(arguments)[name] <= limit:
            raise UserError(f"--{name.replace('_', '-')} should be from 1 to {limit}")
    from rlray.commands.plan import as_json, as_lines, plan_run

    hardware = Hardware.uniform(arguments.gpus, arguments.gpu_memory * GIB, arguments.gpus_per_node)
    advice = plan_run(arguments.config, hardware, arguments.prompt_tokens)
    for line in [json.dumps(as_json(advice))] if arguments.json else as_lines(advice):
        _print_line(line)
    return 0


def _score(arguments: argparse.Namespace) -> int:
    from rlray.commands.score import score_file

    for row in score_file(arguments.reward, arguments.file):
        print(json.dumps(row))
    return 0


def _submit(arguments: argparse.Namespace) -> int:
    return _run_as_job(["train"], arguments, wait=not arguments.no_wait)


def _status(arguments: argparse.Namespace) -> int:
    if arguments.address:
        from rlray.commands.submit import status_of_job

        return status_of_job(arguments.run, arguments.json, arguments.address)
    from rlray.commands.runs import show_status

    show_status(arguments.run, as_json=arguments.json, live_job=arguments.job)
    return 0


def _logs(arguments: argparse.Namespace) -> int:
    if arguments.lines < 1:
        raise UserError("--lines should be at least 1")
    if arguments.address:
        from rlray.commands.submit import logs_of_job

        return logs_of_job(arguments.run, arguments.name, arguments.lines, arguments.follow, arguments.address)
    from rlray.commands.runs import show_logs

    show_logs(arguments.run, arguments.name, arguments.lines, arguments.follow)
    return 0


def _stop(arguments: argparse.Namespace) -> int:
    if arguments.address:
        from rlray.commands.submit import stop_job

        return stop_job(arguments.run, not arguments.no_wait, arguments.address)
    from rlray.commands.runs import stop_run

    stop_run(arguments.run, wait=not arguments.no_wait)
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    from rlray.commands.compare import compare_runs

    compare_runs(arguments.runs, arguments.output)
    return 0


def _report(arguments: argparse.Namespace) -> int:
    if arguments.address:
        return _run_on_head(["report", "--", arguments.run], arguments.address)
    from rlray.commands.runs import report_run

    report_run(arguments.run)
    return 0


def _scale(arguments: argparse.Namespace) -> int:
    if arguments.address:
        return _run_on_head(["scale", "--", arguments.run, str(arguments.count)], arguments.address)
    from rlray.commands.runs import scale_run

    scale_run(arguments.run, arguments.count)
    return 0


def _export(arguments: argparse.Namespace) -> int:
    from rlray.commands.export import export_run

    bf16 = arguments.dtype == "bfloat16"
    export_run(arguments.run, arguments.target, arguments.step, arguments.adapter, bf16, arguments.trust_remote_code)
    return 0


def _run_as_job(command: list[str], arguments: argparse.Namespace, wait: bool) -> int:
    from rlray.commands.submit import submit

    config = _config_with_secrets(arguments)
    return submit(command, config, arguments.address, arguments.runtime_env, arguments.include, wait)


def _run_on_head(command: list[str], address: str) -> int:
    from rlray.commands.submit import run_on_head

    return run_on_head(command, address)


def _config_with_secrets(arguments: argparse.Namespace) -> Config:
    """The loaded config, with the names of `--secret` added to `cluster.secrets`."""
    for name in arguments.secret:
        if not name.isidentifier():  # What follows a `=` may be the secret, so it is not shown.
            raise UserError(f"--secret takes the name of an environment variable, not {name.partition('=')[0]}=...")
    config: Config = arguments.config
    names = list(dict.fromkeys([*config.cluster.secrets, *arguments.secret]))
    cluster = config.cluster.model_copy(update={"secrets": names})
    return config.model_copy(update={"cluster": cluster})


def _print_line(text: str) -> None:
    print(printable(text), flush=True)
