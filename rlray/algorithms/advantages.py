"""From a group's rewards to its advantages."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rlray.algorithms.functions import users_function, with_list_segments
from rlray.config import BUILT_IN, LossConfig
from rlray.data.trajectory import Advantage, Advantages, Group, Trajectory
from rlray.errors import UserError

Estimator = Callable[[Group], Advantages]
# Added to the standard deviation before dividing by it.
EPSILON = 1e-6


def make_estimator(config: LossConfig) -> Estimator:
    """The function that `loss.advantage` names.

    The user's own runs on rank 0, and gets each group with its messages and its tokens as lists, which costs time on a
    large batch. Groups come in the order in which they finish, unless `learner.stream` is false. `loss.discount` does
    not apply to it.
    """
    if not needs_tokens(config):
        return functools.partial(_built_in, config)
    function = users_function("loss.advantage", config.advantage)

    def estimate(group: Group) -> Advantages:
        return _validated(function(with_list_segments(group)), group, config.advantage)

    return estimate


def needs_tokens(config: LossConfig) -> bool:
    """Whether the estimator is the user's own, which may read tokens and messages. Built-in ones read rewards."""
    return config.advantage not in BUILT_IN["advantage"]


def alternating(group: Group) -> Advantages:
    """The estimator of a smoke run: 1 and -1 in turn, so that no flat group spares the learner its work."""
    return [(-1.0) ** index for index in range(len(group.trajectories))]


def rewards_to_go(trajectory: Trajectory, discount: float) -> list[float]:
    """Each turn's discounted return. The last turn gets what the others leave of the episode's reward."""
    assert trajectory.reward is not None
    earlier = [math.fsum(turn.rewards) for turn in trajectory.turns[:-1]]
    returns = [trajectory.reward - math.fsum(earlier)]
    for reward in reversed(earlier):
        returns.append(reward + discount * returns[-1])
    return returns[::-1]


def _built_in(config: LossConfig, group: Group) -> Advantages:
    returns = {}
    for index, trajectory in enumerate(group.trajectories):
        if trajectory.reward is None:
            continue
        if config.discount is None:
            returns[index] = [trajectory.reward]
        else:
            returns[index] = rewards_to_go(trajectory, config.discount)

    advantages: list[Advantage | None] = [None] * len(group.trajectories)
    for index, row in zip(returns, _compare_within_group(config, list(returns.values())), strict=True):
        advantages[index] = row[0] if config.discount is None else row
    return advantages


def _compare_within_group(config: LossConfig, returns: Sequence[list[float]]) -> list[list[float]]:
    """Turns returns into advantages. Each scored episode has a row: its reward, or each turn's reward-to-go.

    Means and standard deviations are over all values of the rows, so with a discount they are over turns.
    """
    if not config.compares_rewards:
        return [[float(config.advantage == "constant")] for _ in returns]
    if config.advantage == "best":
        return _best(returns, config.best_k)
    if config.advantage == "leave_one_out":
        return _leave_one_out(returns)
    pooled = [value for row in returns for value in row]
    # `statistics.mean` is exact, so equal rewards give exact zeros and not amplified rounding errors.
    mean = statistics.mean(pooled)
    scale = statistics.stdev(pooled) + EPSILON if config.advantage == "standardized" else 1
    return [[(value - mean) / scale for value in row] for row in returns]


def _best(returns: Sequence[list[float]], count: int) -> list[list[float]]:
    """Picks the top `count` episodes by their first return. The earlier episode wins a tie."""
    ranked = sorted(range(len(returns)), key=lambda index: -returns[index][0])
    worst = returns[ranked[-1]][0]
    # An episode that is no better than the worst is not worth imitating.
    chosen = {index for index in ranked[:count] if returns[index][0] > worst}
    return [[float(index in chosen)] * len(row) for index, row in enumerate(returns)]


def _leave_one_out(returns: Sequence[list[float]]) -> list[list[float]]:
    advantages = []
    for row in returns:
        others = [other for other in returns if other is not row]
        baseline = statistics.mean(value for other in others for value in other)
        advantages.append([value - baseline for value in row])
    return advantages


def _validated(returned: Any, group: Group, spec: str) -> Advantages:
    """Checks what the user's function returned. Its value for an unscored episode is ignored."""
    advantages: list[Advantage | None] = []
    try:
        for trajectory, value in zip(group.trajectories, returned, strict=True):
            advantages.append(None if trajectory.reward is None else _as_advantage(value, len(trajectory.turns)))
    except (TypeError, ValueError):
        raise UserError(
            f"loss.advantage: for each of {len(group.trajectories)} episodes, {spec} should return a finite number "
            f"or a list with one per turn. It returned {returned!r:.200}"
        ) from None
    return advantages


def _as_advantage(value: Any, turns: int) -> Advantage:
    numbers = np.asarray(value, float)
    if numbers.shape not in ((), (turns,)) or not np.isfinite(numbers).all():
        raise ValueError
    return numbers.tolist()
