"""Decides how far generators run ahead of the learner: as far as keeps it busy, and no further.

Each new weight version opens a wave of leases. A group arrives some time after that version was made, which is its lead
time: sending and loading the weights, then the episodes. A wave reaches far enough beyond its own step that

- earlier waves keep the learner busy until its typical group arrives, and
- its slowest group arrives before the end of the step that it belongs to.

That distance, in the learner's steps, is also the mean staleness. The ledger applies `max_staleness` on top, and
a run whose generators cannot keep up at any staleness goes to that bound.

If the lead time is 3 s and a step takes 12, version v samples the last three quarters of step v+1 and the first quarter
of step v+2, for a mean staleness of 0.25.
"""

import math
import statistics
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

# Typical times are medians over this many of the latest steps.
WINDOW = 8
# The steps' slowest groups vary far more, so they get a longer window and a high quantile. At the maximum, one
# evaluation or one lost generator would make many steps stale.
SLOWEST_WINDOW = 16
SLOWEST_QUANTILE = 0.9
# A finished group waits for others for this share of a step's time. Groups that share a pass share its fixed costs.
GATHER_SHARE = 0.02


class _Wave(NamedTuple):
    opened: float
    steps_ahead: float


class Pacer:
    """Like the buffer, it has no clock of its own. Until it has measured a step, nothing runs ahead."""

    def __init__(self, max_staleness: int, smallest_part: float) -> None:
        """`smallest_part` is the least share of a batch that the learner can start on."""
        self._max_staleness = max_staleness
        self._smallest_part = smallest_part
        self._waves: dict[int, _Wave] = {}
        """By weight version. A wave never grows later, or its late leases would pass for slow ones."""
        self._open_leads: defaultdict[int, list[float]] = defaultdict(list)
        """For each step that has not been trained, the lead times of its groups so far."""
        self._typical_leads: deque[float] = deque(maxlen=WINDOW)
        self._slowest_leads: deque[float] = deque(maxlen=SLOWEST_WINDOW)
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
        self._open_leads[step].append(lead)

    def step_finished(self, step: int, train_seconds: float, now: float) -> None:
        """Takes the time for which a step kept the learner busy, and opens the wave of the version that it made."""
        self._step_seconds.append(train_seconds)
        leads = self._open_leads.pop(step, None)
        if leads:  # A step of only restored or replayed groups has none.
            self._typical_leads.append(statistics.median(leads))
            self._slowest_leads.append(max(leads))
        self._waves[step] = _Wave(now, self._steps_ahead())
        self._waves.pop(step - self._max_staleness - 1, None)

    def _steps_ahead(self) -> float:
        if not self._typical_leads:
            return 0
        step_seconds = statistics.median(self._step_seconds)
        if not step_seconds:
            return math.inf
        fraction, whole_steps = math.modf(statistics.median(self._typical_leads) / step_seconds)
        for_typical = whole_steps + max(fraction, self._smallest_part)
        # The wave's first step ends a step after the whole ones, and its last part has to be trained by then.
        slowest = float(np.quantile(self._slowest_leads, SLOWEST_QUANTILE, method="lower")) / step_seconds
        for_slowest = math.ceil(slowest + self._smallest_part) - 1
        return max(for_typical, for_slowest)
