"""Chooses the settings that are open: the fastest that fit, or else those that come closest to fitting."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlray.config import Config, value_of, with_settings
from rlray.models.sizes import ModelSizes
from rlray.planning.hardware import Hardware
from rlray.planning.plan import Plan
from rlray.planning.workload import Workload

BUDGETS = (1024, 2048, 4096, 8192, 16384, 32768)
# The learner's share of a lone GPU, with the preferred first.
SHARES = (0.65, 0.6, 0.7, 0.55, 0.75, 0.5, 0.8, 0.85)
TENSOR_PARALLEL_SIZES = (1, 2, 4, 8)
# vLLM's own limit for a batch on a large GPU.
MAX_BATCH = 1024
# Estimates that are this close count as equal, and the simpler or smaller setting wins.
ABOUT_AS_FAST = 1.05


def advise(config: Config, model: ModelSizes, hardware: Hardware, workload: Workload, keys: Collection[str]) -> Plan:
    """Returns the best plan that differs from `config` only in those keys, and in a `generators.count` of auto."""
    return _Search(Plan(config, model, hardware, workload), keys).best()


def changed_settings(config: Config, plan: Plan, keys: Sequence[str]) -> dict[str, Any]:
    """The plan's values for those keys, where `config` has another. One GPU for an actor needs no setting."""
    changed = {}
    for key in keys:
        given = value_of(config, key)
        planned = value_of(plan.config, key)
        if planned != given and not (given is None and planned == 1):
            changed[key] = planned
    return changed


def as_overrides(settings: dict[str, Any]) -> list[str]:
    """The settings as `key=value` for the command line."""
    overrides = []
    for key, value in settings.items():
        text = f"{value:g}" if isinstance(value, float) else str(value).lower()
        overrides.append(f"{key}={text}")
    return overrides


