"""Attention within a prefix tree, in which each token sees only itself and its ancestors."""

import math

import torch
from torch import Tensor

from rlray.learner.packing import Tree
from rlray.models.forward import Attend, causal_attention, grouped_attention

# Smaller blocks skip more masked pairs, but each keeps its own copy of its ancestors' keys for the backward pass.
MIN_BLOCK = {"cpu": 64, "cuda": 128}
MAX_BLOCKS = 8


def tree_attention(tree: Tree, device: torch.device) -> Attend:
    """Cuts the row into blocks, each of which attends to itself and to the ancestors of its first node.

    In depth-first order those are all the earlier nodes that any node of the block can see, so the work follows
    the depth of the tree and not the square of the row.
    """
    size = len(tree.ends)
    is_chain = bool((tree.ends == size).all())
    if is_chain:
        return causal_attention
    ends = tree.ends.to(device)
    nodes = torch.arange(size, device=device)
    # Limiting the blocks along the deepest path bounds the copies. A GPU also needs few kernels, so few blocks in all.
    length = int(tree.positions.max()) + 1 if device.type == "cpu" else size
    block_size = max(MIN_BLOCK[device.type], math.ceil(length / MAX_BLOCKS))
    visible = []
    masks = []  # Each is [the block's nodes, its visible nodes].
    for block in nodes.split(block_size):
        keys = nodes[(nodes <= block[-1]) & (ends > block[0])]
        visible.append(keys)
        masks.append((keys <= block[:, None]) & (block[:, None] < ends[keys]))
    gathered = torch.cat(visible)
    sizes = [len(keys) for keys in visible]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # All three are [1, heads, nodes, head size].
        queries = query.split(block_size, 2)
        keys = key.index_select(2, gathered).split(sizes, 2)
        values = value.index_select(2, gathered).split(sizes, 2)
        blocks = zip(queries, keys, values, masks, strict=True)
        return torch.cat([grouped_attention(*block, scale) for block in blocks], 2)

    return attend
