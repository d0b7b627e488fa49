"""A server's addresses, the headers that admit us, and what it tells over plain HTTP."""

import http.client
import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from rlray.config import VARIABLE, OpenEnvConfig
from rlray.errors import RunError
from rlray.text import check_secret

T = TypeVar("T")


class RefusedError(ConnectionError):
    """The server is up, and will not or cannot answer this request."""


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def http_url(url: str) -> str:
    return re.sub("^ws", "http", url).rstrip("/").removesuffix("/ws")


def socket_url(url: str) -> str:
    return "ws" + http_url(url).removeprefix("http") + "/ws"


def secret_headers(config: OpenEnvConfig) -> dict[str, str]:
    for name in (name for text in config.headers.values() for name in VARIABLE.findall(text)):
        check_secret("env.headers", name, in_header=True)
    return {key: VARIABLE.sub(lambda name: os.environ[name[1]].strip(), text) for key, text in config.headers.items()}


def fetch(url: str, route: str, headers: Mapping[str, str], body: Any = None, timeout: float = 10) -> Any:
    """The JSON at `route`, by POST if there is a `body`. Raises ConnectionError if there is none."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(http_url(url) + route, data, {"Content-Type": "application/json"})
    for name, value in headers.items():
        request.add_unredirected_header(name, value)  # A redirect may lead to another host.
    problem = f"No OpenEnv server answers at {url}: {request.get_method()} {route} gave"
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_loopback(url) else None))
        with opener.open(request, timeout=timeout) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        advice = ". Check env.headers" if error.code in (401, 403) else ""
        kind = ConnectionError if error.code in (429, 502, 503, 504) else RefusedError
        raise kind(f"{problem} {error}{advice}") from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise ConnectionError(f"{problem} {error}") from None


def fetch_action_schema(url: str, headers: Mapping[str, str]) -> dict[str, Any]:
    match fetch(url, "/schema", headers):
        case {"action": dict(schema)}:
            return schema
    raise ConnectionError(f"No OpenEnv server answers at {url}: GET /schema gave no action schema")


def from_any_replica(config: OpenEnvConfig, ask: Callable[[str, Mapping[str, str]], T]) -> T:
    """Asks one replica after the other, for up to `connect_timeout`."""
    headers, deadline = secret_headers(config), time.monotonic() + config.connect_timeout
    while True:
        for url in config.url:
            try:
                return ask(url, headers)
            except ConnectionError as error:
                cause = error
        if time.monotonic() > deadline:
            raise RunError(str(cause))
        time.sleep(0.5)
