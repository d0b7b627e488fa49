"""What all actors share: how they are set up, and how they tell the supervisor how they are doing."""

import asyncio
import contextlib
import logging
import os
import re
import sys
import time
import traceback
from collections import deque
from pathlib import Path
from typing import Any

import ray

from rlray.cluster.links import BufferLink
from rlray.cluster.messages import ActorSpec, Event, Exit, Health, State
from rlray.cluster.own_objects import code_for_workers
from rlray.errors import RunError, UnavailableError, UserError, is_out_of_memory
from rlray.extras import broken_install
from rlray.monitor.logs import OwnOutput
from rlray.monitor.memory import peak_memory
from rlray.planning.out_of_memory import out_of_memory
from rlray.redaction import keep_secret, redact, redact_within
from rlray.watchdog import progress_count

logger = logging.getLogger(__name__)
# The least time between two lines on an actor's state in its log.
STATE_LOG_SECONDS = 5


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _EventHandler(logging.Handler):
    """Queues an actor's log records as events, which the driver shows to the user."""

    def __init__(self, events: deque[Event]) -> None:
        super().__init__(logging.INFO)
        self._events = events

    def emit(self, record: logging.LogRecord) -> None:
        self._events.append((record.levelno, redact(record.getMessage())))


class Actor:
    """The base class of all actors. A subclass does its job in `_work` and describes it in `_state`."""

    _role = "buffer"
    _version_word = "version"  # What the log calls `State.version`.
    _name = "not started"  # Ray asks for the repr even if it could not read the constructor's arguments.

    def __init__(self, spec: ActorSpec) -> None:
        self._spec = spec
        self._config = spec.config
        self._name = spec.name
        self._node = ray.util.get_node_ip_address()
        self._link = BufferLink(self._config.recovery.heartbeat_timeout)
        self._events: deque[Event] = deque()
        self._output = OwnOutput()
        self._logged_state = ""
        self._next_state_log = 0.0
        _set_environment(spec)
        _set_up_logging(self._events)

    def __repr__(self) -> str:
        return self._name

    async def run(self, secrets: dict[str, str], pickles: dict[str, bytes]) -> Exit:
        """Does the actor's work, and returns how it ended.

        Secrets arrive here because Ray records an actor's environment and constructor arguments, but not a call's.
        """
        os.environ.update(secrets)
        keep_secret(secrets)
        try:
            with code_for_workers(pickles):
                complete = await self._work()
        except Exception as error:  # noqa: BLE001 - Every failure is the supervisor's to judge.
            return _without_secrets(self._exit_for(error))
        return Exit("done" if complete else "stopped")

    def _exit_for(self, error: Exception) -> Exit:
        """Logs a failure, and tells an error that ends the run from a crash that a restart may mend."""
        starting = not self._state().ready
        logged_error = _first_logged_error(self._node) if starting else ""  # Before our own traceback is in the log.
        print(redact("".join(traceback.format_exception(error))), file=sys.stderr, flush=True)
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, UnavailableError):
            return Exit("crash", error)
        # The user's objective runs at the peak of a pass, so it may be the first to find no memory left.
        if self._role == "learner" and isinstance(error, UserError) and is_out_of_memory(str(error)):
            return Exit("crash", RunError(out_of_memory(self._role, self._config, str(error))))
        if isinstance(error, UserError | RunError):
            return Exit("error", error)
        # Once other actors have started, a failed import may be one node's fault, and a restart may land on another.
        if isinstance(error, ImportError) and starting and self._spec.checks:
            return Exit("error", broken_install(error))
        if is_out_of_memory(f"{error!r}{logged_error}"):
            return Exit("crash", RunError(out_of_memory(self._role, self._config, str(logged_error or error))))
        return Exit("crash", RunError("".join(traceback.format_exception(error)).rstrip() + logged_error))

    async def health(self) -> Health:
        """Answers the supervisor's health check, with the events since the previous one."""
        state = self._state()
        self._log_state(state)
        events = [self._events.popleft() for _ in range(len(self._events))]
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        return Health(os.getpid(), self._node, gpus, state, events, progress_count(), self._output.take())

    def _log_state(self, state: State) -> None:
        """Logs a changed state. The log is all that an actor can keep current on its page of Ray's dashboard.

        Ray reads the repr only once. Process titles and task names become labels, so each state would be a new series.
        """
        text = state.activity
        if state.version is not None:
            text = f"{self._version_word} {state.version}, {text}"
        now = time.monotonic()
        if text != self._logged_state and now >= self._next_state_log:
            logger.debug("State: %s", text)
            self._logged_state = text
            self._next_state_log = now + STATE_LOG_SECONDS

    async def await_kill(self) -> None:
        """Never returns. While a call is outstanding, Ray does not end an actor whose last handle was dropped.

        That gentle end can overtake `ray.kill`, which then does nothing, and it has no deadline. An actor that hangs
        as it exits would keep its GPUs for ever.
        """
        await asyncio.Event().wait()

    async def memory(self) -> dict[str, int]:
        return peak_memory()

    async def attach(self, buffer: Any) -> None:
        """Takes the handle of the buffer actor to use from now on."""
        self._link.attach(buffer)

    async def _work(self) -> bool:
        """Returns True if the run is complete, and False if the actor was stopped."""
        raise NotImplementedError

    def _state(self) -> State:
        raise NotImplementedError


def _without_secrets(result: Exit) -> Exit:
    """An actor's error goes on to the driver, and from `rlray.train` to the user's own program."""
    if result.error is not None:
        result.error.args = tuple(map(redact_within, result.error.args))
    return result


def _set_environment(spec: ActorSpec) -> None:
    """Sets the variables that torch and the Hugging Face libraries read when they are imported."""
    if not spec.gpus:  # Ray leaves all of a node's GPUs visible to an actor that asked for none.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["OMP_NUM_THREADS"] = str(spec.threads())
    os.environ["MKL_NUM_THREADS"] = str(spec.threads())
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages for torch's large tensors in host memory.
    # By default a waiting OpenMP thread spins 30 times as long, on a core that a neighbour needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _set_up_logging(events: deque[Event]) -> None:
    """Sends all of rlray's records to the actor's own log, and those from INFO up to the driver too."""
    own_log = logging.StreamHandler(sys.stderr)
    own_log.setFormatter(_RedactingFormatter("%(asctime)s %(message)s", "%m-%d %H:%M:%S"))
    package_logger = logging.getLogger("rlray")
    package_logger.setLevel(logging.DEBUG)
    package_logger.addHandler(own_log)
    package_logger.addHandler(_EventHandler(events))


def _first_logged_error(node: str) -> str:
    """Finds the first error in this actor's log. If vLLM does not start, only its own process has printed the cause."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            log = Path(f"/proc/self/fd/{descriptor}").resolve()
            if not log.is_file():
                continue
            error = re.search(r"\b\w+Error: .*", log.read_text(errors="replace"))
            if error:
                return f"\n{error[0]:.600} (from {log} on {node})"
    return ""