class _Search:
    def __init__(self, given: Plan, keys: Collection[str]) -> None:
        self._given = given
        self._keys = set(keys)
        if given.config.generators.count == "auto":
            self._keys.add("generators.count")

    def best(self) -> Plan:
        plans = []
        for split in self._splits():
            with_learner = self._with_best_learner(split)
            if with_learner.has_engines:
                plans += [self._with_admission(plan) for plan in self._generator_layouts(with_learner)]
            else:
                (readers,) = self._choices("generators.count", [1])
                plans.append(_changed(with_learner, {"generators.count": readers}))
        fitting = [plan for plan in plans if plan.fits]
        if not fitting:
            return min(
                plans, key=lambda plan: (not plan.has_its_gpus, plan.learner_shortfall + plan.generator_shortfall)
            )
        if "generators.count" in self._keys:
            return min(fitting, key=lambda plan: (plan.step_seconds, plan.learner_seconds + plan.generator_seconds))
        # With a fixed number of generators, further GPUs soon stop helping.
        fastest = min(plan.step_seconds for plan in fitting)
        near = [plan for plan in fitting if plan.step_seconds <= ABOUT_AS_FAST * fastest]
        return min(near, key=lambda plan: plan.gpus_used)

    def _choices(self, key: str, candidates: Sequence[Any]) -> Sequence[Any]:
        return candidates if key in self._keys else [value_of(self._given.config, key)]

    def _splits(self) -> Iterator[Plan]:
        """Yields a plan for each number of ranks or, on a lone GPU, for each share of it."""
        hardware = self._given.hardware
        gpus = int(hardware.gpus)
        has_engines = self._given.has_engines
        if has_engines and hardware.gpus == 1 and {"learner.gpus", "generators.gpus"} <= self._keys:
            (workers,) = self._choices("learner.workers", [1])
            for share in SHARES if workers == 1 else [1]:
                settings = {"learner.workers": workers, "learner.gpus": share}
                yield _changed(self._given, settings | {"generators.gpus": round(1 - share, 2) or 1})
            return
        (rank_gpus,) = self._choices("learner.gpus", [1])
        # Beyond two nodes, the learner takes whole ones.
        most = max(gpus - 1, 1) if has_engines else max(gpus, 1)
        counts = [ranks for ranks in range(1, most + 1) if ranks <= 16 or ranks % hardware.per_node == 0]
        for workers in self._choices("learner.workers", counts if rank_gpus == 1 else [1]):
            yield _changed(self._given, {"learner.workers": workers, "learner.gpus": rank_gpus})

    def _with_best_learner(self, split: Plan) -> Plan:
        # A budget up to the longest episode costs no memory, so the largest of those is tried first.
        free = [budget for budget in BUDGETS if budget <= split.workload.longest]
        options = {
            "learner.tree_headroom": (0.4, 0.0),
            "learner.offload": ("none", "optimizer"),
            "learner.activation_checkpointing": (True, "long"),
            "learner.micro_batch_tokens": (*reversed(free), *BUDGETS[len(free) :]),
        }
        plans = []
        for values in itertools.product(*(self._choices(key, candidates) for key, candidates in options.items())):
            plan = _changed(split, dict(zip(options, values, strict=True)))
            # `long` is for an episode that is longer than expected. Where such are expected, all passes recompute.
            settings = plan.config.learner
            expects_long = plan.workload.longest > settings.micro_batch_tokens
            is_chosen = "learner.activation_checkpointing" in self._keys
            if not (is_chosen and settings.activation_checkpointing == "long" and expects_long):
                plans.append(plan)
        fitting = [plan for plan in plans if not plan.learner_shortfall]
        if not fitting:
            return min(plans, key=lambda plan: plan.learner_shortfall)
        # What headroom saves depends on the data, so the estimate does not have it. It is given up last.
        headroom = max(plan.config.learner.tree_headroom for plan in fitting)
        fitting = [plan for plan in fitting if plan.config.learner.tree_headroom == headroom]
        fastest = min(plan.learner_seconds for plan in fitting)
        return next(plan for plan in fitting if plan.learner_seconds <= ABOUT_AS_FAST * fastest)

    def _generator_layouts(self, plan: Plan) -> Iterator[Plan]:
        """Yields a plan for each size of a generator, with as many of them as there is room for."""
        learner = plan.config.learner
        rank_gpus = learner.gpus or 1
        if plan.hardware.gpus == 1 and plan.config.generators.gpus and rank_gpus < 1:
            sizes: Sequence[float] = [plan.config.generators.gpus]
        else:
            sizes = self._choices("generators.gpus", self._tensor_parallel_sizes())
        for gpus in sizes:
            room = plan.hardware.generators_beside(learner.workers, rank_gpus, gpus)
            if gpus < 1 and plan.config.generators.count != "auto":  # Several on one GPU have to be asked for.
                room = 1
            (count,) = self._choices("generators.count", [max(room, 1)])
            yield _changed(plan, {"generators.gpus": gpus, "generators.count": count})

    def _tensor_parallel_sizes(self) -> list[int]:
        """vLLM needs the query heads to divide among the GPUs, and the key heads to divide or to be repeated evenly."""
        if self._given.config.generators.engine == "transformers":
            return [1]
        sizes = []
        for size in TENSOR_PARALLEL_SIZES:
            divides = [
                attention.heads % size == 0 and max(attention.kv_heads, size) % min(attention.kv_heads, size) == 0
                for attention in self._given.model.attention_modules()
            ]
            if all(divides):
                sizes.append(size)
        return sizes

    def _with_admission(self, plan: Plan) -> Plan:
        """Admits as many episodes as the cache holds.

        A reply that finds the cache full is only computed again, once. But an episode that loses its cache between
        turns computes all of its context on every turn, so those are counted at their full length.
        """
        workload = plan.workload
        tokens = workload.longest if workload.multi_turn else workload.typical
        generators = plan.config.generators

        def admitting(episodes: int) -> Plan:
            (max_episodes,) = self._choices("generators.max_episodes", [episodes])
            requests = min(MAX_BATCH, max(max_episodes, plan.config.train.group_size))
            (max_size,) = self._choices("generators.batching.max_size", [max(requests, generators.batching.min_size)])
            return _changed(plan, {"generators.max_episodes": max_episodes, "generators.batching.max_size": max_size})

        def is_too_many(episodes: int) -> bool:
            tried = admitting(episodes)
            return tried.generator_shortfall > 0 or tried.episodes_in_cache(tokens) < episodes

        group_size = plan.config.train.group_size
        counts = range(group_size, MAX_BATCH + 1, group_size)
        groups = bisect.bisect_left(counts, True, key=is_too_many)
        return admitting(max(groups, 1) * group_size)


def _changed(plan: Plan, settings: dict[str, Any]) -> Plan:
    return replace(plan, config=with_settings(plan.config, settings))
