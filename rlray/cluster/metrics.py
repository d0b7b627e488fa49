"""A run's gauges, through Ray's metrics."""

import time
from collections.abc import Iterable
from typing import Any, Self

from ray.util.metrics import Gauge

from rlray.cluster.member import Member
from rlray.config import Config
from rlray.monitor.gauges import DESCRIPTIONS, LatestRows, Reading, run_label

REFRESH_SECONDS = 0.5


class RunMetrics:
    """Ray drops a gauge that is no longer set, but keeps a counter for ever.

    So all are gauges, which the driver sets again and again: those of a dead actor or an ended run go by themselves.
    """

    def __init__(self, config: Config) -> None:
        self._run = run_label(config)
        self._due = time.monotonic()
        self._rows = LatestRows(self._due)
        self._gauges: dict[str, Gauge] = {}

    def take(self, row: dict[str, Any]) -> None:
        self._rows.take(row, time.monotonic())

    def refresh(self, restarts: int, members: Iterable[Member]) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + REFRESH_SECONDS
        readings = [*self._rows.readings(now), Reading("restarts", restarts, {})]
        for member in members:
            state, labels = member.state, {"generator": member.name}
            readings.append(Reading("buffer_groups", state.groups, {}))
            if member.role == "learner":
                readings.append(Reading("step", state.version, {}))
            elif member.role == "generator":
                readings += [
                    Reading("episodes_in_flight", state.episodes, labels),
                    Reading("weight_version", state.version, labels),
                    Reading("update_seconds", state.update_seconds, labels),
                ]
        for name, value, labels in readings:
            if value is not None:
                if name not in self._gauges:
                    self._gauges[name] = Gauge(f"rlray_{name}", DESCRIPTIONS[name], ("run", *labels))
                self._gauges[name].set(value, {"run": self._run} | labels)


# Ray's agent replays each observation of a histogram in Python. vLLM has about twenty, and one counts every token.
HISTOGRAMS = ("vllm:time_to_first_token_seconds", "vllm:e2e_request_latency_seconds")


class _Dropped:
    def labels(self, *values: str, **named: str) -> Self:
        return self

    def observe(self, value: float) -> None:
        pass


def stat_logger(**ours: str) -> type:
    """vLLM's logger for Ray, with further labels on every series. Imports vLLM."""
    from vllm.v1.metrics import ray_wrappers

    def labelled(wrapper: Any) -> type:
        class Labelled(wrapper):
            def __init__(self, name: str, labelnames: Iterable[str] = (), **options: Any) -> None:
                self._theirs = list(labelnames)
                super().__init__(name, labelnames=[*self._theirs, *ours], **options)

            def labels(self, *values: str, **named: str) -> Any:
                return super().labels(**dict(zip(self._theirs, values, strict=False)), **named, **ours)

        return Labelled

    histogram = labelled(ray_wrappers.RayHistogramWrapper)

    class StatLogger(ray_wrappers.RayPrometheusStatLogger):
        _gauge_cls = labelled(ray_wrappers.RayGaugeWrapper)
        _counter_cls = labelled(ray_wrappers.RayCounterWrapper)

        def _histogram_cls(self, name: str, **options: Any) -> Any:
            return histogram(name, **options) if name in HISTOGRAMS else _Dropped()

    return StatLogger
