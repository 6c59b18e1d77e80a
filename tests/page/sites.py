"""A router to get into trouble, and what an operator sees of it in Chromium and in a terminal."""

import asyncio
import itertools
import os
import re
from contextlib import asynccontextmanager
from pathlib import Path

from discovery.stage import condition
from operate.stage import ladder
from playwright.async_api import expect

from support.browser import chromium
from support.router import RouterClient, ladder_file, until
from support.stage import save
from support.tools import free_port

PHONE, DESK = {"width": 375, "height": 667}, {"width": 1200, "height": 800}
SCREENSHOTS = os.environ.get("LADDER_TEST_SCREENSHOTS")  # a folder, to look at what the tests saw
expect.set_options(timeout=30_000)


class Site:
    """A running router whose file lists its servers. Ladders are added to it, so that stories can run side by side."""

    def __init__(self, url, path, backend, **top):
        self.url, self._path, self._backend, self._top = url, path, backend, top
        self._ladders, self._clients = {}, []

    async def servers(self, count=1):
        """New servers, and the fields of a rung that has them."""
        started = [await self._backend() for _ in range(count)]
        return started, {"url": started}

    async def kill(self, server):
        await server.kill()

    async def add(self, name, rungs, **policy):
        """Returns the ladder's client, once all its servers are up."""
        policy = {"probe_interval_seconds": 0.3, "promotion_hysteresis": 0, "max_wait_seconds": 0} | policy
        self._ladders |= ladder_file(rungs, policy, name)["ladders"]
        save(self._path, {"version": 1, "ladders": self._ladders, **self._top})
        self._clients.append(client := RouterClient(self.url, name))

        async def is_up():
            found = (await client.rungs()).values()
            servers = [rung["servers"] for rung in found if rung["servers"]]
            is_ready = found and all(each["up"] == each["wanted"] > 0 for each in servers)
            return is_ready or await asyncio.sleep(0.2)

        await until(is_up, f"{name} to be up", 90)
        return client

    async def close(self):
        for client in self._clients:
            await client.close()


class ReplicatedSite(Site):
    """The status gives one replica's states, and the other may be a moment behind."""

    async def add(self, name, rungs, **policy):
        client = await super().add(name, rungs, **policy)

        async def is_up(rung):
            """Ending a drain that is not there changes nothing, and tells how the replica that answers sees a rung."""
            order = {"json": {"ladder": name, "rung": rung}, "headers": {"connection": "close"}}
            async with client.http.delete("/ladder/drains", **order) as response:
                return (await response.json()).get("state") == "up"

        async def is_up_everywhere():
            return all([await is_up(rung) for rung in rungs for _ in range(4)])

        await until(is_up_everywhere, f"every replica to have {name}", 90)
        return client


class DiscoveredSite(Site):
    """Each server is a pod on the test API server."""

    def __init__(self, url, path, backend, stage):
        super().__init__(url, path, backend)
        self._stage, self._port, self._numbers = stage, free_port(), itertools.count(2)

    async def servers(self, count=1):
        labels, started = {"app": f"rung-{next(self._numbers)}"}, []
        for _ in range(count):
            started.append(server := await self._backend(host=f"127.0.0.{next(self._numbers)}", port=self._port))
            await asyncio.to_thread(self._stage.pod, f"pod-{server.host}", server.host, labels=labels)
        return started, {"discover": {"selector": labels, "port": self._port}}

    async def kill(self, server):
        """The pod leaves the rung's list, so the router cannot simply count the servers that are down."""
        await server.kill()
        await asyncio.to_thread(self._stage.status, f"pod-{server.host}", conditions=[condition("Ready", "False")])


class Operator:
    def __init__(self, url, page):
        self.url, self.page = url, page
        self._keyboard = asyncio.Lock()  # the command replaces this process's standard output

    def section(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def rung(self, name, rung):
        return self.section(name).locator(f'[data-rung="{rung}"]')

    async def run(self, *arguments):
        async with self._keyboard:
            result = await ladder(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    async def terminal(self, name=None):
        """What `ladder status` prints, or its part about one ladder."""
        text = await self.run("status", "--url", self.url)
        return next(part for part in text.split("\n\n") if part.startswith(f"{name}: ")) if name else text

    async def sees(self, name, level, *patterns):
        """The page and the terminal both give this verdict, and both say each of these things. Returns the latter."""
        await expect(self.section(name).locator("h2 .state")).to_have_text(re.compile(f"^. {level}$"))
        for pattern in patterns:
            await expect(self.section(name)).to_contain_text(re.compile(pattern))

        async def agrees():
            """What the page showed may have been a poll old."""
            text = await self.terminal(name)
            is_same = text.splitlines()[1] == f"  {level.upper()}"
            return text if is_same and all(re.search(pattern, text) for pattern in patterns) else None

        return await until(agrees, f"the terminal to call {name} {level}, and to say {patterns}")

    async def photograph(self, file, name=None):
        if SCREENSHOTS:
            await (self.section(name) if name else self.page).screenshot(path=Path(SCREENSHOTS, f"{file}.png"))


@asynccontextmanager
async def watching(site):
    """An operator with the page open. Its script must not throw, and its policy must not be broken."""
    async with chromium() as browser:
        context = await browser.new_context(viewport=DESK, permissions=["clipboard-read"])
        page, complaints = await context.new_page(), []
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda said: re.search("Security Policy|Trusted", said.text) and complaints.append(said))
        await page.goto(site.url)
        try:
            yield Operator(site.url, page)
        finally:
            await site.close()
    assert not complaints
