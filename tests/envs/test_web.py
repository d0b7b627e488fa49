"""Requests to a server's HTTP routes. The server here is a fake that injects a fault."""

import contextlib
import socket
import threading

import pytest

from rlray import UserError
from rlray.envs.preflight import check_env


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_a_server_that_drips_its_answer_meets_the_deadline(configure, start):
    ended = threading.Event()

    def drip(listener):
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(start)
            while not ended.wait(0.05):
                connection.sendall(b" ")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, args=[listener], daemon=True).start()
        config = configure(env={"url": f"http://127.0.0.1:{listener.getsockname()[1]}", "connect_timeout": 0.5})
        with pytest.raises(UserError, match=r"GET /schema gave no complete answer in 0\.5 s"):
            check_env(config.env)
        ended.set()
