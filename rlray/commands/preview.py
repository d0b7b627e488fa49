"""The part of `rlray check` that starts an environment's first tasks, and shows what the model would meet there."""

import asyncio
import logging
from collections.abc import Callable

from rlray.chat.renderer import Renderer
from rlray.config import UNMIXED, AgentSection, DatasetConfig, DemonstrationsConfig, SamplingConfig
from rlray.data.history import History
from rlray.data.task import Task, TaskSource
from rlray.envs.demonstrations import DemonstrationReader
from rlray.envs.openenv.resets import NO_BASELINE, REPEATS, TASKS, compare_resets
from rlray.errors import TaskError, UserError
from rlray.generator.env_runner import EnvRunner
from rlray.generator.rehearsal import rehearse
from rlray.models.spec import ModelSpec

logger = logging.getLogger(__name__)

# An environment's first prompt gets a warning from this share of the context.
NEARLY_FULL = 0.75


async def preview_env(
    name: str,
    runner: EnvRunner,
    tasks: TaskSource,
    spec: ModelSpec,
    renderer: Renderer,
    reader: DemonstrationReader | None,
    sampling: SamplingConfig,
    say: Callable[[str], None],
) -> None:
    """Shows the first prompt, and what a demonstration trains or an agent does. Warns if resets ignore the task."""
    say(await _describe_first_prompt(name, runner, tasks, renderer, spec.context))
    if reader:
        say(_describe_demonstration(reader, runner, tasks))
    await _warn_about_resets(name, runner, tasks)
    if isinstance(runner.config, AgentSection):
        task = tasks.task_at(0)
        own_renderer = renderer.with_arguments(task.chat_arguments)
        lines, failure = await rehearse(runner, task, own_renderer, spec.context, sampling, spec.stop_ids)
        say("\n".join(lines))
        if failure:
            logger.warning("With scripted replies, %s", failure)


def _describe_demonstration(reader: DemonstrationReader, runner: EnvRunner, tasks: TaskSource) -> str:
    """The trained tokens of an environment's first row. `check_tasks` reports a row that cannot be read."""
    assert isinstance(runner.config, DemonstrationsConfig)
    where, task = next(tasks.preflight_tasks(0))
    try:
        trajectory = reader.read(task, runner.config, runner.tool_schemas)
    except TaskError:
        return f"Nothing is trained of {where}"
    lines = [f"What is trained of it, {trajectory.sampled_tokens} tokens:"]
    for turn in trajectory.turns:
        token_ids = trajectory.segments[turn.segment].token_ids[turn.start : turn.end]
        lines.append(f"  {reader.renderer.decode(token_ids.tolist())!r}")
    return "\n".join(lines)


async def _describe_first_prompt(
    name: str, runner: EnvRunner, tasks: TaskSource, renderer: Renderer, context: int
) -> str:
    """The prompt of an environment's first task, as the model will see it."""
    where, task = next(tasks.preflight_tasks(0))
    renderer = renderer.with_arguments(task.chat_arguments)
    try:
        history = await _first_prompt(runner, task)
        token_count = len(renderer.token_ids(history))
        text = renderer.show(history)
    except TaskError as error:
        raise UserError(f"{where}: {error}") from None
    if not isinstance(runner.config, DatasetConfig) and token_count > NEARLY_FULL * context:
        logger.warning(
            "%s: the first prompt takes %d of the context's %d tokens, so episodes will end early or never start. "
            "Show less, as with env.observation_fields, or raise generators.max_context.",
            where,
            token_count,
            context,
        )
    of_env = "" if name == UNMIXED else f" of {name}"
    rule = "-" * 40
    return f"The first prompt{of_env}, of {token_count} tokens ({where}):\n{rule}\n{text}\n{rule}"


async def _warn_about_resets(name: str, runner: EnvRunner, tasks: TaskSource) -> None:
    """Warns if one task starts differently each time, or if all tasks start alike."""
    if isinstance(runner.config, DatasetConfig):
        return
    try:
        if runner.config.type == "openenv":  # A server is also probed with actions.
            warnings = await compare_resets(runner.config, tasks)
        else:
            warnings = await _compare_first_prompts(runner, tasks)
    except TaskError as error:
        raise UserError(f"comparing resets: {error}") from None
    prefix = "" if name == UNMIXED else f"env.mix.{name}: "
    for warning in warnings:
        logger.warning("%s%s", prefix, warning)


async def _compare_first_prompts(runner: EnvRunner, tasks: TaskSource) -> list[str]:
    """Returns the warnings for the user's own code, of which only the first prompts can be compared."""
    first, *repeats = [await _first_prompt(runner, tasks.task_at(0)) for _ in range(REPEATS)]
    if any(prompt != first for prompt in repeats):
        return [f"The same task gave different first prompts. {NO_BASELINE}"]
    others = [await _first_prompt(runner, tasks.task_at(index)) for index in range(1, TASKS)]
    if all(prompt == first for prompt in others):
        return [
            f"{TASKS} different tasks gave the same first prompt. That is right if their hidden parts come from the "
            "task's seed or row. Otherwise they are one task repeated, which GRPO would learn by heart."
        ]
    return []


async def _first_prompt(runner: EnvRunner, task: Task) -> History:
    timeout = runner.config.episode_timeout
    try:
        async with asyncio.timeout(timeout):
            return await runner.first_prompt(task)
    except TimeoutError:
        raise TaskError(f"there was no prompt after {timeout:g} s (env.episode_timeout)") from None
