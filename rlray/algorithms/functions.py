"""The user's own advantage and objective functions, which run inside the learner."""

import dataclasses
import traceback
from collections.abc import Callable
from typing import Any

from rlray.data.trajectory import TOKEN_COLUMNS, Group
from rlray.errors import UserError
from rlray.user_code import find_callable


def users_function(key: str, spec: str) -> Callable[[Any], Any]:
    """Imports the function that a config key names.

    Whatever it raises becomes a UserError and ends the run, since a restart would only raise it again.
    """
    function = find_callable(key, spec)

    def call(argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:  # noqa: BLE001 - The user's function may raise anything.
            assert error.__traceback__
            trace = traceback.format_exception(type(error), error, error.__traceback__.tb_next)
            raise UserError(f"{key}: {spec} failed:\n{''.join(trace).rstrip()}") from None

    return call


@dataclasses.dataclass
class ListSegment:
    """A segment as the user's advantage function gets it: its columns are lists, where a Segment has arrays."""

    token_ids: list[int]
    loss_mask: list[bool]
    logprobs: list[float]
    versions: list[int]


def with_list_segments(group: Group) -> Group:
    trajectories = []
    for trajectory in group.trajectories:
        segments: list[Any] = []
        for segment in trajectory.segments:
            segments.append(ListSegment(**{name: vars(segment)[name].tolist() for name in TOKEN_COLUMNS}))
        trajectories.append(dataclasses.replace(trajectory, segments=segments))
    return dataclasses.replace(group, trajectories=trajectories)
