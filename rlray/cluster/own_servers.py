"""The environment servers that a generator launches for itself, where a run may span several nodes."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from rlray.cluster.member import RestartBudget
from rlray.cluster.messages import ActorSpec
from rlray.config import Config
from rlray.envs.openenv.server import Server, run_servers
from rlray.errors import RunError, UnavailableError, UserError

logger = logging.getLogger(__name__)
WATCH_SECONDS = 0.5


@contextlib.asynccontextmanager
async def own_servers(spec: ActorSpec, logs: Path, version: Callable[[], int | None]) -> AsyncIterator[Config]:
    """Runs each `env.server` that the generator's config still names. Yields the config with their addresses.

    A server that fails is restarted. If it does so more than `recovery.max_restarts` times under one weight
    `version`, the block raises UnavailableError, so that the supervisor replaces the generator.
    """
    with contextlib.ExitStack() as stack:
        try:
            launching = run_servers(spec.config, logs, log_prefix=f"{spec.name}.")
            config, servers = await asyncio.to_thread(stack.enter_context, launching)
            for server in servers:
                await asyncio.to_thread(server.wait_until_up)
        except (UserError, RunError) as error:
            if spec.checks:
                raise
            # The same servers have started for another generator, so the fault may be this node's.
            raise UnavailableError(str(error)) from None
        async with asyncio.TaskGroup() as group:
            watchers = [group.create_task(_keep_up(server, spec, version)) for server in servers]
            yield config
            for watcher in watchers:
                watcher.cancel()


async def _keep_up(server: Server, spec: ActorSpec, version: Callable[[], int | None]) -> None:
    part = f"environment's server of {spec.name}"
    budget = RestartBudget(spec.config.recovery.max_restarts)
    failed_under = None
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        failure = server.failure()
        if failure is None:
            continue
        if version() != failed_under:
            budget.reset(part)
        failed_under = version()
        try:
            budget.spend(part, failure)
        except RunError as error:
            raise UnavailableError(str(error)) from None
        logger.warning("Restarting the %s: %s", part, failure)
        server.close()
        server.start()
