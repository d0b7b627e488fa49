"""Adds the tools of `env.tools` to any Env."""

from dataclasses import replace

from rlray.data.history import History, Message
from rlray.data.task import Task
from rlray.envs.base import Env, Outcome
from rlray.errors import UserError
from rlray.tools.toolbox import Toolbox, name_of


class ToolEnv:
    """Wraps an Env, and answers the model's calls of the toolbox's tools.

    The inner Env gets the replies that call nothing, and the calls of tools that it offers itself. It has
    `max_inner_turns` turns, and the toolbox has `max_tool_turns`.
    """

    def __init__(self, inner: Env, toolbox: Toolbox, max_inner_turns: int, max_tool_turns: int) -> None:
        self._inner = inner
        self._toolbox = toolbox
        self._max_inner_turns = max_inner_turns
        self._max_tool_turns = max_tool_turns
        self._inner_turns = 0
        self._tool_turns = 0
        self._inner_tool_names: set[str] = set()

    async def reset(self, task: Task) -> History:
        self._inner_turns = 0
        self._tool_turns = 0
        history = await self._inner.reset(task)
        self._inner_tool_names = {name_of(schema) for schema in history.tools}
        clashes = self._inner_tool_names & {name_of(schema) for schema in self._toolbox.schemas}
        if clashes:
            raise UserError(f"env.tools: the environment has a tool of its own named {min(clashes)}")
        return History(history, [*history.tools, *self._toolbox.schemas])

    async def step(self, reply: Message) -> Outcome:
        inner_calls = tuple(call for call in reply.tool_calls if call.name in self._inner_tool_names)
        toolbox_calls = tuple(call for call in reply.tool_calls if call.name not in self._inner_tool_names)
        if not toolbox_calls and not reply.malformed_call:
            return await self._step_inner(reply)
        if self._tool_turns >= self._max_tool_turns:
            return Outcome(truncated=True)
        self._tool_turns += 1
        results = await self._toolbox.answer(replace(reply, tool_calls=toolbox_calls))
        if not inner_calls:
            return Outcome(results, invalid=bool(reply.malformed_call))

        outcome = await self._step_inner(replace(reply, tool_calls=inner_calls))
        # Most templates match results with calls by their order alone.
        positions = {call.id: position for position, call in enumerate(reply.tool_calls)}
        messages = [*results, *outcome.messages]
        messages.sort(key=lambda message: positions.get(message.extra.get("tool_call_id"), len(positions)))
        return replace(outcome, messages=messages)

    async def _step_inner(self, reply: Message) -> Outcome:
        outcome = await self._inner.step(reply)
        self._inner_turns += 1
        if not outcome.done and self._inner_turns >= self._max_inner_turns:
            return replace(outcome, truncated=True)
        return outcome
