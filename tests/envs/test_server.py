"""Launching OpenEnv servers, and the games of the shipped samples."""

import contextlib
import re
import shutil
import signal
import subprocess
from typing import NamedTuple

import pytest

from rlray import UserError
from rlray.config import OpenEnvConfig
from rlray.config.paths import SAMPLES
from rlray.envs.openenv import install
from rlray.envs.openenv.client import SessionPool
from rlray.envs.openenv.install import server_python
from rlray.envs.openenv.server import Server, launch_servers, server_folder
from rlray.envs.openenv.web import fetch_action_schema
from rlray.tasks.seeds import SeededTasks
from tests import runs
from tests.runs import GAMES


@contextlib.contextmanager
def running_server(name_or_folder, tmp_path):
    with contextlib.closing(Server(name_or_folder, tmp_path / "server.log")) as server:
        server.wait_until_up()
        yield server


def session_on(server, seed):
    return SessionPool(OpenEnvConfig(url=server.url)).session({"seed": seed})


def numbers_in(observation):
    return [int(digits) for digits in re.findall(r"\d+", observation.fields["text"])]


class GuessResult(NamedTuple):
    range_start: int
    won: bool
    reward: float


async def guess_by_halving(server, seed, use_hints):
    """Guesses the middle of what is left. Without `use_hints` it assumes that every guess was too low."""
    async with session_on(server, seed) as (session, observation):
        low, high = numbers_in(observation)
        range_start = low
        reward = 0
        while not observation.done:
            guess = (low + high) // 2
            observation = await session.call("step", {"text": str(guess)})
            if use_hints and observation.fields["text"] == "Lower.":
                high = guess - 1
            else:
                low = guess + 1
            reward += observation.reward
        return GuessResult(range_start, observation.fields["solved"], reward)


async def test_the_guess_sample_is_won_7_times_in_9_with_its_hints_and_3_times_without(tmp_path):
    tasks = SeededTasks(0)
    with running_server("guess", tmp_path) as server:
        with_hints = [await guess_by_halving(server, task.seed, True) for task in tasks.held_out(108)]
        without_hints = [await guess_by_halving(server, task.seed, False) for task in tasks.held_out(9)]
        training = [await guess_by_halving(server, tasks.task_at(index).seed, True) for index in range(100)]
    assert sum(result.won for result in with_hints) == 7 * 12
    assert sum(result.won for result in without_hints) == 3
    assert [result.reward for result in with_hints] == pytest.approx([1] * 108)
    assert min(result.reward for result in without_hints) < 0.5
    held_out_ranges = {result.range_start for result in with_hints}
    assert len(held_out_ranges) == 12
    assert held_out_ranges.isdisjoint(result.range_start for result in training)


async def answer_sum(server, seed, errors):
    """Answers once for each of `errors`: off by that much, or for None with no number. Returns the observations."""
    async with session_on(server, seed) as (session, question):
        total = sum(numbers_in(question))
        replies = ["Well..." if error is None else str(total + error) for error in errors]
        return [await session.call("step", {"text": reply}) for reply in replies]


async def terms_of_sum(server, seed):
    async with session_on(server, seed) as (_, question):
        return tuple(sorted(numbers_in(question)))


async def test_the_sums_sample_hints_gives_a_second_try_and_holds_sums_out(tmp_path):
    tasks = SeededTasks(0)
    with running_server("sums", tmp_path) as server:
        for errors, reward in [([0], 1), ([1, 0], 0.6), ([None, 0], 0.6), ([1, 1], 0.3), ([None, None], 0)]:
            observations = await answer_sum(server, 5, errors)
            assert sum(observation.reward for observation in observations) == pytest.approx(reward)
            assert observations[-1].done
        (hint,) = await answer_sum(server, 5, [1])
        assert hint.fields["text"].startswith("Too high.")
        held_out = {await terms_of_sum(server, task.seed) for task in tasks.held_out(48)}
        training = {await terms_of_sum(server, tasks.task_at(index).seed) for index in range(150)}
    assert len(held_out) > 20
    assert held_out.isdisjoint(training)
    assert server.process.poll() is not None


