"""moto's S3 server on loopback, with faults to inject: an outage, and a limit on each connection's speed.

An outage lasts for `outage_seconds`, or for a number of `refusals`.
"""

import contextlib
import json
import math
import os
import socket
import subprocess
import sys
import threading
import time

import requests

CONTROL = "/.faults"
BLOCK_BYTES = 2**18
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class WithFaults:
    """A WSGI application around moto's. A POST to CONTROL sets the faults, and returns how many requests it refused."""

    def __init__(self, application):
        self._application = application
        self._faults = {}
        self._set_at = 0
        self._refused = 0
        self._objects = {}
        self._objects_lock = threading.Lock()

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        if environ["PATH_INFO"] == CONTROL:
            self._faults = Request(environ).json
            self._set_at = time.monotonic()
            return Response(json.dumps(self._refused))(environ, start_response)
        refusals_left = self._faults.get("refusals", 0)
        if refusals_left or time.monotonic() < self._set_at + self._faults.get("outage_seconds", 0):
            self._faults["refusals"] = max(0, refusals_left - 1)
            Request(environ).get_data()
            self._refused += 1
            return Response(SLOW_DOWN, 503, content_type="application/xml")(environ, start_response)
        time.sleep(self._faults.get("latency", 0))
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD"):
            self._objects.clear()
        elif "HTTP_RANGE" in environ and "bytes_per_second" in self._faults:
            return self._throttled(self._range_of_object(environ)(environ, start_response))
        return self._throttled(self._application(environ, start_response))

    def _range_of_object(self, environ):
        """moto copies the entire object for each range, one request at a time. That would be all that is measured."""
        from werkzeug import Request, Response

        with self._objects_lock:
            if environ["PATH_INFO"] not in self._objects:
                whole = {key: value for key, value in environ.items() if key != "HTTP_RANGE"}
                self._objects[environ["PATH_INFO"]] = Response.from_app(self._application, whole, buffered=True)
            stored = self._objects[environ["PATH_INFO"]]
            stored.set_data(stored.get_data())  # In one piece, so that it is not joined again.
        (data,) = stored.response
        start, stop = Request(environ).range.range_for_length(len(data))
        headers = {"ETag": stored.headers["ETag"], "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
        return Response(data[start:stop], 206, headers)

    def _throttled(self, body):
        for data in body:
            for start in range(0, len(data), BLOCK_BYTES):
                block = data[start : start + BLOCK_BYTES]
                time.sleep(len(block) / self._faults.get("bytes_per_second", math.inf))
                yield block


def set_faults(variables, **faults):
    """Replaces the faults of the server that these variables lead to. Returns how many requests it has refused."""
    return requests.post(variables["AWS_ENDPOINT_URL"] + CONTROL, json=faults, timeout=60).json()


@contextlib.contextmanager
def serving_s3(log_file):
    """Starts a server with a bucket `runs`. Yields the environment variables that lead to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "a-secret-of-the-tests",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with log_file.open("w") as log:
        server = subprocess.Popen(
            [sys.executable, __file__, str(port)], stdout=log, stderr=log, env=os.environ | variables
        )
    try:
        deadline = time.monotonic() + 120
        while not _made_bucket(port):
            assert time.monotonic() < deadline, log_file.read_text()
            time.sleep(0.05)
        yield variables
    finally:
        server.kill()
        server.wait()


def _made_bucket(port):
    with contextlib.suppress(requests.ConnectionError):
        return requests.put(f"http://127.0.0.1:{port}/runs", timeout=60).ok
    return False


if __name__ == "__main__":
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import run_simple

    moto = DomainDispatcherApplication(create_backend_app)
    run_simple("127.0.0.1", int(sys.argv[1]), WithFaults(moto), threaded=True)
