"""Recurrent layers within a prefix tree: a branch starts from the state that its ancestors left.

The tree is cut where it forks, into pieces that a layer runs as ordinary sequences.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlray.learner.packing import Tree, similar_lengths
from rlray.models.device import on_device
from rlray.models.recurrent import Mixer, State

# A fork is cut only this many tokens after the previous cut. Each cut costs a call of the layer, and a group's replies
# fork many times in their first tokens. So a branch may run a few of its ancestors again, in recurrent layers only.
MIN_SHARED_TOKENS = 32
_NO_CUT = -1


@dataclass(frozen=True)
class _Piece:
    after: int
    """The node whose state it starts from."""
    nodes: np.ndarray
    """The nodes that it runs."""
    first_own: int
    """Earlier nodes are ancestors that it runs again."""


class TreeRecurrence:
    """The plan of one pass, for all its recurrent layers."""

    def __init__(self, tree: Tree, device: torch.device) -> None:
        inner, leaves = _pieces(tree)
        # A piece whose last state is needed cannot be padded. Leaves can, and all their states are ready by then.
        self._batches = _equal_lengths(inner)
        for indices in similar_lengths([len(piece.nodes) for piece in leaves]):
            self._batches.append([leaves[index] for index in indices])

        inputs = []
        outputs = np.empty(len(tree.ends), np.int64)
        self._sizes = []
        offset = 0
        for batch in self._batches:
            width = max(2, *(len(piece.nodes) for piece in batch))  # A single token would be run as a decoding step.
            for piece in batch:
                inputs.append(np.pad(piece.nodes, (0, width - len(piece.nodes)), "edge"))
                own = np.flatnonzero(piece.nodes >= piece.first_own)
                outputs[piece.nodes[own]] = offset + own
                offset += width
            self._sizes.append(width * len(batch))
        self._inputs = on_device(np.concatenate(inputs), device)
        """The node at each position of the batches, laid end to end."""
        self._outputs = on_device(outputs, device)
        """For each node, the position among those that has its output."""

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Takes and returns [1, nodes, hidden]."""
        states: dict[int, State] = {_NO_CUT: {}}
        inputs = hidden[0].index_select(0, self._inputs).split(self._sizes)
        outputs = []
        for batch, rows in zip(self._batches, inputs, strict=True):
            output, last_states = mixer(rows.unflatten(0, (len(batch), -1)), [states[piece.after] for piece in batch])
            outputs.append(output.flatten(0, 1))
            for piece, state in zip(batch, last_states, strict=True):
                states[int(piece.nodes[-1])] = state
        return torch.cat(outputs).index_select(0, self._outputs)[None]


def _pieces(tree: Tree) -> tuple[list[_Piece], list[_Piece]]:
    """Returns the pieces that end at a cut, with parents before their children, and those that end at a leaf."""
    is_cut = _cuts(tree)
    inner = []
    leaves = []
    for branch in tree.branches():
        path = tree.visible(branch)
        bounds = [0, *(np.flatnonzero(is_cut[path]) + 1), len(path)]
        for start, stop in itertools.pairwise(bounds):
            if path[stop - 1] < branch.start:  # It belongs to an earlier branch.
                continue
            piece = _Piece(int(path[start - 1]) if start else _NO_CUT, path[start:stop], branch.start)
            if stop == len(path):
                leaves.append(piece)
            else:
                inner.append(piece)
    return inner, leaves


def _cuts(tree: Tree) -> np.ndarray:
    """Returns for each node whether the state after it is kept."""
    ancestors_by_fork = {}
    for branch in tree.branches():
        ancestors = tree.visible(slice(branch.start, branch.start + 1))[:-1]
        if len(ancestors):
            ancestors_by_fork[int(ancestors[-1])] = ancestors
    is_cut = np.zeros(len(tree.ends), bool)
    for fork, path in sorted(ancestors_by_fork.items()):
        is_cut[fork] = len(path) >= MIN_SHARED_TOKENS and not is_cut[path[-MIN_SHARED_TOKENS:]].any()
    return is_cut


def _equal_lengths(inner: list[_Piece]) -> list[list[_Piece]]:
    """Batches the pieces that are equally long and equally many cuts deep. Parents come in earlier batches."""
    depths = {_NO_CUT: 0}
    batches = defaultdict(list)
    for piece in inner:
        depth = depths[piece.after] + 1
        depths[int(piece.nodes[-1])] = depth
        batches[depth, len(piece.nodes)].append(piece)
    return [batches[key] for key in sorted(batches)]
