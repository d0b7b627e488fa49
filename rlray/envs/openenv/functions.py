"""Runs the user's `env.render` and `env.parse` in worker processes, so that one that hangs can be killed.

Run as a module, this file is the worker.
"""

import json
import traceback
from collections.abc import Callable
from typing import Any

from rlray.config import OpenEnvConfig
from rlray.envs.openenv.actions import ActionError
from rlray.errors import TaskError
from rlray.user_code import find_callable
from rlray.workers import Pool, Service

WORKERS = 2


class UserFunctions:
    """The generator's side of the workers. If the config names neither function, no worker is started."""

    def __init__(self, config: OpenEnvConfig) -> None:
        configured = {"render": config.render, "parse": config.parse}
        self._names = {key: name for key, name in configured.items() if name}
        label = " or ".join(f"env.{key}" for key in self._names)
        self._pool = Pool(__name__, self._names, WORKERS, label)
        self._timeout = config.step_timeout

    async def start(self) -> None:
        """Starts the workers. Raises a UserError if a function cannot be imported."""
        if self._names:
            await self._pool.start()

    async def render(self, observation: dict[str, Any]) -> str:
        """Returns the text that `env.render` makes of an observation."""
        match await self._call("render", observation):
            case str(text):
                return text.encode(errors="replace").decode()
            case other:
                raise TaskError(f"env.render should return text, not {other!r:.80}")

    async def parse(self, reply: str) -> list[dict[str, Any]]:
        """Returns the actions that `env.parse` finds in a reply. Raises an ActionError if it finds none."""
        match await self._call("parse", reply):
            case None | []:
                raise ActionError("That is not a valid action.")
            case dict(action):
                return [action]
            case list(actions) if all(isinstance(action, dict) for action in actions):
                return actions
            case other:
                raise TaskError(f"env.parse should return a dict, a list of dicts or None, not {other!r:.80}")

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _call(self, key: str, argument: Any) -> Any:
        try:
            reply = await self._pool.ask({"key": key, "argument": argument}, self._timeout)
        except TaskError as error:
            reply = {"error": str(error)}
        if "late" in reply:
            raise TaskError(f"env.{key} failed: it took more than {self._timeout:g} s (env.step_timeout)")
        if "refusal" in reply:
            raise ActionError(reply["refusal"].encode(errors="replace").decode() or "That is not a valid action.")
        if "error" in reply:
            raise TaskError(f"env.{key} failed: {reply['error']}")
        return reply["value"]


class FunctionService(Service):
    """The worker's side: it imports the functions and calls them."""

    def load(self, functions: dict[str, str]) -> None:
        self._functions = {key: find_callable(f"env.{key}", name) for key, name in functions.items()}

    def answer(self, request: dict[str, Any]) -> None:
        key = request["key"]
        self.reply(request, _call_function(key, self._functions[key], request["argument"]))


def _call_function(key: str, function: Callable[[Any], Any], argument: Any) -> dict[str, Any]:
    try:
        # The round trip makes a value that is not JSON an error. It would otherwise be sent as its repr.
        return {"value": json.loads(json.dumps(function(argument)))}
    except Exception as error:  # noqa: BLE001 - Whatever the user's function raises goes back to the user.
        if key == "parse" and isinstance(error, ValueError):
            return {"refusal": str(error)}  # The model is told this.
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    FunctionService().run()
