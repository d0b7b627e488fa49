"""What all actors share: how they are set up, and how they tell the supervisor how they are doing."""

import contextlib
import logging
import os
import re
import sys
import time
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ray

from rlray.cluster.links import BufferLink
from rlray.config import Config
from rlray.errors import RunError, UserError
from rlray.extras import broken_install
from rlray.monitor.memory import peak_memory

logger = logging.getLogger(__name__)
# The least time between two lines on its state in an actor's log.
STATE_SECONDS = 5
# A smoke run trains at full length whatever the model says.
Mode = Literal["train", "eval", "smoke"]
# A metrics row, or a log record's level and text.
Event = dict[str, Any] | tuple[int, str]


@dataclass(frozen=True)
class ActorSpec:
    name: str
    config: Config
    mode: Mode
    restart_id: int
    claim: str
    """Of the driver, on the run's folder."""
    gpus: float = 0
    cpus: float | None = None
    neighbours: int = 1
    """How many actors compute on its node at the same time."""
    checks: bool = False
    """Whether no generator has yet tried the tasks on the template and the reward, as one must before weights load."""

    def threads(self) -> int:
        """Ray does not confine threads, and too many of them slow every actor on the node."""
        cores = len(os.sched_getaffinity(0))
        return max(1, min(cores, int(self.cpus or cores // self.neighbours)))


@dataclass(frozen=True)
class State:
    activity: str
    ready: bool = False
    version: int | None = None
    checked: bool = False
    """Whether a generator has found the user's code and the environment in order."""
    update_seconds: float | None = None
    episodes: int | None = None
    """That a generator has in flight."""
    groups: int | None = None
    """That are finished and wait in the buffer."""


@dataclass(frozen=True)
class Health:
    pid: int
    node: str
    gpus: str
    """Its CUDA_VISIBLE_DEVICES."""
    state: State
    events: list[Event]


@dataclass(frozen=True)
class Exit:
    """How an actor's work ended. A crash may be mended by a restart; an error ends the run."""

    kind: Literal["done", "stopped", "crash", "error"]
    error: Exception | None = None


class _Forward(logging.Handler):
    def __init__(self, events: deque[Event]) -> None:
        super().__init__(logging.INFO)
        self._events = events

    def emit(self, record: logging.LogRecord) -> None:
        self._events.append((record.levelno, record.getMessage()))


class Actor:
    _version_word = "version"
    _name = "not started"  # Ray asks for the repr even where it could not read the arguments.

    def __init__(self, spec: ActorSpec) -> None:
        self._spec, self._config, self._node = spec, spec.config, ray.util.get_node_ip_address()
        self._name = spec.name
        self._link = BufferLink(self._config.recovery.heartbeat_timeout)
        if not spec.gpus:  # Ray leaves all of a node's GPUs visible to an actor that asked for none.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._events: deque[Event] = deque()
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(spec.threads())
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for torch's large tensors in host memory.
        # A waiting OpenMP thread would spin 30 times as long, on a core that a neighbour needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self._logged, self._log_due = "", 0.0
        package, log = logging.getLogger("rlray"), logging.StreamHandler(sys.stderr)
        log.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%m-%d %H:%M:%S"))
        package.setLevel(logging.DEBUG)
        package.addHandler(log)
        package.addHandler(_Forward(self._events))

    def __repr__(self) -> str:
        return self._name

    async def run(self, secrets: dict[str, str]) -> Exit:
        """Ray records an actor's environment and the arguments that made it, but not those of a call."""
        os.environ.update(secrets)
        try:
            return Exit("done" if await self._work() else "stopped")
        except Exception as error:  # noqa: BLE001 - Every failure is the supervisor's to judge.
            logged = "" if self._state().ready else _logged_error(self._node)
            traceback.print_exc()
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, UserError | RunError):
                return Exit("error", error)
            # Once others have started, the fault may be one node's, and a restart may land on another.
            if isinstance(error, ImportError) and self._spec.checks and not self._state().ready:
                return Exit("error", broken_install(error))
            return Exit("crash", RunError("".join(traceback.format_exception(error)).rstrip() + logged))

    async def health(self) -> Health:
        self._log(state := self._state())
        events = [self._events.popleft() for _ in range(len(self._events))]
        return Health(os.getpid(), self._node, os.environ.get("CUDA_VISIBLE_DEVICES", ""), state, events)

    def _log(self, state: State) -> None:
        """The log is what an actor can keep current on its page of Ray's dashboard.

        Ray reads the repr only once. Process titles and task names become labels, so each state would be a new series.
        """
        text = state.activity if state.version is None else f"{self._version_word} {state.version}, {state.activity}"
        if text != self._logged and (now := time.monotonic()) >= self._log_due:
            logger.debug("State: %s", text)
            self._logged, self._log_due = text, now + STATE_SECONDS

    async def memory(self) -> dict[str, int]:
        return peak_memory()

    async def attach(self, buffer: Any) -> None:
        self._link.attach(buffer)

    async def _work(self) -> bool:
        """True if the run is complete, and False if it was stopped."""
        raise NotImplementedError

    def _state(self) -> State:
        raise NotImplementedError


def _logged_error(node: str) -> str:
    """When vLLM does not start, the cause is only in what its own process has printed to this actor's log."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            log = Path(f"/proc/self/fd/{descriptor}").resolve()
            if log.is_file() and (errors := re.findall(r"\b\w+Error: .*", log.read_text(errors="replace"))):
                return f"\n{errors[0]:.600} (from {log} on {node})"
    return ""
