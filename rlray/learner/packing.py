"""Packs segments into prefix trees: unpadded rows in which a shared prefix appears once."""

import bisect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlray.data.trajectory import Segment
from rlray.models.forward import common_prefix


@dataclass(frozen=True)
class Sample:
    segment: Segment
    advantage: float | np.ndarray
    """An array has an entry for each position of the segment."""
    weight: float = 1.0
    """The factor of each token's loss in the total."""
    owner: int | np.ndarray = 0
    """Tokens with the same number are summed together: those of an episode, or of a turn."""
    episode_log_ratio: float = math.nan
    """The mean over its episode, if that has other segments and the loss needs it."""

    @property
    def inputs(self) -> list[int]:
        """What has to run: all before the last trained token."""
        mask = self.segment.loss_mask
        return self.segment.token_ids[: np.flatnonzero(mask)[-1]].tolist()


@dataclass(frozen=True)
class Tree:
    """A forest of tokens in depth-first order. Node i attends to node j exactly if j <= i < ends[j]."""

    token_ids: Tensor
    positions: Tensor
    ends: Tensor
    trained: TensorDict
    """Per trained token: the `nodes` that predicts it, its `token_ids`, `sampler_logprobs` and sample's values."""


def pack(samples: Iterable[Sample], budget: int) -> Iterator[Tree]:
    """Trees of at most `budget` nodes. A longer sample runs alone, and so does each one under a budget of 0."""
    builder = _Builder()
    # In sorted order, a sample shares its longest prefix with the one before it.
    for inputs, sample in sorted(((sample.inputs, sample) for sample in samples), key=lambda pair: pair[0]):
        tokens = np.array(inputs)
        if builder.size and builder.size + len(tokens) - builder.shared(tokens) > budget:
            yield builder.finish()
            builder = _Builder()
        builder.add(tokens, sample)
    if builder.size:
        yield builder.finish()


def balance(samples: Iterable[Sample], ranks: int, sharing: bool) -> list[list[Sample]]:
    """Cuts the sorted samples into a run for each rank, so that the busiest computes as few tokens as it can."""
    if ranks == 1:
        return [list(samples)]
    ordered = sorted(((sample.inputs, sample) for sample in samples), key=lambda pair: pair[0])
    rows = [np.array(inputs) for inputs, _ in ordered]
    added = [len(row) - (common_prefix(rows[i - 1], row) if i and sharing else 0) for i, row in enumerate(rows)]

    def cut(limit: int) -> list[list[Sample]]:
        hands: list[list[Sample]] = []
        load = 0
        for (inputs, sample), tokens in zip(ordered, added, strict=True):
            load += tokens
            if not hands or load > limit:
                hands.append([])
                load = len(inputs)  # The first of a run shares nothing.
            hands[-1].append(sample)
        return hands

    hands = cut(bisect.bisect_left(range(sum(added)), True, key=lambda limit: len(cut(limit)) <= ranks))
    return hands + [[] for _ in range(ranks - len(hands))]


class _Builder:
    def __init__(self) -> None:
        self.size = 0
        self._last = self._path = np.empty(0, np.int64)  # The last sample's tokens, and their nodes.
        self._branches: list[tuple[np.ndarray, np.ndarray]] = []
        self._closed: list[tuple[np.ndarray, int]] = []
        self._trained: list[dict[str, np.ndarray]] = []

    def shared(self, tokens: np.ndarray) -> int:
        return common_prefix(self._last, tokens)

    def add(self, tokens: np.ndarray, sample: Sample) -> None:
        shared = self.shared(tokens)
        self._closed.append((self._path[shared:], self.size))
        self._branches.append((tokens[shared:], np.arange(shared, len(tokens))))
        self._path = np.concatenate([self._path[:shared], self.size + np.arange(len(tokens) - shared)])
        self._last = tokens
        self.size += len(tokens) - shared
        places = np.flatnonzero(sample.segment.loss_mask)

        def column(values: float | np.ndarray, dtype: type = np.float32) -> np.ndarray:
            return np.broadcast_to(values, len(sample.segment.loss_mask))[places].astype(dtype)

        self._trained.append(
            {
                "nodes": self._path[places - 1],
                "token_ids": np.array(sample.segment.token_ids, np.int64)[places],
                "sampler_logprobs": np.array(sample.segment.logprobs, np.float32)[places],
                "advantages": column(sample.advantage),
                "weights": column(sample.weight),
                "owners": column(sample.owner, np.int64),
                "episode_log_ratios": column(sample.episode_log_ratio),
            }
        )

    def finish(self) -> Tree:
        ends = np.full(self.size, self.size)
        for nodes, end in self._closed:
            ends[nodes] = end
        token_ids, positions = (torch.from_numpy(np.concatenate(parts)) for parts in zip(*self._branches, strict=True))
        trained = {key: torch.from_numpy(np.concatenate([t[key] for t in self._trained])) for key in self._trained[0]}
        return Tree(token_ids, positions, torch.from_numpy(ends), TensorDict(trained, [len(trained["nodes"])]))