async def test_the_server_that_openenv_init_writes_is_launched_and_trained_on(configure, tmp_path):
    python = server_python(server_folder("sums"))
    subprocess.run([python.with_name("openenv"), "init", "mine"], cwd=tmp_path, check=True, env={"PATH": "/nowhere"})
    project = tmp_path / "mine" / "pyproject.toml"  # Pinned as the sample is, to share its virtual environment.
    project.write_text(re.sub(r'"openenv[^"-]*"', '"openenv==0.10.0"', project.read_text()))
    with running_server(str(project.parent), tmp_path) as server:
        config = configure(env={"url": server.url, "max_turns": 2}, train={"steps": 2})
        await runs.train(config)
    runs.assert_accounted(config)
    assert runs.metrics(config)[0]["reward"] > 0


def test_a_server_that_cannot_start_is_explained(tmp_path):
    with pytest.raises(UserError, match=r"no folder with an openenv.yaml, nor a sample \(grid, guess, shop, sums\)"):
        Server("sum", tmp_path / "server.log")
    folder = shutil.copytree(GAMES, tmp_path / "games")
    (folder / "games.py").write_text("import missing_module")
    server = Server(str(folder), tmp_path / "server.log")
    with pytest.raises(UserError, match="No module named 'missing_module'"):
        server.wait_until_up()
    server.close()


def test_a_server_in_the_working_folder_wins_over_the_sample_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert server_folder("guess").is_relative_to(SAMPLES)
    mine = shutil.copytree(GAMES, tmp_path / "guess")
    assert server_folder("guess").samefile(mine)


def test_a_servers_requirements_may_name_a_file_beside_them(tmp_path, monkeypatch):
    monkeypatch.setenv("RLRAY_CACHE", str(tmp_path / "cache"))
    (tmp_path / "requirements.txt").write_text("--no-index\n-r more.txt")
    (tmp_path / "more.txt").write_text("named-in-the-other-file")
    with pytest.raises(UserError, match="No matching distribution found for named-in-the-other-file"):
        server_python(tmp_path)


@pytest.mark.parametrize("file", ["openenv.yaml", "pyproject.toml"])
def test_a_servers_file_in_a_legacy_encoding_is_named(tmp_path, file):
    (tmp_path / "openenv.yaml").write_text("app: server:app")
    (tmp_path / file).write_text("# café", encoding="cp1252")
    with pytest.raises(UserError, match=re.escape(file)):
        Server(str(tmp_path), tmp_path / "server.log")


def test_requirements_in_utf_16_share_the_virtual_environment_of_the_same_ones_in_utf_8(tmp_path, monkeypatch):
    """PowerShell writes the output of `pip freeze` in UTF-16, and pip reads that."""
    monkeypatch.setenv("RLRAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(install, "_create_venv", lambda venv, *_: venv.mkdir())
    interpreters = set()
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / "requirements.txt").write_text("openenv\r\nnumpy\r\n", encoding=encoding)
        interpreters.add(server_python(tmp_path))
    assert len(interpreters) == 1


def test_replicas_are_launched_with_their_variables_and_a_frozen_one_counts_as_failed(tmp_path):
    folder = shutil.copytree(GAMES, tmp_path / "light")
    (folder / "games.py").write_text(  # Only the route that a launch waits for, which spares importing OpenEnv.
        "import os, fastapi\napp = fastapi.FastAPI()\napp.get('/schema')(lambda: {'action': dict(os.environ)})"
    )
    config = OpenEnvConfig(server=folder, replicas=2, server_variables={"LEVEL": 3}, step_timeout=2)
    with launch_servers(config, tmp_path / "server.log") as (launched, (frozen, other)):
        frozen.wait_until_up()
        other.wait_until_up()
        assert [fetch_action_schema(url, {})["LEVEL"] for url in set(launched.url)] == ["3", "3"]
        frozen.process.send_signal(signal.SIGSTOP)
        assert runs.wait_for(frozen.failure, 60) == "it has not answered for 2 s"
        frozen.close()
        frozen.start()
        frozen.wait_until_up()
        assert frozen.failure() is None
    assert frozen.process.poll() is not None
    assert other.process.poll() is not None
    assert (tmp_path / "server-2.log").exists()
