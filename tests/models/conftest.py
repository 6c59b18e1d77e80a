"""Fixtures for the CPU model's tests. Most use a tiny random checkpoint, which converts and loads at once."""

import json
import os
import shutil
import threading
from contextlib import ExitStack
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from fallback_ladder.models import ModelProcess, ModelSpec, prepare
from support.checkpoints import write_checkpoint


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """An empty store for converted files. Downloads still go to the user's hub cache."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.delenv("LADDER_API_KEY", raising=False)
    return tmp_path / "assets" / "fallback-ladder" / "gguf-v1"


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "tiny")


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", str(folder))
        converted = prepare(ModelSpec(str(write_checkpoint(folder / "checkpoint"))))
    return Path(shutil.move(converted, folder / "tiny.gguf"))


@pytest.fixture
def start():
    """Start a ModelProcess that is stopped when the test ends."""
    with ExitStack() as stack:

        def start(spec, **options):
            process = ModelProcess(spec, **options)
            stack.callback(process.stop)
            process.start()
            return process

        yield start


@pytest.fixture
def serve(start):
    """Serve a model, and give an HTTP client for it."""
    with ExitStack() as stack:

        def serve(model, **settings):
            process = start(ModelSpec(str(model), **settings))
            assert process.wait_settled(240)
            assert process.problem is None
            return stack.enter_context(httpx.Client(base_url=process.url, timeout=120, trust_env=False))

        yield serve


class FakeHub(ThreadingHTTPServer):
    """As much of the Hugging Face hub as a download uses."""

    COMMIT = "c0ffee00" * 5

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.repos: dict[str, dict[str, bytes]] = {}
        self.requests: list[tuple[str, str, str]] = []  # method, path, user agent
        self.stall = False  # stop halfway through the weights, until `release` is set
        self.stalled = threading.Event()
        self.release = threading.Event()

    def publish(self, repo, folder):
        self.repos[repo] = {file.name: file.read_bytes() for file in folder.iterdir()}

    def downloads(self):
        return [path.rpartition("/")[2] for method, path, _ in self.requests if method == "GET" and "/resolve/" in path]

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-download."""


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers["user-agent"]))
        repo, _, rest = self.path.partition("?")[0].removeprefix("/api/models").lstrip("/").partition("/resolve/")
        name = rest.partition("/")[2]
        if repo not in hub.repos:
            self.send(404, b"{}", {"x-error-code": "RepoNotFound"})
        elif not name:
            files = [{"rfilename": file} for file in hub.repos[repo]]
            self.send(200, json.dumps({"id": repo, "sha": hub.COMMIT, "siblings": files}).encode(), {})
        elif name not in hub.repos[repo]:
            self.send(404, b"{}", {"x-error-code": "EntryNotFound"})
        else:
            body = hub.repos[repo][name]
            self.send(200, body, {"etag": f'"{sha256(body).hexdigest()}"', "x-repo-commit": hub.COMMIT})

    do_HEAD = do_GET

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(body[: len(body) // 2])
        if self.server.stall and self.path.endswith(".safetensors"):
            self.server.stalled.set()
            self.server.release.wait()
        self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback with an empty cache, which child processes use in place of the real one."""
    with FakeHub() as server:
        for name in [name for name in os.environ if name.startswith("HF_") and name != "HF_ASSETS_CACHE"]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "120")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()
