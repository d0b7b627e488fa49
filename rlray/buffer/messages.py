"""What generators and the learner say to the buffer, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from rlray.data.task import PreflightTask, Task
from rlray.weights.update import PolicyVersion, WeightUpdate


class LeaseId(NamedTuple):
    restart_id: int
    serial: int


@dataclass(frozen=True)
class Lease:
    id: LeaseId
    task: Task
    seeds: tuple[int, ...]
    """One for each play."""
    group_id: int
    """The task's place in the training stream, or in the evaluation set."""
    step: int
    """The step that will train it, or the version that it evaluates."""
    eval_set: str | None
    """None for training."""

    @property
    def evaluation(self) -> bool:
        return self.eval_set is not None


@dataclass(frozen=True)
class Heartbeat:
    """A generator's whole state. It is its heartbeat and its request for work."""

    generator: str
    serving: PolicyVersion | None
    loading: PolicyVersion | None
    held: frozenset[LeaseId]
    room: int
    """How many more episodes it wants."""
    in_episode: bool = False
    """Whether any of its episodes has got a place in the environment."""


@dataclass(frozen=True)
class Assignment:
    leases: list[Lease]
    revoked: frozenset[LeaseId]
    weights: WeightUpdate | None
    """The weights to load next."""
    others_in_episode: bool = False


@dataclass(frozen=True)
class Result:
    """A played task. The buffer decides from these few fields, and never opens `group`."""

    group_id: int
    problem: str | None
    """Why it cannot be used, or None."""
    versions: tuple[int, int] | None
    """The oldest and the newest version among its tokens."""
    reward: float | None = None
    group: bytes = b""
    """For training: the pickled TensorDict."""
    parts: dict[str, float] = field(default_factory=dict)
    """For an evaluation, the means of the reward's parts."""
    passes: dict[str, float] = field(default_factory=dict)
    """For an evaluation, its `pass@k`."""
    flat: bool = False
    """Whether its rewards are all equal."""
    steps: tuple[int, ...] = ()
    """The batches that it has been in."""


@dataclass(frozen=True)
class Batch:
    step: int
    results: list[Result]
    rejected: list[Result]
    """The filtered and set-aside draws whose places the others took."""


@dataclass(frozen=True)
class Delivery:
    batch: Batch | None
    evaluations: list[dict[str, Any]]
    """The metrics row of each that has ended."""
    awaited: str
    """What is still outstanding, in words."""


@dataclass(frozen=True)
class BufferState:
    """The ledger after a step. Every draw below `cursor` that it does not list is accounted for in those steps."""

    step: int = 0
    cursor: int = 0
    fingerprint: str | None = None
    steps: dict[int, int | None] = field(default_factory=dict)
    """The step of each open draw. None takes the next free place."""
    results: list[Result] = field(default_factory=list)
    """The open draws that are finished, and the trained ones that may be replayed."""


class BufferClient(Protocol):
    """The buffer as the other actors see it. Any call may raise DisconnectedError."""

    async def preflight_tasks(self) -> list[PreflightTask]:
        """The tasks to check before training."""

    async def heartbeat(self, state: Heartbeat, results: dict[LeaseId, Result]) -> tuple[Assignment, int]:
        """Files the results, and gives orders at once, with a revision for `changed`."""

    async def changed(self, revision: int) -> None:
        """Returns when there may be new orders, or after a second."""

    async def restore(self, cut: BufferState, branch: bool) -> bool:
        """Opens training. Says whether there are tasks to evaluate on."""

    async def publish(self, snapshot: WeightUpdate, evaluate: bool) -> None: ...

    async def collect(self, step: int | None) -> Delivery:
        """Waits up to a second for the batch of `step` or a finished evaluation."""

    async def cut(self) -> BufferState: ...
