"""The HTTP server of a generator's agents. A key stands for one episode, and works only while that episode runs."""

import asyncio
import contextlib
import hashlib
import json
import secrets
import socket
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from aiohttp import web

from rlray.endpoint.anthropic_messages import AnthropicMessages
from rlray.endpoint.calls import STATUSES, Answer, Api, Call, ErrorKind, Event, Json
from rlray.endpoint.chat_completions import ChatCompletions
from rlray.endpoint.responses import Responses
from rlray.errors import ContextFullError, LimitError, UserError

KEEP_ALIVE_SECONDS = 5.0
MAX_REQUEST_BYTES = 2**26
# A retry comes soon after its request, so only the latest answers are kept for it.
KEPT_ANSWERS = 16
# Samples the answers to a call.
Answerer = Callable[[Call], Awaitable[Sequence[Answer]]]


class Access(NamedTuple):
    """What an agent needs in order to reach the model."""

    root_url: str
    """Anthropic's clients take this, and OpenAI's the same with `/v1`."""
    api_key: str


@dataclass
class _Episode:
    answer: Answerer
    responses: Responses = field(default_factory=Responses)
    answered: OrderedDict[bytes, Sequence[Answer]] = field(default_factory=OrderedDict)
    """By the digest of their request."""


class Endpoint:
    def __init__(self, root_url: str) -> None:
        self._root_url = root_url
        self._episodes: dict[str, _Episode] = {}

    @contextlib.contextmanager
    def episode(self, answer: Answerer) -> Iterator[Access]:
        """Yields a new key, whose calls go to `answer` until the block ends."""
        key = f"sk-rlray-{secrets.token_hex(24)}"
        self._episodes[key] = _Episode(answer)
        try:
            yield Access(self._root_url, key)
        finally:
            del self._episodes[key]

    async def handle(self, request: web.Request) -> web.StreamResponse:
        # Clients differ in whether their base URL has `/v1`, and in whether they add it.
        route = "/".join(part for part in request.path.split("/") if part not in ("", "v1"))
        api: Api = AnthropicMessages() if route.startswith("messages") else ChatCompletions()
        key = request.headers.get("x-api-key") or request.headers.get("Authorization", "").removeprefix("Bearer ")
        episode = self._episodes.get(key)
        if episode is None:
            return _error(api, "key", "The API key is not that of a running episode.")
        if request.method == "GET" and route.partition("/")[0] == "models":
            return web.json_response(_models(route.partition("/")[2]))
        if request.method != "POST" or route not in ("chat/completions", "responses", "messages"):
            return _error(
                api, "route", "rlray serves /v1/chat/completions, /v1/responses, /v1/messages and /v1/models."
            )
        return await _serve(request, episode.responses if route == "responses" else api, episode)


@contextlib.asynccontextmanager
async def open_endpoint(host: str) -> AsyncIterator[Endpoint]:
    """Serves on a free port of that address, on the running event loop."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family, backlog=4096)
    except OSError as error:
        raise UserError(f"env.endpoint_host: cannot listen on {host}: {error.strerror}") from None
    name = socket.gethostname() if host in ("0.0.0.0", "::") else host
    if ":" in name:
        name = f"[{name}]"
    port = listener.getsockname()[1]
    endpoint = Endpoint(f"http://{name}:{port}")
    application = web.Application(client_max_size=MAX_REQUEST_BYTES)
    application.router.add_route("*", "/{route:.*}", endpoint.handle)
    # With `handler_cancellation`, a request whose client has gone is cancelled, and so leaves no tokens to train.
    runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=4096).start()
        yield endpoint
    finally:
        await runner.cleanup()


async def _serve(request: web.Request, api: Api, episode: _Episode) -> web.StreamResponse:
    data = await request.read()
    try:
        body = json.loads(data)
        call = api.read(body)
    except KeyError as error:
        return _error(api, "request", f"The request lacks {error}.")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        return _error(api, "request", f"The request is not valid: {error}.")

    # The official clients number their retries. An agent's own second try is a new sample.
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    answering = _answer_once(episode, call, hashlib.blake2b(data).digest(), is_retry)
    if body.get("stream"):
        return await _stream(request, api, body, asyncio.ensure_future(answering))
    try:
        return web.json_response(api.response(body, await answering))
    except Exception as error:  # noqa: BLE001 - The episode has noted it, and fails of it where that is right.
        return _error(api, _kind_of(error), str(error))


async def _answer_once(episode: _Episode, call: Call, digest: bytes, is_retry: bool) -> Sequence[Answer]:
    """A retry of a request whose answer was lost on its way gets that answer, which is then trained once."""
    if is_retry and digest in episode.answered:
        return episode.answered[digest]
    answers = await episode.answer(call)
    episode.answered[digest] = answers
    if len(episode.answered) > KEPT_ANSWERS:
        episode.answered.popitem(last=False)
    return answers


async def _stream(
    request: web.Request, api: Api, body: Json, answering: asyncio.Future[Sequence[Answer]]
) -> web.StreamResponse:
    """Sends comments until the reply is complete, and then all of it. An early error still has its own status."""
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        while not (await asyncio.wait([answering], timeout=KEEP_ALIVE_SECONDS))[0]:
            await stream.prepare(request)
            await stream.write(b": keep-alive\n\n")
    finally:
        answering.cancel()
    error = answering.exception()
    if error is None:
        events = list(api.events(body, answering.result()))
    elif stream.prepared:
        events = [("error", api.error(_kind_of(error), str(error)))]
    else:
        return _error(api, _kind_of(error), str(error))
    await stream.prepare(request)
    await stream.write_eof("".join(map(_as_text, events)).encode())
    return stream


def _as_text(event: Event) -> str:
    name, data = event
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


def _kind_of(error: BaseException) -> ErrorKind:
    if isinstance(error, ContextFullError):
        return "context"
    return "limit" if isinstance(error, LimitError) else "failure"


def _error(api: Api, kind: ErrorKind, message: str) -> web.Response:
    return web.json_response(api.error(kind, message), status=STATUSES[kind], headers={"x-should-retry": "false"})


def _models(name: str) -> Json:
    """The list of models, or the one of that name, with the fields of both APIs. Any name is the policy."""
    model = {
        "id": name or "policy",
        "object": "model",
        "created": 0,
        "owned_by": "rlray",
        "type": "model",
        "display_name": "The policy",
        "lifecycle": "active",
        "created_at": "1970-01-01T00:00:00Z",
    }
    return model if name else {"object": "list", "data": [model], "has_more": False}
