"""Episodes that the user's own agent drives: `async def run(task, llm)`, or a command."""

import asyncio
import contextlib
import copy
import inspect
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlray.config import ENV_PART, AgentConfig, CommandConfig, SamplingConfig
from rlray.data.history import History, Message
from rlray.data.observation import EnvStep
from rlray.data.task import Task
from rlray.data.trajectory import Ending, Parts, Trajectory
from rlray.endpoint.server import Endpoint, open_endpoint
from rlray.envs.python import code_name, finite_or_none, load_code
from rlray.envs.threads import run_on_shared_loop
from rlray.errors import ContextFullError, LimitError, TaskError, UserError
from rlray.generator.api_calls import ApiCalls, Sample
from rlray.generator.command import Command
from rlray.generator.llm import LLM, Calls, CallTools
from rlray.generator.recorder import EpisodeRecorder, Sampled
from rlray.tools.toolbox import Toolbox

AnyAgentConfig = AgentConfig | CommandConfig
_NO_REPLY = "the agent returned without a reply of the model"


class AgentFunction:
    """The user's agent function. The constructor imports it and checks its form."""

    def __init__(self, config: AgentConfig) -> None:
        self._block_timeout = config.block_timeout
        self._name = code_name(config)
        self._function = load_code(config, "task", "llm")
        function = self._function.func
        if not inspect.iscoroutinefunction(function) and not inspect.iscoroutinefunction(type(function).__call__):
            raise UserError(f"env.code: {self._name} should be written as `async def run(task, llm)`")

    async def __call__(self, task: Task, llm: LLM) -> Any:
        """Returns the function's result, or the LimitError that ended it."""
        own_task = copy.deepcopy(task)  # The group's other episodes share the original.
        return await run_on_shared_loop(self._name, self._block_timeout, self._run_until_limit, own_task, llm)

    async def _run_until_limit(self, task: Task, llm: LLM) -> Any:
        try:
            return await self._function(task, llm)
        except* LimitError as limits:  # If the agent uses a TaskGroup, the error comes inside a group.
            limit: Any = limits
        while isinstance(limit, BaseExceptionGroup):
            limit = limit.exceptions[0]
        return limit


class Agent:
    """A function or a command, with the endpoint through which it may reach the model."""

    def __init__(self, config: AnyAgentConfig, program: AgentFunction | Command, endpoint: Endpoint) -> None:
        self.config = config
        self.slots: contextlib.AbstractAsyncContextManager[Any] = contextlib.nullcontext()
        """An episode holds one while it runs."""
        if config.type == "command":
            self.slots = asyncio.Semaphore(config.max_processes)
        self._program = program
        self._endpoint = endpoint
        self._notices: set[str] = set()

    async def run(
        self, task: Task, sample: Sample, call_tools: CallTools, toolbox: Toolbox, sampling: SamplingConfig
    ) -> tuple[Any, LimitError | None]:
        """Returns (the agent's result, None), or (None, the limit that ended it)."""

        async def chat(history: History, max_tokens: int | None) -> Message:
            return (await sample(history, max_tokens, ())).message

        api_calls = ApiCalls(sample, sampling, self._notices)
        async with Calls() as calls:
            with self._endpoint.episode(partial(calls.run, api_calls.answer)) as access:
                llm = LLM(calls, chat, call_tools, toolbox.schemas, f"{access.root_url}/v1", access.api_key)
                try:
                    returned = await self._program(task, llm)
                except TaskError:
                    if api_calls.limit is None:
                        raise
                    returned = api_calls.limit  # It has died of the API's error, as a function does of a LimitError.
        return (None, returned) if isinstance(returned, LimitError) else (returned, None)


@contextlib.asynccontextmanager
async def open_agent(config: AnyAgentConfig) -> AsyncIterator[Agent]:
    program: AgentFunction | Command
    if config.type == "command":
        program = Command(config)
    else:
        program = await asyncio.to_thread(AgentFunction, config)  # An import may be slow, and heartbeats must go on.
    async with open_endpoint(config.endpoint_host) as endpoint:
        yield Agent(config, program, endpoint)


async def run_agent_episode(
    agent: Agent, task: Task, recorder: EpisodeRecorder, toolbox: Toolbox, needs_reward: bool = True
) -> Trajectory:
    """Runs the agent on one task. Its calls of the model go to `recorder`. Distillation needs no reward."""
    calls = _BudgetedCalls(recorder, toolbox, agent.config)
    returned, limit = await agent.run(task, calls.sample, calls.call_tools, toolbox, recorder.sampling)
    if not recorder.turns:
        raise limit or TaskError(_NO_REPLY)

    reward, parts = _reward_and_parts(returned)
    env_steps = []
    if reward is not None:
        recorder.turns[-1].rewards.append(reward)
        env_steps.append(EnvStep(None, reward))
    elif any(function.weight for function in agent.config.reward_functions):
        reward = 0.0  # The reward functions will add theirs.
    elif not needs_reward:
        reward = 0.0
    elif limit is None:
        raise TaskError("the agent returned no reward, and there is no env.reward to give one")
    ending = "context" if isinstance(limit, ContextFullError) else calls.ending
    return Trajectory(
        recorder.seed,
        calls.transcript.history,
        recorder.segments,
        recorder.turns,
        ending,
        reward,
        parts=parts,
        env_steps=env_steps,
    )


