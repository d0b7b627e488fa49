"""Checks all that can be checked without weights, and shows the first prompt."""

import asyncio
import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from rlray.algorithms.advantages import make_estimator
from rlray.algorithms.loss import Loss
from rlray.buffer.buffer import other_tasks
from rlray.buffer.checkpoint import saved_fingerprint
from rlray.chat.renderer import Renderer
from rlray.cluster.job_context import secret_values, with_lasting_paths
from rlray.cluster.placement import Placement
from rlray.cluster.resources import Needs, Node, describe_needs, make_layout, needs_of
from rlray.cluster.session import on_a_cluster, ray_session
from rlray.config import HELD_OUT, UNMIXED, Config, check_extras, check_trainable, members
from rlray.config.paths import resolve
from rlray.data.history import History
from rlray.data.task import Task, TaskSource
from rlray.envs.openenv.resets import NO_BASELINE, REPEATS, TASKS, compare_resets
from rlray.envs.openenv.server import run_servers
from rlray.envs.preflight import check_env
from rlray.envs.tasks import RunTasks
from rlray.errors import TaskError, UserError
from rlray.extras import require
from rlray.generator.env_runner import EnvRunner, EnvRunners, open_env_runners
from rlray.generator.preflight import check_tasks
from rlray.models.spec import ModelSpec
from rlray.monitor.progress import Progress
from rlray.monitor.trackers.feeds import check_trackers
from rlray.store.run_folder import RunFolder
from rlray.tasks.dataset import Dataset
from rlray.tasks.mix import MixedTasks, naming_the_env

logger = logging.getLogger(__name__)


def parsed_rows(config: Config) -> Iterator[dict[str, Any]]:
    """Each row of `env.path`, with the columns that a reward gets. One that a template has built gains `prompt`."""
    envs = members(resolve(config).env)
    if not any(env.path for env in envs.values()):
        raise UserError("--tasks prints a dataset's rows, and this config's env is no dataset")
    for name, env in envs.items():
        column = "prompt" if env.prompt_template else env.prompt_column
        with naming_the_env(name):
            rows = Dataset(env, env.path, config.seed) if env.path else ()
        for _, task in rows:
            yield ({} if task.prompt is None else {column: task.prompt}) | task.payload


async def try_envs(
    config: Config, tasks: TaskSource, env_runners: EnvRunners, chat: Renderer, say: Callable[[str], None]
) -> None:
    sources = tasks.sources if isinstance(tasks, MixedTasks) else {UNMIXED: tasks}
    for name in members(config.env):
        runner, (where, task) = env_runners[HELD_OUT, name], next(sources[name].preflight_tasks(0))
        with naming_the_env(name):
            try:
                history = await _first_prompt(runner, task)
                size, text, of = len(chat.token_ids(history)), chat.show(history), name and f" of {name}"
                say(f"The first prompt{of}, of {size} tokens ({where}):\n{'-' * 40}\n{text}\n{'-' * 40}")
                where = "comparing resets"
                for warning in await _compare(runner, sources[name]):
                    logger.warning("%s%s", name and f"env.mix.{name}: ", warning)
            except TaskError as error:
                raise UserError(f"{where}: {error}") from None


async def _first_prompt(runner: EnvRunner, task: Task) -> History:
    try:
        async with asyncio.timeout(timeout := runner.config.episode_timeout):
            return await runner.first_prompt(task)
    except TimeoutError:
        raise TaskError(f"there was no prompt after {timeout:g} s (env.episode_timeout)") from None


async def _compare(runner: EnvRunner, tasks: TaskSource) -> list[str]:
    """A server is probed with actions. Of the user's own code, only the first prompts can be compared."""
    if runner.config.type == "dataset":
        return []
    if runner.config.type == "openenv":
        return await compare_resets(runner.config, tasks)
    first, *same = [await _first_prompt(runner, tasks.task_at(0)) for _ in range(REPEATS)]
    if any(prompt != first for prompt in same):
        return [f"The same task gave different first prompts. {NO_BASELINE}"]
    if all([await _first_prompt(runner, tasks.task_at(index)) == first for index in range(1, TASKS)]):
        return [
            f"{TASKS} different tasks gave the same first prompt. That is right if their hidden parts come from the "
            "task's seed or row. Otherwise they are one task repeated, which GRPO would learn by heart."
        ]
    return []


def check(config: Config, say: Callable[[str], None]) -> None:
    """Raises a UserError for what would stop `train`. It leaves nothing in `output`."""
    config = with_lasting_paths(config)
    check_trainable(config)
    secret_values(config)
    check_trackers(config)
    with Progress(0, sys.stderr) as progress, contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        step = (folder := RunFolder(config.output)).check(config)
        say(f"Output: {config.output}" + (f", resuming from step {step}" if step else ""))
        check_env(config.env)
        make_estimator(config.loss), Loss(config.loss)  # They import the user's own.
        needs, count = _resources(config, scratch)
        say(f"Resources: {describe_needs(needs, count)}")
        config, servers = stack.enter_context(run_servers(config, scratch))
        for server in servers:
            server.wait_until_up()
        tasks = RunTasks(config)
        if step and saved_fingerprint(folder.checkpoints.of(step).location) not in (None, tasks.training.fingerprint):
            raise other_tasks(config, step)
        asyncio.run(_check_tasks(config, tasks, say))
    say("Nothing would stop the run, but read the warnings." if progress.warned else "No problems found.")


def _resources(config: Config, scratch: Path) -> tuple[Needs, int]:
    count = config.generators.count
    if on_a_cluster():
        with ray_session(config, scratch):
            placement = Placement(config, training=True)
        return placement.needs, placement.automatic_count if count == "auto" else count
    check_extras(config)
    nodes = [Node("", os.cpu_count() or 1, torch.cuda.device_count())]
    needs = needs_of(config, nodes, training=True)
    if config.generators.engine == "auto" and needs.generator.gpus:
        require("vllm")
    # This machine's labels are known only to a running Ray.
    plan = make_layout(needs.anywhere(), nodes, 1 if count == "auto" else count)
    return needs, (len(plan.generators) if needs.generator.gpus else 1) if count == "auto" else count


async def _check_tasks(config: Config, tasks: RunTasks, say: Callable[[str], None]) -> None:
    async with open_env_runners(config) as env_runners:
        spec = ModelSpec.from_config(config, weights=False)
        spec.shapes()  # Finds an architecture that cannot be built, and wrong lora.targets.
        chat = Renderer(spec.tokenizer, config.chat.arguments)
        say(f"Model: {config.model}, with a context of {spec.context} tokens")
        evaluated = [f"{len(each)} {name or 'held-out'} tasks" for name, each in tasks.evaluation.items() if each]
        say(f"Tasks: {tasks.training}. Evaluation: {', '.join(evaluated) or 'none'}")
        await try_envs(config, tasks.training, env_runners, chat, say)
        await check_tasks(tasks.preflight_tasks(None), env_runners, chat, spec.context)
