"""Decides how far generators run ahead of the learner: as far as keeps it busy, and no further.

Each new weight version opens a wave of leases. The wave's last group arrives some time after the version was made,
which is its lead time: sending and loading the weights, then the episodes. Meanwhile the learner has to live on what
earlier waves have left it. So a wave reaches beyond its own step by the lead time, counted in the learner's steps.
That is also the mean staleness. The ledger applies `max_staleness` on top.
"""

import math
import statistics
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

# Times are taken from this many of the latest steps.
WINDOW = 8
# Waves are sized for this quantile of the lead times. Long-tailed episodes would often starve the learner at the
# median, and at the maximum one evaluation or one lost generator would make many steps stale.
LEAD_QUANTILE = 0.75
# A finished group waits for others for this share of a step's time. Groups that share a pass share its fixed costs.
GATHER_SHARE = 0.1


class _Wave(NamedTuple):
    opened: float
    steps_ahead: float


class Pacer:
    """Like the buffer, it has no clock of its own. Until it has measured a step, nothing runs ahead."""

    def __init__(self, max_staleness: int) -> None:
        self._max_staleness = max_staleness
        self._waves: dict[int, _Wave] = {}
        """By weight version. A wave never grows later, or its late leases would pass for slow ones."""
        self._open_leads: defaultdict[int, float] = defaultdict(float)
        """For each step that has not been trained, the longest lead time among its groups so far."""
        self._leads: deque[float] = deque(maxlen=WINDOW)
        self._step_seconds: deque[float] = deque(maxlen=WINDOW)

    def horizon(self, version: int) -> float:
        """The step up to which a version's wave leases. 7.25 means all of step 7, and a quarter of step 8."""
        wave = self._waves.get(version)
        return version + 1 + (wave.steps_ahead if wave else 0)

    def opened(self, version: int, now: float) -> float:
        """When a version's wave began. For a restored version it is `now`: starting generators is no lead time."""
        wave = self._waves.get(version)
        return wave.opened if wave else now

    @property
    def gather_seconds(self) -> float:
        """How long a finished group waits for others before an idle learner takes it."""
        return GATHER_SHARE * statistics.median(self._step_seconds or [0])

    def group_finished(self, step: int, lead: float) -> None:
        self._open_leads[step] = max(self._open_leads[step], lead)

    def step_finished(self, step: int, train_seconds: float, now: float) -> None:
        """Takes the time for which a step kept the learner busy, and opens the wave of the version that it made."""
        self._step_seconds.append(train_seconds)
        if step in self._open_leads:  # A step of only restored or replayed groups has none.
            self._leads.append(self._open_leads.pop(step))
        lead = float(np.quantile(self._leads or [0], LEAD_QUANTILE))
        step_seconds = statistics.median(self._step_seconds)
        self._waves[step] = _Wave(now, lead / step_seconds if step_seconds else math.inf)
        self._waves.pop(step - self._max_staleness - 1, None)
