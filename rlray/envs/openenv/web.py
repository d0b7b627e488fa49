"""A server's URLs, the headers that authenticate us, and requests over plain HTTP."""

import http.client
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from rlray.config import VARIABLE, OpenEnvConfig, expand_variables
from rlray.errors import RunError
from rlray.host import call_with_deadline, is_loopback
from rlray.redaction import check_secret

T = TypeVar("T")
REQUEST_SECONDS = 10


class RefusedError(ConnectionError):
    """The server is up, and will not or cannot answer this request."""


def http_url(url: str) -> str:
    return re.sub("^ws", "http", url).rstrip("/").removesuffix("/ws")


def socket_url(url: str) -> str:
    return "ws" + http_url(url).removeprefix("http") + "/ws"


def secret_headers(config: OpenEnvConfig) -> dict[str, str]:
    """Returns `env.headers` with each `${NAME}` replaced by the value of that environment variable."""
    headers = {}
    for key, template in config.headers.items():
        for name in VARIABLE.findall(template):
            check_secret("env.headers", name, in_header=True)
        headers[key] = expand_variables(template)
    return headers


def fetch(url: str, route: str, headers: Mapping[str, str], body: Any = None, timeout: float = REQUEST_SECONDS) -> Any:
    """Returns the JSON at `route`, by POST if there is a `body`.

    Raises a RefusedError if the server rejects the request, and a plain ConnectionError if it seems to be down.
    """
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(http_url(url) + route, data, {"Content-Type": "application/json"})
    for name, value in headers.items():
        request.add_unredirected_header(name, value)  # A redirect may lead to another host.
    problem = f"No OpenEnv server answers at {url}: {request.get_method()} {route} gave"
    try:
        proxies = urllib.request.ProxyHandler({} if is_loopback(url) else None)  # None means the environment's.
        opener = urllib.request.build_opener(proxies)

        def request_json() -> Any:
            with opener.open(request, timeout=timeout) as response:
                return json.load(response)

        # urllib's timeout holds for each read, so a server that drips its answer would never meet it.
        return call_with_deadline(request_json, timeout)
    except TimeoutError:
        raise ConnectionError(f"{problem} no complete answer in {timeout:g} s") from None
    except urllib.error.HTTPError as error:
        if error.code in (429, 502, 503, 504):  # The server is overloaded, or a proxy cannot reach it.
            raise ConnectionError(f"{problem} {error}") from None
        advice = ". Check env.headers" if error.code in (401, 403) else ""
        raise RefusedError(f"{problem} {error}{advice}") from None
    except (OSError, http.client.HTTPException, ValueError, RecursionError) as error:
        raise ConnectionError(f"{problem} {error}") from None


def fetch_action_schema(url: str, headers: Mapping[str, str], timeout: float = REQUEST_SECONDS) -> dict[str, Any]:
    match fetch(url, "/schema", headers, timeout=min(timeout, REQUEST_SECONDS)):
        case {"action": dict(schema)}:
            return schema
    raise ConnectionError(f"No OpenEnv server answers at {url}: GET /schema gave no action schema")


def from_any_replica(config: OpenEnvConfig, ask: Callable[[str, Mapping[str, str]], T]) -> T:
    """Calls `ask(url, headers)` on one replica after the other until one answers, for up to `env.connect_timeout`."""
    headers = secret_headers(config)
    deadline = time.monotonic() + config.connect_timeout
    while True:
        for url in config.url:
            try:
                return ask(url, headers)
            except ConnectionError as error:
                last_error = error
        if time.monotonic() > deadline:
            raise RunError(str(last_error))
        time.sleep(0.5)
