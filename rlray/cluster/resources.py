"""What each actor needs, and whether the cluster's nodes can hold them all. Plain arithmetic, without Ray."""

import logging
import math
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from rlray.config import Config, Resources
from rlray.errors import UserError
from rlray.planning.hardware import ROUNDING

logger = logging.getLogger(__name__)
ACCELERATOR_LABEL = "ray.io/accelerator-type"
# An actor reserves this much of a CPU unless told otherwise: a laptop can run more actors than it has cores, and a
# head node that offers no CPUs gets none of them.
MIN_CPUS = 0.01
# The share of a lone GPU for the learner, which also holds fp32 weights and moments. The generator has the rest.
LEARNER_GPU_SHARE = 0.65
# A teacher on that GPU takes this much, and the others divide the rest.
TEACHER_GPU_SHARE = 0.25


class NoCapacityError(UserError):
    """The cluster, as it is now, cannot hold the run."""


@dataclass(frozen=True)
class Node:
    """A live node, with the CPUs and GPUs that other jobs leave free on it."""

    id: str
    cpus: float
    gpus: float
    labels: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Need:
    """The resources of one actor. They all have to be on a single node."""

    cpus: float
    gpus: float
    labels: dict[str, str]

    @property
    def shares_gpu(self) -> bool:
        """Whether the actor takes only a fraction of a GPU."""
        return self.gpus % 1 != 0

    def accepts_labels_of(self, node: Node) -> bool:
        return all(_label_matches(rule, node.labels.get(key)) for key, rule in self.labels.items())

    def __str__(self) -> str:
        amounts = []
        if self.gpus:
            amounts.append(_counted(self.gpus, "GPU"))
        if self.cpus > MIN_CPUS:
            amounts.append(_counted(self.cpus, "CPU"))
        text = " and ".join(amounts) or "a share of a CPU"
        if self.labels:
            text += " on a node with " + ", ".join(f"{key}={rule}" for key, rule in self.labels.items())
        return text


@dataclass(frozen=True)
class Needs:
    """The resources of a run's actors."""

    ranks: int
    """The number of learner ranks. It is 0 in an evaluation."""
    rank: Need
    generator: Need
    engine: bool = True
    """Whether generators have an engine. Without one they only read demonstrations, and get no weights."""
    teachers: int = 0
    teacher: Need = field(default_factory=lambda: Need(MIN_CPUS, 0, {}))

    @property
    def shared(self) -> bool:
        """Whether the learner's GPU may hold a generator too."""
        return self.ranks > 0 and self.rank.shares_gpu and self.generator.shares_gpu

    @property
    def same_kind_of_device(self) -> bool:
        """Whether the learner and the generators are all on GPUs, or all on CPUs."""
        return (self.rank.gpus > 0) == (self.generator.gpus > 0)

    @property
    def can_broadcast(self) -> bool:
        """Whether weights can be broadcast. NCCL takes one member for each GPU, and no member without a GPU."""
        if self.rank.shares_gpu or self.generator.shares_gpu:
            return False
        return self.same_kind_of_device

    def anywhere(self) -> "Needs":
        """The same needs without their labels."""
        return replace(
            self,
            rank=replace(self.rank, labels={}),
            generator=replace(self.generator, labels={}),
            teacher=replace(self.teacher, labels={}),
        )


@dataclass(frozen=True)
class Layout:
    """One way to fit a run onto the nodes."""

    ranks: list[str]
    """The node of each learner rank."""
    generators: list[str]
    """The node of each generator that would fit beside the ranks, spread evenly."""
    teachers: list[str] = field(default_factory=list)

    def busiest(self, generator_count: int, in_turns: bool) -> int:
        """The most actors that compute on one node at a time. `in_turns` means that the two roles never overlap."""
        ranks = Counter(self.ranks)
        generators = Counter(self.generators[:generator_count] + self.teachers)
        # For each node, `|` takes the larger count.
        computing = ranks | generators if in_turns else ranks + generators
        return max(computing.values(), default=1)


