"""The reward of the learning check. It has its own module so that the reward worker does not import torch."""

from typing import Any

# A quarter of the tiny model's vocabulary, without the special tokens.
REWARDED_IDS = range(8, 80)


def rewarded_share(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    """The share of each reply's tokens that are in REWARDED_IDS."""
    return [sum(token in REWARDED_IDS for token in reply) / len(reply) for reply in completion_ids]
