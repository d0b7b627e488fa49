"""Converts a group's trajectories to the arguments of a reward function, which are those that TRL passes."""

from collections.abc import Sequence
from typing import Any

from rlray.data.task import Task
from rlray.data.trajectory import Trajectory
from rlray.rewards.builtin.reading import reply_text

Messages = list[dict[str, Any]]


def is_conversation(prompt: Any) -> bool:
    """Returns whether a prompt is a list of messages, rather than text or token ids."""
    return isinstance(prompt, list) and len(prompt) > 0 and isinstance(prompt[0], dict)


def arguments(task: Task, trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """Returns the task's columns, `prompts`, `completions` and `completion_ids`, with one item for each trajectory.

    If the task has no prompt of its own, the prompt is the messages before the model's first reply.
    """
    as_messages = task.prompt is None or is_conversation(task.prompt)
    prompts = []
    completions = []
    for trajectory in trajectories:
        opening, completion = _split_at_first_reply(trajectory)
        prompts.append(opening if task.prompt is None else task.prompt)
        completions.append(completion if as_messages else reply_text(completion))

    columns = {name: [value] * len(trajectories) for name, value in task.payload.items()}
    return columns | {
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [_sampled_ids(trajectory) for trajectory in trajectories],
    }


def episode_argument(trajectory: Trajectory) -> dict[str, Any]:
    """Returns one item of the `episodes` argument."""
    return {
        "messages": trajectory.history.to_dicts(),
        "steps": [{"observation": step.observation, "reward": step.reward} for step in trajectory.env_steps],
        "ending": trajectory.ending,
        "truncated": trajectory.truncated,
    }


def _sampled_ids(trajectory: Trajectory) -> list[int]:
    """Returns the token ids of all the model's turns, as one plain list."""
    token_ids: list[int] = []
    for turn in trajectory.turns:
        segment = trajectory.segments[turn.segment]
        token_ids.extend(segment.token_ids[turn.start : turn.end].tolist())
    return token_ids


def _split_at_first_reply(trajectory: Trajectory) -> tuple[Messages, Messages]:
    """Returns the messages before the first sampled reply, and the messages from that reply on."""
    messages = trajectory.history.to_dicts()
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    # An agent may repeat replies in a rewritten history, so its transcript marks those that were sampled.
    marked = [index for index in replies if "conversation" in messages[index] and "turn" in messages[index]]
    candidates = marked or replies
    # Sampled replies are counted from the end, because a prompt may hold example replies.
    sampled = candidates[-len(trajectory.turns) :]
    first = sampled[0]
    return messages[:first], messages[first:]
