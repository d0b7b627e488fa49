"""An OpenEnv session as an Env. The server's actions are either read from the reply's text, or are tool calls."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rlray.config import OpenEnvConfig
from rlray.data.history import History, Message, ToolCall, tool_result, user
from rlray.data.task import Task
from rlray.data.thinking import after_thinking
from rlray.envs.base import Outcome
from rlray.envs.macro import macro_instruction, merge_outcomes, run_actions, with_note
from rlray.envs.openenv.actions import ActionError, ActionFormat
from rlray.envs.openenv.blame import ended_by_a_validator, rejection
from rlray.envs.openenv.client import Observation, ServerError, Session, SessionPool
from rlray.envs.openenv.functions import UserFunctions
from rlray.envs.openenv.observations import render_observation, without_incidentals
from rlray.envs.openenv.tasks import reset_arguments
from rlray.envs.openenv.web import fetch_action_schema, from_any_replica
from rlray.errors import TaskError
from rlray.tasks.prompts import conversation
from rlray.tools.toolbox import MAX_CALLS, clipped, refusals

NO_TASK = "(The environment has said nothing yet.)"


class OpenEnv:
    """The Env of one episode on a server. It is given a session that has just been reset."""

    def __init__(
        self,
        config: OpenEnvConfig,
        action_schema: dict[str, Any],
        functions: UserFunctions,
        session: Session,
        first_observation: Observation,
        reconnect: Callable[[], Awaitable[tuple[Session, Observation]]],
    ) -> None:
        """`reconnect` replaces the session with a new one, which it resets alike."""
        self.session = session
        self.first_observation = first_observation
        self.action_format = ActionFormat(action_schema)
        self._config = config
        self._action_schema = action_schema
        self._functions = functions
        self._reconnect = reconnect
        self._steps: list[tuple[dict[str, Any], Observation]] = []
        """The actions since the reset that the server took, with its answers."""
        self._session_has_ended = False
        self._needs_reset = False
        """Only a second try sends another reset."""
        self._reply_is_empty = False
        self._tools: list[dict[str, Any]] = []
        self._latest_fields: dict[str, Any] = {}
        self._shown_fields: dict[str, Any] = {}
        """The last observation that the model saw. What the next one repeats of it is left out."""

    async def reset(self, task: Task) -> History:
        self._steps = []
        if self._session_has_ended:
            self.session, self.first_observation = await self._reconnect()
            self._session_has_ended = False
        elif self._needs_reset:
            self.first_observation = await self.session.call("reset", reset_arguments(self._config, task))
        if self.first_observation.done:
            raise TaskError("the environment was done right after its reset")
        self._needs_reset = True
        if not self._config.parse:
            self._tools = await _list_tools(self.session, self._action_schema)
        self._latest_fields = self.first_observation.fields
        self._shown_fields = {}
        text = await self._render_latest()
        self._shown_fields = self._latest_fields

        if task.prompt is None:
            history = History([user(text or NO_TASK)]).with_system(self._config.system_prompt)
        else:
            history = with_note(conversation(task.prompt, self._config.system_prompt), text)
        if self._tools:
            return History(history, self._tools)
        format_instruction = "" if self._config.parse else self.action_format.instruction
        return with_note(history, f"{format_instruction} {macro_instruction(self._config)}".strip())

    async def step(self, reply: Message) -> Outcome:
        if self._tools:
            return await self._call_tools(reply)
        text = after_thinking(reply.content).strip()
        self._reply_is_empty = not text.strip()
        if self._config.parse:
            try:
                actions = await self._functions.parse(text)
            except ActionError as error:
                return _invalid_action(error)
            outcome = await run_actions(actions, self._run_action, self._config)
        else:
            pieces = self.action_format.split(text) if self._config.max_actions > 1 else [text]
            outcome = await run_actions(pieces, self._parse_and_run_action, self._config)
        self._shown_fields = self._latest_fields
        return outcome

    async def _parse_and_run_action(self, text: str) -> Outcome:
        try:
            action = self.action_format.parse(text)
        except ActionError as error:
            return _invalid_action(error)
        return await self._run_action(action)

    async def _run_action(self, action: dict[str, Any]) -> Outcome:
        try:
            observation = await self.send_step(action)
        except ActionError as error:
            return replace(_invalid_action(error), truncated=self._session_has_ended)
        self._latest_fields = observation.fields
        text = "" if observation.done else await self._render_latest()
        if self._config.macro_observations == "all":
            self._shown_fields = self._latest_fields
        return Outcome([user(text or "(no observation)")], observation.reward, observation.done, observation.fields)

    async def _call_tools(self, reply: Message) -> Outcome:
        """Runs a reply's tool calls. A tool server may never say `done`, so a reply without calls ends the episode."""
        if reply.malformed_call:
            return Outcome([tool_result(None, f"Error: {reply.malformed_call}")], invalid=True)
        if not reply.tool_calls:
            return Outcome(done=True)
        outcomes: list[Outcome] = []
        results: list[Message] = []
        for call in reply.tool_calls[:MAX_CALLS]:
            outcome = await self._call_tool(call)
            outcomes.append(outcome)
            results += outcome.messages
            if outcome.done or outcome.truncated:
                break
        return merge_outcomes(outcomes, results + refusals(reply))

    async def _call_tool(self, call: ToolCall) -> Outcome:
        action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        try:
            observation = await self.send_step(action)
        except ActionError as error:
            return Outcome([tool_result(call, f"Error: {error}")], invalid=True, truncated=self._session_has_ended)
        text = tool_result_text(observation.fields)  # Also with `env.render`, since it raises for an unreachable tool.
        if self._config.render:
            text = await self._functions.render(observation.fields)
        text = clipped(text, self._config.tool_max_chars)
        return Outcome([tool_result(call, text)], observation.reward, observation.done, observation.fields)

    async def send_step(self, action: dict[str, Any]) -> Observation:
        """Sends one action. Raises an ActionError if the server's error is the action's fault."""
        try:
            observation = await self.session.call("step", action)
        except ServerError as error:
            fields = set(self._action_schema.get("properties", ()))
            reason = rejection(error, action, fields, self._config.action_errors)
            if reason is None and error.code == "EXECUTION_ERROR" and self._reply_is_empty:
                # Running the episode again would spare the model the cost of saying nothing.
                reason = str(error.data.get("message"))
            if reason is None:
                raise
            if ended_by_a_validator(error):
                self._session_has_ended = not await self._replay()
            raise ActionError(f"That is not a valid action. {reason}") from None
        self._steps.append((action, observation))
        return observation

    async def _replay(self) -> bool:
        """Repeats the episode so far in a new session. Returns whether the server gave the same answers."""
        self.session, first_observation = await self._reconnect()
        if not _are_alike(first_observation, self.first_observation):
            return False
        for action, observation in self._steps:
            if not _are_alike(await self.session.call("step", action), observation):
                return False
        return True

    async def _render_latest(self) -> str:
        if self._config.render:
            return await self._functions.render(self._latest_fields)
        return render_observation(self._config, self._latest_fields, self._shown_fields)


