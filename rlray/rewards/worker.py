"""The process that runs reward functions: one call at a time, until it becomes the one that async calls share."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlray.config import RewardFunction
from rlray.rewards.function import Call, Function
from rlray.workers import Service


class RewardService(Service):
    def load(self, functions: list[dict[str, Any]]) -> list[dict[str, bool]]:
        self._functions = [Function(RewardFunction(**spec)) for spec in functions]
        return [function.traits for function in self._functions]

    def answer(self, request: dict[str, Any]) -> None:
        if request["shared"]:
            self.runner.run(self._share(request))
        else:
            self._call_alone(request)

    def _call_alone(self, request: dict[str, Any]) -> None:
        """No event loop runs meanwhile, so a plain function may start its own."""
        call = self._call(request)
        try:
            returned = call.start()
            self.reply(request, call.reply(self.runner.run(returned) if inspect.iscoroutine(returned) else returned))
        except Exception as error:  # noqa: BLE001 - Whatever the user's function raises goes back to the user.
            self.reply(request, call.failure(error))

    async def _share(self, request: dict[str, Any] | None) -> None:
        reader = ThreadPoolExecutor(1)
        async with asyncio.TaskGroup() as calls:
            while request:
                calls.create_task(self._call_among_others(request))
                request = await asyncio.get_running_loop().run_in_executor(reader, self.read)

    async def _call_among_others(self, request: dict[str, Any]) -> None:
        """A call that waits too long is cancelled here, which spares the others a killed worker."""
        call, deadline = self._call(request), asyncio.timeout(request["timeout"])
        try:
            async with deadline:
                self.reply(request, call.reply(await call.start()))
        except Exception as error:  # noqa: BLE001 - Whatever the user's function raises goes back to the user.
            self.reply(request, {"late": True} if deadline.expired() else call.failure(error))

    def _call(self, request: dict[str, Any]) -> Call:
        return Call(self._functions[request["function"]], request["arguments"], request["state"])


if __name__ == "__main__":
    RewardService().run()
