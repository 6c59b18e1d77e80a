"""The degraded alert and its all-clear, as a webhook receives them."""

import asyncio
import json

import pytest
from aiohttp import web
from operate.stage import staged

from fallback_ladder.loadtests.sim.listener import Listener
from fallback_ladder.router.observe import alerts
from support.router import until

SECRET = "T000/B000/secret-token"


class Hook:
    """Answers with each of `statuses` in turn, and then with 200."""

    def __init__(self):
        self.statuses, self.attempts, self.delivered = [], [], []
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self.listener = Listener(self._handle, "127.0.0.1", 0)

    @property
    def policy(self):
        return {"max_degraded_seconds": 0.1, "alert_webhook": f"{self.listener.url}/{SECRET}"}

    async def _handle(self, request):
        assert (request.method, request.content_type) == ("POST", "application/json")
        message = await request.json()
        self.attempts.append(message)
        await self.may_answer.wait()
        if (status := self.statuses.pop(0) if self.statuses else 200) == 200:
            self.delivered.append(message["text"])
        return web.Response(status=status, headers={"location": "/moved"})


@pytest.fixture
async def hook(monkeypatch):
    monkeypatch.setattr(alerts, "_FIRST_WAIT_SECONDS", 0.0001)
    hook = Hook()
    await hook.listener.open()
    yield hook
    hook.may_answer.set()
    await hook.listener.close()


async def fall(stage):
    await stage.h100.apply("vanish")
    await until(alert_is(stage, True))


async def climb(stage):
    await stage.h100.apply("return")
    await until(alert_is(stage, False))


def alert_is(stage, raised):
    async def check():
        return (await stage.status())["ladders"][stage.name]["alert"] is raised

    return check


async def test_one_alert_and_one_all_clear_in_slacks_form(tmp_path, hook):
    async with staged(tmp_path, name="<!channel> & co", **hook.policy) as stage:
        await fall(stage)
        metrics = await (await stage.call("GET", "/metrics")).text()
        assert 'ladder_degraded_alert{ladder="<!channel> & co"} 1.0' in metrics
        await climb(stage)
    alert, all_clear = hook.delivered
    subject = "Ladder &lt;!channel&gt; &amp; co (simulated servers)"
    assert alert.startswith(f"{subject} has been degraded for") and "serving from a100.\nh100 is down: " in alert
    assert all_clear == f"{subject} has recovered, and is serving from h100."
    assert [list(message) for message in hook.attempts] == [["text"]] * 2
    assert len(stage.logged("alert")) == len(stage.logged("all_clear")) == 1


async def test_a_fall_shorter_than_the_limit_says_nothing(tmp_path, hook):
    async with staged(tmp_path, **hook.policy | {"max_degraded_seconds": 600}) as stage:
        await stage.h100.apply("vanish")
        await stage.reaches("h100", "down")
        await stage.h100.apply("return")
        await stage.reaches("h100", "up")
    assert stage.logged("rung") and not hook.attempts and not stage.logged("alert")


async def test_a_slow_webhook_holds_up_nothing_and_retries_keep_their_order(tmp_path, hook):
    hook.statuses = [500, 429, 408]
    hook.may_answer.clear()
    async with staged(tmp_path, **hook.policy) as stage:
        await fall(stage)
        await until(lambda: hook.attempts)
        assert await stage.rung() == "a100"
        await climb(stage)
        assert await stage.rung() == "h100" and len(hook.attempts) == 1
        hook.may_answer.set()
        await until(lambda: len(hook.delivered) == 2)
    assert ["recovered" in message["text"] for message in hook.attempts] == [False] * 4 + [True]
    assert not stage.logged("webhook_failed")


@pytest.mark.parametrize(("status", "attempts"), [(404, 1), (307, 1), (503, 10), (None, 0)])
async def test_giving_up_is_logged_without_the_url(tmp_path, hook, status, attempts):
    hook.statuses = [status] * attempts
    async with staged(tmp_path, **hook.policy) as stage:
        if status is None:
            hook.listener.kill()
        await fall(stage)
        [failure] = await until(lambda: stage.logged("webhook_failed"))
        assert failure["reason"] == (f"HTTP {status}" if status else "ConnectError")
        assert len(hook.attempts) == attempts
        assert SECRET not in json.dumps([stage.log, await stage.status()])
        await hook.listener.open()
        await climb(stage)
    assert ["recovered" in text for text in hook.delivered] == [True]


async def test_a_message_that_a_shutdown_cuts_off_is_logged(tmp_path, hook, monkeypatch):
    monkeypatch.setattr(alerts, "_SHUTDOWN_SECONDS", 0.01)
    hook.may_answer.clear()
    async with staged(tmp_path, **hook.policy) as stage:
        await fall(stage)
    assert [line["reason"] for line in stage.logged("webhook_failed")] == ["the router stopped"]
