"""Drains and alerts across restarts, and between routers that share nothing but a store."""

import json
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from fallback_ladder.router.core.ladders import Ladders
from fallback_ladder.router.fleet import drains
from fallback_ladder.router.fleet.sqlite import state_name
from fallback_ladder.router.fleet.valkey import KEYS
from fallback_ladder.router.live.drains import Drain, present_forms
from fallback_ladder.rungs.cache import connection
from fallback_ladder.rungs.config import Settings, Source
from fallback_ladder.rungs.discovery import Found, Member
from support.router import ladder_file, until
from support.stage import save

EARLIER = "fallback-ladder:v1:state"
RELEASED = Path(__file__).parent / "fixtures" / "state-5fc5a86.json"
VERSION_1 = RELEASED.with_name("state-0450dad.msgpack")  # the name, value and stamp of each entry in the store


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


async def test_routers_that_share_valkey_share_drains_even_if_their_clocks_differ(serve, shared, monkeypatch):
    ahead, behind = await serve(shared), await serve(shared)
    monkeypatch.setattr(drains, "time", SimpleNamespace(time=lambda: time.time() + 3600))
    await order(ahead)
    await behind.until_rung("a", state="draining")
    await order(ahead, rung="b")
    monkeypatch.setattr(drains, "time", time)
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
    await until(lambda: len([*valkey.client.hscan_iter(KEYS[0], "value/drain/*")]) == 2, "both to be saved again")


async def test_a_store_that_hangs_holds_up_no_request(serve, shared, valkey, monkeypatch):
    monkeypatch.setattr(connection, "TIMEOUT_SECONDS", 0.2)
    valkey.process.send_signal(signal.SIGSTOP)
    router = await serve(shared)
    assert "did not answer" in (await order(router))["not_saved"]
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
    valkey.client.hset(EARLIER, mapping=entries)
    valkey.client.hset(KEYS[0], mapping={"newer": "1", "router/x/0": b"\xff", "value/drain/x": "{", b"\xff": "1"})
    valkey.client.zadd(KEYS[1], dict.fromkeys(valkey.client.hkeys(KEYS[0]), 1))
    router = await serve(shared)
    assert [drain["rung"] for drain in (await router.status())["drains"]] == ["a"]
    await order(router, "DELETE")
    assert valkey.client.hlen(EARLIER) == len(entries) and valkey.client.hexists(KEYS[0], "newer")


async def test_usage_spend_and_drains_of_version_1_open_whole(serve, a, b, valkey):
    """Do not regenerate the fixture. Its router answered twice, and the second answer is only in a later change."""
    entries = msgspec.msgpack.decode(VERSION_1.read_bytes())
    since = time.time_ns() // 1000 - entries[-1][2]
    for name, value, stamp in entries:
        valkey.client.hset(KEYS[0], name, value)
        valkey.client.zadd(KEYS[1], {name: stamp + since})
    keys = [{"name": "web", "key": "web", "admin": True, "max_spend_per_month": 100, "requests_per_minute": 50}]
    hosted = {"url": a, "price": {"per_million_answer_tokens": 50_000}}
    router = await serve({"hosted": hosted, "b": b}, store=valkey.url, keys=keys, key="web")
    status = await router.status()
    assert [drain["rung"] for drain in status["drains"]] == ["b"]
    assert status["ladders"]["chat"]["rungs"][0]["spend_last_hour"] == 2
    assert [limit["left"] for limit in status["limits"]["web"].values()] == [48, 98]
    (row,) = await router.replica.fleet.usage("2027-01")
    assert [*row.values()] == ["web", "chat", "hosted", 2, 14, 40, 2]


async def test_what_the_last_release_saved_is_taken_over_once(serve, rungs, c, valkey, state_folder, tmp_path):
    document = ladder_file({"c": c} | rungs, {"degraded_below": "b", "max_degraded_seconds": 60})
    save(path := tmp_path / "ladder.yaml", document)
    if "cached" in rungs:
        valkey.client.hset(EARLIER, mapping=json.loads(RELEASED.read_text())["entries"])
    else:
        state_folder.mkdir(parents=True)
        (state_folder / f"{state_name(Source.read(path))}.json").write_bytes(RELEASED.read_bytes())
    first = await serve(path=path)
    assert "a" in (drained := [drain["rung"] for drain in (await first.status())["drains"]]) and "b" not in drained
    await first.logged("all_clear")
    await order(first, "DELETE")
    await first.close()
    second = await serve(path=path)
    assert (await second.states())["a"] == "up" and not (await second.status())["ladders"]["chat"]["alert"]
    await second.close()
    assert second.lines("all_clear") == []


@pytest.mark.parametrize("is_newer", [False, True])
async def test_a_file_that_cannot_be_read_is_named_and_kept(serve, a, b, state_folder, is_newer):
    first = await serve({"a": a, "b": b})
    await first.close()
    (file,) = state_folder.glob("*.db")
    if is_newer:
        with closing(sqlite3.connect(file)) as database:
            database.execute("PRAGMA user_version = 2")
    else:
        file.write_text("{" * 200)
    content, router = file.read_bytes(), await serve(path=first.path)
    assert file.name in (await order(router))["not_saved"]
    assert file.name in (await router.status())["fleet"]["warnings"][0] and (await router.ask()).rung == "b"
    await router.close()
    assert file.read_bytes() == content


async def test_a_drain_follows_its_rung_through_a_rename_and_a_restart(serve, a, b):
    first = await serve({"a": a, "b": b})
    await order(first)
    save(first.path, ladder_file({"gpu": a, "b": b}))
    await first.until_rung("gpu", state="draining")
    await first.close()
    document = ladder_file({"h100": a, "b": b}, name="agents")
    document["ladders"]["agents"]["aliases"] = ["chat"]
    save(first.path, document)
    second = await serve(path=first.path)
    assert (await second.ask()).reason == "h100=draining"
    assert [(drain["ladder"], drain["rung"]) for drain in (await second.status())["drains"]] == [("agents", "h100")]
    assert (await order(second, "DELETE", ladder="agents", rung="h100"))["ended"] == 1
    assert (await second.ask()).rung == "h100"


async def test_a_servers_drain_covers_every_rung_that_names_it(serve, a, b, tmp_path):
    document = ladder_file({"a": [a, b]})
    document["ladders"] |= ladder_file({"own": a, "b": b}, name="agents")["ladders"]
    save(path := tmp_path / "ladder.yaml", document)
    router = await serve(path=path)
    await order(router, endpoint=a.url)
    assert (await router.ask(model="agents")).reason == "own=draining"
    assert (await order(router, "DELETE", ladder="agents", rung="own"))["ended"] == 1
    assert (await router.status())["drains"] == []


def test_a_pods_drain_ends_with_the_pod():
    ladders, url = Ladders(), "http://10.0.0.1:8000/v1"
    ladders.configure(Settings.model_validate(ladder_file({"a": url})))
    drain = Drain("chat", "a", url, pod="gpu-1")
    forms = [present_forms(drain, ladders, lambda _, pod=pod: Found((Member(url, pod),))) for pod in ("gpu-1", "gpu-2")]
    assert forms == [[drain], []]
