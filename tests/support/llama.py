"""llama.cpp's own server, as conda-forge builds it."""

import httpx

from support.daemon import Daemon
from support.tools import free_port, program


class LlamaServer:
    def __init__(self, model, log):
        self._port, self._model, self._log = free_port(), model, log
        self.url = f"http://127.0.0.1:{self._port}"

    def start(self, *more_flags, context=512):
        flags = ["--host", "127.0.0.1", "--port", self._port, "--alias", "smol", "--metrics", "--offline"]
        sizes = ["--parallel", 1, "--ctx-size", context, "--threads", 1, *more_flags]
        self.daemon = Daemon([program("llama-server"), "--model", self._model, *flags, *sizes], self._log)
        self.daemon.wait_until(self._is_ready)
        return self

    def _is_ready(self):
        try:
            return httpx.get(f"{self.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False
