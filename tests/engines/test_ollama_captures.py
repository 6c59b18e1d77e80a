"""What a real Ollama sent, replayed byte for byte."""

import pytest

from fallback_ladder.rungs.canary import send_canary
from fallback_ladder.rungs.engines.facts import Description, Load
from fallback_ladder.rungs.engines.identify import describe
from fallback_ladder.rungs.transport.failure import Failure, Kind
from support.tools import shared

from .pages import look

ROUTES = {"/v1/models": "models", "/api/version": "version", "/health": "health", "/metrics": "metrics-busy"}


def capture(name):
    return shared("captures", "ollama", f"{name}.http").read_bytes()


@pytest.fixture
def ollama(canned):
    def start(ps="ps-busy", chat="chat", **settings):
        routes = ROUTES | {"/api/ps": ps, "/v1/chat/completions": chat}
        return canned({path: capture(name) for path, name in routes.items()}, **settings)

    return start


@pytest.mark.parametrize("model", ["smollm2", "smollm2:latest"])
async def test_it_is_detected_with_its_context_and_an_unknown_load(ollama, model):
    server = await ollama(model=model)
    found, load = await look(server)
    assert (found.engine, found.model, found.context_tokens, load) == ("ollama", model, 2048, Load())
    assert (found.traits.continues, found.traits.truncates) == (False, True)
    await send_canary(server.caller, found)


async def test_an_unloaded_model_keeps_the_context_last_stated_or_else_the_default(ollama):
    server = await ollama(model="smollm2")
    loaded = await describe(server.caller)
    server.pages["/api/ps"] = capture("ps-unloaded")
    guessed = await describe(server.caller)
    later = [await describe(server.caller, earlier) for earlier in (loaded, guessed)]
    assert [(one.context_tokens, one.is_guess) for one in later] == [(2048, False), (4096, True)]
    assert (await describe((await ollama(model="smollm2-open")).caller)).context_tokens == 4096


@pytest.mark.parametrize(("model", "words"), [(None, "several models"), ("nope", "no model `nope`")])
async def test_a_wrong_or_missing_model_name_gets_the_list(ollama, model, words):
    with pytest.raises(Failure, match=f"{words}.*smollm2-open:latest, smollm2:latest"):
        await look(await ollama(model=model))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("busy-loading", Kind.OVERLOADED),
        ("unknown-model", Kind.MISCONFIGURED),
        ("unknown-model-stream", Kind.MISCONFIGURED),
        ("runner-sigterm", Kind.FAILED),
        ("sigterm-stream", Kind.BROKEN),
    ],
)
async def test_its_errors_are_classified(ollama, name, kind):
    with pytest.raises(Failure) as caught:
        await send_canary((await ollama(chat=name)).caller, Description("ollama", "smollm2"))
    assert caught.value.kind is kind
