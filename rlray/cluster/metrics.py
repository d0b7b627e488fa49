"""Exports a run's gauges, and vLLM's own metrics, through Ray's metrics."""

import time
from collections.abc import Iterable
from typing import Any, Self

from ray.util.metrics import Gauge

from rlray.cluster.member import Member
from rlray.config import Config
from rlray.monitor.gauges import DESCRIPTIONS, LatestRows, Reading, run_label

REFRESH_SECONDS = 0.5
# The histograms of vLLM's that are exported. Ray's agent replays each observation of a histogram in Python. vLLM has
# about twenty, and one of them counts every token.
VLLM_HISTOGRAMS = ("vllm:time_to_first_token_seconds", "vllm:e2e_request_latency_seconds")


class RunMetrics:
    """The gauges of one run, which the driver sets again and again.

    Ray drops a gauge that is no longer set, but keeps a counter for ever. So all are gauges, and those of a dead
    actor or an ended run disappear by themselves.
    """

    def __init__(self, config: Config) -> None:
        self._run = run_label(config)
        self._next_refresh = time.monotonic()
        self._rows = LatestRows(self._next_refresh)
        self._gauges: dict[str, Gauge] = {}

    def record(self, row: dict[str, Any]) -> None:
        self._rows.take(row, time.monotonic())

    def refresh(self, restarts: int, members: Iterable[Member]) -> None:
        now = time.monotonic()
        if now < self._next_refresh:
            return
        self._next_refresh = now + REFRESH_SECONDS
        readings = [*self._rows.readings(now), Reading("restarts", restarts, {})]
        for member in members:
            readings.extend(_readings_of(member))
        for name, value, labels in readings:
            if value is None:
                continue
            if name not in self._gauges:
                self._gauges[name] = Gauge(f"rlray_{name}", DESCRIPTIONS[name], ("run", *labels))
            self._gauges[name].set(value, {"run": self._run} | labels)


def _readings_of(member: Member) -> list[Reading]:
    state = member.state
    if member.role == "buffer":
        return [Reading("buffer_groups", state.groups, {})]
    if member.role == "generator":
        labels = {"generator": member.name}
        return [
            Reading("episodes_in_flight", state.episodes, labels),
            Reading("weight_version", state.version, labels),
            Reading("update_seconds", state.update_seconds, labels),
        ]
    if member.name == "learner":  # Rank 0 speaks for all ranks.
        return [Reading("step", state.version, {})]
    return []


class _DroppedHistogram:
    """Stands in for a histogram of vLLM's that is not exported."""

    def labels(self, *values: str, **named: str) -> Self:
        return self

    def observe(self, value: float) -> None:
        pass


def stat_logger(**extra_labels: str) -> type:
    """Returns vLLM's logger class for Ray, with further labels on every series. This imports vLLM.

    Ray goes on serving the counters of a dead generator, so a query should take their rates.
    """
    from vllm.v1.metrics import ray_wrappers

    def with_extra_labels(wrapper: Any) -> type:
        class Labelled(wrapper):
            def __init__(self, name: str, labelnames: Iterable[str] = (), **options: Any) -> None:
                self._vllm_labels = list(labelnames)
                super().__init__(name, labelnames=[*self._vllm_labels, *extra_labels], **options)

            def labels(self, *values: str, **named: str) -> Any:
                positional = dict(zip(self._vllm_labels, values, strict=False))
                return super().labels(**positional, **named, **extra_labels)

        return Labelled

    histogram_class = with_extra_labels(ray_wrappers.RayHistogramWrapper)

    class StatLogger(ray_wrappers.RayPrometheusStatLogger):
        _gauge_cls = with_extra_labels(ray_wrappers.RayGaugeWrapper)
        _counter_cls = with_extra_labels(ray_wrappers.RayCounterWrapper)

        def _histogram_cls(self, name: str, **options: Any) -> Any:
            return histogram_class(name, **options) if name in VLLM_HISTOGRAMS else _DroppedHistogram()

    return StatLogger
