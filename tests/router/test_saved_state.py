"""Drains and alerts across restarts, and between routers that share nothing but a store."""

import json
import signal
import time

import pytest

from fallback_ladder.router.fleet import saver
from fallback_ladder.router.fleet.board import Board
from support.router import until

STATE = "fallback-ladder:v1:state"


@pytest.fixture(autouse=True)
def state_folder(monkeypatch, tmp_path):
    monkeypatch.setattr("fallback_ladder.router.replica.SYNC_SECONDS", 0.05)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state" / "fallback-ladder"


@pytest.fixture
def shared(a, b, valkey):
    return {"a": a, "b": b, "cached": {"kind": "cache", "url": valkey.url}}


@pytest.fixture(params=["file", "valkey"])
def rungs(request, a, b, valkey):
    return {"a": a, "b": b} | ({"cached": {"kind": "cache", "url": valkey.url}} if request.param == "valkey" else {})


async def order(router, method="POST", **fields):
    async with router.http.request(method, "/ladder/drains", json={"ladder": "chat", "rung": "a"} | fields) as response:
        assert response.status == 200
        return await response.json()


async def test_a_drain_and_its_end_outlast_a_restart(serve, rungs):
    first = await serve(rungs)
    assert "not_saved" not in await order(first, seconds=600)
    second = await serve(path=first.path)  # the first has had no chance to save as it closes
    assert (await second.ask()).reason == "a=draining"
    assert (await second.status())["drains"] == (await first.status())["drains"]
    await first.close()
    assert (await order(second, "DELETE"))["ended"] == 1
    await second.close()
    assert (await (await serve(path=first.path)).ask()).rung == "a"


async def test_an_alert_is_not_repeated_after_a_restart_and_still_gets_its_all_clear(serve, rungs, a):
    first = await serve(rungs, {"max_degraded_seconds": 0})
    await a.kill()
    await first.logged("alert")
    await first.close()
    second = await serve(path=first.path)
    assert await second.metric("ladder_degraded_alert") == 1
    await a.start()
    await second.logged("all_clear")
    await second.close()
    third = await serve(path=first.path)
    await third.close()
    assert second.lines("alert") == third.lines("alert") == third.lines("all_clear") == []


async def test_routers_with_other_files_and_no_shared_store_stay_apart(serve, a, b):
    await order(await serve({"a": a, "b": b}))
    assert (await (await serve({"a": a, "b": b})).ask()).rung == "a"


async def test_routers_that_share_valkey_share_drains_even_if_their_clocks_differ(serve, shared):
    ahead = await serve(shared, hosting={"board": Board(lambda: time.time() + 3600)})
    behind = await serve(shared)
    await order(ahead)
    await behind.until_rung("a", state="draining")
    await order(ahead, rung="b")
    assert (await order(behind, "DELETE", rung="b"))["ended"] == 1
    await ahead.until_rung("b", state="up")
    assert (await ahead.ask()).rung == (await behind.ask()).rung == "b"


async def test_a_drain_holds_without_the_store_and_is_saved_once_that_is_back(serve, shared, valkey):
    first, second = await serve(shared), await serve(shared)
    await order(first)
    valkey.stop()
    assert str(valkey.port) in (await order(first, rung="b"))["not_saved"]
    assert (await first.states())["b"] == "draining"
    valkey.start()  # empty
    await second.until_rung("b", state="draining")
    await until(lambda: valkey.client.hlen(STATE) == 2, "both drains to be saved again")


async def test_a_store_that_hangs_holds_up_no_request(serve, shared, valkey, monkeypatch):
    monkeypatch.setattr(saver, "_PATIENCE_SECONDS", 0.2)
    valkey.process.send_signal(signal.SIGSTOP)
    router = await serve(shared)
    assert "does not answer" in (await order(router))["not_saved"]
    assert (await router.ask()).rung == "b"
    valkey.process.send_signal(signal.SIGCONT)


async def test_version_1_is_read_and_what_is_unknown_is_left_alone(serve, shared, valkey):
    entries = {
        '["drain", "chat", "a", null]': '{"at": 1.5, "until": null, "ended": false}',
        '["drain", "chat", "b", null]': '{"at": 1.5, "until": 2.5, "ended": false}',
        '["drain", "other", "b", null]': '{"at": 1.5, "until": null, "ended": false}',
        '["drain", "chat", "cached", null]': '{"at": "damaged"}',
        '["newer"]': "1",
        b"\xff": b"\xff",
    }
    valkey.client.hset(STATE, mapping=entries)
    router = await serve(shared)
    assert [drain["rung"] for drain in (await router.status())["drains"]] == ["a"]
    await order(router, "DELETE")
    assert valkey.client.hlen(STATE) == len(entries)


@pytest.mark.parametrize("content", ["{", json.dumps({"version": 2, "entries": {}})])
async def test_a_file_that_cannot_be_read_is_named_and_kept(serve, a, b, state_folder, content):
    router = await serve({"a": a, "b": b})
    await order(router)
    (file,) = state_folder.iterdir()
    file.write_text(content)
    assert file.name in (await order(router, rung="b"))["not_saved"]
    await router.close()
    assert file.read_text() == content
