"""The program of a reward worker process.

A worker runs one call at a time. From the first request that is marked `shared`, it runs async calls concurrently.

Functions run in its main thread, so they may use signals.
"""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlray.config import RewardFunction
from rlray.rewards.function import BUILT_IN, Call, Function
from rlray.workers import Service


class RewardService(Service):
    """Answers the requests of a `RewardPool`."""

    def load(self, functions: list[dict[str, Any]]) -> list[dict[str, bool]]:
        self._functions = [Function(RewardFunction(**spec)) for spec in functions]
        for spec, function in zip(functions, self._functions, strict=True):
            if spec["function"] in BUILT_IN and hasattr(function.target, "check_setup"):
                function.target.check_setup()
        return [function.traits for function in self._functions]

    def answer(self, request: dict[str, Any]) -> None:
        if request["shared"]:
            self.runner.run(self._serve_concurrently(request))
        else:
            self._answer_exclusive(request)

    def _answer_exclusive(self, request: dict[str, Any]) -> None:
        """Calls the function outside any event loop, so that a plain function may start its own."""
        call = self._prepare_call(request)
        try:
            returned = call.start()
            if inspect.iscoroutine(returned):
                returned = self.runner.run(returned)
            self.reply(request, call.success_reply(returned))
        except Exception as error:  # noqa: BLE001 - Whatever the user's function raises goes back to the user.
            self.reply(request, call.failure_reply(error))

    async def _serve_concurrently(self, request: dict[str, Any] | None) -> None:
        """Answers this request and all later ones, each in a task of its own, until the input ends."""
        loop = asyncio.get_running_loop()
        reader = ThreadPoolExecutor(1)
        async with asyncio.TaskGroup() as calls:
            while request:
                calls.create_task(self._answer_shared(request))
                request = await loop.run_in_executor(reader, self.read)

    async def _answer_shared(self, request: dict[str, Any]) -> None:
        """Cancels the call if it times out. The pool would otherwise kill the worker, with all its other calls."""
        call = self._prepare_call(request)
        deadline = asyncio.timeout(request["timeout"])
        try:
            async with deadline:
                returned = await call.start()
                self.reply(request, call.success_reply(returned))
        except Exception as error:  # noqa: BLE001 - Whatever the user's function raises goes back to the user.
            if deadline.expired():
                self.reply(request, {"late": True})
            else:
                self.reply(request, call.failure_reply(error))

    def _prepare_call(self, request: dict[str, Any]) -> Call:
        function = self._functions[request["function"]]
        return Call(function, request["arguments"], request["trainer_state"])


if __name__ == "__main__":
    RewardService().run()
