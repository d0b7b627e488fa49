"""Packs segments into micro-batches. Each is a prefix tree: one unpadded row in which a shared prefix appears once.

For a model that cannot run a tree, a micro-batch is a few rows that are padded on the right.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rlray.algorithms.aggregation import Episode
from rlray.data.segment import Segment, common_prefix
from rlray.data.trajectory import Turn

# Sequences are padded together only if the shortest is this share of the longest.
SIMILAR_LENGTH = 0.75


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
    def input_length(self) -> int:
        """The number of tokens that have to pass through the model: all before the last trained one."""
        return self.segment.length - 1 - int(self.segment.own["loss_mask"][::-1].argmax())

    @property
    def inputs(self) -> np.ndarray:
        return self.segment.first_ids(self.input_length)


@dataclass(frozen=True)
class Tree:
    """A forest of tokens in depth-first order. Node i attends to node j exactly if j <= i < ends[j]."""

    token_ids: Tensor
    positions: Tensor
    ends: Tensor
    trained: TensorDict
    """A row for each trained token: the `nodes` entry that predicts it, its `token_ids` and `sampler_logprobs`, and
    its sample's `advantages`, `weights`, `owners`, `episode_log_ratios` and `fresh`. With a teacher, also its
    `teacher_logprobs`."""
    nodes: Tensor
    """`trained["nodes"]`, which stays in host memory with the other fields when `trained` moves to a device."""
    rows: int = 1
    """With more than one, the forest is that many chains of equal length, which end in padding."""

    def branches(self) -> list[slice]:
        """Divides the row where a node's parent is not the node before it. Each part ends in a leaf."""
        starts = np.flatnonzero(np.diff(self.positions.numpy()) != 1) + 1
        bounds = [0, *starts.tolist(), len(self.positions)]
        return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]

    def visible(self, span: slice, window: int | None = None) -> np.ndarray:
        """The nodes that a span of nodes can see, in order: the ancestors of its first node, and the span itself."""
        nodes = np.flatnonzero(self.ends.numpy()[: span.stop] > span.start)
        if window is None:
            return nodes
        positions = self.positions.numpy()
        return nodes[positions[nodes] > positions[span].min() - window]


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
        fresh = bool(segment.own["versions"][segment.own["loss_mask"].argmax()] == version)
        samples.append(Sample(segment, advantage, episode.weight, owner=number, fresh=fresh))
    return samples


def fully_trained(token_ids: list[int], context: int = 1) -> Sample:
    """A sample in which every token after the first `context` is trained."""
    segment = Segment()
    segment.add_context(token_ids[:context])
    zeros = [0] * (len(token_ids) - context)
    segment.add_sampled(token_ids[context:], logprobs=zeros, versions=zeros)
    return Sample(segment, 0.0)


def per_token(
    segments: Sequence[Segment], turns: Sequence[Turn], values: Sequence[float], dtype: type
) -> list[np.ndarray]:
    """Spreads a value for each turn over that turn's positions. Returns an array for each segment."""
    rows: list[np.ndarray] = [np.zeros(segment.length, dtype) for segment in segments]
    for turn, value in zip(turns, values, strict=True):
        rows[turn.segment][turn.start : turn.end] = value
    return rows


def pack(samples: Iterable[Sample], budget: int, headroom: float = 0) -> Iterator[Tree]:
    """Yields the tree of each of the samples' `micro_batches`."""
    return map(build_tree, micro_batches(samples, budget, headroom))


def tree_of(sequences: Sequence[list[int]]) -> Tree:
    """Packs sequences into a single tree, in which all their tokens are trained."""
    (tree,) = pack(map(fully_trained, sequences), sum(map(len, sequences)))
    return tree


def micro_batches(samples: Iterable[Sample], budget: int, headroom: float = 0) -> list[list[Sample]]:
    """Sorts samples into lists whose tree has at most `budget` nodes, unless splitting it would repeat a long prefix.

    A sample that shares most of its tokens with a tree joins it beyond the budget. Such a tree is limited by the
    longest sample, which has to fit anyway, plus the share `headroom` of that.
    """
    # In lexicographic order, a sample shares its longest prefix with the one before it. Big-endian bytes sort so.
    in_order = sorted(samples, key=lambda sample: sample.inputs.astype(">u4").tobytes())
    longest = max((sample.input_length for sample in in_order), default=0)
    budget_of_siblings = max(budget, (1 + headroom) * longest)

    batches: list[list[Sample]] = []
    nodes = 0
    previous = np.empty(0, np.int32)
    for sample in in_order:
        inputs = sample.inputs
        shared = common_prefix(previous, inputs)
        new = len(inputs) - shared
        nodes += new
        if not batches or nodes > (budget_of_siblings if shared >= new else budget):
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
    table = _table(trained)
    return Tree(_concatenate(token_ids).long(), _concatenate(positions), torch.from_numpy(ends), table, table["nodes"])


def similar_lengths(lengths: Sequence[int], budget: float = math.inf) -> list[list[int]]:
    """Sorts the indices of sequences into batches of similar lengths. With padding, each is within `budget`."""
    batches: list[list[int]] = []
    width = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not batches or lengths[index] < SIMILAR_LENGTH * width or width * (len(batches[-1]) + 1) > budget:
            batches.append([])
            width = lengths[index]
        batches[-1].append(index)
    return batches


def padded_batches(samples: Iterable[Sample], budget: int) -> list[list[Sample]]:
    """`micro_batches` for a model that cannot run a tree."""
    listed = list(samples)
    batches = similar_lengths([sample.input_length for sample in listed], budget)
    return [[listed[index] for index in indices] for indices in batches]


def build_rows(samples: Sequence[Sample]) -> Tree:
    """Gives each sample a row of its own. A causal model needs no mask to ignore the padding, which is on the right."""
    width = max(sample.input_length for sample in samples)
    token_ids = [np.pad(sample.inputs, (0, width - sample.input_length), "edge") for sample in samples]
    nodes = torch.arange(len(samples) * width)
    paths = nodes.numpy().reshape(-1, width)
    table = _table([_trained_columns(sample, path) for sample, path in zip(samples, paths, strict=True)])
    positions = nodes % width
    ends = nodes - positions + width
    return Tree(_concatenate(token_ids).long(), positions, ends, table, table["nodes"], rows=len(samples))


def _table(parts: Sequence[dict[str, np.ndarray]]) -> TensorDict:
    columns = {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    return TensorDict(columns, batch_size=[len(columns["nodes"])])


def _trained_columns(sample: Sample, path: np.ndarray) -> dict[str, np.ndarray]:
    """A sample's rows of `Tree.trained`. `path` has the node of each of its input tokens."""
    own = sample.segment.own
    own_trained = np.flatnonzero(own["loss_mask"])
    trained = sample.segment.shared + own_trained

    def column(values: float | np.ndarray, dtype: type) -> np.ndarray:
        if isinstance(values, np.ndarray):
            return values[trained].astype(dtype, copy=False)
        return np.full(len(trained), values, dtype)

    columns = {
        "nodes": path[trained - 1],
        "token_ids": own["token_ids"][own_trained].astype(np.int64),
        "sampler_logprobs": own["logprobs"][own_trained],
        "advantages": column(sample.advantage, np.float32),
        "weights": column(sample.weight, np.float32),
        "owners": column(sample.owner, np.int64),
        "episode_log_ratios": column(sample.episode_log_ratio, np.float32),
        "fresh": column(sample.fresh, np.bool_),
    }
    if sample.segment.teacher_logprobs is not None:
        columns["teacher_logprobs"] = sample.segment.teacher_logprobs
    return columns


def _concatenate(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))
