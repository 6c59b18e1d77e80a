"""The supervised server."""

import os
import signal
import socket

import gguf
import httpx
import psutil
import pytest

from fallback_ladder.models import ModelProcess, ModelSpec
from fallback_ladder.models import process as supervisor
from fallback_ladder.models.cores import cpu_quotas
from fallback_ladder.rungs.engines.identify import ENGINES, describe
from fallback_ladder.rungs.transport.pools import Pools
from fallback_ladder.rungs.transport.upstream import Caller, Upstream

from .processes import until

REQUEST = {"prompt": "Hello", "max_tokens": 2, "logit_bias": {"70": 100}}


def test_server_settings(serve, tiny_gguf):
    client = serve(tiny_gguf, slots=3, context_tokens=256)
    (model,) = client.get("/v1/models").json()["data"]
    assert (model["id"], model["meta"]["n_ctx"]) == ("tiny", 256)
    assert client.post("/v1/completions", json=REQUEST | {"model": "other"}).json()["model"] == "tiny"
    assert client.get("/props").json()["total_slots"] == 3
    assert str(tiny_gguf.parent) not in client.get("/props").text
    assert "llamacpp:requests_processing" in client.get("/metrics").text
    too_long = client.post("/v1/completions", json={"prompt": [70] * 300})
    assert too_long.json()["error"]["type"] == "exceed_context_size_error"

    assert client.get("/").status_code == client.get("/index.html").status_code == 404
    for method in ("GET", "OPTIONS"):
        headers = client.request(method, "/v1/models", headers={"origin": "http://localhost:3000"}).headers
        assert not headers.get("access-control-allow-origin")


async def test_the_routers_probes_read_it_and_its_default_context_is_capped_by_the_model(serve, tiny_gguf):
    client = serve(tiny_gguf)
    client.post("/v1/completions", json=REQUEST | {"prompt": [70] * 300, "max_tokens": 80}).raise_for_status()
    pools = Pools()
    caller = Caller(Upstream(str(client.base_url.join("/v1"))), pools.fresh)
    found = await describe(caller)
    load = await ENGINES[found.engine].load(caller)
    await pools.close()
    assert (found.engine, found.model, found.context_tokens, found.slots) == ("llamacpp", "tiny", 1024, 4)
    assert (load.running, load.waiting) == (0, 0)
    assert min(load.progress, load.prefill_speed, load.decode_speed) > 0


def test_the_key_is_required_and_neither_it_nor_a_prompt_is_shown(start, tiny_gguf, capfd, caplog):
    caplog.set_level("DEBUG", "fallback_ladder.models")
    process = start(ModelSpec(str(tiny_gguf)), api_key="hidden-key")
    assert process.wait_settled(120)
    with httpx.Client(base_url=process.url, timeout=60, trust_env=False) as client:
        assert client.post("/v1/completions", json=REQUEST).status_code == 401
        client.headers["authorization"] = "Bearer hidden-key"
        assert client.post("/v1/completions", json=REQUEST | {"prompt": "hidden prompt"}).status_code == 200
        assert client.post("/v1/completions", content='{"prompt": "hidden prompt').is_error
    server = psutil.Process(process.pid)
    shown = f"{server.cmdline()} {server.environ()}"
    server.kill()
    until(lambda: process.problem)
    assert "hidden" not in f"{shown} {capfd.readouterr()} {caplog.text}"


def test_a_dead_server_comes_back_at_the_same_url_until_stopped(start, tiny_gguf, caplog):
    process = start(ModelSpec(str(tiny_gguf)))
    url = process.url
    assert process.wait_settled(120)
    for number in (signal.SIGKILL, signal.SIGTERM):
        old = process.pid
        os.kill(old, number)
        until(lambda old=old: process.pid not in (old, None) and process.problem is None)
        assert f"ended by signal {number:d}" in caplog.text
        assert httpx.post(f"{url}/v1/completions", json=REQUEST, timeout=60, trust_env=False).status_code == 200

    server = psutil.Process(process.pid)
    assert os.getpgid(server.pid) != os.getpgrp(), "Ctrl-C goes to the whole process group"
    process.stop()
    assert not server.is_running()
    assert process.pid is None
    assert process.problem


@pytest.mark.parametrize("stage", ["unstarted", "at once", "downloading", "loading", "waiting to retry"])
def test_stop_leaves_nothing_at_any_stage(hub, checkpoint, tiny_gguf, tmp_path, stage):
    hub.publish("acme/tiny", checkpoint)
    hub.stall = True
    before = set(psutil.Process().children())
    process = ModelProcess(ModelSpec({"loading": str(tiny_gguf), "waiting to retry": "absent"}.get(stage, "acme/tiny")))
    if stage != "unstarted":
        process.start()
    reached = {
        "downloading": hub.stalled.is_set,
        "loading": lambda: process.pid,
        "waiting to retry": lambda: process.wait_settled(0),
    }
    until(reached.get(stage, lambda: True))
    process.stop()
    assert set(psutil.Process().children()) <= before
    assert process.wait_settled(0)
    assert not list(tmp_path.glob("**/*.incomplete"))


def test_a_failed_fetch_is_reported_and_tried_again(hub, checkpoint, start, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_PREPARE_BACKOFF", (0.01, 0.01))
    process = start(ModelSpec("acme/tiny"))
    assert process.wait_settled(120)
    assert "no such repository" in process.problem
    hub.publish("acme/tiny", checkpoint)
    until(lambda: process.problem is None)
    assert caplog.text.count("no such repository") == 1


def test_a_taken_port_is_reported_and_used_once_free(start, tiny_gguf):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        process = start(ModelSpec(str(tiny_gguf)), port=port)
        assert process.wait_settled(120)
        assert f"Port {port} on 127.0.0.1 is already in use" in process.problem
    until(lambda: process.problem is None)


def test_a_context_beyond_the_models_is_refused(start, tiny_gguf):
    process = start(ModelSpec(str(tiny_gguf), context_tokens=2048))
    assert process.wait_settled(120)
    assert "context is 1024 tokens" in process.problem


def test_a_file_that_llama_cpp_rejects_gets_its_reason(start, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "odd.gguf", "no-such-architecture")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    process = start(ModelSpec(str(tmp_path / "odd.gguf")))
    assert process.wait_settled(120)
    assert "no-such-architecture" in process.problem


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, [2]),
        ("5:memory:/a\n4:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, [0.5]),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("", {}, []),
    ],
)
def test_cgroup_limits_are_found(tmp_path, groups, files, quotas):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpu_quotas(tmp_path)) == quotas
