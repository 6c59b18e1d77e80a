"""Cuts a real server's stream at every event.

A busy server joins several tokens into one event, so cutting it live would give other cuts on each run. The top rung
therefore records the real server's stream once, slowly, and then plays back each beginning of it. The rung below, which
has to finish the answer, is the real server.
"""

import asyncio
import json

import aiohttp

PATIENT = {"probe_interval_seconds": 3600, "probe_timeout_seconds": 120, "max_queue_seconds": 120}


class Cutter:
    @classmethod
    async def start(cls, serve, top, real, below=None):
        cutter = cls()
        cutter.real, cutter.events, cutter.cuts = real, None, asyncio.Queue()
        top.script = cutter._play
        cutter.router = await serve({"a": top, "b": below or real}, PATIENT | {"first_token_timeout_seconds": 120})
        return cutter

    async def at_every_event(self, ask):
        """What `ask(router)` gives unbroken, and when the stream is cut before each event up to the usage."""
        self.events = None
        whole = await ask(self.router)
        return whole, await asyncio.gather(*(self.cut(count, ask) for count in range(len(self.events) - 1)))

    async def cut(self, count, ask):
        self.cuts.put_nowait(count)
        return await ask(self.router)

    async def _play(self, call):
        if self.events is None:
            slowly = json.loads(json.dumps(call.body).replace("PACE:0", "PACE:9"))  # as many tokens as before
            async with aiohttp.ClientSession() as http, http.post(self.real + call.request.path, json=slowly) as real:
                self.events = [b"%b\n\n" % event for event in (await real.read()).split(b"\n\n") if event]
            await call.raw(b"".join(self.events))
        else:
            await call.raw(b"".join(self.events[: self.cuts.get_nowait()]) or b"\n")
            call.request.transport.close()


def verdict(seen, whole):
    """Reasoning that was started again stands twice, so only its end must match."""
    if seen.error:
        is_honest = seen.error.code == "stream_broken" and whole.text.startswith(seen.text) and not seen.calls
        return "error" if is_honest and not seen.finish else f"wrong: {seen}"
    begun = seen.reasoning.removesuffix(whole.reasoning).removesuffix("\n\n")
    is_exact = seen.reasoning.endswith(whole.reasoning) and whole.reasoning.startswith(begun)
    is_exact &= (seen.text, seen.calls, seen.finish) == (whole.text, whole.calls, whole.finish)
    return "exact" if is_exact and len(set(seen.ids)) == len(whole.calls) else f"wrong: {seen}"
