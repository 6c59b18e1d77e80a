"""Detecting a server, and reading its health and load."""

import json
import random
import socket
from contextlib import suppress

import pytest

from fallback_ladder.rungs.canary import send_canary
from fallback_ladder.rungs.config import ServerRung
from fallback_ladder.rungs.engines.facts import Description, Load
from fallback_ladder.rungs.engines.identify import describe
from fallback_ladder.rungs.transport.failure import Failure, Kind
from fallback_ladder.rungs.transport.upstream import MAX_PAGE_BYTES, Caller, Upstream

from .pages import ANSWER, FAKES, look, models, page


async def failure_of(call):
    with pytest.raises(Failure) as caught:
        await call
    return caught.value


@pytest.mark.parametrize(
    ("engine", "slots", "continues", "load"),
    [
        ("vllm", None, True, Load(7, 2, 0.5, 1.5e6)),
        ("sglang", 32, True, Load(7, 2, 0.5, 1.5e6)),
        ("llamacpp", 32, True, Load(7, 2, None, 1.5e6, prefill_speed=250)),
        ("tgi", 32, True, Load(7, 2, None, 1.5e6)),
        ("openai", None, False, Load()),
    ],
)
async def test_each_engine_is_detected_and_read(canned, engine, slots, continues, load):
    found, read = await look(await canned(FAKES[engine]))
    assert (found.engine, found.model, found.context_tokens, found.slots) == (engine, "llama", 8192, slots)
    assert (found.traits.continues, read) == (continues, load)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp", "tgi"])
async def test_a_server_whose_other_marks_are_hidden_is_known_by_its_metrics(canned, engine):
    server = await canned({"/v1/models": models("llama"), "/metrics": FAKES[engine]["/metrics"]})
    assert (await describe(server.caller)).engine == engine


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp", "tgi", "ollama"])
async def test_behind_a_gateway_that_passes_only_the_api_load_is_unknown_not_zero(canned, engine):
    found, load = await look(await canned({"/v1/models": models("llama")}, engine=engine))
    assert (found.engine, found.slots, load) == (engine, None, Load())


@pytest.mark.parametrize(("engine", "load"), [("sglang", Load(7, 2, 0.5)), ("llamacpp", Load())])
async def test_with_metrics_turned_off(canned, engine, load):
    assert (await look(await canned(FAKES[engine] | {"/metrics": page("", 501)})))[1] == load


async def test_vllms_older_name_for_kv_use_is_read(canned):
    server = await canned(FAKES["vllm"] | {"/metrics": page('vllm:gpu_cache_usage_perc{model_name="llama"} 0.97')})
    assert (await look(server))[1] == Load(kv_usage=0.97)


async def test_a_version_route_alone_does_not_make_it_ollama(canned):
    server = await canned(FAKES["openai"] | {"/api/version": page({"version": "0.6"}), "/api/ps": page("<html>")})
    assert (await describe(server.caller)).engine == "openai"


async def test_every_call_has_the_key_and_keeps_the_urls_prefix_and_query(canned, pools):
    pages = FAKES["llamacpp"] | {"/v1/chat/completions": ANSWER}
    server = await canned({f"/team{path}": answer for path, answer in pages.items()})
    url = f"127.0.0.1:{server.port}/team/v1/?version=2"
    rules = {"rename": {"max_tokens": "max_completion_tokens"}, "set": {"store": False}}
    rung = ServerRung(name="gpu", url=url, api_key="secret", headers={"X-Team": "search"}, body=rules)
    server.caller = Caller(Upstream.of(rung, rung.url[0]), pools.fresh)
    await send_canary(server.caller, (await look(server))[0])
    assert {target for target, _, _ in server.requests} == {f"/team{path}?version=2" for path in pages}
    assert {(sent["authorization"], sent["x-team"]) for _, sent, _ in server.requests} == {("Bearer secret", "search")}
    assert server.requests[-1][2].keys() == {"model", "messages", "max_completion_tokens", "store"}
    assert "secret" not in repr(server.caller)


