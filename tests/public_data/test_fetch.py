"""The script that fetches the tests' public data, against a loopback server."""

import asyncio
import hashlib
import subprocess
import sys

import pytest
import yaml
from aiohttp import web
from public_data import fetch

from fallback_ladder.loadtests.sim.listener import Listener
from support import tools

COMMIT = "a" * 40


@pytest.fixture
async def mirror():
    async def handle(request):
        server.asked.append(request.path)
        return (
            web.Response(body=server.files[request.path]) if request.path in server.files else web.Response(status=404)
        )

    server = Listener(handle, "127.0.0.1", 0)
    server.files, server.asked = {}, []
    await server.open()
    yield server
    await server.close()


async def run(mirror, folder, *flags):
    command = [sys.executable, fetch.__file__, "--base-url", mirror.url, "--folder", folder, *flags]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


async def test_every_pin_matches_its_reference_file_and_tests_then_read_the_download(mirror, tmp_path, monkeypatch):
    mirror.files = {pin.address: tools.shared(pin.name).read_bytes() for pin in fetch.pins()}
    done = await run(mirror, tmp_path / "checkout" / ".shared")
    assert (done.returncode, done.stderr) == (0, "")
    monkeypatch.setattr(tools, "ROOT", tmp_path / "checkout")
    assert all(tools.shared(pin.name).read_bytes() == mirror.files[pin.address] for pin in fetch.pins())
    assert tmp_path in tools.shared("crds").parents


async def test_a_wrong_or_missing_file_is_named_and_not_kept_and_only_those_are_asked_for_again(mirror, tmp_path):
    sha256 = hashlib.sha256(b"right").hexdigest()
    files = {f"data/{name}": {"path": name, "sha256": sha256} for name in ("changed", "absent", "good")}
    sources = {"sources": [{"repository": "o/r", "commit": COMMIT, "files": files}]}
    (listing := tmp_path / "sources.yaml").write_text(yaml.safe_dump(sources))
    mirror.files = {f"/o/r/{COMMIT}/good": b"right", f"/o/r/{COMMIT}/changed": b"wrong"}
    done = await run(mirror, tmp_path, "--sources", listing)
    assert done.returncode == 1 and "1 of 3 files" in done.stdout
    assert "absent: HTTP 404" in done.stderr and "changed: its checksum" in done.stderr
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["good"]

    mirror.files, mirror.asked = dict.fromkeys(mirror.asked, b"right"), []
    assert (await run(mirror, tmp_path, "--sources", listing)).returncode == 0
    assert len(mirror.asked) == 2
