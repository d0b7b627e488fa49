"""Packs segments into micro-batches. Each is a prefix tree: one unpadded row in which a shared prefix appears once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlray.algorithms.aggregation import Episode
from rlray.data.packed import common_prefix
from rlray.data.trajectory import Segment, Turn


@dataclass(frozen=True)
class Sample:
    """One segment, with what the loss needs to know about its tokens."""

    segment: Segment
    advantage: float | np.ndarray
    """One value, or an array with a value for each position of the segment."""
    weight: float = 1.0
    """The factor of each token's loss in the sum."""
    owner: int | np.ndarray = 0
    """The number of the episode, or of each position's turn. Log-ratios are summed by this number."""
    episode_log_ratio: float = math.nan
    """The mean log-ratio of its episode, if the loss needs it and the episode has other segments."""
    fresh: bool = False
    """Whether the weights that train it sampled all of it."""

    @property
    def inputs(self) -> np.ndarray:
        """The tokens that have to pass through the model: all before the last trained one."""
        mask = self.segment.loss_mask
        last_trained = len(mask) - 1 - int(mask[::-1].argmax())
        return self.segment.token_ids[:last_trained]


@dataclass(frozen=True)
class Tree:
    """A forest of tokens in depth-first order. Node i attends to node j exactly if j <= i < ends[j]."""

    token_ids: Tensor
    positions: Tensor
    ends: Tensor
    trained: TensorDict
    """A row for each trained token: the `nodes` entry that predicts it, its `token_ids` and `sampler_logprobs`, and
    its sample's `advantages`, `weights`, `owners`, `episode_log_ratios` and `fresh`."""


def episode_samples(episode: Episode, segments: Sequence[Segment], number: int, version: int | None) -> list[Sample]:
    """Makes a sample of each segment of an episode. `number` tells the episode from the batch's others.

    `version` is that of the weights which will train it, or None if an update has changed them since the last version.
    """
    advantages: list[float | np.ndarray]
    if isinstance(episode.advantage, list):
        advantages = list(per_token(segments, episode.trajectory.turns, episode.advantage, np.float32))
    else:
        advantages = [episode.advantage] * len(segments)
    samples = []
    for segment, advantage in zip(segments, advantages, strict=True):
        # Versions only rise within a segment, so its first sampled token has the oldest.
        fresh = bool(segment.versions[segment.loss_mask.argmax()] == version)
        samples.append(Sample(segment, advantage, episode.weight, owner=number, fresh=fresh))
    return samples


def per_token(
    segments: Sequence[Segment], turns: Sequence[Turn], values: Sequence[float], dtype: type
) -> list[np.ndarray]:
    """Spreads a value for each turn over that turn's positions. Returns an array for each segment."""
    rows: list[np.ndarray] = [np.zeros(len(segment.token_ids), dtype) for segment in segments]
    for turn, value in zip(turns, values, strict=True):
        rows[turn.segment][turn.start : turn.end] = value
    return rows


def pack(samples: Iterable[Sample], budget: int) -> Iterator[Tree]:
    return map(build_tree, micro_batches(samples, budget))


def micro_batches(samples: Iterable[Sample], budget: int) -> list[list[Sample]]:
    """Sorts samples into lists whose tree has at most `budget` nodes.

    A longer sample is alone in its list. Under a budget of 0, every sample is.
    """
    batches: list[list[Sample]] = []
    nodes = 0
    previous = np.empty(0, np.int32)
    # In lexicographic order, a sample shares its longest prefix with the one before it. Big-endian bytes sort so.
    for sample in sorted(samples, key=lambda sample: sample.inputs.astype(">u4").tobytes()):
        inputs = sample.inputs
        nodes += len(inputs) - common_prefix(previous, inputs)
        if not batches or nodes > budget:
            batches.append([])
            nodes = len(inputs)
        batches[-1].append(sample)
        previous = inputs
    return batches


def build_tree(samples: Sequence[Sample]) -> Tree:
    """Builds the tree of one list from `micro_batches`. Each sample adds a branch for the tokens that are new."""
    token_ids = []
    positions = []
    trained = []
    finished_branches = []
    size = 0
    previous = np.empty(0, np.int32)
    path = np.empty(0, np.int64)  # The nodes of the previous sample's tokens.
    for sample in samples:
        inputs = sample.inputs
        shared = common_prefix(previous, inputs)
        new = len(inputs) - shared
        finished_branches.append((path[shared:], size))  # No later node descends from these.
        path = np.concatenate([path[:shared], np.arange(size, size + new)])
        token_ids.append(inputs[shared:])
        positions.append(np.arange(shared, len(inputs)))
        trained.append(_trained_columns(sample, path))
        size += new
        previous = inputs

    ends = np.full(size, size)
    for nodes, end in finished_branches:
        ends[nodes] = end
    columns = {name: _concatenate([part[name] for part in trained]) for name in trained[0]}
    table = TensorDict(columns, batch_size=[len(columns["nodes"])])
    return Tree(_concatenate(token_ids).long(), _concatenate(positions), torch.from_numpy(ends), table)


def _trained_columns(sample: Sample, path: np.ndarray) -> dict[str, np.ndarray]:
    segment = sample.segment
    trained = np.flatnonzero(segment.loss_mask)

    def column(values: float | np.ndarray, dtype: type) -> np.ndarray:
        if isinstance(values, np.ndarray):
            return values[trained].astype(dtype, copy=False)
        return np.full(len(trained), values, dtype)

    return {
        "nodes": path[trained - 1],
        "token_ids": column(segment.token_ids, np.int64),
        "sampler_logprobs": column(segment.logprobs, np.float32),
        "advantages": column(sample.advantage, np.float32),
        "weights": column(sample.weight, np.float32),
        "owners": column(sample.owner, np.int64),
        "episode_log_ratios": column(sample.episode_log_ratio, np.float32),
        "fresh": column(sample.fresh, np.bool_),
    }


def _concatenate(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))