@contextlib.asynccontextmanager
async def connect_openenv(
    config: OpenEnvConfig, progress_timeout: float | None = None
) -> AsyncIterator[Callable[[Task], contextlib.AbstractAsyncContextManager[OpenEnv]]]:
    """Yields the EnvFactory of a server. `progress_timeout` bounds the wait for a full server: see SessionPool."""
    pool = SessionPool(config, progress_timeout)
    async with contextlib.aclosing(UserFunctions(config)) as functions:
        await functions.start()
        ask = partial(fetch_action_schema, timeout=config.connect_timeout)
        action_schema = await asyncio.to_thread(from_any_replica, config, ask)

        @contextlib.asynccontextmanager
        async def open_env(task: Task) -> AsyncIterator[OpenEnv]:
            async with contextlib.AsyncExitStack() as stack:

                async def connect() -> tuple[Session, Observation]:
                    await stack.aclose()  # The server may allow only one session.
                    return await stack.enter_async_context(pool.session(reset_arguments(config, task)))

                session, first_observation = await connect()
                yield OpenEnv(config, action_schema, functions, session, first_observation, connect)

        yield open_env


def _invalid_action(error: ActionError) -> Outcome:
    return Outcome([user(str(error))], invalid=True)


def _are_alike(a: Observation, b: Observation) -> bool:
    return (a.reward, a.done) == (b.reward, b.done) and without_incidentals(a.fields) == without_incidentals(b.fields)


def _may_have_tools(action_schema: dict[str, Any]) -> bool:
    """A server with tools declares the tool call as its action, or else the bare base class of actions."""
    fields = action_schema.get("properties", {}).keys() - {"metadata"}
    return fields in (set(), {"type"}) or {"type", "tool_name", "arguments"} <= fields


async def _list_tools(session: Session, action_schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the server's tools as function schemas. They are listed after each reset: a task may bring its own."""
    if not _may_have_tools(action_schema):
        return []
    try:
        listing = await session.call("step", {"type": "list_tools"})
    except ServerError as error:
        if error.code != "VALIDATION_ERROR":
            raise
        return []
    try:
        functions = [
            {"name": tool["name"], "description": tool.get("description") or "", "parameters": tool["input_schema"]}
            for tool in listing.fields["tools"]
        ]
    except (KeyError, TypeError):
        functions = []
    if not functions:
        raise TaskError(f"the server listed no tools: {listing.fields!r:.200}")
    return [{"type": "function", "function": function} for function in functions]


def tool_result_text(fields: dict[str, Any]) -> str:
    """Returns a tool call's result or error as text. Raises a TaskError if the server could not reach the tool."""
    match fields:
        case {"error": {"error_type": "transport_error", "message": message}}:
            raise TaskError(f"the server could not reach its tool: {message}")
        case {"error": {"message": message}} | {"error": str(message)} if message:
            return f"Error: {message}"
        case {"result": {"content": [{"type": str()}, *_] as blocks}}:  # An MCP result.
            return "\n".join(block.get("text") or f"({block.get('type')})" for block in blocks)
        case {"result": {"content": [], "data": result}} | {"result": result}:
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return json.dumps({name: value for name, value in fields.items() if name != "metadata"}, ensure_ascii=False)
