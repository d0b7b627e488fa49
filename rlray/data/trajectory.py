"""Trajectories and groups: what episodes produce, token by token."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlray.data.history import History
from rlray.data.observation import EnvStep
from rlray.data.segment import Segment

FinishReason = Literal["stop", "length"]
# "done" is the environment's own end. The others are truncations.
Ending = Literal["done", "max_turns", "max_tokens", "context"]
# What a group's time is spent on.
WAITS = ("generation", "environment", "reward", "weights")
# Each function's unweighted reward as `name`, None where it gave none, and its named parts as `name/part`.
Parts = dict[str, float | None]


def mean_by_name(metrics: Iterable[Mapping[str, float | None]]) -> dict[str, float]:
    """Each name's mean over the mappings that have a number for it."""
    values = defaultdict(list)
    for mapping in metrics:
        for name, value in mapping.items():
            if value is not None:
                values[name].append(value)
    return {name: _mean(numbers) for name, numbers in values.items()}


def _mean(numbers: list[float]) -> float:
    try:
        return statistics.fmean(numbers)
    except (OverflowError, ValueError):  # The user may log anything: huge numbers, or both infinities.
        return math.nan


@dataclass
class Turn:
    """One reply of the model: tokens `start` to `end` (exclusive) of a segment."""

    segment: int
    start: int
    end: int
    finish_reason: FinishReason
    rewards: list[float] = field(default_factory=list)
    """One for each action that the environment rewarded. The last turn also has the reward functions' sum."""


@dataclass
class Trajectory:
    """The record of one episode: its conversation, its tokens and its reward."""

    seed: int
    history: History
    segments: list[Segment]
    turns: list[Turn]
    ending: Ending
    reward: float | None
    """None means not scored, which is never taken for 0."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Columns that the reward functions logged."""
    parts: Parts = field(default_factory=dict)
    env_steps: list[EnvStep] = field(default_factory=list, compare=False)
    """For the reward functions. They can be large, so they never leave the generator."""
    discarded_turns: int = field(default=0, compare=False)
    """For the reward functions too: the turns of a first try, after which the model was told to think again."""

    @property
    def sampled_tokens(self) -> int:
        return sum(turn.end - turn.start for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.ending != "done" or any(turn.finish_reason == "length" for turn in self.turns)


@dataclass
class Group:
    """The episodes that were run on one task. Advantages compare them with each other."""

    task_id: str
    id: int
    """The task's position in the task stream. A task has a new group id in each epoch."""
    trajectories: list[Trajectory]
    generator: str = ""
    started: float = 0.0
    finished: float = 0.0
    """Unix times on the generator."""
    retries: dict[str, int] = field(default_factory=dict)
    """Failed tries of an episode or the reward, by cause."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Metrics that the reward functions logged."""
    error: str | None = None
    """Why the task was set aside. Such a group has no trajectories."""
    seconds: dict[str, float] = field(default_factory=dict, compare=False)
    """How its slowest episode's time divides among WAITS. Files do not keep this."""

    @property
    def rewards(self) -> list[float]:
        return [trajectory.reward for trajectory in self.trajectories if trajectory.reward is not None]

    @property
    def equal_rewards(self) -> bool:
        return len(set(self.rewards)) == 1

    @property
    def problem(self) -> str | None:
        """Why this group cannot be trained, or None if it can."""
        is_lone_episode = len(self.trajectories) == len(self.rewards) == 1  # Of a loss that compares no rewards.
        if self.error is None and len(self.rewards) < 2 and not is_lone_episode:
            return "fewer than two of its episodes were scored"
        return self.error

    def version_range(self) -> tuple[int, int] | None:
        """The oldest and the newest weight version that sampled one of its tokens."""
        versions: list[int] = []
        for trajectory in self.trajectories:
            for segment in trajectory.segments:
                # The user's advantage function gets segments whose columns are lists.
                columns = segment.own if isinstance(segment, Segment) else vars(segment)
                sampled = np.compress(columns["loss_mask"], columns["versions"])
                if len(sampled):
                    versions += [int(sampled.min()), int(sampled.max())]
        return (min(versions), max(versions)) if versions else None


# One number for the entire episode, or one for each of its turns.
Advantage = float | list[float]
# For each episode of a group. None leaves the episode out of the loss.
Advantages = Sequence[Advantage | None]


def by_turn(trajectory: Trajectory, advantage: Advantage) -> list[float]:
    """An episode's advantage as one number for each turn."""
    return advantage if isinstance(advantage, list) else [advantage] * len(trajectory.turns)
