from dataclasses import replace

import aiohttp
import pytest

from fallback_ladder.loadtests.sim.engine import Engine
from fallback_ladder.loadtests.sim.prefix_cache import parts_of
from fallback_ladder.loadtests.sim.profiles import H100
from fallback_ladder.loadtests.sim.server import SimServer

SMALL = replace(H100, kv_tokens=20_000)
SYSTEM = (0, 6400)


def ask(engine, now, *parts, answer=1):
    job = engine.submit(now, sum(tokens for _, tokens in parts) + 10, answer, None, parts)
    return job, engine.advance(now + 50)[0].at - now


def test_what_is_cached_takes_no_time_to_prefill():
    engine = Engine(H100)
    ask(engine, 0, SYSTEM, (1, 6400))
    job, seconds = ask(engine, 100, SYSTEM, (1, 6400), (2, 1220))
    assert (job.cached_tokens, seconds) == (12_800, pytest.approx(0.1))
    assert ask(engine, 200, SYSTEM, (3, 6400))[0].cached_tokens == 6400


def test_the_oldest_prompt_is_evicted_from_its_end():
    engine = Engine(SMALL)
    for at, identity in enumerate((1, 2, 1, 3)):
        ask(engine, at * 100, (identity, 8000))
    assert [engine.cache.reusable([(identity, 8000)], 8010) for identity in (1, 2, 3)] == [8000, 3968, 8000]


def test_running_requests_share_a_prefix_and_an_idle_cache_is_not_use():
    engine = Engine(SMALL)
    for own in range(1, 6):
        engine.submit(0, 8400, 500, None, [SYSTEM, (own, 2000)])
    engine.advance(3)
    assert (engine.running, engine.waiting) == (5, 0)
    assert 0.82 < engine.kv_usage < 0.9
    engine.advance(100)
    assert (engine.kv_usage, engine.cache.used_tokens, engine.cache.idle_tokens) == (0, 0, 16_400)


def test_a_cancelled_prefill_keeps_only_what_was_read_and_a_kill_keeps_nothing():
    engine = Engine(H100)
    engine.cancel(0.5, engine.submit(0, 12_300, 1, None, [(1, 12_300)]))
    assert engine.cache.reusable([(1, 12_300)], 12_300) == 6144
    engine.clear(1)
    assert engine.cache.reusable([(1, 12_300)], 12_300) == 0


def test_a_block_is_reused_only_after_the_same_text():
    first, second = parts_of("a" * 256 + "c" * 300), parts_of("b" * 256 + "c" * 300)
    assert (len(first), set(first) & set(second)) == (2, set())


async def test_a_router_can_ask_for_a_prompts_tokens():
    async def render(route, **body):
        async with http.post(f"{sim.url}/v1/{route}/render", json=body) as response:
            return response.status, await response.json()

    async with SimServer() as sim, aiohttp.ClientSession() as http:
        _, (short,) = await render("completions", prompt="user: hello!")
        _, long = await render("chat/completions", messages=[{"role": "user", "content": "hello! more"}])
        assert (len(long["token_ids"]), long["token_ids"][:3]) == (4, short["token_ids"])
        assert (await render("chat/completions"))[0] == 400
