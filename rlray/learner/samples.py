"""Which episodes enter the loss, and what their tokens weigh. It is settled before they are packed or dealt."""

from collections.abc import Sequence

import numpy as np

from rlray.config import Config
from rlray.data.trajectory import Advantage, Advantages, Group, Trajectory, by_turn
from rlray.learner.packing import Sample


def weighted_samples(
    groups: Sequence[Group], advantages: Sequence[Advantages], config: Config, flat_too: bool
) -> tuple[list[Sample], int]:
    """The samples to run, each owned by its episode, and the number of tokens in the loss's mean."""
    counted = [_counted(group, values, config) for group, values in zip(groups, advantages, strict=True)]
    counted = [members for members in counted if members]
    sizes = [sum(play.sampled_tokens for play, _ in members) for members in counted]
    episodes, tokens = sum(map(len, counted)), sum(sizes)
    samples: list[Sample] = []
    for members, size in zip(counted, sizes, strict=True):
        if not flat_too and not any(any(by_turn(*member)) for member in members):
            continue  # A flat group counts in the denominator, and adds nothing else.
        for play, advantage in members:
            denominator = {
                "token": tokens,
                "sequence": episodes * play.sampled_tokens,
                "group": len(counted) * size,
                "constant": episodes * config.sampling.max_tokens,
            }[config.loss.aggregation]
            owner, values = len(samples), by_token(play, by_turn(play, advantage))
            samples += [Sample(*pair, 1 / denominator, owner) for pair in zip(play.segments, values, strict=True)]
    return samples, tokens


def by_token(play: Trajectory, values: Sequence[float]) -> list[np.ndarray]:
    """Spreads a value for each turn over the positions of each segment."""
    rows = [np.zeros(len(segment.token_ids), np.float32) for segment in play.segments]
    for turn, value in zip(play.turns, values, strict=True):
        rows[turn.segment][turn.start : turn.end] = value
    return rows


def _counted(group: Group, advantages: Advantages, config: Config) -> list[tuple[Trajectory, Advantage]]:
    return [
        (play, advantage)
        for play, advantage in zip(group.trajectories, advantages, strict=True)
        if advantage is not None
        and not (config.loss.mask_truncated and any(turn.finish_reason == "length" for turn in play.turns))
        and (config.loss.advantage != "best" or any(by_turn(play, advantage)))
    ]
