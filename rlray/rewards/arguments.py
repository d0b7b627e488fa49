"""A group as reward functions see it."""

from collections.abc import Sequence
from typing import Any

from rlray.data.task import Task
from rlray.data.trajectory import Trajectory
from rlray.rewards.builtin.reading import reply_text


def is_conversation(prompt: Any) -> bool:
    """Whether a prompt is messages, and not text or token ids."""
    return isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt[:1])


def arguments(task: Task, plays: Sequence[Trajectory]) -> dict[str, Any]:
    """TRL's arguments. Where the task has no prompt of its own, it is what came before the model's first reply."""
    openings, rests = zip(*map(_at_first_reply, plays), strict=True)
    as_messages = task.prompt is None or is_conversation(task.prompt)
    return {name: [value] * len(plays) for name, value in task.payload.items()} | {
        "prompts": list(openings) if task.prompt is None else [task.prompt] * len(plays),
        "completions": [rest if as_messages else reply_text(rest) for rest in rests],
        "completion_ids": [
            [id for turn in play.turns for id in play.segments[turn.segment].token_ids[turn.start : turn.end].tolist()]
            for play in plays
        ],
    }


def episode(play: Trajectory) -> dict[str, Any]:
    return {
        "messages": play.history.to_dicts(),
        "steps": [{"observation": step.observation, "reward": step.reward} for step in play.env_steps],
        "ending": play.ending,
        "truncated": play.truncated,
    }


def _at_first_reply(play: Trajectory) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    messages = play.history.to_dicts()
    # Counted from the end, because a prompt may hold example replies.
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    # An agent may also repeat replies in a rewritten history, so its transcript marks those that were sampled.
    marked = [index for index in replies if messages[index].keys() >= {"conversation", "turn"}]
    first = (marked or replies)[-len(play.turns) :][0]
    return messages[:first], messages[first:]
