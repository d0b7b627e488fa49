"""The values that pass between the actors, the supervisor and the layer that connects it to Ray.

An actor gets an `ActorSpec` and answers with `Health` and `Exit`. The supervisor gets an `Observation` and answers
with `Decision`s. Actors are known by name, and no two live actors have the same one.
"""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

from rlray.cluster.resources import Node
from rlray.config import Config

# A smoke run trains at full length whatever the model says.
Mode = Literal["train", "eval", "smoke"]
Role = Literal["buffer", "learner", "generator", "teacher"]
# A metrics row, or a log record's level and text.
Event = dict[str, Any] | tuple[int, str]


@dataclass(frozen=True)
class ActorSpec:
    """All that an actor is told when it is created."""

    name: str
    config: Config
    mode: Mode
    restart_id: int
    """Counts the starts of the buffer and the learner. Version numbers repeat after a restart, and this does not."""
    claim: str
    """The mark that the driver has left in the run's folder. A rank that cannot read it there is on another disk."""
    gpus: float = 0
    cpus: float | None = None
    neighbours: int = 1
    """How many actors compute on the actor's node at the same time."""
    checks: bool = False
    """Whether the user's code is still unchecked. One generator has to try it on the tasks before any weights load."""

    def threads(self) -> int:
        """The actor's thread count. Ray does not confine threads, and too many slow every actor on the node."""
        cores = len(os.sched_getaffinity(0))
        wanted = int(self.cpus or cores // self.neighbours)
        return max(1, min(cores, wanted))


@dataclass(frozen=True)
class State:
    """What an actor is doing."""

    activity: str
    ready: bool = False
    """Whether the actor has finished starting."""
    version: int | None = None
    """A generator's policy version, or the learner's step."""
    checked: bool = False
    """Whether a generator has found the user's code and the environment in order."""
    update_seconds: float | None = None
    """How long a generator's last weight update took."""
    episodes: int | None = None
    """The episodes that a generator has in flight."""
    groups: int | None = None
    """The finished groups that wait in the buffer."""
    writing: bool = False
    """Whether the buffer has records left to write."""
    killers: int = 0
    """How many tasks the buffer has found to kill their generator."""


@dataclass(frozen=True)
class Health:
    """An actor's answer to a health check."""

    pid: int
    node: str
    gpus: str
    """The actor's CUDA_VISIBLE_DEVICES."""
    state: State
    events: list[Event]
    """What the actor has reported since its previous answer."""
    progress: int = 0
    """A count that changes while the actor transfers files or computes passes. See `rlray.watchdog`."""
    output: dict[str, str] = field(default_factory=dict)
    """What the actor has printed since its previous answer, under `out` and `err`."""


@dataclass(frozen=True)
class Exit:
    """How an actor's work ended. A restart may mend a crash, whereas an error ends the run."""

    kind: Literal["done", "stopped", "crash", "error"]
    error: Exception | None = None


@dataclass(frozen=True)
class Poll:
    """What one look at an actor found.

    Each actor always has one health check outstanding. The next is sent as soon as an answer has been taken.
    """

    health: Health | None = None
    """The answer to the outstanding health check, if it has arrived."""
    returned: Exit | None = None
    """How the actor's work ended, if it had ended when `health` was taken."""
    death: str | None = None
    """Ray's explanation, if the actor's process is gone."""


@dataclass(frozen=True)
class Survey:
    """What a look at the whole cluster found."""

    nodes: list[Node]
    unplaced: frozenset[str] = frozenset()
    """The generators and teachers whose resources Ray has not granted yet."""


@dataclass(frozen=True)
class Observation:
    """All that the supervisor learns in one update."""

    polls: dict[str, Poll] = field(default_factory=dict)
    """By actor name."""
    learner_placed: bool = False
    """Whether Ray has granted the resources of the learner's ranks."""
    failed_servers: dict[str, str] = field(default_factory=dict)
    """How each failed environment server ended or froze, by its URL."""
    survey: Survey | None = None
    """A survey costs more than the rest, so most observations have none."""


@dataclass(frozen=True)
class ReserveForLearner:
    """Reserve resources for all ranks, in place of any earlier reservation."""

    nodes: list[str]
    """The node of each rank. If it is empty, Ray chooses."""


@dataclass(frozen=True)
class StartActor:
    """Create an actor. A rank goes into the learner's reservation, and a generator or teacher gets its own."""

    role: Role
    spec: ActorSpec
    rank: int = 0


@dataclass(frozen=True)
class StopActor:
    """Ask an actor to finish what it is doing and end."""

    name: str


@dataclass(frozen=True)
class KillActor:
    """End an actor at once, and release a reservation of its own."""

    name: str


@dataclass(frozen=True)
class AttachToBuffer:
    """Give an actor the handle of the current buffer."""

    name: str


@dataclass(frozen=True)
class SetReceivers:
    """Tell rank 0 which generators it may broadcast weights to."""

    names: list[str]


@dataclass(frozen=True)
class SetTeachers:
    """Tell a generator which teachers are ready to score its groups."""

    name: str
    teachers: list[str]


@dataclass(frozen=True)
class StartEngine:
    """Let a generator start its engine on a GPU that it shares."""

    name: str


@dataclass(frozen=True)
class DismissGenerator:
    """Have the buffer take back the leases of a generator that is gone."""

    name: str
    cause_of_death: str | None = None
    """None if it has left, or was ended for another reason than its own failure."""


@dataclass(frozen=True)
class RestartServer:
    """End an environment server and start it again at the same address."""

    url: str


@dataclass(frozen=True)
class ReportMetrics:
    """Show a metrics row to the user."""

    row: dict[str, Any]


@dataclass(frozen=True)
class Log:
    """Write a line to the driver's log."""

    level: int
    text: str


@dataclass(frozen=True)
class Fail:
    """End the run with an error. It is always the last decision."""

    error: Exception


# The decisions that Ray carries out.
ClusterDecision = (
    ReserveForLearner
    | StartActor
    | StopActor
    | KillActor
    | AttachToBuffer
    | SetReceivers
    | SetTeachers
    | StartEngine
    | DismissGenerator
)
Decision = ClusterDecision | RestartServer | ReportMetrics | Log | Fail
