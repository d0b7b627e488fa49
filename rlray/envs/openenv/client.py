"""Sessions on OpenEnv servers. A session is one WebSocket and one environment instance, used for one episode."""

import asyncio
import contextlib
import json
import logging
import math
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from rlray.config import OpenEnvConfig
from rlray.envs.openenv.web import secret_headers, socket_url
from rlray.errors import EnvLostError, RunError, TaskError
from rlray.host import is_loopback
from rlray.redaction import redact

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 64 * 2**20
# Seconds before a replica that could not be reached is tried again.
RETRY_SECONDS = 0.5
# An attempt to connect that outlasts its own deadlines by this many seconds shows that this process was paused.
OVERRUN_SECONDS = 1
# A full server is given up on only after more than this many refusals, however long each one took.
MIN_REFUSALS = 4
_ADD_CAPACITY = "Raise its max_concurrent_envs, or add replicas (env.url, env.replicas)"


@dataclass(frozen=True)
class Observation:
    """A server's answer to a reset or a step."""

    fields: dict[str, Any]
    reward: float | None
    done: bool


class ServerError(TaskError):
    """The server answered with an error message."""

    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(f"the server answered {data.get('code')}: {data.get('message')}")
        self.code = data.get("code")
        self.data = data


class Session:
    """One connection to a server. Requests and replies alternate."""

    def __init__(self, socket: ClientConnection, timeout: float) -> None:
        self._socket = socket
        self._timeout = timeout
        self._reply_outstanding = False

    async def call(self, kind: str, data: dict[str, Any]) -> Observation:
        """Sends a "reset" or a "step"."""
        return parse_observation(await self.request({"type": kind, "data": data}))

    async def state(self) -> dict[str, Any]:
        """Returns what the server discloses beyond its observations."""
        return await self.request({"type": "state"})

    async def request(self, message: dict[str, Any]) -> dict[str, Any]:
        """Sends any message, and returns the data of the reply."""
        kind = message["type"]
        # Replies carry no id. After a timeout or a cancellation, the next one could belong to either request.
        if self._reply_outstanding:
            raise EnvLostError("the connection was discarded after an unanswered request")
        self._reply_outstanding = True
        try:
            async with asyncio.timeout(self._timeout):
                # A full server says so and hangs up at once. Its message can still be read.
                with contextlib.suppress(ConnectionClosed):
                    await self._socket.send(json.dumps(message))
                reply = await self._socket.recv()
        except TimeoutError:
            raise TaskError(f"the server took more than {self._timeout:g} s over a {kind} (env.step_timeout)") from None
        except ConnectionClosed as error:
            raise EnvLostError(f"the server closed the connection during a {kind}: {redact(str(error))}") from None
        self._reply_outstanding = False
        text = reply if isinstance(reply, str) else reply.decode(errors="replace")
        return parse_reply(redact(text))  # It may repeat a header, and errors quote only a part of it.

    async def close(self) -> None:
        """Ends the session. The server hangs up once it has freed it, so the next episode is not refused."""
        if self._reply_outstanding:
            return
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            async with asyncio.timeout(2):
                await self._socket.send('{"type": "close"}')
                await self._socket.wait_closed()

    def abort(self) -> None:
        """Drops the connection at once."""
        self._socket.transport.abort()


