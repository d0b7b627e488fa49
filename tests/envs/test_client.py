"""Connections to a real OpenEnv server: abandoned requests, a server that is full or down, TLS and secrets."""

import asyncio
import contextlib
import ssl
import subprocess
import time
from urllib.parse import urlsplit

import pytest

from rlray import RunError, UserError
from rlray.config import OpenEnvConfig, load_config
from rlray.envs.openenv import client
from rlray.envs.openenv.client import SessionPool
from rlray.envs.preflight import check_env, check_reachable_servers
from rlray.errors import TaskError
from tests import runs
from tests.patience import LONG_TIMEOUT, SHORT_TIMEOUT

HEADERS = {"Authorization": "Bearer ${GAME_TOKEN}"}


async def open_one_session(pool):
    async with pool.session({}):
        pass


@pytest.mark.parametrize(
    ("step_timeout", "cancel_after"), [(SHORT_TIMEOUT, LONG_TIMEOUT), (LONG_TIMEOUT, 1)], ids=["timeout", "cancel"]
)
async def test_no_later_call_reads_the_late_reply_of_an_abandoned_step(games, step_timeout, cancel_after):
    pool = SessionPool(OpenEnvConfig(url=games, step_timeout=step_timeout))
    async with pool.session({"delay": min(step_timeout, cancel_after) + 1}) as (session, _):
        with pytest.raises((TaskError, TimeoutError)):
            await asyncio.wait_for(session.call("step", {"text": "a"}), cancel_after)
        await asyncio.sleep(1.5)
        with pytest.raises(TaskError, match="discarded"):
            await session.call("step", {"text": "b"})


@pytest.mark.parametrize("progress_timeout", [None, 600])
async def test_a_server_that_stays_down_for_connect_timeout_stops_the_run(progress_timeout):
    pool = SessionPool(OpenEnvConfig(url="http://127.0.0.1:1", connect_timeout=0.2), progress_timeout)
    with pytest.raises(RunError, match=r"env\.connect_timeout.*cannot be reached"):
        await open_one_session(pool)


async def test_a_pause_of_the_clients_own_process_does_not_count_against_the_server(
    games, monkeypatch, patient_connections
):
    def time_out_in_a_pause(*arguments, **options):
        monkeypatch.setattr(client, "connect", connect)
        time.sleep(2)
        raise TimeoutError

    connect = client.connect
    monkeypatch.setattr(client, "connect", time_out_in_a_pause)
    await open_one_session(SessionPool(OpenEnvConfig(url=games, connect_timeout=0.2)))


async def test_a_pause_of_the_clients_own_process_does_not_count_as_time_that_the_server_was_full(
    games, monkeypatch, patient_connections
):
    async def connect_after_a_pause(*arguments, **options):
        monkeypatch.setattr(client, "connect", connect_to_the_freed_server)
        await asyncio.sleep(2.5)
        return await connect(*arguments, **options)

    async def connect_to_the_freed_server(*arguments, **options):
        await other_client.aclose()
        return await connect(*arguments, **options)

    connect = client.connect
    config = OpenEnvConfig(url=f"{games}/single", connect_timeout=2)
    async with contextlib.AsyncExitStack() as other_client:
        await other_client.enter_async_context(SessionPool(config).session({}))
        monkeypatch.setattr(client, "connect", connect_after_a_pause)
        await open_one_session(SessionPool(config))


@pytest.mark.parametrize("check", [check_env, check_reachable_servers])
async def test_the_preflight_refuses_a_server_that_somebody_else_keeps_full(games, check, patient_connections):
    config = OpenEnvConfig(url=f"{games}/single", connect_timeout=2)
    async with SessionPool(config).session({}):
        with pytest.raises(RunError, match=r"env\.connect_timeout.*max_concurrent_envs"):
            await asyncio.to_thread(check, config)
    config = OpenEnvConfig(url=config.url, connect_timeout=LONG_TIMEOUT)
    await asyncio.to_thread(check, config)
    await open_one_session(SessionPool(config))  # The preflight has given its session back.


def test_on_a_cluster_a_server_that_the_driver_cannot_reach_is_left_to_the_generators():
    config = OpenEnvConfig(url="http://127.0.0.1:1")
    with pytest.raises(UserError, match=r"env\.url"):
        check_env(config)
    assert check_reachable_servers(config) is None


async def test_the_wait_for_a_full_server_adds_up_over_cancelled_episodes(games):
    """A stalled run restarts its learner, which cancels the waiting episodes. That must not put the error off."""
    config = OpenEnvConfig(url=f"{games}/single")
    pool = SessionPool(config, progress_timeout=1)
    async with SessionPool(config).session({}):
        with pytest.raises(RunError, match="max_concurrent_envs"):
            for _ in range(100):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(open_one_session(pool), 0.5)


@contextlib.asynccontextmanager
async def tls_proxy(url, folder):
    """Relays TLS connections to `url`, under a certificate that it writes to `folder`. Yields its port."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=t"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(folder / "cert", folder / "key")

    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while chunk := await reader.read(2**16):
                writer.write(chunk)

    async def relay(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(pipe(client_reader, server_writer), pipe(server_reader, client_writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1]


async def test_a_run_over_tls_sends_its_token_and_keeps_it_out_of_its_files(configure, games, tmp_path, monkeypatch):
    monkeypatch.setenv("GAME_TOKEN", "sesame\n")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    async with tls_proxy(games, tmp_path) as port:
        urls = [f"https://127.0.0.1:{port}/guarded", f"wss://127.0.0.1:{port}/guarded/ws"]
        config = configure(env={"url": urls, "headers": HEADERS}, train={"steps": 1})
        await asyncio.to_thread(check_env, config.env)
        assert await runs.train(config)
    assert not any(b"sesame" in file.read_bytes() for file in config.output.rglob("*") if file.is_file())


def test_a_missing_or_wrong_token_is_explained_without_showing_it(games, monkeypatch):
    config = OpenEnvConfig(url=f"{games}/guarded", headers=HEADERS)
    with pytest.raises(UserError, match="GAME_TOKEN is not set"):
        check_env(config)
    for token, message in [("a\nhush", "characters"), ("hush", r"401.*env\.headers")]:
        monkeypatch.setenv("GAME_TOKEN", token)
        with pytest.raises(UserError, match=message) as raised:
            check_env(config)
        assert "hush" not in str(raised.value)


async def test_a_connection_with_a_token_follows_no_redirect(games, monkeypatch, patient_connections):
    monkeypatch.setenv("GAME_TOKEN", "hush")
    pool = SessionPool(OpenEnvConfig(url=f"{games}/guarded/moved", headers=HEADERS, connect_timeout=0.3))
    with pytest.raises(RunError, match="HTTP 307"):
        await open_one_session(pool)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.url=https://me:hush@127.0.0.1", "no credentials"),
        ("env.url=https://127.0.0.1/?token=hush", "no credentials"),
        ("env.headers.Authorization=hush", "should name a variable"),
        ("env.eval_split=test", "needs a split"),
        ("env.observation_template=text", "names no field"),
        ("env.action_errors=(", "no regular expression"),
        ("env.observation_rewards.info.score=1", "nested field"),
    ],
)
def test_a_bad_setting_is_refused_without_repeating_a_secret(override, message):
    with pytest.raises(UserError, match=message) as raised:
        load_config("grid", [override])
    assert "hush" not in str(raised.value)
