"""Macro-actions: one reply, several actions."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rlray.config import SteppedSection
from rlray.data.history import History, Message, user
from rlray.data.task import Task
from rlray.envs.base import Env, Outcome
from rlray.errors import UserError

T = TypeVar("T")


def without_thinking(reply: str) -> str:
    """Whether the template or the model opened the block, and closed or not."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


def lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()] or [""]


def macro_instruction(config: SteppedSection) -> str:
    return f"You may give up to {config.max_actions} actions, one per line." if config.max_actions > 1 else ""


def with_note(history: History, note: str) -> History:
    """A copy with `note` at the end of the last user message, since many templates refuse two in a row."""
    messages = list(history)
    last = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    if note and last is None:
        messages.append(user(note))
    elif note and last is not None:
        if "token_ids" in messages[last].extra:
            raise UserError("A prompt of token ids leaves no room for the environment's own text. Give it as text.")
        messages[last] = replace(messages[last], content=f"{messages[last].content}\n\n{note}")
    return History(messages, history.tools)


def together(outcomes: Sequence[Outcome], messages: Sequence[Message]) -> Outcome:
    """The outcome of a reply whose actions had these."""
    steps = [step for outcome in outcomes for step in outcome.each_step]
    rewards = [step.reward for step in steps if step.reward is not None]
    reward, invalid = math.fsum(rewards) if rewards else None, any(outcome.invalid for outcome in outcomes)
    return replace(outcomes[-1], messages=messages, reward=reward, invalid=invalid, steps=steps)


async def run_actions(actions: Sequence[T], act: Callable[[T], Awaitable[Outcome]], config: SteppedSection) -> Outcome:
    """Runs them in order, until the end, an invalid one or `max_actions`. The model is told what did not run."""
    outcomes = []
    for action in actions[: config.max_actions]:
        outcomes.append(outcome := await act(action))
        if outcome.done or outcome.truncated or outcome.invalid:
            break
    if len(actions) == 1:
        return outcome
    # A refusal does not say where the actions before it have led.
    shown = outcomes if config.macro_observations == "all" else outcomes[-2 if outcome.invalid else -1 :]
    texts = [message.content for each in shown for message in each.messages]
    if (ran := len(outcomes) - outcome.invalid) < len(actions):
        texts.append(f"{ran} of your {len(actions)} actions ran.")
    return together(outcomes, [user("\n\n".join(texts))])


class MacroEnv:
    """Gives an Env each line of a reply as a reply of its own."""

    def __init__(self, env: Env, config: SteppedSection) -> None:
        self._env, self._config = env, config

    async def reset(self, task: Task) -> History:
        return with_note(await self._env.reset(task), macro_instruction(self._config))

    async def step(self, reply: Message) -> Outcome:
        if reply.tool_calls:
            return await self._env.step(reply)
        actions = [replace(reply, content=line) for line in lines(without_thinking(reply.content))]
        return await run_actions(actions, self._env.step, self._config)