def parse_reply(text: str) -> dict[str, Any]:
    """Returns the data of a server's message. Raises a ServerError if the message is an error."""
    try:
        message = json.loads(text)
        if "\\ud" in text or "\\uD" in text:
            # There may be half of a surrogate pair, which neither a tokenizer nor Parquet takes.
            message = json.loads(json.dumps(message, ensure_ascii=False).encode(errors="replace"))
        kind = message["type"]
        data = dict(message["data"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise TaskError(f"the server's reply is no OpenEnv message: {text!r:.200}") from None
    if kind == "error":
        raise ServerError(data)
    return data


def parse_observation(data: dict[str, Any]) -> Observation:
    try:
        reward = None if data.get("reward") is None else float(data["reward"])
        observation = Observation(dict(data["observation"]), reward, bool(data.get("done")))
    except (ValueError, KeyError, TypeError, OverflowError):
        raise TaskError(f"the server's reply is no OpenEnv observation: {data!r:.200}") from None
    if reward is not None and not math.isfinite(reward):
        raise TaskError(f"the server gave the reward {reward}")
    return observation


class _ConnectWithoutRedirects(connect):
    """Follows no redirect, since one could take the secret headers to another host."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


@dataclass
class _Replica:
    url: str
    capacity: float = math.inf
    """The most sessions that it allows. That is learned when it first refuses one."""
    slots_used: int = 0
    """This pool's sessions on it, open or being opened."""
    down_until: float = 0


class SessionPool:
    """Opens sessions on the least busy replica. While all replicas are full, callers queue.

    A pool cannot tell who holds a full server: another generator of the same run, or somebody else. So a generator's
    pool, which is given `progress_timeout`, only warns after `env.connect_timeout`. It ends the run when it has had no
    session for `progress_timeout`, the time after which the run counts as stalled in any case. A pool without
    `progress_timeout` is the run's only one, and gives up after `env.connect_timeout`.
    """

    def __init__(self, config: OpenEnvConfig, progress_timeout: float | None = None) -> None:
        self._config = config
        self._progress_timeout = progress_timeout
        self._handshake_timeout = min(config.connect_timeout, 30)
        self._headers = secret_headers(config)
        self._replicas = [_Replica(url) for url in config.url]
        self._queue = asyncio.Lock()  # It is fair, so the episodes of earlier steps get their sessions first.
        self._slot_freed = asyncio.Event()
        self._open_sessions = 0
        self._last_answer = -math.inf
        """When a replica last showed that it is up: it refused a session, or a session on it ended."""
        self._last_pause = -math.inf
        """When this process last found that it had been paused, and so could not have heard a replica."""
        self._full_seconds = 0.0
        """How long callers have been refused since this pool last had a session."""
        self._warned = False

    @contextlib.asynccontextmanager
    async def session(self, reset: dict[str, Any]) -> AsyncIterator[tuple[Session, Observation]]:
        """Opens a session and resets it with the arguments `reset`. Yields it with its first observation."""
        async with self._open({"type": "reset", "data": reset}) as (session, reply):
            yield session, parse_observation(reply)

    async def wait_for_capacity(self) -> None:
        """Returns once a replica has admitted a session. It resets no environment."""
        with contextlib.suppress(TaskError):  # A server need not tell its state. Any answer but a refusal will do.
            async with self._open({"type": "state"}):
                pass

    @contextlib.asynccontextmanager
    async def _open(self, first_request: dict[str, Any]) -> AsyncIterator[tuple[Session, dict[str, Any]]]:
        """Connects until a replica admits a session, which only its reply to the first request shows."""
        began = time.monotonic()
        while True:
            async with self._reserve_slot() as replica, contextlib.AsyncExitStack() as stack:
                attempted = time.monotonic()
                try:
                    session = await self._connect(replica)
                    stack.callback(session.abort)
                    reply = await session.request(first_request)
                except ServerError as error:
                    if error.code != "CAPACITY_REACHED":
                        raise
                    self._on_full(replica, error, began)
                    continue
                except (OSError, WebSocketException) as error:
                    self._on_unreachable(replica, error, began, attempted)
                    continue
                self._open_sessions += 1
                self._full_seconds = 0.0
                try:
                    yield session, reply
                    await session.close()
                finally:
                    self._open_sessions -= 1
                    self._last_answer = time.monotonic()
                return

    def _on_full(self, replica: _Replica, refusal: ServerError, began: float) -> None:
        """Notes a refusal. Raises a RunError if the pool has been without a session for too long."""
        if all(each.capacity == math.inf for each in self._replicas):
            logger.info("Episodes are queueing, since the server at %s is full. %s.", replica.url, _ADD_CAPACITY)
        replica.capacity = max(1, refusal.data.get("max_sessions") or replica.slots_used - 1)
        # Summed piece by piece, so that it outlasts a cancelled episode and leaves out the time when nobody waits.
        if self._open_sessions == 0:
            # Each piece is capped, so that a pause of this process cannot use up a timeout by itself.
            shortest_timeout = min(self._config.connect_timeout, self._progress_timeout or math.inf)
            self._full_seconds += min(self._seconds_unanswered(began), shortest_timeout / MIN_REFUSALS)
        self._last_answer = time.monotonic()

        waited = f"After {self._full_seconds:.0f} s"
        problem = f"the server at {replica.url} still is full. {_ADD_CAPACITY}"
        if self._progress_timeout is not None and self._full_seconds > self._progress_timeout:
            raise RunError(f"{waited} (recovery.progress_timeout), {problem}")
        if self._full_seconds > self._config.connect_timeout:
            if self._progress_timeout is None:
                raise RunError(f"{waited} (env.connect_timeout), {problem}")
            if not self._warned:
                self._warned = True
                logger.warning("%s, %s. Episodes wait for up to recovery.progress_timeout.", waited, problem)

    def _on_unreachable(self, replica: _Replica, error: Exception, began: float, attempted: float) -> None:
        """Notes a failed connection. Raises a RunError if no replica has answered for `env.connect_timeout`.

        The caller `began` to wait at one time, and `attempted` this connection at another.
        """
        now = time.monotonic()
        replica.down_until = now + RETRY_SECONDS
        if now - attempted > RETRY_SECONDS + self._handshake_timeout + OVERRUN_SECONDS:
            self._last_pause = now
        waited = self._seconds_unanswered(began)
        if self._open_sessions == 0 and waited > self._config.connect_timeout:
            # The repr of an HTTP refusal has the response's headers, which may repeat ours.
            cause = str(error) if isinstance(error, InvalidStatus) else repr(error)
            raise RunError(
                f"After {waited:.0f} s (env.connect_timeout), "
                f"the server at {replica.url} still cannot be reached: {cause}"
            ) from None

    def _seconds_unanswered(self, began: float) -> float:
        """Returns the time since the latest of a replica's answer, a pause, and when the caller `began` to wait."""
        return time.monotonic() - max(began, self._last_answer, self._last_pause)

    @contextlib.asynccontextmanager
    async def _reserve_slot(self) -> AsyncIterator[_Replica]:
        """Waits until this pool uses less than the capacity of some replica, and yields the best such replica."""
        async with self._queue:
            while not self._replicas_with_free_slots():
                self._slot_freed.clear()
                await self._slot_freed.wait()  # Every holder of a slot is under a deadline.
            now = time.monotonic()
            candidates = self._replicas_with_free_slots()
            replica = min(candidates, key=lambda each: (max(each.down_until, now), each.slots_used))
            replica.slots_used += 1
        try:
            yield replica
        finally:
            replica.slots_used -= 1
            self._slot_freed.set()

    def _replicas_with_free_slots(self) -> list[_Replica]:
        return [replica for replica in self._replicas if replica.slots_used < replica.capacity]

    async def _connect(self, replica: _Replica) -> Session:
        # Other generators compete for a limited server. A random delay gives each its turn.
        delay = random.uniform(0, 0.05) if replica.capacity < math.inf else 0
        await asyncio.sleep(max(replica.down_until - time.monotonic(), delay))
        open_socket = _ConnectWithoutRedirects if self._headers else connect
        socket = await open_socket(
            socket_url(replica.url),
            additional_headers=self._headers,
            open_timeout=self._handshake_timeout,
            ping_interval=None,  # A server that is busy with a step may not answer pings. We do answer its own.
            max_size=MAX_MESSAGE_BYTES,
            proxy=None if is_loopback(replica.url) else True,
        )
        return Session(socket, self._config.step_timeout)
