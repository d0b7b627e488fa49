"""The values that generators and the learner exchange with the buffer. `BufferService` declares the calls."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlray.data.packed import PackedGroup, TokenCounts, pack_group
from rlray.data.task import Task
from rlray.data.trajectory import Advantages, Group
from rlray.weights.update import PolicyVersion, WeightUpdate

# Metrics by the name of their evaluation set.
SetMetrics = dict[str, dict[str, Any]]


class LeaseId(NamedTuple):
    restart_id: int
    serial: int


@dataclass(frozen=True)
class Lease:
    """A task that one generator is to run a group of episodes for."""

    id: LeaseId
    task: Task
    seeds: tuple[int, ...]
    """One for each episode."""
    group_id: int
    """The task's position in the training stream, or among the evaluation's tasks."""
    step: int
    """The step that will train the group, or the weight version that it evaluates."""
    eval_set: str | None
    """The name of its evaluation set, or None for training."""
    error: str | None = None
    """If this is set, the task is not run, and its group is set aside for this reason."""

    @property
    def evaluation(self) -> bool:
        return self.eval_set is not None


@dataclass(frozen=True)
class Heartbeat:
    """A generator's report of its state. It renews the generator's leases and asks for more."""

    generator: str
    serving: PolicyVersion | None
    loading: PolicyVersion | None
    held: frozenset[LeaseId]
    capacity: int
    """How many more episodes it can run."""


@dataclass(frozen=True)
class Assignment:
    """The buffer's answer to a heartbeat."""

    leases: list[Lease]
    revoked: frozenset[LeaseId]
    weights: WeightUpdate | None
    """The update that the generator should load next."""


@dataclass(frozen=True)
class Result:
    """What a generator returns for a lease."""

    group_id: int
    problem: str | None
    """Why the group cannot be used, or None."""
    versions: tuple[int, int] | None
    """The oldest and the newest weight version among its tokens."""
    reward: float | None = None
    """For an evaluation, the group's mean reward."""
    group: PackedGroup | None = None
    """The group itself. An evaluation's has no tokens."""
    parts: dict[str, float] = field(default_factory=dict)
    """For an evaluation, the means of the reward's parts."""
    passes: dict[str, float] = field(default_factory=dict)
    """For an evaluation, `pass@k` for each k."""
    flat: bool = False
    """Whether its rewards are all equal."""
    steps: tuple[int, ...] = ()
    """The steps whose batches it has been in. With replay there may be several."""

    @property
    def replayed(self) -> bool:
        """Whether it was trained before the last of its `steps`."""
        return len(self.steps) > 1

    @property
    def packed(self) -> PackedGroup:
        assert self.group is not None, "a generator sends the group with every result"
        return self.group


def training_result(group: Group) -> Result:
    problem = f"task {group.task_id}: {group.problem}" if group.problem else None
    return Result(group.id, problem, group.version_range(), group=pack_group(group), flat=group.equal_rewards)


@dataclass(frozen=True)
class Batch:
    """The groups of one step, with their tokens. It stays in the buffer's process."""

    step: int
    results: list[Result]
    rejected: list[Result]
    """The groups that were filtered or set aside, and that others have replaced."""
    curriculum: dict[str, float] = field(default_factory=dict)
    """The curriculum's metrics after this step."""


@dataclass(frozen=True)
class BatchPart:
    """Finished groups of a step, as every learner rank is told of them. Each then fetches its own episodes' tokens."""

    step: int
    groups: list[Group]
    """Without their segments and messages."""
    counts: dict[int, TokenCounts]
    """By group id."""
    is_last: bool
    """Whether these complete the step's batch."""


@dataclass(frozen=True)
class Delivery:
    """The buffer's answer when the learner asks for groups."""

    part: BatchPart | None
    awaited: str
    """The evaluations and the batch that are still running, in words. Empty if there are none."""


@dataclass(frozen=True)
class StepReport:
    """What the learner adds to the record of a step."""

    step: int
    advantages: dict[int, Advantages]
    """By group id."""
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Restored:
    """What the learner needs to know once the buffer has gone back to a checkpoint."""

    step: int
    has_eval_tasks: bool
    evaluated: frozenset[int]
    """The weight versions whose evaluation is recorded."""
    held_out_demonstrations: dict[str, list[Task]] = field(default_factory=dict)
    """By evaluation set."""


@dataclass(frozen=True)
class BufferState:
    """The ledger after a step, as a checkpoint holds it.

    A group id below `cursor` that is not in `steps` has been trained or rejected by then.
    """

    step: int = 0
    cursor: int = 0
    """The next group id that has never been leased."""
    fingerprint: str | None = None
    """Identifies the task stream."""
    steps: dict[int, int | None] = field(default_factory=dict)
    """For each open group id, the step that will train it. None stands for the next step that has a free slot."""
    results: list[Result] = field(default_factory=list)
    """The open groups that are finished, and the trained ones that may be replayed."""
    curriculum: str | None = None
    """The curriculum's state as JSON, if the run has one."""
