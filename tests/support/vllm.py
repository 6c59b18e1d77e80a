"""Real vLLM on the CPU (tests/vllm/README.md says what is replaced), and prompts that script its answers.

A start costs 30 s and 2 GB, so tests share the `vllm` fixture and break its streams with a `Relay`.
To use a server that is already running with `AGENT_FLAGS`, set LADDER_TEST_VLLM_URL.
"""

import contextlib
import json
import os
import signal
import subprocess
import urllib.request

import psutil
import pytest
from filelock import FileLock

from support.daemon import eventually
from support.tools import ROOT, free_port, missing

HOME = ROOT / ".tools" / "vllm"
MODEL = "m"
AGENT_FLAGS = [
    *("--tokenizer", HOME / "tok", "--chat-template", HOME / "templates" / "qwen3.jinja"),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"),
    *("--trust-request-chat-template", "--enable-prompt-tokens-details"),
]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
"""For a request to the shared server that has no script: the small model never closes a think block."""

# Kills vLLM's process group once the test run has ended, even if pytest was killed.
_WATCHDOG = 'while kill -0 "$0" && kill -0 "-$1"; do sleep 1; done; kill -KILL "-$1"'


def say(text, pace_ms=0):
    """A prompt that makes the model write exactly `text`, taking at least `pace_ms` for each token.

    vLLM runs its requests in step, so a pace slows every request on that server.
    """
    return f"SAY:{text.encode().hex()} PACE:{pace_ms}"


def turn(text="", reasoning="", calls=(), pace_ms=0):
    """A prompt that the shared server answers with this reasoning, text and (name, arguments) calls."""
    tags = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls]
    return say(f"<think>{reasoning}</think>{text}{''.join(tags)}", pace_ms)


def template(name):
    """A real model's chat template, such as "llama3_1", for the `chat_template` field of a request."""
    return (HOME / "templates" / f"{name}.jinja").read_text()


def require_vllm():
    if not (HOME / "tok").exists():
        missing("vLLM")


class Vllm:
    """A server of a test's own, which it may kill and start again at the same URL."""

    def __init__(self, folder, *flags, owner=None, model="HuggingFaceTB/SmolLM2-135M-Instruct"):
        require_vllm()
        self._model = model
        self.port, self._flags, self._owner = free_port(), flags, owner or os.getpid()
        self.url, self.log = f"http://127.0.0.1:{self.port}", folder / f"vllm-{self.port}.log"

    def launch(self, *more_flags):
        """Returns at once, so that several servers can start together."""
        model = [self._model, "--served-model-name", MODEL]
        command = [ROOT / "tests" / "vllm" / "serve.sh", *model, "--port", self.port, *self._flags, *more_flags]
        with self.log.open("ab") as log:
            detached = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            self.process = subprocess.Popen([*map(str, command)], env=os.environ | {"VLLM_HOME": str(HOME)}, **detached)
            subprocess.Popen(["sh", "-c", _WATCHDOG, str(self._owner), str(self.process.pid)], **detached)
        return self

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, f"vLLM exited:\n{self.log.read_text()[-3000:]}"
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/health", timeout=5):
                return True
            return False

        eventually(ready, f"vLLM to start; see {self.log}", 600)
        return self

    @property
    def core(self):
        """The engine core, a child of the API server."""
        return next(child for child in psutil.Process(self.process.pid).children() if "EngineCore" in child.name())

    @contextlib.contextmanager
    def frozen(self):
        """The API server goes on answering /health."""
        (core := self.core).suspend()
        try:
            yield
        finally:
            core.resume()

    def kill(self):
        """kill -9 of every process, as when the machine is taken away."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """The URL of one server for the whole run, which serves `MODEL` with `AGENT_FLAGS`. Do not signal it."""
    require_vllm()
    if url := os.environ.get("LADDER_TEST_VLLM_URL"):
        return url
    folder, owner = tmp_path_factory.getbasetemp(), os.getpid()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder, owner = folder.parent, os.getppid()
    address = folder / "vllm.url"
    with FileLock(folder / "vllm.lock"):
        if not address.exists():
            address.write_text(Vllm(folder, *AGENT_FLAGS, owner=owner).launch().wait_until_ready().url)
    return address.read_text()
