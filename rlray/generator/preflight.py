"""Tries tasks on the template and the reward before any weights are loaded. `check` and `train` both do."""

import asyncio
import itertools
import logging
from collections.abc import Iterable

from rlray.chat.lengths import unplayable
from rlray.chat.renderer import Renderer, Schemas
from rlray.config import DatasetConfig
from rlray.data.history import History
from rlray.data.task import PreflightTask
from rlray.errors import UserError
from rlray.generator.env_runner import Stages, naming_the_stage
from rlray.tasks.prompts import conversation

logger = logging.getLogger(__name__)
SHOWN = 10


async def check_tasks(preflight_tasks: Iterable[PreflightTask], stages: Stages, chat: Renderer, context: int) -> None:
    """Raises one UserError that lists the problems. Lesser ones are logged."""
    problems = []
    for key, tasks in itertools.groupby(preflight_tasks, lambda specimen: (specimen.eval_set, specimen.task.env)):
        stage, first = stages[key], next(tasks)
        try:
            with naming_the_stage(*key):
                for warning in await stage.scorer.check(first.task):
                    logger.warning("%s", warning)
        except UserError as error:
            problems.append(f"{first.where}: {error}")
        if isinstance(env := stage.config, DatasetConfig):
            tools = (await stage.episodes.first_prompt(first.task)).tools
            every = itertools.chain([first], tasks)  # noqa: B031
            found = await asyncio.to_thread(_unplayable, every, env, tools, chat, context)
            lines = found[:SHOWN] + [f"... and {len(found) - SHOWN} more"] * (len(found) > SHOWN)
            if lines and env.skip_unplayable:
                logger.warning("These tasks will be set aside:\n%s", "\n".join(lines))
            elif lines:
                problems += [*lines, "To train without such tasks, set env.skip_unplayable=true."]
    if problems:
        raise UserError("\n".join(problems))


def _unplayable(
    preflight_tasks: Iterable[PreflightTask], env: DatasetConfig, tools: Schemas, chat: Renderer, context: int
) -> list[str]:
    prompts = (
        (each.where, History(conversation(each.task.prompt, env.system_prompt), tools)) for each in preflight_tasks
    )
    return [f"{where}: {reason}" for where, reason in unplayable(chat, context, prompts)]
