"""Checks all that can be checked without weights, and shows the first prompt."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from rlray.buffer.buffer import other_tasks
from rlray.check.prompts import try_envs
from rlray.cluster.paths import with_lasting_paths
from rlray.cluster.placement import Placement
from rlray.cluster.plan import Needs, Node, describe_needs, make_plan, needs_of
from rlray.cluster.secrets import secret_values
from rlray.cluster.session import on_a_cluster, ray_session
from rlray.config import Config
from rlray.config.rules import check_extras, check_trainable
from rlray.envs.factory import RunTasks
from rlray.envs.preflight import check_env
from rlray.envs.servers import run_servers
from rlray.extras import require
from rlray.learner.advantages import make_estimator
from rlray.learner.cuts import saved_fingerprint
from rlray.learner.loss import Loss
from rlray.models.spec import ModelSpec
from rlray.monitor.progress import Progress
from rlray.monitor.trackers.feeds import check_trackers
from rlray.rollout.chat import ChatFormat
from rlray.rollout.checks import check_tasks
from rlray.rollout.stage import open_stages
from rlray.store.run_folder import RunFolder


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
    plan = make_plan(needs.anywhere(), nodes, 1 if count == "auto" else count)
    return needs, (len(plan.room) if needs.generator.gpus else 1) if count == "auto" else count


async def _check_tasks(config: Config, tasks: RunTasks, say: Callable[[str], None]) -> None:
    async with open_stages(config) as stages:
        spec = ModelSpec.from_config(config, weights=False)
        spec.shapes()  # Finds an architecture that cannot be built, and wrong lora.targets.
        chat = ChatFormat(spec.tokenizer, config.chat.arguments)
        say(f"Model: {config.model}, with a context of {spec.context} tokens")
        evaluated = [f"{len(each)} {name or 'held-out'} tasks" for name, each in tasks.evaluation.items() if each]
        say(f"Tasks: {tasks.training}. Evaluation: {', '.join(evaluated) or 'none'}")
        await try_envs(config, tasks.training, stages, chat, say)
        await check_tasks(tasks.specimens(None), stages, chat, spec.context)
