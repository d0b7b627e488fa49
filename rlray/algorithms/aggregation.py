"""Which episodes enter the loss, and how much each of their tokens weighs in it.

This is settled for the entire batch before it is divided, so micro-batches and ranks only have to add up.
"""

from collections.abc import Sequence
from dataclasses import dataclass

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
    """The factor of each of its tokens' losses in the total."""

    @property
    def trajectory(self) -> Trajectory:
        return self.group.trajectories[self.index]

    @property
    def has_advantage(self) -> bool:
        return any(by_turn(self.trajectory, self.advantage))


def weigh_episodes(
    groups: Sequence[Group], advantages: Sequence[Advantages], config: Config, include_flat: bool
) -> tuple[list[Episode], int]:
    """Returns the episodes that need a pass through the model, and the number of tokens in the loss's mean.

    A flat group, whose advantages are all zero, counts in the denominator. It needs a pass only with `include_flat`.
    """
    counted_groups = []
    for group, of_group in zip(groups, advantages, strict=True):
        counted = _counted_episodes(group, of_group, config)
        if counted:
            counted_groups.append(counted)
    episode_count = sum(len(counted) for counted in counted_groups)
    token_count = sum(_sampled_tokens(counted) for counted in counted_groups)

    episodes = []
    for counted in counted_groups:
        if not include_flat and not any(episode.has_advantage for episode in counted):
            continue
        group_tokens = _sampled_tokens(counted)
        for episode in counted:
            denominators = {
                "token": token_count,
                "sequence": episode_count * episode.trajectory.sampled_tokens,
                "group": len(counted_groups) * group_tokens,
                "constant": episode_count * config.sampling.max_tokens,
            }
            weight = 1 / denominators[config.loss.aggregation]
            episodes.append(Episode(episode.group, episode.index, episode.advantage, weight))
    return episodes, token_count


def _counted_episodes(group: Group, advantages: Advantages, config: Config) -> list[Episode]:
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


def _sampled_tokens(episodes: Sequence[Episode]) -> int:
    return sum(episode.trajectory.sampled_tokens for episode in episodes)
