"""Quick checks of an `env` section, which the driver makes before it starts any actor."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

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
            with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop, as in a notebook.
                thread.submit(asyncio.run, _check_services(env)).result()


def _check_urls(config: OpenEnvConfig) -> None:
    headers = secret_headers(config)
    for url in config.url:
        try:
            fetch_action_schema(url, headers)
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


async def _check_services(config: OneEnv) -> None:
    async with contextlib.aclosing(Scorer(config, 0)) as scorer, contextlib.aclosing(Tools(config)) as tools:
        await scorer.start()
        await tools.start()
    if config.type == "openenv" and config.url:
        # No episode of this run has begun, so a server that stays full now is held by somebody else.
        await SessionPool(config).wait_for_capacity()
