"""An OpenEnv session as an Env."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from rlray.config import OpenEnvConfig
from rlray.data.history import History, Message, ToolCall, tool_result, user
from rlray.data.task import Task
from rlray.envs.base import Outcome
from rlray.envs.macro import macro_instruction, run_actions, together, with_note, without_thinking
from rlray.envs.openenv import tools
from rlray.envs.openenv.actions import ActionError, ActionFormat
from rlray.envs.openenv.client import Observation, ServerError, Session, SessionPool
from rlray.envs.openenv.functions import UserFunctions
from rlray.envs.openenv.observations import render_observation
from rlray.envs.openenv.tasks import reset_arguments
from rlray.envs.openenv.web import fetch_action_schema, from_any_replica
from rlray.errors import TaskError
from rlray.tasks.prompts import conversation
from rlray.tools.toolbox import MAX_CALLS, clipped, refusals

NO_TASK = "(The environment has said nothing yet.)"


class OpenEnv:
    def __init__(
        self, config: OpenEnvConfig, schema: dict[str, Any], own: UserFunctions, session: Session, first: Observation
    ) -> None:
        self._config, self._schema, self._own = config, schema, own
        self.session, self.first, self.actions = session, first, ActionFormat(schema)
        self._begun = False

    async def reset(self, task: Task) -> History:
        """The session is opened with a reset, so only a second try sends another."""
        if self._begun:
            self.first = await self.session.call("reset", reset_arguments(self._config, task))
        if self.first.done:
            raise TaskError("the environment was done right after its reset")
        self._begun, self._latest = True, self.first.fields
        self._seen: dict[str, Any] = {}
        self._tools = [] if self._config.parse else await tools.discover(self.session, self._schema)
        text = await self._render()
        self._seen = self._latest
        if task.prompt is None:
            history = History([user(text or NO_TASK)]).with_system(self._config.system_prompt)
        else:
            history = with_note(conversation(task.prompt, self._config.system_prompt), text)
        if self._tools:
            return History(history, self._tools)
        how = ["" if self._config.parse else self.actions.instruction, macro_instruction(self._config)]
        return with_note(history, " ".join(filter(None, how)))

    async def step(self, reply: Message) -> Outcome:
        if self._tools:
            return await self._call_tools(reply)
        text = without_thinking(reply.content)
        if self._config.parse:
            try:
                outcome = await run_actions(await self._own.parse(text), self._send, self._config)
            except ActionError as error:
                return _refused(str(error))
        else:
            pieces = self.actions.split(text) if self._config.max_actions > 1 else [text]
            outcome = await run_actions(pieces, self._read_and_send, self._config)
        self._seen = self._latest
        return outcome

    async def _read_and_send(self, text: str) -> Outcome:
        try:
            return await self._send(self.actions.parse(text))
        except ActionError as error:
            return _refused(str(error))

    async def _send(self, action: dict[str, Any]) -> Outcome:
        try:
            observation = await self._step(action)
        except ActionError as error:
            return _refused(str(error))
        self._latest = observation.fields
        text = "" if observation.done else await self._render()
        if self._config.macro_observations == "all":
            self._seen = self._latest
        return Outcome([user(text or "(no observation)")], observation.reward, observation.done, observation.fields)

    async def _call_tools(self, reply: Message) -> Outcome:
        """A tool server may never finish, so a reply that calls nothing is the end."""
        if reply.malformed_call:
            return Outcome([tool_result(None, f"Error: {reply.malformed_call}")], invalid=True)
        if not reply.tool_calls:
            return Outcome(done=True)
        outcomes: list[Outcome] = []
        for call in reply.tool_calls[:MAX_CALLS]:
            outcomes.append(await self._call_tool(call))
            if outcomes[-1].done:
                break
        return together(outcomes, [message for outcome in outcomes for message in outcome.messages] + refusals(reply))

    async def _call_tool(self, call: ToolCall) -> Outcome:
        try:
            observation = await self._step({"type": "call_tool", "tool_name": call.name, "arguments": call.arguments})
        except ActionError as error:
            return Outcome([tool_result(call, f"Error: {error}")], invalid=True)
        text = tools.result_text(observation.fields)
        if self._config.render:
            text = await self._own.render(observation.fields)
        text = clipped(text, self._config.tool_max_chars)
        return Outcome([tool_result(call, text)], observation.reward, observation.done, observation.fields)

    async def _step(self, action: dict[str, Any]) -> Observation:
        """Raises an ActionError if the server blames the action."""
        try:
            return await self.session.call("step", action)
        except ServerError as error:
            message, pattern = str(error.data.get("message")), self._config.action_errors
            blamed = error.code == "EXECUTION_ERROR" and pattern and re.search(pattern, message)
            if error.code != "VALIDATION_ERROR" and not blamed:
                raise
            reasons = [f"{'.'.join(map(str, e.get('loc', ())))}: {e.get('msg')}" for e in error.data.get("errors", ())]
            raise ActionError(f"That is not a valid action. {'; '.join(reasons) or message}") from None

    async def _render(self) -> str:
        if self._config.render:
            return await self._own.render(self._latest)
        return render_observation(self._config, self._latest, self._seen)


def _refused(reason: str) -> Outcome:
    return Outcome([user(reason)], invalid=True)


class OpenEnvProvider:
    def __init__(self, config: OpenEnvConfig) -> None:
        self._config = config
        self._pool, self._own = SessionPool(config), UserFunctions(config)
        self.max_turns = config.max_turns

    async def start(self) -> None:
        await self._own.start()
        schema = await asyncio.to_thread(from_any_replica, self._config, fetch_action_schema)
        self._env = partial(OpenEnv, self._config, schema, self._own)

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[OpenEnv]:
        async with self._pool.session(reset_arguments(self._config, task)) as (session, first):
            yield self._env(session, first)

    def others_are_playing(self) -> None:
        self._pool.note_use()

    async def aclose(self) -> None:
        await self._own.aclose()