def needs_of(config: Config, nodes: list[Node], training: bool) -> Needs:
    """What the actors need. By default that is one GPU each, a share of a lone GPU, or no GPU if there is none."""
    learner = config.learner
    generators = config.generators
    total_gpus = sum(node.gpus for node in nodes)
    ranks = learner.workers if training else 0

    default_gpus = 1 if total_gpus else 0
    if not config.needs_engine:
        reader = Need(generators.cpus or MIN_CPUS, 0, dict(generators.labels))
        return Needs(ranks, _need(learner, default_gpus), reader, engine=False)

    needs = Needs(ranks, _need(learner, default_gpus), _need(generators, default_gpus))
    one_of_each = ranks == 1 and generators.count in (1, "auto")
    gpus_unset = learner.gpus is None and generators.gpus is None
    may_share = one_of_each and gpus_unset and not config.cluster.wait
    if training and config.teacher.model:
        shares_lone_gpu = may_share and total_gpus == 1 and config.teacher.count == 1
        teacher = _need(config.teacher, TEACHER_GPU_SHARE if shares_lone_gpu else default_gpus)
        needs = replace(needs, teachers=config.teacher.count, teacher=teacher)
    left = total_gpus - needs.teachers * needs.teacher.gpus
    if may_share and 0 < left < 2:
        shared = min(left, 1)
        rank_share = round(LEARNER_GPU_SHARE * shared, 4)
        return replace(
            needs, rank=_need(learner, rank_share), generator=_need(generators, round(shared - rank_share, 4))
        )
    return needs


def fit_config(config: Config, needs: Needs) -> Config:
    """Settles the settings on which the learner and the generators have to agree, and that depend on their GPUs."""
    if not needs.ranks:
        return config
    weights = config.weights.model_copy(update={"transport": _fitting_transport(config.weights.transport, needs)})
    config = config.model_copy(update={"weights": weights})
    if config.precision.dtype == "auto" and needs.engine and not needs.same_kind_of_device:
        precision = config.precision.model_copy(update={"dtype": "float32"})
        config = config.model_copy(update={"precision": precision})
    return config


def _fitting_transport(setting: str, needs: Needs) -> str:
    if not needs.engine:
        return "object_store"
    if setting == "auto":
        return "collective" if needs.can_broadcast and needs.rank.gpus else "object_store"
    if setting == "collective" and not needs.can_broadcast:
        logger.warning("A broadcast needs a whole GPU for each actor, so weights go through the object store.")
        return "object_store"
    return setting


def make_layout(needs: Needs, nodes: list[Node], generators: int) -> Layout:
    """Packs the learner onto as few nodes as possible, in the way that leaves capacity for the most generators."""
    largest_first = sorted(nodes, key=lambda node: (-node.gpus, -node.cpus))
    layouts = []
    for first in nodes:
        others = [node for node in largest_first if node is not first]
        layout = _fill(needs, [first, *others])
        has_all_roles = (len(layout.ranks), len(layout.teachers)) == (needs.ranks, needs.teachers)
        if has_all_roles and len(layout.generators) >= generators:
            layouts.append(layout)
    if not layouts:
        raise NoCapacityError(f"The run does not fit. {describe_shortage(needs, nodes, generators)}")
    return min(layouts, key=lambda layout: (len(set(layout.ranks)), -len(layout.generators)))


def _fill(needs: Needs, nodes: list[Node]) -> Layout:
    """Fills the nodes in order with ranks and then teachers. Then adds a generator to each in turn until none fits."""
    free = {node.id: _FreeResources(node) for node in nodes}
    ranks: list[str] = []
    for node in nodes:
        while len(ranks) < needs.ranks and free[node.id].take(needs.rank):
            ranks.append(node.id)
    teachers: list[str] = []
    for node in nodes:
        while len(teachers) < needs.teachers and free[node.id].take(needs.teacher):
            teachers.append(node.id)
    generators: list[str] = []
    while True:
        added = [node.id for node in nodes if free[node.id].take(needs.generator)]
        if not added:
            return Layout(ranks, generators, teachers)
        generators.extend(added)


def without_teachers(needs: Needs, nodes: list[Node]) -> list[Node]:
    """The nodes with the GPUs that the teachers leave. Teachers take the last nodes, since ranks take the first."""
    left = needs.teachers
    reduced = []
    for node in reversed(nodes):
        count = 0
        if needs.teacher.gpus and needs.teacher.accepts_labels_of(node):
            count = min(left, int(node.gpus / needs.teacher.gpus + ROUNDING))
        left -= count
        reduced.append(replace(node, gpus=node.gpus - count * needs.teacher.gpus))
    return reduced[::-1]


def describe_needs(needs: Needs, generators: int) -> str:
    roles = [
        (needs.ranks, "learner rank", needs.rank),
        (needs.teachers, "teacher", needs.teacher),
        (generators, "generator" if needs.engine else "reader", needs.generator),
    ]
    phrases = []
    for count, role, need in roles:
        if count == 1:
            phrases.append(f"1 {role} with {need}")
        elif count > 1:
            phrases.append(f"{count} {role}s with {need} each")
    text = ", and ".join(phrases)
    total_gpus = sum(count * need.gpus for count, _, need in roles)
    if total_gpus:
        text += f", so {_counted(total_gpus, 'GPU')} in all"
    return text


