"""Attention within a prefix tree."""

import torch
from torch import Tensor

from rlray.learner.packing import Tree
from rlray.models.forward import Attend, causal_attention, grouped_attention

# Smaller blocks skip more masked pairs, but each keeps its own copy of its ancestors' keys for the backward pass.
MIN_BLOCK, MAX_BLOCKS = 128, 8


def tree_attention(tree: Tree, device: torch.device) -> Attend:
    """Cuts the row into blocks, each of which attends to itself and to the ancestors of its first node.

    In depth-first order those are all the earlier nodes that any node of the block can see, so the work follows
    the depth of the tree and not the square of the row.
    """
    size = len(tree.ends)
    if bool((tree.ends == size).all()):
        return causal_attention
    ends, nodes = tree.ends.to(device), torch.arange(size, device=device)
    blocks = nodes.split(max(MIN_BLOCK, -(-size // MAX_BLOCKS)))
    seen = [nodes[(nodes <= block[-1]) & (ends > block[0])] for block in blocks]
    masks = [(keys <= rows[:, None]) & (rows[:, None] < ends[keys]) for rows, keys in zip(blocks, seen, strict=True)]
    gathered, sizes = torch.cat(seen), [len(keys) for keys in seen]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = (part.index_select(2, gathered).split(sizes, 2) for part in (key, value))
        parts = zip(query.split(len(blocks[0]), 2), keys, values, masks, strict=True)
        return torch.cat([grouped_attention(*part, scale) for part in parts], 2)

    return attend
