"""A stand-in for the hub on loopback, which serves local folders as the commits of model repositories."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.commits = {}
        """The commit of each (repository, revision)."""
        self.folders = {}
        self.refusals = {}
        """For a part of a path, the statuses with which its next requests are refused."""

    def push(self, repository, folder, revision="main"):
        """Points a branch or a tag at a new commit with the folder's files. Returns the commit."""
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.folders[commit] = folder
        self.commits[repository, revision] = commit
        self.commits[repository, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        for part, statuses in self.server.refusals.items():
            if part in path and statuses:
                return self.answer(statuses.pop(0), b"", {})
        parts = re.fullmatch(r"(?:/api/models)?/(\w+/[\w-]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        commit = self.server.commits.get((parts[1], unquote(parts[3] or "main"))) if parts else None
        if commit is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        repository, route, _, name = parts.groups()
        files = {file.name: file.read_bytes() for file in self.server.folders[commit].iterdir() if file.is_file()}
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if route == "resolve":
            return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": digests[name]})
        if route == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            return self.answer(200, json.dumps(tree).encode(), {})
        return self.answer(200, json.dumps({"id": repository, "sha": commit}).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