@pytest.mark.parametrize(
    ("listing", "settings", "outcome"),
    [
        (models("a", "b"), {}, "several models (a, b)"),
        (models(), {}, "lists no model"),
        (page("<html>"), {}, "lists no model"),
        (page("", 404), {}, "check this rung's `url`"),
        (page({"error": "Incorrect key: sk-abc"}, 401), {}, "check this rung's `api_key`"),
        (models("a", "b"), {"model": "c", "engine": "vllm"}, "no model `c`; it lists a, b"),
        (models("a", "b"), {"model": "b"}, None),
        (models("a"), {"model": "any-name", "engine": "llamacpp"}, None),
        (page("", 404), {"model": "unlisted"}, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_which_model_to_ask_for(canned, listing, settings, outcome):
    server = await canned({"/v1/models": listing}, **settings)
    if outcome is None:
        assert (await look(server))[0].model == settings["model"]
    else:
        failure = await failure_of(look(server))
        assert (failure.kind, outcome in failure.summary) == (Kind.MISCONFIGURED, True)
        assert "sk-abc" not in f"{failure.summary} {failure.error}"


@pytest.mark.parametrize(
    ("health", "kind"),
    [
        (page({"error": {"message": "Loading model", "type": "unavailable_error", "code": 503}}, 503), Kind.FAILED),
        (page("", 429), Kind.OVERLOADED),
        (page("", 302, "location: /v1/models\r\n"), Kind.MISCONFIGURED),  # following it could leak the key
        (b"", Kind.BROKEN),
        (page("cut short")[:-3], Kind.BROKEN),
        (b"SSH-2.0-OpenSSH_9.6\r\n\r\n", Kind.FAILED),
        (page(bytes(MAX_PAGE_BYTES + 1)), Kind.FAILED),
    ],
    ids=["loading", "busy", "redirect", "closed", "cut", "not HTTP", "huge"],
)
async def test_a_bad_answer_to_a_health_check(canned, health, kind):
    assert (await failure_of(look(await canned(FAKES["vllm"] | {"/health": health})))).kind is kind


async def test_a_closed_port_is_refused(pools):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        caller = Caller(Upstream(f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"), pools.fresh)
        assert (await failure_of(describe(caller))).kind is Kind.REFUSED


REFUSAL = page({"error": {"message": "unsupported"}}, 400)


@pytest.mark.parametrize(
    ("pages", "calls"),
    [
        ({"/v1/chat/completions": ANSWER}, 1),
        ({"/v1/chat/completions": lambda body: REFUSAL if "max_tokens" in body else ANSWER}, 2),
        ({"/v1/chat/completions": REFUSAL, "/v1/completions": ANSWER}, 3),
    ],
    ids=["chat", "takes no max_tokens", "has no chat template"],
)
async def test_a_canary_finds_a_form_that_the_server_takes(canned, pages, calls):
    server = await canned(pages)
    await send_canary(server.caller, Description("vllm", "llama"))
    assert [body["model"] for _, _, body in server.requests] == ["llama"] * calls
    assert server.requests[0][2]["max_tokens"] == 1


@pytest.mark.parametrize(
    ("answer", "kind", "calls"),
    [(page({"choices": []}), Kind.FAILED, 1), (page("", 429), Kind.OVERLOADED, 1), (REFUSAL, Kind.REJECTED, 3)],
    ids=["empty", "busy", "refuses all"],
)
async def test_a_canary_passes_only_on_an_answer(canned, answer, kind, calls):
    server = await canned({"/v1/chat/completions": answer})
    assert (await failure_of(send_canary(server.caller, Description("openai", "llama")))).kind is kind
    assert len(server.requests) == calls


ODD_VALUES = [None, True, -1, 0, 0.5, 10**400, float("nan"), float("inf"), "", "7", "\ud800", [], [None], [[]], {}]


def spoiled(value, dice):
    if dice.random() < 0.15:
        return dice.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {name: spoiled(item, dice) for name, item in value.items()}
    return [spoiled(item, dice) for item in value] if isinstance(value, list) else value


async def test_any_value_in_any_field_gives_sound_facts_or_a_failure(canned, rounds=150):
    ollama = {"/api/version": page({"version": "1"}), "/v1/models": models("llama")}
    ollama["/api/ps"] = page({"models": [{"name": "llama", "context_length": 2048}]})
    server, dice, engines = await canned({}), random.Random(0), set()
    for _ in range(rounds):
        bodies = {path: raw.partition(b"\r\n\r\n")[2] for path, raw in dice.choice([*FAKES.values(), ollama]).items()}
        values = {path: spoiled(json.loads(raw), dice) for path, raw in bodies.items() if raw.startswith(b"{")}
        server.pages = {path: page(json.dumps(value)) for path, value in values.items()}
        with suppress(Failure):
            found, load = await look(server)
            engines.add(found.engine)
            assert isinstance(found.model, str)
            assert all(one is None or (type(one) is int and one > 0) for one in (found.context_tokens, found.slots))
            assert all(one is None or 0 <= one < 1e20 for one in (load.running, load.waiting, load.kv_usage))
    assert engines == {*FAKES, "ollama"}


async def test_a_refused_list_leaves_a_named_model_to_the_canary(canned):
    refusal = page({"error": "Incorrect key: sk-abc"}, 401)
    server = await canned({"/v1/models": refusal, "/v1/chat/completions": refusal}, model="a")
    found, _ = await look(server)
    assert (found.model, found.is_listed) == ("a", False)
    failure = await failure_of(send_canary(server.caller, found))
    assert (failure.kind, "check this rung's `api_key`" in failure.summary) == (Kind.MISCONFIGURED, True)
    assert "sk-abc" not in f"{failure.summary} {failure.error}"
    assert (await failure_of(describe(server.caller, Description("vllm", "a")))).kind is Kind.MISCONFIGURED
