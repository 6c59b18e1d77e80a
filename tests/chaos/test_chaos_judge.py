"""The verdicts that a sound router never gives the run a chance to reach."""

import json

import pytest

from fallback_ladder.loadtests.chaos import answers
from fallback_ladder.loadtests.chaos.calls import Call
from fallback_ladder.loadtests.chaos.client import Response, request_for
from fallback_ladder.loadtests.chaos.findings import Findings, Sample
from fallback_ladder.loadtests.chaos.judge import REQUIRED, RIGHT, WRONG, judge
from fallback_ladder.loadtests.chaos.servers import Server, World

REFUSAL = b'{"error": {"code": "ladder_exhausted", "message": "No rung can take this request now: top=down."}}'
BREAK = {"error": {"code": "stream_broken"}}


@pytest.fixture
def servers():
    servers = [Server(World({}), "chat", name, name, model) for name, model in (("top", "big"), ("low", "small"))]
    yield servers
    for server in servers:
        server.close()


def call_of(*failed_on):
    return Call(1, "chat", "a", 7, True, None, 0, None, failed_on=set(failed_on))


def words(tenant="a", model="big"):
    return [{"content": token.text} for token in answers.tokens(answers.Shape(), tenant, 7, model)]


def stream(deltas, rung="top", ending=None):
    envelope = {"id": "one", "model": "big"}
    events = [envelope | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    finish = {"choices": [{"index": 0, "finish_reason": "stop"}], "ladder": {"rung": rung}}
    usage = {"choices": [], "usage": {"prompt_tokens": answers.PROMPT_TOKENS, "completion_tokens": len(deltas)}}
    events += [envelope | finish, envelope | usage] if ending is None else ending
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * (ending is None)
    return Response(200, body=bytearray(body.encode()), is_complete=True)


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        (stream(words()), (RIGHT, "at the first attempt")),
        (stream(words(), "cached"), (RIGHT, "from the cache")),
        (stream(words("b"), "cached"), (WRONG, "cached and crossed")),
        (stream(words()[:3], "cached"), (WRONG, "cached and cut short with no error")),
        (stream(words()[:3] + words()[2:]), (WRONG, "corrupt")),
        (stream(words()[:3] + words(model="small")[3:]), (WRONG, "corrupt")),
        (stream(words()[1:3], ending=[BREAK]), (WRONG, "corrupt")),
        (stream(words(), "low"), (WRONG, "wrong label")),
        (stream(words(), ending=[]), (WRONG, "malformed")),
        (stream([{"role": "assistant"}] * 2 + words()), (WRONG, "malformed")),
        (Response(200), (WRONG, "connection lost")),
        (Response(500, is_complete=True), (WRONG, "HTTP 500")),
        (None, (WRONG, "no answer in time")),
    ],
)
def test_each_way_of_being_wrong_has_its_name(servers, response, verdict):
    assert judge(call_of(), response, servers)[:2] == verdict


def test_a_refusal_is_required_only_if_no_server_could_have_answered(servers):
    refusal = Response(503, body=bytearray(REFUSAL), is_complete=True)
    call = call_of("top")
    assert judge(call, refusal, servers)[:2] == (WRONG, "needless 503")
    with servers[1].disturbed():
        assert judge(call, refusal, servers).group == REQUIRED
    assert judge(call, refusal, servers).group == REQUIRED
    assert judge(call_of("top"), refusal, servers).group == WRONG  # it began after the server was back


def test_a_broken_stream_is_required_only_if_no_server_of_its_model_could_finish_it(servers):
    broken = stream(words()[:3], ending=[BREAK])
    assert judge(call_of("top"), broken, servers).group == REQUIRED
    assert judge(call_of("low"), broken, servers)[:2] == (WRONG, "needless stream_broken")


@pytest.mark.parametrize(("writer", "group"), [("low", REQUIRED), ("top", REQUIRED), ("nobody", WRONG)])
def test_an_opening_word_that_two_models_share_is_put_down_to_the_server_that_was_asked(servers, writer, group):
    def first_word(topic, model):
        return answers.tokens(answers.Shape(), "a", topic, model)[0].text

    topic = next(topic for topic in range(10_000) if first_word(topic, "big") == first_word(topic, "small"))
    events = [
        {"type": "message_start", "message": {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": first_word(topic, "big")}},
        {"type": "error"} | BREAK,
    ]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    call = Call(1, "messages", "a", topic, True, None, 0, None, attempts=[f"{writer}: reset"], failed_on={writer})
    assert judge(call, Response(200, body=bytearray(body.encode()), is_complete=True), servers).group == group


def test_a_seed_decides_the_requests():
    def requests(seed):
        return [request_for(Call.drawn(seed, number, ["chat", "json"]), "key") for number in range(1, 20)]

    assert requests(1) == requests(1) != requests(2)


@pytest.mark.parametrize(("step", "is_idle", "passed"), [(0, True, True), (1, True, False), (0, False, False)])
def test_growing_memory_or_a_request_left_in_flight_fails_the_run(step, is_idle, passed):
    memory = [Sample(at * 25_000, 100 + at * step) for at in range(40)]
    assert Findings(1, False, {}, {}, memory=memory, requests=10**6, is_idle=is_idle).passed is passed
