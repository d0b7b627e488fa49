"""Which episodes enter the loss, and how much each of their tokens weighs in it.

An episode's weight depends on its group alone, and the loss's denominator is a sum over groups. So groups can be
trained as they arrive: passes and ranks only add up, and the optimizer divides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlray.config import Config
from rlray.data.trajectory import Advantage, Advantages, Group, Trajectory, by_turn


@dataclass(frozen=True)
class Episode:
    """One episode of a batch, and what its tokens are trained with."""

    group: Group
    index: int
    """Its position in the group."""
    advantage: Advantage = 0.0
    weight: float = 1.0
    """The factor of each of its tokens' losses in the sum."""

    @property
    def trajectory(self) -> Trajectory:
        return self.group.trajectories[self.index]

    @property
    def has_advantage(self) -> bool:
        return any(by_turn(self.trajectory, self.advantage))


class Weighed(NamedTuple):
    """What some groups add to the loss."""

    episodes: list[Episode]
    """Those that need a pass through the model."""
    denominator: int
    """The groups' part of the number that the weighted sum of the losses is divided by."""
    sampled_tokens: int
    """The tokens in the loss's mean."""


def weigh_episodes(
    groups: Sequence[Group], advantages: Sequence[Advantages], config: Config, include_flat: bool
) -> Weighed:
    """Gives each episode its weight under `loss.aggregation`.

    A flat group, with only zero advantages, counts in the denominator but needs a pass only with `include_flat`.
    """
    aggregation = config.loss.aggregation
    episodes = []
    denominator = 0
    token_count = 0
    for group, of_group in zip(groups, advantages, strict=True):
        counted = _counted_episodes(group, of_group, config)
        if not counted:
            continue
        group_tokens = sum(episode.trajectory.sampled_tokens for episode in counted)
        token_count += group_tokens
        denominators = {
            "token": group_tokens,
            "sequence": len(counted),
            "group": 1,
            "constant": len(counted) * config.sampling.max_tokens,
        }
        denominator += denominators[aggregation]
        if not include_flat and not any(episode.has_advantage for episode in counted):
            continue
        for episode in counted:
            if aggregation == "sequence":
                weight = 1 / episode.trajectory.sampled_tokens
            elif aggregation == "group":
                weight = 1 / group_tokens
            else:
                weight = 1.0
            episodes.append(Episode(group, episode.index, episode.advantage, weight))
    return Weighed(episodes, denominator, token_count)


def _counted_episodes(group: Group, advantages: Advantages, config: Config) -> list[Episode]:
    """The episodes in the loss's denominator. One that `mask_truncated` drops has still entered the advantages."""
    counted = []
    for index, (trajectory, advantage) in enumerate(zip(group.trajectories, advantages, strict=True)):
        if advantage is None:
            continue
        if config.loss.mask_truncated and any(turn.finish_reason == "length" for turn in trajectory.turns):
            continue
        episode = Episode(group, index, advantage)
        if config.loss.advantage == "best" and not episode.has_advantage:
            continue
        counted.append(episode)
    return counted