async def first_agent_prompt(agent: Agent, task: Task, toolbox: Toolbox) -> History:
    """Runs the agent up to its first call of the model, and returns the conversation of that call."""
    prompt: asyncio.Future[History] = asyncio.get_running_loop().create_future()

    async def capture_prompt(history: History, max_tokens: int | None, stop: Sequence[str]) -> Sampled:
        if not prompt.done():
            prompt.set_result(history.with_system(agent.config.system_prompt))
        return await asyncio.Future()  # No reply comes: the agent is cancelled here.

    running: asyncio.Future[Any] = asyncio.create_task(
        agent.run(task, capture_prompt, toolbox.answer, toolbox, SamplingConfig())
    )
    try:
        await asyncio.wait([running, prompt], return_when=asyncio.FIRST_COMPLETED)
    finally:
        running.cancel()
        await asyncio.wait([running])
    if not prompt.done():
        running.result()  # Raises the agent's own error, if it had one.
        raise TaskError(_NO_REPLY)
    return prompt.result()


def _reward_and_parts(returned: Any) -> tuple[float | None, Parts]:
    """Reads an agent's result: a number, None, or a dict with `reward` and further named parts."""
    if not isinstance(returned, Mapping):
        return finite_or_none(returned, "the agent's reward"), {}
    if "reward" not in returned:
        raise TaskError(f"the agent's dict of named parts needs the key 'reward', and has only {list(returned)}")
    parts = {f"{ENV_PART}/{name}": finite_or_none(part, f"the agent's {name!r}") for name, part in returned.items()}
    reward = parts.pop(f"{ENV_PART}/reward")
    return reward, parts


class _BudgetedCalls:
    """Serves one episode's calls of the model and the tools. Raises a LimitError for a call beyond a budget."""

    def __init__(self, recorder: EpisodeRecorder, toolbox: Toolbox, config: AnyAgentConfig) -> None:
        self.transcript = Transcript()
        self.ending: Ending = "done"
        self._recorder = recorder
        self._toolbox = toolbox
        self._config = config
        self._tool_turns = 0
        self._reservations: list[int] = []
        """For each call in progress, the most tokens that it may sample."""
        self._call_ended = asyncio.Event()

    async def sample(self, history: History, max_tokens: int | None, stop: Sequence[str]) -> Sampled:
        history = history.with_system(self._config.system_prompt)
        wanted = self._recorder.sampling.max_tokens
        if max_tokens is not None:
            wanted = min(wanted, max_tokens)
        reserved = await self._reserve_tokens(wanted)
        try:
            sampled = await self._recorder.sample(history, reserved, stop)
        finally:
            self._reservations.remove(reserved)
            self._call_ended.set()
        self.transcript.add(history, sampled.message)
        return sampled

    async def call_tools(self, reply: Message) -> list[Message]:
        if reply.tool_calls or reply.malformed_call:
            self._tool_turns += 1
        if self._tool_turns > self._config.max_tool_turns:
            self.ending = "max_turns"
            raise LimitError(f"the episode has used tools {self._config.max_tool_turns} times (env.max_tool_turns)")
        return await self._toolbox.answer(reply)

    async def _reserve_tokens(self, wanted: int) -> int:
        """Reserves up to `wanted` tokens of the episode's budget for one call, and returns how many.

        Near the end of the budget a call waits for the calls in progress, so that together they keep to it.
        """
        while self._reservations and self._available_tokens(wanted) < wanted:
            self._call_ended.clear()
            await self._call_ended.wait()
        if len(self._recorder.turns) + len(self._reservations) >= self._config.max_turns:
            self.ending = "max_turns"
            raise LimitError(f"the episode has had its {self._config.max_turns} replies (env.max_turns)")
        reserved = self._available_tokens(wanted)
        if reserved <= 0:
            self.ending = "max_tokens"
            budget = self._config.max_episode_tokens
            raise LimitError(f"the episode has had its {budget} tokens (env.max_episode_tokens)")
        self._reservations.append(reserved)
        return reserved

    def _available_tokens(self, wanted: int) -> int:
        """Returns how many of the `wanted` tokens are neither sampled nor reserved yet."""
        budget = self._config.max_episode_tokens
        if budget is None:
            return wanted
        return min(wanted, budget - self._recorder.sampled_tokens - sum(self._reservations))


class Transcript:
    """An agent's calls of the model as one History, in the order of the replies.

    Each call adds the messages that its conversation did not hold yet, and then the reply. A call that continues no
    earlier conversation, as after a rewrite or in a sub-agent, opens a new one. Each message is tagged with the number
    of its `conversation`, and a sampled one also with that of its `turn`.
    """

    def __init__(self) -> None:
        self.history = History()
        self._conversations: list[list[Message]] = []
        self._turns = 0

    def add(self, prompt: History, reply: Message) -> None:
        messages = list(prompt)
        if prompt.unfinished_reply is not None:
            messages.pop()  # The reply includes it.
        number = self._conversation_continued_by(messages)
        if number is None:
            number = len(self._conversations)
            self._conversations.append([])
        new_messages = messages[len(self._conversations[number]) :]
        self._conversations[number] = [*messages, reply]

        self.history.extend(_tagged(message, conversation=number) for message in new_messages)
        self.history.append(_tagged(reply, conversation=number, turn=self._turns))
        self.history.tools += [tool for tool in prompt.tools if tool not in self.history.tools]
        self._turns += 1

    def _conversation_continued_by(self, messages: list[Message]) -> int | None:
        """Returns the number of the longest conversation that `messages` start with. Of equal ones, the latest."""
        matches = [
            (len(conversation), number)
            for number, conversation in enumerate(self._conversations)
            if messages[: len(conversation)] == conversation
        ]
        if not matches:
            return None
        _, number = max(matches)
        return number


def _tagged(message: Message, **tags: int) -> Message:
    return replace(message, extra=message.extra | tags)
