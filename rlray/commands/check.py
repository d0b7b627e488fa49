"""`rlray check`: checks all that can be checked without weights, and shows the first prompt."""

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
from rlray.cluster.own_objects import rows_in_files, with_epochs_as_steps
from rlray.cluster.placement import Placement
from rlray.cluster.resources import Needs, Node, describe_needs, make_layout, needs_of
from rlray.cluster.session import on_a_cluster, ray_session
from rlray.cluster.sizing import find_hardware, sized, sized_on_ray
from rlray.config import (
    DEFAULT_SET,
    UNMIXED,
    AgentSection,
    Config,
    DatasetConfig,
    DemonstrationsConfig,
    check_extras,
    check_trainable,
    members,
)
from rlray.config.paths import resolve
from rlray.data.history import History
from rlray.data.task import Task, TaskSource
from rlray.engines.vllm_check import check_vllm
from rlray.envs.demonstrations import DemonstrationReader
from rlray.envs.openenv.resets import NO_BASELINE, REPEATS, TASKS, compare_resets
from rlray.envs.openenv.server import run_servers
from rlray.envs.preflight import check_env
from rlray.envs.tasks import RunTasks
from rlray.errors import TaskError, UserError
from rlray.extras import require
from rlray.generator.build import uses_vllm
from rlray.generator.env_runner import EnvRunner, open_env_runners
from rlray.generator.preflight import check_tasks
from rlray.generator.rehearsal import rehearse
from rlray.models.footprint import model_sizes
from rlray.models.forward import sharing_obstacle
from rlray.models.spec import ModelSpec
from rlray.monitor.memory import smallest_card
from rlray.monitor.progress import Progress
from rlray.monitor.trackers.feeds import check_trackers
from rlray.store.run_folder import RunFolder
from rlray.tasks.curriculum import Curriculum
from rlray.tasks.dataset import Dataset
from rlray.tasks.mix import continued_tasks, naming_the_env
from rlray.teachers.model import teacher_spec
from rlray.teachers.server import open_server_teacher

logger = logging.getLogger(__name__)

# An environment's first prompt gets a warning from this share of the context.
NEARLY_FULL = 0.75


def check(config: Config, say: Callable[[str], None]) -> None:
    """Raises a UserError for what would stop `train`, and reports through `say`. It leaves nothing in `output`."""
    config = with_lasting_paths(config)
    check_trainable(config)
    secret_values(config)  # Raises for a variable that is not set.
    check_trackers(config)
    with Progress(0, sys.stderr) as progress, contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = RunFolder(config.output)
        config = with_epochs_as_steps(folder.continued(config))
        step = folder.check(config)
        resuming = f", resuming from step {step}" if step else ""
        say(f"Output: {config.output}{resuming}")
        for change in folder.changes_to(config, step) if folder.has_begun else ():
            say(f"The resume changes {change.key} from {change.values}.")

        config = stack.enter_context(rows_in_files(config))
        check_env(config.env)
        # These import the user's own advantage and objective.
        make_estimator(config.loss)
        Loss(config.loss)
        config, needs, generator_count = _fit_to_cluster(config, scratch) if on_a_cluster() else _fit_here(config)
        say(f"Resources: {describe_needs(needs, generator_count)}")

        config, servers = stack.enter_context(run_servers(config, scratch))
        for server in servers:
            server.wait_until_up()
        tasks = RunTasks(config)
        Curriculum(config, tasks.training)  # This imports the user's sampler.
        if step:
            fingerprint = saved_fingerprint(folder.checkpoints.of(step).location)
            if continued_tasks(tasks.training, fingerprint, 0) is None:
                raise other_tasks(config, step)
        asyncio.run(_check_model_and_tasks(config, tasks, needs.generator.gpus, say))
    say("Nothing would stop the run, but read the warnings." if progress.warned else "No problems found.")


def parsed_rows(config: Config) -> Iterator[dict[str, Any]]:
    """Yields each row of `env.path` for `--tasks`: its prompt, and the columns that a reward gets.

    A prompt that a template has built is under the key `prompt`.
    """
    envs = members(resolve(config).env)
    if not any(env.path for env in envs.values()):
        raise UserError("--tasks prints a dataset's rows, and this config's env is no dataset")
    for name, env in envs.items():
        if not env.path:
            continue
        column = "prompt" if env.prompt_template else env.prompt_column
        with naming_the_env(name):
            dataset = Dataset(env, env.path, config.seed)
        for _, task in dataset:
            if task.prompt is None:
                yield task.payload
            elif task.demonstration:
                yield {column: task.prompt} | task.payload | {"completion": task.demonstration}
            else:
                yield {column: task.prompt} | task.payload


