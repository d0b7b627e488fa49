"""From a group's rewards to its advantages."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlray.algorithms.functions import users_function
from rlray.config import BUILT_IN, LossConfig
from rlray.data.trajectory import Advantage, Advantages, Group, Trajectory
from rlray.errors import UserError

Estimator = Callable[[Group], Advantages]


def make_estimator(config: LossConfig) -> Estimator:
    if config.advantage in BUILT_IN["advantage"]:
        return functools.partial(_built_in, config)
    function = users_function("loss.advantage", config.advantage)
    return lambda group: _checked(function(group), group, config.advantage)


def alternating(group: Group) -> Advantages:
    """For a smoke run, in which flat groups must not spare the learner its work."""
    return [(-1.0) ** index for index in range(len(group.trajectories))]


def rewards_to_go(play: Trajectory, discount: float) -> list[float]:
    """For each turn of a scored episode. The last turn gets what the others leave of the episode's reward."""
    assert play.reward is not None
    earlier = [math.fsum(turn.rewards) for turn in play.turns[:-1]]
    returns = [play.reward - math.fsum(earlier)]
    for reward in reversed(earlier):
        returns.append(reward + discount * returns[-1])
    return returns[::-1]


def _built_in(config: LossConfig, group: Group) -> Advantages:
    plays = group.trajectories
    if config.discount is None:
        values = (value for (value,) in _compare(config, [[reward] for reward in group.rewards]))
        return [None if play.reward is None else next(values) for play in plays]
    rows = iter(_compare(config, [rewards_to_go(play, config.discount) for play in plays if play.reward is not None]))
    return [None if play.reward is None else next(rows) for play in plays]


def _compare(config: LossConfig, returns: Sequence[list[float]]) -> list[list[float]]:
    """Takes a row for each scored episode: its reward alone, or each turn's reward-to-go."""
    if config.advantage == "best":
        ranked = sorted(range(len(returns)), key=lambda index: -returns[index][0])
        # One that is no better than the worst is not worth imitating.
        chosen = {index for index in ranked[: config.best_k] if returns[index][0] > returns[ranked[-1]][0]}
        return [[float(index in chosen)] * len(row) for index, row in enumerate(returns)]
    # `statistics.mean` is exact, so equal rewards give exact zeros and not amplified rounding errors.
    if config.advantage == "leave_one_out":
        others = (statistics.mean(x for other in returns if other is not row for x in other) for row in returns)
        return [[value - mean for value in row] for row, mean in zip(returns, others, strict=True)]
    pooled = [value for row in returns for value in row]
    mean, spread = statistics.mean(pooled), statistics.stdev(pooled) + 1e-6 if config.advantage == "standardized" else 1
    return [[(value - mean) / spread for value in row] for row in returns]


def _checked(returned: Any, group: Group, spec: str) -> Advantages:
    def advantage(play: Trajectory, value: Any) -> Advantage:
        numbers = np.asarray(value, float)
        if numbers.shape not in ((), (len(play.turns),)) or not np.isfinite(numbers).all():
            raise ValueError
        return numbers.tolist()

    try:
        pairs = zip(group.trajectories, returned, strict=True)
        return [None if play.reward is None else advantage(play, value) for play, value in pairs]
    except (TypeError, ValueError):
        raise UserError(
            f"loss.advantage: for each of {len(group.trajectories)} episodes, {spec} should return a finite number "
            f"or a list with one per turn. It returned {returned!r:.200}"
        ) from None
