"""Tries tasks on the chat template and the reward before any weights are loaded, for both `check` and `train`."""

import asyncio
import itertools
import logging
from collections.abc import Iterable

from rlray.chat.renderer import Renderer
from rlray.config import DatasetConfig
from rlray.data.task import PreflightTask
from rlray.envs.demonstrations import DemonstrationReader
from rlray.errors import UserError
from rlray.generator.env_runner import EnvRunner, EnvRunners, naming_the_set_and_env
from rlray.generator.row_checks import RowChecks
from rlray.tasks.prompts import conversation

logger = logging.getLogger(__name__)

# Columns that hold a demonstration in the layouts of TRL, Alpaca and others.
_DEMONSTRATION_COLUMNS = {"completion", "response", "output", "chosen", "messages", "conversations"}


async def check_tasks(
    preflight_tasks: Iterable[PreflightTask],
    env_runners: EnvRunners,
    renderer: Renderer,
    context: int,
    loss_type: str = "auto",
    reader: DemonstrationReader | None = None,
) -> None:
    """Tries each environment's reward on its first task, and checks every given row of a dataset.

    Raises one UserError that lists the problems. Lesser ones are logged as warnings.
    """
    problems = []
    for (set_name, env_name), tasks in itertools.groupby(preflight_tasks, lambda each: (each.eval_set, each.task.env)):
        env_runner = env_runners[set_name, env_name]
        first = next(tasks)
        takes_first_row = True
        try:
            with naming_the_set_and_env(set_name, env_name):
                warnings = await env_runner.scorer.check(first.task)
        except UserError as error:
            problems.append(f"{first.where}: {error}")
            warnings = []
            takes_first_row = False

        env = env_runner.config
        if isinstance(env, DatasetConfig):
            rows = RowChecks(env, renderer, context, env_runner.tool_schemas, takes_first_row, reader)
            await asyncio.to_thread(rows.check, itertools.chain([first], tasks))  # noqa: B031 - Goes on after `first`.
            problems += rows.problems()
            warnings += rows.warnings()
            if takes_first_row:
                warnings += await _prefill_warnings(env_runner, rows.with_prefill)
            if loss_type == "sft":
                warnings += _demonstration_warnings(first, rows.with_prefill)
        for warning in warnings:
            logger.warning("%s", warning)
    if problems:
        raise UserError("\n".join(problems))


async def _prefill_warnings(env_runner: EnvRunner, rows: list[PreflightTask]) -> list[str]:
    """Finds a row whose last assistant message earns more by itself than no reply at all."""
    for row in rows:
        prompt = conversation(row.task.prompt, env_runner.config.system_prompt)
        alone = await env_runner.scorer.reward_of_reply(row.task, prompt, prompt.unfinished_reply or "")
        nothing = await env_runner.scorer.reward_of_reply(row.task, prompt, "")
        if alone is not None and alone > (nothing or 0):
            return [
                f"{row.where}: the prompt ends with an assistant message, which the model continues. That prefill "
                f"alone earns a reward of {alone:g}, so an empty reply does too. If it is the reference reply, move it "
                "to a column of its own."
            ]
    return []


def _demonstration_warnings(first: PreflightTask, with_prefill: list[PreflightTask]) -> list[str]:
    columns = sorted(_DEMONSTRATION_COLUMNS & first.task.payload.keys())
    if not columns and not with_prefill:
        return []
    sign = f"{first.where} has the column {columns[0]!r}" if columns else f"{with_prefill[0].where} ends with a reply"
    return [
        f"{sign}, as a demonstration does. But loss.type=sft trains on the model's own best replies, and never on a "
        "row's. If that is what you mean, write its other name, expert_iteration. If not, set env.type=demonstrations."
    ]
