"""The user's own advantage and objective functions, which run inside the learner."""

import dataclasses
import traceback
from collections.abc import Callable
from typing import Any

from rlray.data.segment import UNSAMPLED, Segment
from rlray.data.trajectory import Group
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
        segments: list[Any] = _as_lists(trajectory.segments)
        trajectories.append(dataclasses.replace(trajectory, segments=segments))
    return dataclasses.replace(group, trajectories=trajectories)


def _as_lists(segments: list[Segment]) -> list[ListSegment]:
    """For the tokens that a segment shares, its lists repeat existing objects. New ones would take three times more."""
    ids_by_segment: dict[int, list[int]] = {}
    converted = []
    for segment in segments:
        shared = segment.shared
        own = {name: column.tolist() for name, column in segment.own.items()}
        parent_ids = ids_by_segment.get(id(segment.parent)) or segment.first_ids(shared).tolist()
        token_ids = parent_ids[:shared] + own["token_ids"]
        ids_by_segment[id(segment)] = token_ids
        loss_mask = [False] * shared + own["loss_mask"]
        logprobs = [0.0] * shared + own["logprobs"]
        converted.append(ListSegment(token_ids, loss_mask, logprobs, [UNSAMPLED] * shared + own["versions"]))
    return converted
