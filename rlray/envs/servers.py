"""The servers that a run launches, for all of its environments."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rlray.config import Config, OneEnv, members, with_members
from rlray.envs.openenv.server import Server, launch_servers
from rlray.tasks.mix import naming_the_env


@contextlib.contextmanager
def run_servers(config: Config, logs: Path) -> Iterator[tuple[Config, list[Server]]]:
    """Gives the config with their addresses. It does not wait until they are up."""
    served: dict[str, OneEnv] = {}
    servers = []
    with contextlib.ExitStack() as stack:
        for name, env in members(config.env).items():
            if env.type == "openenv":
                log = logs / (f"{name}.server.log" if name else "server.log")
                with naming_the_env(name):
                    served[name], replicas = stack.enter_context(launch_servers(env, log))
                servers += replicas
        yield config.model_copy(update={"env": with_members(config.env, served)}), servers
