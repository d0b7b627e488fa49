"""The checks of an environment that take a moment, made before a cluster is started for it."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

from rlray.config import EnvConfig, OneEnv, members
from rlray.envs.openenv.web import fetch_action_schema, secret_headers
from rlray.errors import UserError
from rlray.rewards.scorer import Scorer
from rlray.tasks.mix import naming_the_env
from rlray.tasks.sources import source_files
from rlray.tools.toolbox import Tools


def check_env(config: EnvConfig) -> None:
    """`env.code` is left to the generators: it would be imported here, and may bring torch with it."""
    for name, env in members(config).items():
        with naming_the_env(name):
            _check_one(env)


def _check_one(config: OneEnv) -> None:
    if config.type == "openenv":
        headers = secret_headers(config)
        for url in config.url:
            try:
                fetch_action_schema(url, headers)
            except ConnectionError as error:
                raise UserError(f"env.url: {error}") from None
    for key, source in (("path", config.path), ("eval_path", config.eval_path)):
        try:
            if source:
                source_files(source)  # Also downloads a hub dataset, before an actor would have to.
        except UserError as error:
            raise UserError(f"env.{key}: {error}") from None
    with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop, as in a notebook.
        thread.submit(asyncio.run, _start_workers(config)).result()


async def _start_workers(config: OneEnv) -> None:
    async with contextlib.aclosing(Scorer(config, 0)) as scorer, contextlib.aclosing(Tools(config)) as tools:
        await scorer.start()
        await tools.start()
