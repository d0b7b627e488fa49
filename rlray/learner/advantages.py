"""Group-relative advantages."""

import statistics
from collections.abc import Sequence


def group_advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """(r - mean) / (unbiased std + 1e-6) over the scored episodes. An unscored one is left out."""
    scored = [reward for reward in rewards if reward is not None]
    # `statistics.mean` is exact, so equal rewards give exact zeros and not amplified rounding errors.
    mean, spread = statistics.mean(scored), statistics.stdev(scored) + 1e-6
    return [None if reward is None else (reward - mean) / spread for reward in rewards]
