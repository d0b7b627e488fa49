"""`rlray check`: checks all that can be checked without weights, and shows the first prompt."""

import asyncio
import contextlib
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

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
from rlray.commands.preview import preview_env
from rlray.config import (
    DEFAULT_SET,
    Config,
    check_extras,
    check_trainable,
    members,
)
from rlray.engines.vllm_check import check_vllm
from rlray.envs.demonstrations import DemonstrationReader
from rlray.envs.openenv.server import run_servers
from rlray.envs.preflight import check_env
from rlray.envs.tasks import RunTasks
from rlray.extras import require
from rlray.generator.build import uses_vllm
from rlray.generator.env_runner import open_env_runners
from rlray.generator.preflight import check_tasks
from rlray.models.footprint import model_sizes
from rlray.models.forward import sharing_obstacle
from rlray.models.spec import ModelSpec
from rlray.monitor.memory import smallest_card
from rlray.monitor.progress import Progress
from rlray.monitor.trackers.feeds import check_trackers
from rlray.store.run_folder import RunFolder
from rlray.tasks.curriculum import Curriculum
from rlray.tasks.mix import continued_tasks, naming_the_env
from rlray.teachers.model import teacher_spec
from rlray.teachers.server import open_server_teacher

logger = logging.getLogger(__name__)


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

    required_count = config.generators.required_count
    layout = make_layout(needs.anywhere(), nodes, required_count)
    if config.generators.count == "auto" and needs.generator.gpus:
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

        reader = DemonstrationReader(renderer, spec.stop_ids, spec.context) if config.imitates else None
        for name in members(config.env):
            with naming_the_env(name):
                runner = env_runners[DEFAULT_SET, name]
                await preview_env(name, runner, tasks.sources[name], spec, renderer, reader, config.sampling, say)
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
