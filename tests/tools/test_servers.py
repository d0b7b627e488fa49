"""Real MCP servers, over stdio and HTTP."""

import asyncio
import contextlib
import socket
import subprocess
import sys

import psutil
import pytest

from rlray.errors import EnvLostError, UserError
from tests.patience import SHORT_TIMEOUT
from tests.runs import running, wait_for
from tests.tools.kit import SERVER, call, started

STDIO = {"command": ["python", SERVER]}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", "a-secret-of-the-tests")


@contextlib.contextmanager
def serving(port):
    with subprocess.Popen([sys.executable, SERVER, str(port)]) as process:
        try:
            yield
        finally:
            process.kill()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_each_episode_has_its_own_server_and_waits_for_a_free_session():
    servers = []

    async def episode(tools):
        async with tools.open() as toolbox:
            assert not any(running(server) for server in servers)
            pid = await call(toolbox, "fault", kind="none")
            servers.append(psutil.Process(int(pid)))
            return [await call(toolbox, "count"), await call(toolbox, "count", by=2)]

    async with started(STDIO | {"max_sessions": 1, "only": ["count", "fault"]}) as tools:
        assert [schema["function"]["name"] for schema in tools.schemas] == ["count", "fault"]
        assert await asyncio.gather(episode(tools), episode(tools)) == [["1", "3"]] * 2


async def test_a_shared_server_keeps_its_state_and_is_replaced_when_it_dies():
    config = STDIO | {"shared": True, "variables": {"KEY": "is ${TOKEN}"}}
    async with started(config, tool_timeout=SHORT_TIMEOUT) as tools:
        async with tools.open() as first, tools.open() as second:
            assert [await call(first, "count"), await call(second, "count")] == ["1", "2"]
            assert await call(first, "variable", name="KEY") == "is ${TOKEN}\n[image not shown]"
            assert (await call(first, "variable", name="TOKEN")).startswith("unset")
            assert (await call(first, "count", by="two")).startswith("Error: ")
            stopped = await call(first, "fault", kind="hang")
            assert stopped == f"Error: the call took more than {SHORT_TIMEOUT} s and was stopped"
            with pytest.raises(EnvLostError, match=r"server\.py"):
                await call(first, "fault", kind="exit")
            with pytest.raises(EnvLostError):
                await call(second, "count")
        async with tools.open() as later_episode:
            assert await call(later_episode, "count") == "1"


async def test_a_server_at_a_url_gets_its_header_and_its_outage_is_a_failure():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    without_token = {"url": f"http://127.0.0.1:{port}/mcp"}
    config = without_token | {"headers": {"Authorization": "Bearer ${TOKEN}"}}
    async with contextlib.AsyncExitStack() as stack:
        with serving(port):
            wait_for(lambda: listening(port), 120)
            with pytest.raises(UserError, match="401"):
                await stack.enter_async_context(started(without_token))
            with pytest.raises(UserError, match="no tool cont, only count"):
                await stack.enter_async_context(started(config | {"only": ["cont"]}))
            tools = await stack.enter_async_context(started(config))
            toolbox = await stack.enter_async_context(tools.open())
            assert await call(toolbox, "count", by=5) == "5"
            await call(toolbox, "fault", kind="busy")
            with pytest.raises(EnvLostError, match="503"):
                await call(toolbox, "count")
        with pytest.raises(EnvLostError, match=str(port)):
            await call(toolbox, "count")
        with serving(port):
            async with tools.open() as later_episode:
                assert await call(later_episode, "count") == "1"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"command": ["no-such-program"]}, "not found"),
        ({"command": ["sleep", "60"], "connect_timeout": 0.5}, "no answer in 0.5 s"),
        ({"command": ["sh", "-c", "echo bad $K >&2"], "variables": {"K": "${TOKEN}"}}, r"bad \$\{TOKEN\}"),
        (STDIO | {"variables": {"K": "${NOT_THERE}"}}, "NOT_THERE is not set"),
    ],
)
async def test_a_server_that_cannot_start_is_explained(config, message):
    with pytest.raises(UserError, match=message):
        async with started(config):
            pass
