"""Rungs that use another ladder's servers, as the file is read."""

import pytest

from fallback_ladder.rungs.config.advice import disappointments

from .files import read, refusal

H100 = "{name: h100, url: gpu, model: m, max_concurrency: 8, overflow_after_seconds: 3, stall_timeout_seconds: 9}"


def ladders(**rungs):
    """The first ladder is on line 3, and each other on the next line."""
    return "version: 1\nladders:\n" + "".join(f"  {name}: {{rungs: [{own}]}}\n" for name, own in rungs.items())


def warnings(text):
    return [message for _, message, _ in disappointments(read(text), {}) if "repeats" in message]


def test_a_rung_takes_the_servers_and_keeps_its_own_manners():
    settings = read(
        ladders(
            batch="{name: slow, same_as: agents/big}",
            agents="{name: big, same_as: chat/h100, supports: tools, request_timeout_seconds: 900}",
            chat=H100,
        )
    )
    for name in ("batch", "agents"):
        (rung,) = settings.ladders[name].rungs
        assert (rung.same_as, rung.url, rung.model) == ("chat/h100", ("http://gpu/v1",), "m")
        assert (rung.max_concurrency, rung.supports, rung.overflow_after_seconds) == (8, {"tools"}, 0)
        timings = rung.timings(settings.ladders[name].policy)
        assert (timings.stall_timeout_seconds, timings.request_timeout_seconds) == (9, 900)
    assert settings.users_of("chat", "h100") == [("batch", "slow"), ("agents", "big")]


def test_disabling_the_source_disables_its_users_and_not_the_reverse():
    def enabled(source, user):
        text = ladders(
            a=f"{{name: x, kind: local, enabled: {source}}}", b=f"{{name: y, same_as: a/x, enabled: {user}}}"
        )
        return [rung.enabled for rung in read(text).all_rungs()]

    assert (enabled(False, True), enabled(True, False)) == ([False, False], [True, False])


def test_an_embeddings_ladder_is_checked_with_the_model_that_it_shares():
    text = ladders(a=H100, b="{name: x, same_as: a/h100}, {name: y, url: cpu, model: m}")
    text = text.replace("{rungs", "{task: embed, rungs")
    assert read(text).ladders["b"].embedding_model == "m"
    assert "two models" in str(refusal(text.replace("cpu, model: m", "cpu, model: other")))
    assert "`a/h100` has `task: generate`" in str(refusal(text.replace("task: embed, ", "", 1)))


@pytest.mark.parametrize(
    ("rungs", "said"),
    [
        ("{name: x, same_as: chat/h200}", "did you mean `chat/h100`?"),
        ("{name: x, same_as: h100}", "is not the LADDER/RUNG"),
        ("{name: x, same_as: chat/cached}", "of a server or `local` rung"),
        ("{name: x, same_as: b/x}", "circle: b/x > b/x"),
        ("{name: x, same_as: b/y}, {name: y, same_as: b/x}", "circle: b/x > b/y > b/x"),
        ("{name: x, url: other}, {name: y, same_as: b/x}", "already has the servers of `b/x`"),
        ("{name: x, same_as: chat/h100}, {name: y, same_as: chat/h100}", "already has the servers of `chat/h100`"),
        ("{name: x, same_as: chat/h100, max_concurrency: 2}", "max_concurrency: comes from `chat/h100`"),
        ("{name: x, same_as: chat/h100, url: other}", "url: comes from `chat/h100`"),
        ("{name: x, same_as: chat/h100, nodes: {replicas: 2}}", "nodes: comes from `chat/h100`"),
        ("{name: x, same_as: chat/h100, body: {drop: stream}}", "cannot change `stream`"),
    ],
)
def test_mistakes(rungs, said):
    error = refusal(ladders(chat=f"{H100}, {{name: cached, kind: cache}}", b=rungs))
    assert said in str(error) and {problem.line for problem in error.problems} == {4}


def test_a_repeated_rung_gets_a_warning():
    assert warnings(ladders(a=H100, b=H100)) == ["repeats `a/h100`, so each has its own drain, demand and spend"]
    assert not warnings(ladders(a=H100, b=H100.replace("model: m", "model: other")))
    assert not warnings(ladders(a=H100, b="{name: h100, same_as: a/h100}"))
    assert not warnings(ladders(a="{name: cpu, kind: local}", b="{name: cpu, kind: local}"))


def test_a_local_model_takes_no_body_rules_through_same_as():
    assert "body: comes from" in str(
        refusal(ladders(a="{name: x, kind: local}", b="{name: y, same_as: a/x, body: {}}"))
    )
