"""A dataset's rows as rlray reads them, for `rlray check --tasks`."""

from collections.abc import Iterator
from typing import Any

from rlray.config import Config
from rlray.config.env import members
from rlray.config.paths import resolve
from rlray.envs.dataset import Dataset
from rlray.envs.mix import naming_the_env
from rlray.errors import UserError


def parsed_rows(config: Config) -> Iterator[dict[str, Any]]:
    """Each row of `env.path`, with the columns that a reward gets. One that a template has built gains `prompt`."""
    envs = members(resolve(config).env)
    if not any(env.path for env in envs.values()):
        raise UserError("--tasks prints a dataset's rows, and this config's env is no dataset")
    for name, env in envs.items():
        column = "prompt" if env.prompt_template else env.prompt_column
        with naming_the_env(name):
            rows = Dataset(env, env.path, config.seed) if env.path else ()
        for _, task in rows:
            yield ({} if task.prompt is None else {column: task.prompt}) | task.payload
