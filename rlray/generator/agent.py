"""An episode that the user's own agent loop drives."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from rlray.config import ENV_PART, AgentConfig
from rlray.data.history import History, Message
from rlray.data.task import Task
from rlray.data.trajectory import Ending, EnvStep, Parts, Trajectory
from rlray.envs.own.agent import Agent
from rlray.envs.own.code import finite
from rlray.errors import ContextFullError, LimitError, TaskError
from rlray.generator.episode import Episode, Judge
from rlray.generator.llm import LLM, Answer
from rlray.generator.recorder import EpisodeRecorder
from rlray.tools.toolbox import Tools


class Transcript:
    """A log in the order of the replies. Each call adds what its conversation did not hold yet, then the reply.

    A call that continues no earlier conversation, as after a rewrite or in a sub-agent, opens the next one. Each
    message has the number of its `conversation`, and a sampled one also that of its `turn`.
    """

    def __init__(self) -> None:
        self.history = History()
        self._conversations: list[list[Message]] = []
        self._turns = 0

    def add(self, prompt: History, reply: Message) -> None:
        messages = list(prompt)[: None if prompt.unfinished_reply is None else -1]
        continued = [(len(said), n) for n, said in enumerate(self._conversations) if messages[: len(said)] == said]
        known, number = max(continued, default=(0, len(self._conversations)))
        self._conversations[number : number + 1] = [[*messages, reply]]
        self.history.extend(_tagged(message, conversation=number) for message in messages[known:])
        self.history.append(_tagged(reply, conversation=number, turn=self._turns))
        self.history.tools += [tool for tool in prompt.tools if tool not in self.history.tools]
        self._turns += 1


def _tagged(message: Message, **tags: int) -> Message:
    return replace(message, extra=message.extra | tags)


class _Calls:
    """One episode's calls of the model and the tools, within its budgets."""

    def __init__(self, policy: EpisodeRecorder, answer: Answer, config: AgentConfig) -> None:
        self._policy, self._answer, self._config = policy, answer, config
        self._tool_turns = 0
        self._under_way: list[int] = []
        """The most tokens that each may write."""
        self._ended = asyncio.Event()
        self.transcript = Transcript()
        self.ending: Ending = "done"

    async def chat(self, history: History, max_tokens: int | None) -> Message:
        longest, history = self._policy.sampling.max_tokens, history.with_system(self._config.system_prompt)
        allowed = await self._reserve(min(max_tokens or longest, longest))
        try:
            reply = await self._policy.chat(history, allowed)
        finally:
            self._under_way.remove(allowed)
            self._ended.set()
        self.transcript.add(history, reply)
        return reply

    async def answer(self, reply: Message) -> list[Message]:
        self._tool_turns += bool(reply.tool_calls or reply.malformed_call)
        if self._tool_turns > self._config.max_tool_turns:
            self.ending = "max_turns"
            raise LimitError(f"the episode has used tools {self._config.max_tool_turns} times (env.max_tool_turns)")
        return await self._answer(reply)

    async def _reserve(self, wanted: int) -> int:
        """Near the end of the token budget a call waits for those under way, so that together they keep to it."""
        budget, turns = self._config.max_episode_tokens, self._policy.turns
        while True:
            left = budget - sum(turn.end - turn.start for turn in turns) - sum(self._under_way) if budget else wanted
            if left >= wanted or not self._under_way:
                break
            self._ended.clear()
            await self._ended.wait()
        if len(turns) + len(self._under_way) >= self._config.max_turns:
            self.ending = "max_turns"
            raise LimitError(f"the episode has had its {self._config.max_turns} replies (env.max_turns)")
        if left <= 0:
            self.ending = "max_tokens"
            raise LimitError(f"the episode has had its {budget} tokens (env.max_episode_tokens)")
        self._under_way.append(min(wanted, left))
        return min(wanted, left)


class AgentEpisodes:
    def __init__(self, config: AgentConfig) -> None:
        self._config, self._agent, self._tools = config, Agent(config), Tools(config)

    async def start(self) -> None:
        await self._agent.start()
        await self._tools.start()

    @contextlib.asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Episode]:
        async with self._tools.open() as toolbox:
            yield partial(self._play, task, toolbox.answer, toolbox.schemas)

    async def first_prompt(self, task: Task) -> History:
        """Runs the agent up to its first call."""
        prompt: asyncio.Future[History] = asyncio.get_running_loop().create_future()

        async def chat(history: History, max_tokens: int | None) -> Message:
            if not prompt.done():
                prompt.set_result(history.with_system(self._config.system_prompt))
            return await asyncio.Future()

        async with self._tools.open() as toolbox, LLM(chat, toolbox.answer, toolbox.schemas) as llm:
            agent: asyncio.Future[Any] = asyncio.create_task(self._agent.run(task, llm))
            try:
                await asyncio.wait([agent, prompt], return_when=asyncio.FIRST_COMPLETED)
            finally:
                agent.cancel()
        if not prompt.done():
            agent.result()
            raise TaskError("the agent returned without a reply of the model")
        return prompt.result()

    def others_are_playing(self) -> None:
        """There is a place for every episode."""

    async def aclose(self) -> None:
        await self._tools.aclose()

    async def _play(
        self, task: Task, answer: Answer, tools: list[dict[str, Any]], policy: EpisodeRecorder, judge: Judge | None
    ) -> Trajectory:
        calls = _Calls(policy, answer, self._config)
        async with LLM(calls.chat, calls.answer, tools) as llm:
            returned, limit = await self._agent.run(task, llm)
        if not policy.turns:
            raise limit or TaskError("the agent returned without a reply of the model")
        reward, parts = _reward_and_parts(returned)
        judged = any(function.weight for function in self._config.reward_functions)
        if reward is None and not (limit or judged):
            raise TaskError("the agent returned no reward, and there is no env.reward to give one")
        if reward is not None:
            policy.turns[-1].rewards.append(reward)
        return Trajectory(
            policy.seed,
            calls.transcript.history,
            policy.segments,
            policy.turns,
            "context" if isinstance(limit, ContextFullError) else calls.ending,
            0.0 if reward is None and judged else reward,  # The functions add theirs.
            parts=parts,
            env_steps=[] if reward is None else [EnvStep(None, reward)],
        )


def _reward_and_parts(returned: Any) -> tuple[float | None, Parts]:
    if not isinstance(returned, Mapping):
        return finite(returned, "the agent's reward"), {}
    if "reward" not in returned:
        raise TaskError(f"the agent's dict of named parts needs the key 'reward', and has only {list(returned)}")
    parts = {f"{ENV_PART}/{name}": finite(part, f"the agent's {name!r}") for name, part in returned.items()}
    return parts.pop(f"{ENV_PART}/reward"), parts
