"""Sessions on OpenEnv servers. One WebSocket is one environment instance, used for one episode."""

import asyncio
import contextlib
import json
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from rlray.config import OpenEnvConfig
from rlray.envs.openenv.web import is_loopback, secret_headers, socket_url
from rlray.errors import EnvLostError, RunError, TaskError
from rlray.text import without_secrets

logger = logging.getLogger(__name__)
MAX_MESSAGE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Observation:
    fields: dict[str, Any]
    reward: float | None
    done: bool


class ServerError(TaskError):
    def __init__(self, data: dict[str, Any]) -> None:
        super().__init__(f"the server answered {data.get('code')}: {data.get('message')}")
        self.code = data.get("code")
        self.data = data


class Session:
    def __init__(self, socket: ClientConnection, timeout: float, secrets: Sequence[str]) -> None:
        """A server may repeat a header, so the values of the variables `secrets` are taken out of all that it says."""
        self._socket, self._timeout, self._secrets = socket, timeout, secrets
        self._in_step = True

    async def call(self, kind: str, data: dict[str, Any]) -> Observation:
        """Sends a reset or a step."""
        return _observation(await self._ask({"type": kind, "data": data}))

    async def state(self) -> dict[str, Any]:
        """What the server discloses beyond its observations."""
        return await self._ask({"type": "state"})

    async def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        kind = request["type"]
        # Replies carry no id. After a timeout or a cancellation, the next one could belong to either request.
        if not self._in_step:
            raise EnvLostError("the connection was discarded after an unanswered request")
        self._in_step = False
        try:
            async with asyncio.timeout(self._timeout):
                # A full server says so and hangs up at once; its message can still be read.
                with contextlib.suppress(ConnectionClosed):
                    await self._socket.send(json.dumps(request))
                text = await self._socket.recv()
        except TimeoutError:
            raise TaskError(f"the server took more than {self._timeout:g} s over a {kind} (env.step_timeout)") from None
        except ConnectionClosed as error:
            reason = without_secrets(str(error), self._secrets)
            raise EnvLostError(f"the server closed the connection during a {kind}: {reason}") from None
        self._in_step = True
        return _parse(without_secrets(text if isinstance(text, str) else text.decode(errors="replace"), self._secrets))

    async def close(self) -> None:
        if self._in_step:
            # The server hangs up once it has freed the place, so the next episode will find room.
            with contextlib.suppress(ConnectionClosed, TimeoutError):
                async with asyncio.timeout(2):
                    await self._socket.send('{"type": "close"}')
                    await self._socket.wait_closed()

    def abort(self) -> None:
        self._socket.transport.abort()


def _parse(text: str) -> dict[str, Any]:
    try:
        message = json.loads(text)
        if "\\ud" in text or "\\uD" in text:  # Half of a surrogate pair, which neither a tokenizer nor Parquet takes?
            message = json.loads(json.dumps(message, ensure_ascii=False).encode(errors="replace"))
        kind, data = message["type"], dict(message["data"])
    except (ValueError, KeyError, TypeError):
        raise TaskError(f"the server's reply is no OpenEnv message: {text!r:.200}") from None
    if kind == "error":
        raise ServerError(data)
    return data


def _observation(data: dict[str, Any]) -> Observation:
    try:
        reward = None if data.get("reward") is None else float(data["reward"])
        observation = Observation(dict(data["observation"]), reward, bool(data.get("done")))
    except (ValueError, KeyError, TypeError):
        raise TaskError(f"the server's reply is no OpenEnv observation: {data!r:.200}") from None
    if reward is not None and not math.isfinite(reward):
        raise TaskError(f"the server gave the reward {reward}")
    return observation


class _ConnectDirectly(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        """Follows none, since it could take the secret headers to another host."""
        return exc


@dataclass
class _Replica:
    url: str
    capacity: float = math.inf
    """Learned from the server's first refusal."""
    used: int = 0
    down_until: float = 0


class SessionPool:
    """Opens sessions on the least busy replica, and no more of them than it takes."""

    def __init__(self, config: OpenEnvConfig) -> None:
        self._config, self._headers = config, secret_headers(config)
        self._replicas = [_Replica(url) for url in config.url]
        self._queue = asyncio.Lock()  # Fair, so earlier steps get their places first.
        self._freed = asyncio.Event()
        self._live = 0
        self._last_use = -math.inf

    def note_use(self) -> None:
        """Some episode of this run had a session just now, so the wait for a place starts over."""
        self._last_use = time.monotonic()

    @contextlib.asynccontextmanager
    async def session(self, reset: dict[str, Any]) -> AsyncIterator[tuple[Session, Observation]]:
        """A session with its first observation. Only the answer to the reset shows whether there was room."""
        began = time.monotonic()
        while True:
            async with self._place() as replica, contextlib.AsyncExitStack() as stack:
                try:
                    session = await self._connect(replica)
                    stack.callback(session.abort)
                    first = await session.call("reset", reset)
                except ServerError as error:
                    if error.code != "CAPACITY_REACHED":
                        raise
                    cause = "is full. Raise its max_concurrent_envs, or add replicas (env.url, env.replicas)"
                    if all(each.capacity == math.inf for each in self._replicas):
                        logger.info("Episodes are queueing, since the server at %s %s.", replica.url, cause)
                    replica.capacity = max(1, error.data.get("max_sessions") or replica.used - 1)
                except (OSError, WebSocketException) as error:
                    replica.down_until = time.monotonic() + 0.5
                    # The repr of a refusal has the response's headers, which may repeat ours.
                    cause = f"cannot be reached: {error if isinstance(error, InvalidStatus) else repr(error)}"
                else:
                    self._live += 1
                    try:
                        yield session, first
                        await session.close()
                    finally:
                        self._live -= 1
                        self.note_use()
                    return
            waited = time.monotonic() - max(began, self._last_use)
            if not self._live and waited > self._config.connect_timeout:
                raise RunError(f"After {waited:.0f} s (env.connect_timeout), the server at {replica.url} still {cause}")

    @contextlib.asynccontextmanager
    async def _place(self) -> AsyncIterator[_Replica]:
        async with self._queue:
            while not (free := [replica for replica in self._replicas if replica.used < replica.capacity]):
                self._freed.clear()
                await self._freed.wait()  # Every holder is under a deadline.
            now = time.monotonic()
            replica = min(free, key=lambda replica: (max(replica.down_until, now), replica.used))
            replica.used += 1
        try:
            # Other generators compete for a limited server. A random pause gives each its turn.
            pause = random.uniform(0, 0.05) if replica.capacity < math.inf else 0
            await asyncio.sleep(max(replica.down_until - now, pause))
            yield replica
        finally:
            replica.used -= 1
            self._freed.set()

    async def _connect(self, replica: _Replica) -> Session:
        socket = await (_ConnectDirectly if self._headers else connect)(
            socket_url(replica.url),
            additional_headers=self._headers,
            open_timeout=min(self._config.connect_timeout, 30),
            ping_interval=None,  # A server that is busy with a step may not answer pings. We do answer its own.
            max_size=MAX_MESSAGE_BYTES,
            proxy=None if is_loopback(replica.url) else True,
        )
        return Session(socket, self._config.step_timeout, self._config.secrets)
