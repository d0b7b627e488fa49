"""Tries tasks on the chat template and the reward before any weights are loaded, for both `check` and `train`."""

import asyncio
import itertools
import logging
from collections.abc import Iterable, Iterator

from rlray.chat.lengths import unplayable
from rlray.chat.renderer import Renderer, Schemas
from rlray.config import DatasetConfig
from rlray.data.history import History
from rlray.data.task import PreflightTask
from rlray.errors import UserError
from rlray.generator.env_runner import EnvRunners, naming_the_set_and_env
from rlray.tasks.prompts import conversation

logger = logging.getLogger(__name__)

# The most unusable prompts that are listed for one dataset.
MAX_LISTED = 10


async def check_tasks(
    preflight_tasks: Iterable[PreflightTask], env_runners: EnvRunners, renderer: Renderer, context: int
) -> None:
    """Tries each environment's reward on its first task, and checks every given prompt of a dataset.

    Raises one UserError that lists the problems. Lesser ones are logged as warnings.
    """
    problems = []
    for (set_name, env_name), tasks in itertools.groupby(preflight_tasks, lambda each: (each.eval_set, each.task.env)):
        env_runner = env_runners[set_name, env_name]
        first = next(tasks)
        try:
            with naming_the_set_and_env(set_name, env_name):
                for warning in await env_runner.scorer.check(first.task):
                    logger.warning("%s", warning)
        except UserError as error:
            problems.append(f"{first.where}: {error}")

        env = env_runner.config
        if not isinstance(env, DatasetConfig):
            continue
        first_prompt = await env_runner.first_prompt(first.task)
        prompts = _prompts(itertools.chain([first], tasks), env, first_prompt.tools)  # noqa: B031 - Goes on after `first`.
        unusable = await asyncio.to_thread(_list_unusable, prompts, renderer, context)
        if unusable and env.skip_unplayable:
            logger.warning("These tasks will be set aside:\n%s", "\n".join(unusable))
        elif unusable:
            problems += unusable
            problems.append("To train without such tasks, set env.skip_unplayable=true.")
    if problems:
        raise UserError("\n".join(problems))


def _prompts(tasks: Iterable[PreflightTask], env: DatasetConfig, tools: Schemas) -> Iterator[tuple[str, History]]:
    """Yields each task's location and its prompt."""
    for each in tasks:
        yield each.where, History(conversation(each.task.prompt, env.system_prompt), tools)


def _list_unusable(prompts: Iterable[tuple[str, History]], renderer: Renderer, context: int) -> list[str]:
    """Returns a line for each prompt that is too long or that the template refuses, up to MAX_LISTED."""
    lines = [f"{location}: {reason}" for location, reason in unplayable(renderer, context, prompts)]
    if len(lines) <= MAX_LISTED:
        return lines
    return [*lines[:MAX_LISTED], f"... and {len(lines) - MAX_LISTED} more"]
