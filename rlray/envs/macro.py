"""Macro-actions, where one reply holds several actions, and the text helpers that environments share."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rlray.config import SteppedSection
from rlray.data.history import History, Message, user
from rlray.data.observation import EnvStep
from rlray.data.task import Task
from rlray.data.thinking import after_thinking
from rlray.envs.base import Env, Outcome
from rlray.errors import UserError

Action = TypeVar("Action")


def nonblank_lines(text: str) -> list[str]:
    """Returns the stripped lines of `text`. A blank text gives one empty line, so that it still is an action."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return lines or [""]


def macro_instruction(config: SteppedSection) -> str:
    """Returns the sentence that tells the model about macro-actions, or "" if they are off."""
    if config.max_actions == 1:
        return ""
    return f"You may give up to {config.max_actions} actions, one per line."


def with_note(history: History, note: str) -> History:
    """Returns a copy with `note` added to the last user message, since many templates refuse two in a row."""
    messages = list(history)
    if not note:
        return History(messages, history.tools)
    user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
    if not user_indices:
        return History([*messages, user(note)], history.tools)
    last = messages[user_indices[-1]]
    if "token_ids" in last.extra:
        raise UserError("A prompt of token ids leaves no room for the environment's own text. Give it as text.")
    messages[user_indices[-1]] = replace(last, content=f"{last.content}\n\n{note}")
    return History(messages, history.tools)


def merge_outcomes(outcomes: Sequence[Outcome], messages: Sequence[Message]) -> Outcome:
    """Combines the outcomes of one reply's actions into one, which shows `messages` to the model."""
    steps: list[EnvStep] = []
    for outcome in outcomes:
        steps += outcome.per_action
    rewards = [step.reward for step in steps if step.reward is not None]
    return replace(
        outcomes[-1],
        messages=messages,
        reward=math.fsum(rewards) if rewards else None,
        invalid=any(outcome.invalid for outcome in outcomes),
        steps=steps,
    )


async def run_actions(
    actions: Sequence[Action], act: Callable[[Action], Awaitable[Outcome]], config: SteppedSection
) -> Outcome:
    """Runs a reply's actions in order, until the episode ends, one is invalid or `max_actions` have run.

    The model is told if some did not run.
    """
    outcomes = []
    for action in actions[: config.max_actions]:
        outcome = await act(action)
        outcomes.append(outcome)
        if outcome.done or outcome.truncated or outcome.invalid:
            break
    if len(actions) == 1:
        return outcomes[0]

    refused = outcomes[-1].invalid
    if config.macro_observations == "all":
        shown = outcomes
    elif refused:
        shown = outcomes[-2:]  # A refusal does not say where the actions before it have led.
    else:
        shown = outcomes[-1:]
    texts = []
    for outcome in shown:
        texts += [message.content for message in outcome.messages]
    ran = len(outcomes) - 1 if refused else len(outcomes)
    if ran < len(actions):
        texts.append(f"{ran} of your {len(actions)} actions ran.")
    return merge_outcomes(outcomes, [user("\n\n".join(texts))])


class MacroEnv:
    """Wraps an Env, and passes it each line of a reply as a reply of its own."""

    def __init__(self, env: Env, config: SteppedSection) -> None:
        self._env = env
        self._config = config

    async def reset(self, task: Task) -> History:
        history = await self._env.reset(task)
        return with_note(history, macro_instruction(self._config))

    async def step(self, reply: Message) -> Outcome:
        if reply.tool_calls:
            return await self._env.step(reply)
        lines = nonblank_lines(after_thinking(reply.content).strip())
        actions = [replace(reply, content=line) for line in lines]
        return await run_actions(actions, self._env.step, self._config)
