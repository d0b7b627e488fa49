"""Turns a group into the result that leaves the generator. What is wrong with it counts as its task's failure.

The buffer and the learner serve all tasks, so nothing that one task has produced may be able to make them fail.
"""

import json
import traceback
from dataclasses import replace
from typing import Any

import numpy as np

from rlray.buffer.evaluation import evaluation_result
from rlray.buffer.messages import Lease, Result, training_result
from rlray.data.history import History
from rlray.data.trajectory import Group, Trajectory
from rlray.errors import TaskError
from rlray.redaction import redact, redact_within

# Advantages are computed in fp32.
MAX_REWARD = float(np.finfo(np.float32).max)
# Libraries that copy or store a value recurse into it.
MAX_NESTING = 100
ERROR_CHARACTERS = 20_000


def result_of(lease: Lease, group: Group) -> Result:
    """Returns the result for a lease. A group that cannot be trained and stored becomes one that is set aside."""
    make_result = evaluation_result if lease.evaluation else training_result
    try:
        return make_result(_storable(group))
    except Exception as error:  # noqa: BLE001 - The group holds whatever the user's code returned.
        return make_result(_storable(replace(group, trajectories=[], metrics={}, error=describe(error))))


def describe(error: BaseException) -> str:
    """Says why a task failed. An error that nobody expected comes with its traceback."""
    if isinstance(error, TaskError):
        return str(error)
    lines = traceback.format_exception(error, limit=-20)
    return f"an episode failed:\n{''.join(lines).rstrip()}"


def _storable(group: Group) -> Group:
    """Returns the group without secrets. Raises if a part of it cannot be stored."""
    error = None
    if group.error is not None:
        error = _shortened(_as_utf8(redact(group.error)))
    return replace(
        group,
        task_id=_as_utf8(group.task_id),
        trajectories=[_storable_trajectory(trajectory) for trajectory in group.trajectories],
        metrics=_storable_json(group.metrics, "a logged metric"),
        error=error,
    )


def _storable_trajectory(trajectory: Trajectory) -> Trajectory:
    turn_rewards = [reward for turn in trajectory.turns for reward in turn.rewards]
    for reward in [trajectory.reward or 0, *turn_rewards]:
        if not abs(reward) <= MAX_REWARD:
            raise TaskError(f"a reward is {reward:.3g}, and the largest that can be trained is {MAX_REWARD:.3g}")
    messages = _storable_json(trajectory.history.to_dicts(), "the conversation")
    return replace(
        trajectory,
        history=History.from_dicts(messages),
        extras=_storable_json(trajectory.extras, "a logged extra"),
        parts=_storable_json(trajectory.parts, "a part of the reward"),
    )


def _storable_json(value: Any, description: str) -> Any:
    if _is_nested_deeper(value, MAX_NESTING):
        raise TaskError(f"{description} is nested more than {MAX_NESTING} levels deep")
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise TaskError(f"{description} cannot be stored as JSON: {error}") from None
    return redact_within(value)


def _is_nested_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_nested_deeper(item, levels - 1) for item in items)


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _shortened(text: str) -> str:
    if len(text) <= ERROR_CHARACTERS:
        return text
    return f"{text[: ERROR_CHARACTERS // 2]} [...] {text[-ERROR_CHARACTERS // 2 :]}"
