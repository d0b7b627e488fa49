"""Quick checks of an `env` section, which the driver makes before it starts any actor."""

import asyncio
import contextlib
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlray.config import EnvConfig, OneEnv, OpenEnvConfig, members
from rlray.envs.openenv.client import SessionPool
from rlray.envs.openenv.web import fetch_action_schema, secret_headers
from rlray.errors import UserError
from rlray.rewards.scorer import Scorer
from rlray.tasks.mix import naming_the_env
from rlray.tasks.readers import source_files
from rlray.tools.toolbox import Tools


def check_env(config: EnvConfig) -> None:
    """Checks the servers, data files, reward functions and tools of each environment.

    `env.code` is left to the generators, because it would have to be imported here and may bring torch with it.
    """
    for name, env in members(config).items():
        with naming_the_env(name):
            if env.type == "openenv":
                _check_urls(env)
            _check_files(env)
            _run(_check_workers(env))
            if env.type == "openenv":
                _check_capacity(env)


def check_reachable_servers(config: EnvConfig) -> None:
    """The driver's only check on a cluster: refuses a server that it can reach and that stays full.

    Anything else may look different from the workers' nodes, so the generators check it.
    """
    for name, env in members(config).items():
        if env.type != "openenv":
            continue
        try:
            _check_urls(env)
        except UserError:
            continue
        with naming_the_env(name):
            _check_capacity(env)


def _check_urls(config: OpenEnvConfig) -> None:
    headers = secret_headers(config)
    for url in config.url:
        try:
            fetch_action_schema(url, headers, config.connect_timeout)
        except ConnectionError as error:
            raise UserError(f"env.url: {error}") from None


def _check_files(config: OneEnv) -> None:
    for key, source in (("path", config.path), ("eval_path", config.eval_path)):
        if not source:
            continue
        try:
            source_files(source)  # Also downloads a hub dataset, before an actor would have to.
        except UserError as error:
            raise UserError(f"env.{key}: {error}") from None


async def _check_workers(config: OneEnv) -> None:
    async with contextlib.aclosing(Scorer(config, 0)) as scorer, contextlib.aclosing(Tools(config)) as tools:
        await scorer.start()
        await tools.start()


def _check_capacity(config: OpenEnvConfig) -> None:
    """No episode of this run has begun, so a server that stays full now is held by somebody else."""
    if config.url:
        _run(SessionPool(config).wait_for_capacity())


def _run(check: Coroutine[Any, Any, None]) -> None:
    with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop, as in a notebook.
        thread.submit(asyncio.run, check).result()
