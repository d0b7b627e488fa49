"""TensorBoard and W&B get every row of a run once, and their failures never hold the run up."""

import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from rlray import Config
from rlray.errors import UserError
from rlray.monitor.trackers import feeds
from rlray.monitor.trackers.events import EventFiles
from rlray.monitor.trackers.feeds import Trackers, check_trackers
from rlray.store.run_folder import RunFolder
from tests.runs import wait_for

KEY = "k" * 40


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps W&B from its hosts: it is offline, and its server and its proxy are a port where nothing can listen."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    return home


class WandbHandler(BaseHTTPRequestHandler):
    """As much of W&B's server as a run needs. It keeps the history, and says on a resume how long that is."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        data = self.answer_query(request)
        new_lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.server.history.extend(json.loads(line) for line in new_lines)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def answer_query(self, request):
        query = request.get("query", "")
        history = self.server.history
        project = {"id": "p", "name": "sums", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            run_id = request["variables"]["name"]
            self.server.run_ids.add(run_id)
            return {"upsertBucket": {"bucket": {"id": "r", "name": run_id, "project": project}}}
        if "RunResumeStatus" in query and history:
            counts = {"historyLineCount": len(history), "eventsLineCount": 0, "logLineCount": 0}
            tails = {"historyTail": json.dumps([json.dumps(history[-1])]), "eventsTail": "[]"}
            rest = {"id": "r", "config": "{}", "summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
            return {"model": project | {"bucket": counts | tails | rest}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "team", "username": "user"}}
        return {}

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    """A stand-in for W&B's server on loopback, which the trackers are pointed at."""
    with ThreadingHTTPServer(("127.0.0.1", 0), WandbHandler) as server:
        server.history = []
        server.run_ids = set()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        yield server
        server.shutdown()


def settings(output, env=None, **monitor):
    return Config(model="model", output=output, env=env or {"url": "http://127.0.0.1:0"}, monitor=monitor)


def row(step, reward, kind="train"):
    metrics = {"kind": kind, "step": step, "reward": reward, "elapsed": float(step)}
    if kind == "train":
        metrics |= {"started": 1e9 + step, "logprob_gap": None, "weight_transport": "store"}
    return metrics


def drive(config, *rows, back_to=None):
    """Acts as one start of a driver, in which the run is rolled back to a step and then gets these rows."""
    folder = RunFolder(config.output)
    with folder.driving(config), Trackers(config, folder) as tracking:
        if back_to is not None:
            folder.roll_back(back_to)
        for each in rows:
            tracking.show(folder.append_metrics(each))
    return folder


def curve(reader, tag="train/reward"):
    return [(event.step, event.tensor_proto.float_val[0]) for event in reader.Reload().Tensors(tag)]


def board(path):
    """TensorBoard's own reader of a folder."""
    return EventAccumulator(str(path), size_guidance={"tensors": 0})


def warnings(caplog):
    of_trackers = [record for record in caplog.records if record.name.startswith("rlray.monitor")]
    return [record.getMessage() for record in of_trackers if record.levelname == "WARNING"]


def workers():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):  # Other tests leave zombies.
            if feeds.WORKER_MODULE in child.cmdline():
                found.append(child)
    return found


def test_a_running_tensorboard_follows_rollbacks_late_evaluations_and_resumes(tmp_path):
    files = EventFiles(RunFolder(tmp_path))
    live = board(tmp_path / "tensorboard")
    rows = [row(1, 1), row(2, 2), row(2, 20, "eval"), row(3, 3)]
    files.copy(rows[:2])
    files.copy(rows)
    assert curve(live) == [(1, 1), (2, 2), (3, 3)]
    assert len(files.location.names()) == 1
    rows += [row(0, 10, "eval"), row(4, 4)]
    files.copy(rows)
    assert curve(live, "eval/reward") == [(0, 10), (2, 20)]
    rows = [each for each in rows if each["step"] <= 2] + [row(3, 7)]
    files.copy(rows)
    assert curve(live) == [(1, 1), (2, 2), (3, 7)]
    EventFiles(RunFolder(tmp_path)).copy([*rows, row(4, 8), row(4, 40, "eval") | {"eval/hard/reward": 5}])
    for reader in (live, board(files.location)):
        assert curve(reader) == [(1, 1), (2, 2), (3, 7), (4, 8)]
        assert curve(reader, "eval/reward") == [(0, 10), (2, 20), (4, 40)]
        assert curve(reader, "eval/hard/reward") == [(4, 5)]
        assert "train/logprob_gap" not in reader.Tags()["tensors"]


def test_tensorboard_switched_on_at_a_resume_gets_the_whole_run_in_a_bucket(bucket, caplog):
    folder = RunFolder(bucket)
    for each in (row(1, 1), row(2, 2)):
        folder.append_metrics(each)
    with Trackers(settings(bucket, tensorboard=True), folder) as tracking:
        folder.roll_back(1)
        tracking.show(folder.append_metrics(row(2, 5)))
    assert curve(board((folder.root / "tensorboard").fetch(folder))) == [(1, 1), (2, 5)]
    assert not warnings(caplog)


