"""Wraps a played group for the buffer."""

import math
import pickle
import statistics

from rlray.buffer.messages import Result
from rlray.data.tensors import from_tensordict, to_tensordict
from rlray.data.trajectory import Group, Trajectory, mean_by_name


def training_result(group: Group) -> Result:
    """The group travels sealed, so that the buffer's process needs no torch."""
    problem = group.problem and f"task {group.task_id}: {group.problem}"
    return Result(
        group.id,
        problem,
        group.version_range(),
        group=pickle.dumps(to_tensordict(group)),
        flat=group.equal_rewards,
    )


def group_of(result: Result) -> Group:
    return from_tensordict(pickle.loads(result.group))


def evaluation_result(group: Group) -> Result:
    if not group.rewards:
        return Result(group.id, f"task {group.task_id}: {group.error or 'it was not scored'}", None)
    parts = group.metrics | mean_by_name(play.parts for play in group.trajectories)
    return Result(
        group.id, None, group.version_range(), statistics.fmean(group.rewards), parts=parts, passes=_pass_at(group)
    )


def _pass_at(group: Group) -> dict[str, float]:
    """The chance that k of its scored plays, drawn without replacement, hold one that passes."""
    scored, plays = len(group.rewards), len(group.trajectories)
    failed = scored - sum(map(_passes, group.trajectories))
    sizes = sorted({2**power for power in range(plays.bit_length())} | {plays})
    return {f"pass@{k}": 1 - math.comb(failed, k) / math.comb(scored, k) for k in sizes if k <= scored}


def _passes(play: Trajectory) -> bool:
    """Parts named `correct` decide where there are any, since bonuses and penalties blur the whole reward."""
    verdicts = [part for name, part in play.parts.items() if name.endswith("/correct") and part is not None]
    return play.reward is not None and min(verdicts or [play.reward]) >= 1
