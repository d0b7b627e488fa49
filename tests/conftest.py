import json
import math
import os
import uuid
from pathlib import Path

import pytest
from websockets.asyncio.client import connect

from rlray import Config
from rlray.buffer.pacer import Pacer
from rlray.envs.openenv import web
from rlray.envs.openenv.server import Server
from tests.patience import LONG_TIMEOUT
from tests.runs import GAMES, REWARDS
from tests.store.s3_server import serving_s3
from tests.tiny import make_model

os.environ.setdefault("OMP_NUM_THREADS", "1")  # For child processes: they are tiny, and share few cores.


def pytest_collection_modifyitems(items):
    """Files are dealt to the workers in this order, so the longest go first."""
    items.sort(key=lambda item: {"system": 0, "gpu": 0, "engines": 1}.get(item.path.parent.name, 2))


@pytest.fixture
def unpaced(monkeypatch):
    """Generators run as far ahead as `max_staleness` allows, as they do where episodes are much longer than a step."""
    monkeypatch.setattr(Pacer, "horizon", lambda self, version: math.inf)


@pytest.fixture
def patient_connections(monkeypatch):
    """A short `env.connect_timeout` bounds the wait for a session, but no single handshake or HTTP request."""
    plain_init = connect.__init__
    plain_fetch = web.fetch

    def init(self, uri, **options):
        plain_init(self, uri, **options | {"open_timeout": LONG_TIMEOUT})

    def fetch(*arguments, **options):
        return plain_fetch(*arguments, **options | {"timeout": LONG_TIMEOUT})

    monkeypatch.setattr(connect, "__init__", init)
    monkeypatch.setattr(web, "fetch", fetch)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tied"), tied=True)


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("untied"), tied=False)


@pytest.fixture(scope="session")
def games(tmp_path_factory):
    """The address of a real OpenEnv server."""
    server = Server(str(GAMES), tmp_path_factory.mktemp("games") / "server.log")
    try:
        server.wait_until_up()
        yield server.url
    finally:
        server.close()


@pytest.fixture
def dataset(tmp_path):
    """Writes rows, or that many plain ones, and gives an env section for them."""

    def write(rows=8, name="rows.jsonl", reward="ascii_share", **settings):
        rows = [{"prompt": f"question {i}"} for i in range(rows)] if isinstance(rows, int) else rows
        Path(tmp_path, name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {
            "path": str(tmp_path / name),
            "reward": f"{REWARDS}:{reward}",
            "reward_workers": 1,
            "reward_backoff": 0,
            **settings,
        }

    return write


@pytest.fixture
def configure(tiny, dataset, tmp_path):
    """A small run's config. The given sections are merged into the defaults."""

    def make(**changes):
        settings = {
            "model": str(tiny),
            "output": tmp_path / "run",
            "env": changes.pop("env", None) or dataset(),
            "sampling": {"temperature": 0.7, "max_tokens": 6},
            "train": {"steps": 4, "groups_per_step": 2, "group_size": 4, "lr": 1e-3},
            "eval": {"tasks": 0},
            "precision": {"dtype": "float32"},  # On a GPU too, since the tests' bounds are for that.
        }
        for key, value in changes.items():
            settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
        return Config(**settings)

    return make


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3-compatible server on loopback, with a bucket `runs`. Gives the variables that lead to it."""
    with serving_s3(tmp_path_factory.mktemp("s3") / "log") as variables:
        yield variables


@pytest.fixture
def bucket(s3, monkeypatch):
    """The URI of a new run."""
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    return f"s3://runs/{uuid.uuid4().hex}"
