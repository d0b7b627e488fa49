"""Chooses the rows that are held out. Checkpoints depend on this choice, so it may never change."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
"""A hash for each row. Rows that share one belong together."""


def key_of(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big")


def hold_out(keys: Keys, share: float, row_bytes: Callable[[int], bytes]) -> list[int]:
    """Returns the indices of all rows under `share` of the distinct keys: a row of each key, then a second, and so on.

    The keys with the lowest hashes are chosen, so the choice depends on no seed, and adding or moving rows reorders
    no others. A lone row is ranked by its own values. Rows that share a key are ranked by that, so their number does
    not raise their chance.
    """
    distinct, first_rows, sizes = np.unique(keys, return_index=True, return_counts=True)

    def rank(position: int) -> bytes:
        data = row_bytes(int(first_rows[position])) if sizes[position] == 1 else b"%d" % int(distinct[position])
        return hashlib.sha256(data).digest()

    count = max(1, round(share * len(distinct)))
    chosen = distinct[heapq.nsmallest(count, range(len(distinct)), key=rank)]
    places = {key: place for place, key in enumerate(chosen.tolist())}
    copies: Counter[int] = Counter()
    order = []
    for index in np.flatnonzero(np.isin(keys, chosen)).tolist():
        key = int(keys[index])
        order.append((copies[key], places[key], index))
        copies[key] += 1
    return [index for _, _, index in sorted(order)]
