"""The environment variables that a run needs on every node, and that are recorded nowhere."""

import json
import os

from rlray.config import Config, members
from rlray.errors import UserError

SECRETS_KEY = "RLRAY_SECRETS_KEY"


def take_secrets() -> None:
    """Moves what `rlray submit` left in the head's memory into this process's environment."""
    if key := os.environ.pop(SECRETS_KEY, None):
        from ray._raylet import GcsClient  # type: ignore[attr-defined]

        store, name = GcsClient(address=os.environ["RAY_ADDRESS"]), f"gcs://{key}".encode()
        os.environ.update(json.loads(store.internal_kv_get(name, None, timeout=30) or "{}"))
        store.internal_kv_del(name, False, None, timeout=30)


def secret_values(config: Config) -> dict[str, str]:
    names = [*config.cluster.secrets, *(name for env in members(config.env).values() for name in env.secrets)]
    if unset := [name for name in names if name not in os.environ]:
        raise UserError(f"The secret {unset[0]} is not set in the environment")
    return {name: os.environ[name] for name in names}
