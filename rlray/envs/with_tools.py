"""Gives any Env tools."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace

from rlray.config import ToolSettings
from rlray.data.history import History, Message
from rlray.data.task import Task
from rlray.envs.base import Env, EnvProvider, Outcome
from rlray.errors import UserError
from rlray.tools.toolbox import Toolbox, Tools, name_of


class ToolEnv:
    """Answers calls itself. The inner Env gets the replies without calls, and the calls of its own tools."""

    def __init__(self, inner: Env, toolbox: Toolbox, inner_turns: int, tool_turns: int) -> None:
        self._inner, self._toolbox = inner, toolbox
        self._limits = inner_turns, tool_turns

    async def reset(self, task: Task) -> History:
        self._inner_turns, self._tool_turns = self._limits
        history = await self._inner.reset(task)
        self._theirs = set(map(name_of, history.tools))
        if both := self._theirs.intersection(map(name_of, self._toolbox.schemas)):
            raise UserError(f"env.tools: the environment has a tool of its own named {min(both)}")
        return History(history, [*history.tools, *self._toolbox.schemas])

    async def step(self, reply: Message) -> Outcome:
        theirs = tuple(call for call in reply.tool_calls if call.name in self._theirs)
        ours = tuple(call for call in reply.tool_calls if call.name not in self._theirs)
        if not (ours or reply.malformed_call):
            return await self._pass_on(reply)
        if not self._tool_turns:
            return Outcome(truncated=True)
        self._tool_turns -= 1
        results = await self._toolbox.answer(replace(reply, tool_calls=ours))
        if not theirs:
            return Outcome(results, invalid=bool(reply.malformed_call))
        outcome = await self._pass_on(replace(reply, tool_calls=theirs))
        # Most templates match results with calls by their order alone.
        places = {call.id: place for place, call in enumerate(reply.tool_calls)}
        messages = [*results, *outcome.messages]
        messages.sort(key=lambda message: places.get(message.extra.get("tool_call_id"), len(places)))
        return replace(outcome, messages=messages)

    async def _pass_on(self, reply: Message) -> Outcome:
        outcome = await self._inner.step(reply)
        self._inner_turns -= 1
        return outcome if outcome.done or self._inner_turns > 0 else replace(outcome, truncated=True)


class ToolProvider:
    def __init__(self, inner: EnvProvider, settings: ToolSettings) -> None:
        self._inner, self._tools, self._tool_turns = inner, Tools(settings), settings.max_tool_turns
        self.max_turns = inner.max_turns + self._tool_turns

    async def start(self) -> None:
        await self._tools.start()
        await self._inner.start()

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Env]:
        async with self._tools.open() as toolbox, self._inner.open(task) as inner:
            yield ToolEnv(inner, toolbox, self._inner.max_turns, self._tool_turns)

    def others_are_playing(self) -> None:
        self._inner.others_are_playing()

    async def aclose(self) -> None:
        async with contextlib.aclosing(self._inner):
            await self._tools.aclose()


def with_tools(provider: EnvProvider, settings: ToolSettings) -> EnvProvider:
    return ToolProvider(provider, settings) if settings.tools else provider