def test_wandb_offline_gets_each_step_once_and_nothing_private(tmp_path, home, monkeypatch, caplog):
    monkeypatch.setenv("TOKEN", "a-secret-value")
    env = {"url": "http://127.0.0.1:0", "headers": {"Key": "${TOKEN}"}, "reset": {"key": "a-secret-value"}}
    drive(settings(tmp_path / "run", env), row(1, 1), row(2, 2), row(3, 3))
    drive(settings(tmp_path / "run", env, wandb="team/sums"), row(3, 7), row(0, 9, "eval"), back_to=2)
    assert not warnings(caplog)
    assert not list(home.iterdir())
    (file,) = (tmp_path / "run/logs/wandb").glob("offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
    text = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout
    assert "a-secret-value" not in text
    assert "groups_per_step" in text
    records = [json.loads(line) for line in text.splitlines()]
    history = [record["history"]["item"] for record in records if record["type"] == "history"]
    assert [(each["train/step"], each["train/reward"]) for each in history[:3]] == [(1, 1), (2, 2), (3, 7)]
    assert [(each["eval/step"], each["eval/reward"]) for each in history[3:]] == [(0, 9)]
    assert {"train/step", "eval/step"} <= {record.get("metric", {}).get("step_metric") for record in records}
    assert not {"environment", "output_raw", "output", "stats"} & {record["type"] for record in records}
    assert not list(file.parent.glob("files/*"))


def test_a_resume_continues_the_wandb_run_with_what_the_server_lacks(tmp_path, server, home, caplog):
    config = settings(tmp_path / "run", wandb="team/sums")
    drive(config, row(1, 1), row(2, 2), row(0, 9, "eval"), row(3, 3))
    del server.history[2:]  # As when a driver is killed before these are uploaded.
    drive(config, row(2, 6), row(3, 7), back_to=1)
    assert not warnings(caplog)
    assert not list(home.iterdir())
    assert len(server.run_ids) == 1
    assert [each["_step"] for each in server.history] == [0, 1, 2, 3]
    sent = [(each.get("train/step"), each.get("train/reward"), each.get("eval/reward")) for each in server.history]
    assert sent == [(1, 1, None), (2, 2, None), (None, None, 9), (3, 7, None)]


@pytest.mark.parametrize("trained", [False, True])
def test_only_a_run_that_has_trained_keeps_its_trackers_files(tmp_path, trained):
    config = settings(tmp_path / "run")
    folder = drive(config, row(1, 1, "train" if trained else "eval"))
    EventFiles(folder).copy(folder.metrics())
    (folder.root / "wandb.json").write(b"{}")
    drive(config)
    assert [name in folder.root.names() for name in ("tensorboard", "wandb.json")] == [trained, trained]


def test_a_failing_tracker_warns_once_and_catches_up(tmp_path, caplog):
    config = settings(tmp_path / "run", tensorboard=True)
    folder = drive(settings(config.output), row(1, 1))
    obstacle = tmp_path / "run/tensorboard"
    obstacle.touch()
    with Trackers(config, folder) as tracking:
        tracking.show(folder.append_metrics(row(2, 2)))
        wait_for(lambda: warnings(caplog))
        obstacle.unlink()
    assert curve(board(obstacle)) == [(1, 1), (2, 2)]
    assert len(warnings(caplog)) == 1
    assert "monitor.tensorboard is behind" in warnings(caplog)[0]


def test_a_frozen_tracker_holds_up_neither_rows_nor_the_end(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(feeds, "CLOSE_SECONDS", 0.1)
    with Trackers(settings(tmp_path, tensorboard=True), RunFolder(tmp_path)) as tracking:
        wait_for(workers)
        (worker,) = workers()
        worker.send_signal(signal.SIGSTOP)
        for step in range(10_000):
            tracking.show(row(step, 0))
    wait_for(lambda: not worker.is_running())
    assert len(warnings(caplog)) == 1
    assert "did not finish" in warnings(caplog)[0]


def test_a_tracker_whose_process_dies_is_started_again_while_the_run_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(feeds, "RETRY_SECONDS", 0.01)
    folder = RunFolder(tmp_path)
    with Trackers(settings(tmp_path, tensorboard=True), folder) as tracking:
        (worker,) = wait_for(workers)
        worker.kill()
        tracking.show(folder.append_metrics(row(1, 1)))
        wait_for((folder.root / "tensorboard").names)
    assert curve(board(tmp_path / "tensorboard")) == [(1, 1)]
    (warning,) = warnings(caplog)
    assert "its process ended" in warning
    assert not workers()


def test_wandb_without_its_key_is_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "online")
    drive(settings(tmp_path / "run", wandb="sums"), row(1, 1))
    assert len(warnings(caplog)) == 1
    assert "--secret WANDB_API_KEY" in warnings(caplog)[0]


@pytest.mark.parametrize(("name", "value"), [("tensorboard", True), ("wandb", "sums")])
def test_a_missing_package_names_its_extra(tmp_path, monkeypatch, name, value):
    monkeypatch.setitem(sys.modules, name, None)
    assert check_trackers(settings(tmp_path)) == []
    with pytest.raises(UserError, match=rf"pip install 'rlray\[{name}\]'"):
        Trackers(settings(tmp_path, **{name: value}), RunFolder(tmp_path))
