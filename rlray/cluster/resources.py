"""What each actor needs, and whether the cluster's nodes can hold them all. Plain arithmetic, without Ray."""

import logging
import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from rlray.config import Config, Resources
from rlray.errors import UserError

logger = logging.getLogger(__name__)
ACCELERATOR_LABEL = "ray.io/accelerator-type"
# An actor reserves this much of a CPU unless told otherwise: a laptop can run more actors than it has cores, and a
# head node that offers no CPUs gets none of them.
TOKEN_CPU = 0.01
# How a lone GPU is split between the learner, which also holds fp32 weights and moments, and the generator.
SHARED_GPU = (0.65, 0.35)


class NoCapacityError(UserError):
    """The cluster, as it is now, cannot hold the run."""


@dataclass(frozen=True)
class Node:
    id: str
    cpus: float
    gpus: float
    """What other jobs leave of them."""
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Need:
    """Of one actor. It is met on a single node."""

    cpus: float
    gpus: float
    labels: dict[str, str]

    def admits(self, node: Node) -> bool:
        return all(_matches(rule, node.labels.get(key)) for key, rule in self.labels.items())

    def __str__(self) -> str:
        amounts = [_counted(self.gpus, "GPU")] * bool(self.gpus) + [_counted(self.cpus, "CPU")] * (
            self.cpus > TOKEN_CPU
        )
        labels = ", ".join(f"{key}={rule}" for key, rule in self.labels.items())
        return (" and ".join(amounts) or "a share of a CPU") + (f" on a node with {labels}" if labels else "")


@dataclass(frozen=True)
class Needs:
    ranks: int
    rank: Need
    generator: Need

    @property
    def shared(self) -> bool:
        """Whether the learner's GPU may hold a generator too."""
        return bool(self.ranks and self.rank.gpus % 1 and self.generator.gpus % 1)

    @property
    def can_broadcast(self) -> bool:
        """NCCL takes one member for each GPU, and none without one."""
        return not (self.generator.gpus % 1 or self.rank.gpus % 1) and bool(self.rank.gpus) == bool(self.generator.gpus)

    def anywhere(self) -> "Needs":
        return Needs(self.ranks, replace(self.rank, labels={}), replace(self.generator, labels={}))


@dataclass(frozen=True)
class Layout:
    ranks: list[str]
    """The node of each learner rank."""
    generators: list[str]
    """The node of each generator that fits beside them, spread evenly."""

    def busiest(self, generators: int, in_turns: bool) -> int:
        """The most actors that compute on one node at a time."""
        ranks, others = Counter(self.ranks), Counter(self.generators[:generators])
        return max((ranks | others if in_turns else ranks + others).values(), default=1)


def needs_of(config: Config, nodes: list[Node], training: bool) -> Needs:
    """One GPU each; or one GPU shared by a learner and a generator; or none where the cluster has none."""
    learner, generators = config.learner, config.generators
    gpus, ranks = sum(node.gpus for node in nodes), learner.workers * training
    lone = gpus == ranks == 1 and generators.count in (1, "auto") and learner.gpus is generators.gpus is None
    defaults = SHARED_GPU if lone and not config.cluster.wait else (1, 1) if gpus else (0, 0)
    return Needs(ranks, _need(learner, defaults[0]), _need(generators, defaults[1]))


def fitted(config: Config, needs: Needs) -> Config:
    """Without the settings that the learner and the generators could not agree on with these GPUs."""
    if needs.ranks and config.weights.transport == "collective" and not needs.can_broadcast:
        logger.warning("A broadcast needs a whole GPU for each actor, so weights go through the object store.")
        config = config.model_copy(update={"weights": config.weights.model_copy(update={"transport": "object_store"})})
    if needs.ranks and config.precision.dtype == "auto" and bool(needs.rank.gpus) != bool(needs.generator.gpus):
        config = config.model_copy(update={"precision": config.precision.model_copy(update={"dtype": "float32"})})
    return config


def make_layout(needs: Needs, nodes: list[Node], generators: int) -> Layout:
    """Packs the learner onto as few nodes as can be, in the way that leaves room for the most generators."""
    plans = []
    for first in nodes:
        rooms = {node.id: _Room(node) for node in sorted(nodes, key=lambda n: (n is not first, -n.gpus, -n.cpus))}
        ranks: list[str] = []
        for id, room in rooms.items():
            while len(ranks) < needs.ranks and room.take(needs.rank):
                ranks.append(id)
        places: list[str] = []
        while taken := [id for id, room in rooms.items() if room.take(needs.generator)]:
            places += taken
        if len(ranks) == needs.ranks and len(places) >= generators:
            plans.append(Layout(ranks, places))
    if not plans:
        raise NoCapacityError(f"The run does not fit. {describe(needs, nodes, generators)}")
    return min(plans, key=lambda plan: (len(set(plan.ranks)), -len(plan.generators)))


def describe_needs(needs: Needs, generators: int) -> str:
    parts = [(needs.ranks, "learner rank", needs.rank), (generators, "generator", needs.generator)]
    wanted = [f"{_counted(count, role)} with {need}{' each' * (count > 1)}" for count, role, need in parts if count]
    total = sum(count * need.gpus for count, _, need in parts)
    return ", and ".join(wanted) + (f", so {_counted(total, 'GPU')} in all" if total else "")


def describe(needs: Needs, nodes: list[Node], generators: int) -> str:
    """What is wanted and what is available."""
    keys = {**needs.rank.labels, **needs.generator.labels}
    kinds = Counter(
        f"{_counted(node.gpus, 'GPU')} and {_counted(node.cpus, 'CPU')}"
        + "".join(f" ({key}={node.labels[key]})" for key in keys if key in node.labels)
        for node in nodes
    )
    available = "; ".join(f"{_counted(count, 'node')} with {kind}" for kind, count in kinds.items())
    return f"Wanted: {describe_needs(needs, generators)}. Available: {available}."


class _Room:
    """What is left of a node. Fractions fill one GPU before they open the next, as in Ray."""

    def __init__(self, node: Node) -> None:
        self._node, self._cpus = node, node.cpus
        self._gpus = [min(node.gpus - index, 1.0) for index in range(math.ceil(node.gpus))]

    def take(self, need: Need) -> bool:
        share, count = min(need.gpus, 1.0), math.ceil(need.gpus)
        free = sorted((i for i, left in enumerate(self._gpus) if left >= share - 1e-6), key=self._gpus.__getitem__)
        if not need.admits(self._node) or self._cpus < need.cpus - 1e-6 or len(free) < count:
            return False
        self._cpus -= need.cpus
        for index in free[:count]:
            self._gpus[index] -= share
        return True


def _need(section: Resources, default_gpus: float) -> Need:
    labels = section.labels | ({ACCELERATOR_LABEL: section.accelerator} if section.accelerator else {})
    gpus = (default_gpus or float(bool(section.accelerator))) if section.gpus is None else section.gpus
    return Need(section.cpus or TOKEN_CPU, gpus, labels)


def _matches(rule: str, value: str | None) -> bool:
    """Ray's label selectors."""
    listed = re.fullmatch(r"in\((.*)\)", rule.removeprefix("!"))
    values = [part.strip() for part in listed[1].split(",")] if listed else [rule.removeprefix("!")]
    return (value in values) != rule.startswith("!")


def _counted(count: float, noun: str) -> str:
    return f"{round(count, 2):g} {noun}{'s' * (count != 1)}"
