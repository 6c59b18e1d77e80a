"""A real Valkey on loopback, which a test may kill and start again."""

import os

import pytest
import redis

from support.daemon import Daemon
from support.tools import free_port, program


class Valkey:
    """It saves nothing, so `start` after `stop` gives an empty server at the same URL.

    Given a rendered `container`, it runs that command instead, with `folder` as the pod's volume.
    """

    def __init__(self, folder, container=None, password=None):
        self._folder, self.port = folder, free_port()
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, socket_timeout=30)
        words = (
            [*container["command"], *container["args"]]
            if container
            else ["valkey-server", "--save", "", "--dir", "/data"]
        )
        path = f"PATH={os.path.dirname(program('valkey-server'))}{os.pathsep}{os.environ['PATH']}"
        here = [folder if word == "/data" else word for word in words]
        self.command = [
            "env",
            path,
            f"LADDER_CACHE_PASSWORD={password or ''}",
            *here,
            "--bind",
            "127.0.0.1",
            "--port",
            self.port,
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._server = Daemon(self.command, self._folder / "valkey.log")
        self.process = self._server.process
        self._server.wait_until(self._is_ready)

    def stop(self):
        """As kill -9 does."""
        self._server.stop()
        self.client.connection_pool.disconnect()

    def _is_ready(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


@pytest.fixture
def valkey(tmp_path_factory):
    server = Valkey(tmp_path_factory.mktemp("valkey"))
    server.start()
    yield server
    server.stop()