def _fit_to_cluster(config: Config, scratch: Path) -> tuple[Config, Needs, int]:
    """Refuses a run that does not fit. Returns its config as sized, what its actors need, and how many generate."""
    with ray_session(config, scratch) as shipped:
        planned = sized_on_ray(shipped, shared_cluster=True)
        placement = Placement(planned, training=True)
    config = config.model_copy(update={"learner": planned.learner, "generators": planned.generators})
    count = config.generators.count
    return config, placement.needs, placement.capacity.automatic_count if count == "auto" else count


def _fit_here(config: Config) -> tuple[Config, Needs, int]:
    """As `_fit_to_cluster`, for this machine. Its labels are known only to a running Ray, so they are not checked."""
    check_extras(config)
    nodes = [Node("", os.cpu_count() or 1, torch.cuda.device_count())]
    needs = needs_of(config, nodes, training=True)
    if config.generators.engine == "auto" and needs.generator.gpus:
        require("vllm")
    card = smallest_card() if nodes[0].gpus else None
    hardware = find_hardware(needs.anywhere(), nodes, [card])
    if card and hardware:
        config = sized(config, model_sizes(config, card.has_bf16), hardware, shared_cluster=False)
        needs = needs_of(config, nodes, training=True)

    count = config.generators.count
    required_count = 1 if count == "auto" else count
    layout = make_layout(needs.anywhere(), nodes, required_count)
    if count == "auto" and needs.generator.gpus:
        return config, needs, len(layout.generators)
    return config, needs, required_count


async def _check_model_and_tasks(config: Config, tasks: RunTasks, gpus: float, say: Callable[[str], None]) -> None:
    async with open_env_runners(config) as env_runners:
        spec = ModelSpec.from_config(config, weights=False)
        spec.shapes()  # Finds an architecture that cannot be built, and wrong lora.targets.
        renderer = Renderer(spec.tokenizer, config.chat.arguments)
        say(f"Model: {config.model}, with a context of {spec.context} tokens")
        say(_describe_sharing(spec))
        say(f"Tasks: {tasks.training}. Evaluation: {_describe_evaluation(tasks)}")
        for warning in tasks.warnings():
            logger.warning("%s", warning)

        sources = tasks.sources
        reader = DemonstrationReader(renderer, spec.stop_ids, spec.context) if config.imitates else None
        for name in members(config.env):
            runner = env_runners[DEFAULT_SET, name]
            with naming_the_env(name):
                say(await _describe_first_prompt(name, runner, sources[name], renderer, spec.context))
                if reader:
                    say(_describe_demonstration(reader, runner, sources[name]))
                await _warn_about_resets(name, runner, sources[name])
                if isinstance(runner.config, AgentSection):
                    task = sources[name].task_at(0)
                    own_renderer = renderer.with_arguments(task.chat_arguments)
                    lines, failure = await rehearse(
                        runner, task, own_renderer, spec.context, config.sampling, spec.stop_ids
                    )
                    say("\n".join(lines))
                    if failure:
                        logger.warning("With scripted replies, %s", failure)
        await check_tasks(tasks.preflight_tasks(None), env_runners, renderer, spec.context, config.loss.type, reader)
    if config.teacher.is_set:
        await _check_teacher(config, spec)
        say(f"Teacher: {config.teacher.model or config.teacher.url}, with the student's vocabulary")
    # This comes last, because it takes longest.
    if not config.needs_engine:
        say("Engine: none, since nothing is sampled")
    elif uses_vllm(config, on_gpu=gpus > 0):
        say(f"Engine: {await check_vllm(spec, config.generators, gpus)}")
    else:
        say("Engine: Transformers")


async def _check_teacher(config: Config, student: ModelSpec) -> None:
    if config.sampling.temperature != 1:
        logger.warning(
            "The student at sampling.temperature=%g is trained towards the teacher at 1.", config.sampling.temperature
        )
    if config.teacher.model:
        teacher_spec(config, student, weights=False).shapes()
        return
    async with open_server_teacher(config):
        pass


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


def _describe_sharing(spec: ModelSpec) -> str:
    obstacle = sharing_obstacle(spec.skeleton(spec.dtype))
    if obstacle:
        return f"Prefixes: not shared, because {obstacle}. That is exact, but slower."
    return "Prefixes: shared, if the model passes the self-check at the start"


def _describe_evaluation(tasks: RunTasks) -> str:
    parts = []
    for name, set_tasks in (tasks.held_out_demonstrations | tasks.sampled_evaluation).items():
        if set_tasks:
            parts.append(f"{len(set_tasks)} {name or 'held-out'} tasks")
    if len({task.env for task in tasks.evaluation.get(DEFAULT_SET, ())}) > 1:
        parts.append("in whose reward each task counts alike, whatever env.weights says")
    return ", ".join(parts) or "none"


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
