"""The real hub client against a stand-in for the hub on loopback, which serves datasets laid out as the hub's are."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from rlray import UserError
from rlray.config import DatasetConfig
from rlray.envs.preflight import check_env
from rlray.tasks.dataset import DatasetTasks
from rlray.tasks.readers import read_rows

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: [main/held.jsonl]}
- {config_name: whole, data_files: "*.jsonl"}
- {config_name: named, data_dir: main}
---
"""
SUMS = ["main/train-0.jsonl", "main/train-1.jsonl", "main/held.jsonl", "all.jsonl"]
REPOSITORIES = {
    ("sums", "main"): (CARD, SUMS),
    ("sums", "v1"): (CARD, ["main/train-old.jsonl"]),
    ("preferred", "main"): (CARD.replace("whole,", "whole, default: true,"), SUMS),
    ("single", "main"): ("---\nlicense: mit\n---\n", ["input_data.jsonl", ".gitattributes"]),
    ("bare", "main"): (None, ["train.jsonl", "data/test-0.jsonl", "dev.jsonl", "contest.jsonl"]),
    ("broken", "main"): ("---\nconfigs: [\n---\n", ["a.jsonl"]),
}


def sha(text):
    return hashlib.sha1(text.encode()).hexdigest()


def find_repository(name, revision):
    """The key in REPOSITORIES for a dataset at a branch, tag or commit, or None."""
    for known_name, known_revision in REPOSITORIES:
        if known_name == name and revision in (known_revision, sha(known_revision)):
            return known_name, known_revision
    return None


class Hub(BaseHTTPRequestHandler):
    """Serves REPOSITORIES. Each data file holds one row, whose prompt is the file's name."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        parts = re.fullmatch(r"(?:/api)?/datasets/org/(\w+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?", path)
        key = find_repository(parts[1], parts[3] or "main") if parts else None
        if key is None:
            return self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
        dataset, route, _, file = parts.groups()
        commit = sha(key[1])
        card, names = REPOSITORIES[key]
        files = {name: json.dumps({"prompt": name}) for name in names}
        if card:
            files["README.md"] = card

        if route == "resolve":
            return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": sha(files[file])})
        if route == "tree":
            tree = [{"type": "file", "path": name, "size": len(text), "oid": sha(text)} for name, text in files.items()]
            return self.answer(200, json.dumps(tree), {})
        return self.answer(200, json.dumps({"id": f"org/{dataset}", "sha": commit}), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def requests(tmp_path, monkeypatch):
    """Points the hub's client at the stand-in, and returns the list of the paths that it requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield server.requests
        server.shutdown()


def prompts(source):
    return [row.values["prompt"] for row in read_rows(f"hf://datasets/org/{source}", "prompt")]


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("sums/main/train", SUMS[:2]),
        ("sums/main/test", ["main/held.jsonl"]),
        ("sums/whole/train", ["all.jsonl"]),
        ("sums/named/train", SUMS[:2]),
        ("sums@v1/main/train", ["main/train-old.jsonl"]),
        (f"sums@{sha('v1')}/main/train", ["main/train-old.jsonl"]),
        ("sums/main/held.jsonl", ["main/held.jsonl"]),
        ("sums/**/*-1.jsonl", ["main/train-1.jsonl"]),
        ("preferred/train", ["all.jsonl"]),
        ("single/train", ["input_data.jsonl"]),
        ("bare/test", ["data/test-0.jsonl"]),
        ("bare/validation", ["dev.jsonl"]),
    ],
)
def test_only_the_files_of_a_split_are_downloaded_and_only_once(requests, source, files):
    assert prompts(source) == files
    assert {path.split("/", 6)[6] for path in requests if "/resolve/" in path} - {"README.md"} == set(files)
    requests.clear()
    assert prompts(source) == files
    assert requests == []


def test_a_split_that_is_partly_cached_is_completed():
    assert prompts("sums/main/train-0.jsonl") == SUMS[:1]
    assert prompts("sums/main/train") == SUMS[:2]


def test_what_the_first_checks_download_is_enough_to_train_offline(dataset, monkeypatch):
    source = "hf://datasets/org/sums/main"
    config = DatasetConfig(**dataset(path=f"{source}/train", eval_path=f"{source}/test"))
    check_env(config)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [task.prompt for _, task in DatasetTasks(config, 0).preflight_tasks(None)] == SUMS[:3]
    with pytest.raises(UserError, match="is not in the cache"):
        prompts("sums/whole/train")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sums", "should have the form"),
        ("sums/train", "needs one of these subsets before its split: main, whole, named"),
        ("sums/main/validation", "no split 'validation', only train, test"),
        ("single/test", "no split 'test', only train"),
        ("sums/*.csv", "names no JSONL"),
        ("sums/**.jsonl", "entire path component"),
        ("broken/train", "README.md that does not parse"),
        ("absent/train", "the hub did not give it.*Not Found"),
    ],
)
def test_a_wrong_source_is_explained(source, message):
    with pytest.raises(UserError, match=message):
        prompts(source)