def describe_shortage(needs: Needs, nodes: list[Node], generators: int) -> str:
    """Says what is wanted and what is available."""
    wanted_labels = needs.rank.labels | needs.generator.labels | needs.teacher.labels
    kinds: Counter[str] = Counter()
    for node in nodes:
        labels = "".join(f" ({key}={node.labels[key]})" for key in wanted_labels if key in node.labels)
        kinds[f"{_counted(node.gpus, 'GPU')} and {_counted(node.cpus, 'CPU')}{labels}"] += 1
    available = "; ".join(f"{_counted(count, 'node')} with {kind}" for kind, count in kinds.items())
    return f"Wanted: {describe_needs(needs, generators)}. Available: {available}."


class _FreeResources:
    """What is left of a node as actors are added. Fractions fill one GPU before they start the next, as in Ray."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._cpus = node.cpus
        self._gpu_shares = [min(node.gpus - index, 1.0) for index in range(math.ceil(node.gpus))]

    def take(self, need: Need) -> bool:
        """Subtracts an actor's resources if they are there, and says whether they were."""
        share = min(need.gpus, 1.0)
        gpu_count = math.ceil(need.gpus)
        usable = [index for index, left in enumerate(self._gpu_shares) if left >= share - ROUNDING]
        if not need.accepts_labels_of(self._node) or self._cpus < need.cpus - ROUNDING or len(usable) < gpu_count:
            return False
        self._cpus -= need.cpus
        fullest_first = sorted(usable, key=lambda index: self._gpu_shares[index])
        for index in fullest_first[:gpu_count]:
            self._gpu_shares[index] -= share
        return True


def _need(section: Resources, default_gpus: float) -> Need:
    labels = dict(section.labels)
    if section.accelerator:
        labels[ACCELERATOR_LABEL] = section.accelerator
    if section.gpus is not None:
        gpus = section.gpus
    elif section.accelerator and not default_gpus:
        gpus = 1.0  # A type of GPU is named, so one is wanted even if the cluster has none yet.
    else:
        gpus = default_gpus
    return Need(section.cpus or MIN_CPUS, gpus, labels)


def _label_matches(rule: str, value: str | None) -> bool:
    """Applies one of Ray's label selectors: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    if rule.startswith("!"):
        return not _label_matches(rule.removeprefix("!"), value)
    listed = re.fullmatch(r"in\((.*)\)", rule)
    if listed:
        return value in [part.strip() for part in listed[1].split(",")]
    return value == rule


def _counted(count: float, noun: str) -> str:
    plural = "" if count == 1 else "s"
    return f"{round(count, 2):g} {noun}{plural}"


class Capacity:
    """What the live nodes can hold of one run. It is updated as nodes come and go."""

    def __init__(self, config: Config, needs: Needs, nodes: list[Node]) -> None:
        """Raises NoCapacityError if the configured actors do not fit, unless the run may wait for an autoscaler."""
        self.needs = needs
        self.layout: Layout | None = None
        """None while the nodes cannot hold the learner and one generator."""
        self._config = config
        self._nodes = nodes
        count = config.generators.required_count
        try:
            self.layout = make_layout(needs, nodes, count)
        except NoCapacityError as error:
            if not config.cluster.wait:
                raise NoCapacityError(f"{error} To wait for an autoscaler, set cluster.wait.") from None
            logger.info("%s Waiting for the cluster to grow.", error)
            self._lay_out()

    def update(self, nodes: list[Node]) -> None:
        if nodes != self._nodes:  # With many CPUs, making a layout is slow.
            self._nodes = nodes
            self._lay_out()

    def _lay_out(self) -> None:
        try:
            self.layout = make_layout(self.needs, self._nodes, 1)
        except NoCapacityError:
            self.layout = None

    def check(self, generators: int) -> None:
        """Raises NoCapacityError if that many generators do not fit, unless the run may wait for an autoscaler."""
        if not self._config.cluster.wait:
            make_layout(self.needs, self._nodes, generators)

    def has_nodes(self, node_ids: list[str]) -> bool:
        return set(node_ids) <= {node.id for node in self._nodes}

    def describe_shortage(self) -> str:
        return describe_shortage(self.needs, self._nodes, 1)

    @property
    def automatic_count(self) -> int:
        """What `generators.count: auto` means now: as many as fit on the GPUs, or one on CPUs."""
        if self.layout and self.needs.generator.gpus:
            return len(self.layout.generators)
        return 1

    def busiest(self, generators: int) -> int:
        """The most actors that compute on one node at a time, with that many generators."""
        if not self.needs.engine:  # Readers hardly compute.
            generators = 0
        if self.layout is None:
            return self.needs.ranks + self.needs.teachers + generators
        # Without staleness, the learner and the generators take turns.
        return self.layout.busiest(generators, in_turns=self._config.train.max_staleness == 0)
