import re
import shutil
import signal
import subprocess

import pytest

from rlray import UserError
from rlray.config import OpenEnvConfig
from rlray.config.paths import SAMPLES
from rlray.envs.openenv.client import SessionPool
from rlray.envs.openenv.install import server_python
from rlray.envs.openenv.server import Server, launch_servers, server_folder
from rlray.envs.openenv.web import fetch_action_schema
from rlray.tasks.seeds import SeededTasks
from tests import runs
from tests.runs import GAMES


async def test_the_guess_sample_is_won_7_times_in_9_with_its_hints_and_3_times_without(tmp_path):
    server = Server("guess", tmp_path / "server.log")

    async def play(seed, heeding):
        async with SessionPool(OpenEnvConfig(url=server.url)).session({"seed": seed}) as (session, seen):
            first, last = map(int, re.findall(r"\d+", seen.fields["text"]))
            low, high, reward = first, last, 0
            while not seen.done:
                seen = await session.call("step", {"text": str(guess := (low + high) // 2)})
                low, high = (low, guess - 1) if heeding and seen.fields["text"] == "Lower." else (guess + 1, high)
                reward += seen.reward
            return first, seen.fields["solved"], reward

    try:
        server.wait_until_up()
        tasks = SeededTasks(0)
        heeding = [await play(task.seed, True) for task in tasks.held_out(108)]
        blind = [await play(task.seed, False) for task in tasks.held_out(9)]
        trained = {(await play(tasks.task_at(index).seed, True))[0] for index in range(100)}
    finally:
        server.close()
    assert (sum(won for _, won, _ in heeding), sum(won for _, won, _ in blind)) == (7 * 12, 3)
    assert [reward for *_, reward in heeding] == pytest.approx([1] * 108) and min(reward for *_, reward in blind) < 0.5
    assert len(held_out := {first for first, *_ in heeding}) == 12 and not held_out & trained


async def test_the_sums_sample_hints_gives_a_second_try_and_holds_sums_out(tmp_path):
    server = Server("sums", tmp_path / "server.log")

    async def play(seed, *errors):
        async with SessionPool(OpenEnvConfig(url=server.url)).session({"seed": seed}) as (session, first):
            terms = sorted(map(int, re.findall(r"\d+", first.fields["text"])))
            replies = ["Well..." if error is None else str(sum(terms) + error) for error in errors]
            return tuple(terms), [await session.call("step", {"text": reply}) for reply in replies]

    try:
        server.wait_until_up()
        for errors, total in [((0,), 1), ((1, 0), 0.6), ((None, 0), 0.6), ((1, 1), 0.3), ((None, None), 0)]:
            _, steps = await play(5, *errors)
            assert sum(step.reward for step in steps) == pytest.approx(total) and steps[-1].done
        assert (await play(5, 1))[1][0].fields["text"].startswith("Too high.")
        tasks = SeededTasks(0)
        held_out = {(await play(task.seed))[0] for task in tasks.held_out(48)}
        assert len(held_out) > 20 and not held_out & {(await play(tasks.task_at(i).seed))[0] for i in range(150)}
    finally:
        server.close()
    assert server.process.poll() is not None


async def test_the_server_that_openenv_init_writes_is_launched_and_trained_on(configure, tmp_path):
    python = server_python(server_folder("sums"))
    subprocess.run([python.with_name("openenv"), "init", "mine"], cwd=tmp_path, check=True, env={"PATH": "/nowhere"})
    project = tmp_path / "mine" / "pyproject.toml"  # Pinned as the sample is, to share its virtual environment.
    project.write_text(re.sub(r'"openenv[^"-]*"', '"openenv==0.10.0"', project.read_text()))
    server = Server(str(project.parent), tmp_path / "server.log")
    try:
        server.wait_until_up()
        await runs.train(config := configure(env={"url": server.url, "max_turns": 2}, train={"steps": 2}))
    finally:
        server.close()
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


def test_requirements_may_name_a_file_beside_them(tmp_path, monkeypatch):
    monkeypatch.setenv("RLRAY_CACHE", str(tmp_path / "cache"))
    (tmp_path / "requirements.txt").write_text("--no-index\n-r more.txt")
    (tmp_path / "more.txt").write_text("named-in-the-other-file")
    with pytest.raises(UserError, match="No matching distribution found for named-in-the-other-file"):
        server_python(tmp_path)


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
    assert None not in (frozen.process.poll(), other.process.poll()) and (tmp_path / "server-2.log").exists()
