"""What a correct ladder file means."""

import codecs
import math
import os
import pickle

import pytest

from fallback_ladder.rungs.config import ConfigError, Source, builtin_settings, load
from fallback_ladder.rungs.config.checks import exposure, local_caches, local_models

from .files import VERSION_1, ladder, read, refusal, rung

SECRETS = {"SEARCH_KEY": "search-1", "OPS_KEY": "ops-1", "A100_KEY": "gpu-1", "SLACK_URL": "https://hooks.test/T0/x"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "next-key").write_text("search-2\n")
    (tmp_path / "ladder.yaml").write_bytes(VERSION_1.read_bytes())
    return tmp_path / "ladder.yaml"


def test_a_version_1_file_keeps_its_meaning(file):
    settings = load(file)
    search, ops = settings.keys
    assert [key.get_secret_value() for key in search.key] == ["search-1", "search-2"]
    assert (search.ladders["chat"].floor, search.ladders["chat"].skip, search.admin) == ("l4", ("hosted",), False)
    assert (ops.ladders, ops.admin, settings.drain_seconds) == (None, True, 60)

    chat = settings.ladders["chat"]
    h100, a100, hosted, l4, spare, cpu, cached, sorry = chat.rungs
    assert (chat.aliases, chat.policy.promotion_hysteresis, chat.policy.resume) == (("gpt-4o",), 5, "any")
    assert (h100.discover.selector, h100.max_concurrency, h100.nodes.replicas.max) == ({"app": "vllm-h100"}, 128, 4)
    assert a100.url == ("http://a100-0:8000/v1", "http://a100-1:8000/v1")
    assert (hosted.body.set, list(hosted.headers), hosted.overflow_after_seconds) == ({"store": False}, ["x-team"], 5)
    assert (l4.timings(chat.policy).stall_timeout_seconds, l4.timings(chat.policy).max_queue_seconds) == (60, 1.5)
    assert (spare.enabled, spare.cpu, spare.overflow_after_seconds) == (False, True, math.inf)
    assert [one.supports for one in (a100, l4, cpu, sorry)] == [
        {"tools", "images", "json"},
        {"tools", "json"},
        {"json"},
        set(),
    ]
    assert (cpu.quantization, cached.path, cached.ttl_seconds) == ("q4_0", str(file.parent / "cache.db"), 3600)
    assert settings.ladders["code"].rungs[0].url == ("http://code:8000/v1",)


def test_settings_travel_between_processes_and_show_no_secret(file):
    settings = load(file)
    assert pickle.loads(pickle.dumps(settings)) == settings
    assert settings.secrets() >= {"search-1", "search-2", "ops-1", "gpu-1"}
    shown = f"{settings!r} {settings.model_dump_json()}"
    assert not [secret for secret in [*SECRETS.values(), "search-2"] if secret in shown]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", " \t\n").encode(),
        lambda text: f"---\n{text}...\n".encode(),
        lambda text: f"{text}---\n".encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(file, save):
    expected = load(file)
    file.write_bytes(save(file.read_text()))
    assert load(file) == expected


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("gpu:8000", "http://gpu:8000/v1"),
        ("HTTP://GPU:8000/", "http://gpu:8000/v1"),
        ("http://gpu:8000/v1/", "http://gpu:8000/v1"),
        ("https://gateway/team/openai?api-version=2", "https://gateway/team/openai?api-version=2"),
        ("http://[::1]:8000", "http://[::1]:8000/v1"),
    ],
)
def test_a_url_gets_v1_only_if_it_has_no_path(written, meant):
    assert rung(f"{{name: gpu, url: '{written}'}}").url == (meant,)


def test_text_is_not_taken_for_a_number_or_a_boolean():
    settings = read(ladder("{name: no, url: gpu, model: 1.10}", top="keys: [{name: 007, key: 0123}]"))
    (key,), (only,) = settings.keys, settings.ladders["chat"].rungs
    assert (key.name, key.key[0].get_secret_value(), only.name, only.model) == ("007", "0123", "no", "1.10")


def test_values_set_in_a_body_get_the_types_of_json():
    written = "{a: 1, b: '1', c: 0.5, d: true, e: null, f: [2, no], g: {h: -3}}"
    meant = {"a": 1, "b": "1", "c": 0.5, "d": True, "e": None, "f": [2, "no"], "g": {"h": -3}}
    assert rung(f"{{name: gpu, url: gpu, body: {{set: {written}}}}}").body.set == meant


def test_anchors_share_settings_between_rungs():
    text = ladder("&first {name: a, url: a, max_concurrency: 7}", "{<<: *first, name: b, url: b}")
    assert [(one.name, one.max_concurrency) for one in read(text).ladders["chat"].rungs] == [("a", 7), ("b", 7)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${SET}", "value"),
        ("a-${SET}-${SET}", "a-value-value"),
        ("${UNSET:-other}", "other"),
        ("${BLANK:-other}", "other"),
        ("$${SET} $5", "${SET} $5"),
        ("${TRICKY}", 'x", admin: true, y: "${SET}'),
    ],
)
def test_variables_fill_in_values_and_never_structure(monkeypatch, written, meant):
    monkeypatch.delenv("UNSET", raising=False)
    for name, value in {"SET": "value\n", "BLANK": "", "TRICKY": 'x", admin: true, y: "${SET}'}.items():
        monkeypatch.setenv(name, value)
    assert rung(f"{{name: sorry, kind: static, text: '{written}'}}").text == meant


def test_a_variable_may_give_a_number_or_a_boolean():
    found = rung("{name: gpu, url: gpu, max_concurrency: '${UNSET_LIMIT:-8}', enabled: '${UNSET_FLAG:-false}'}")
    assert (found.max_concurrency, found.enabled) == (8, False)


def test_secrets_are_needed_to_serve_but_not_to_check():
    source = Source.read(VERSION_1)
    with pytest.raises(ConfigError, match=r"5: keys\[0\].key\[0\]: the variable SEARCH_KEY is unset"):
        source.settings()
    assert len(source.settings(secrets=False).keys) == 2
    assert len(source.unset()) == 5


@pytest.mark.parametrize("reference", ["${BLANK}", "${BLANK:-}", "${file:blank}", "${file:absent}"])
def test_an_empty_key_is_refused(tmp_path, monkeypatch, reference):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BLANK", " ")
    (tmp_path / "blank").write_text("\n")
    text = ladder(top=f"keys: [{{name: app, key: '{reference}'}}]")
    assert [problem.line for problem in refusal(text).problems] == [2]
    assert read(text, secrets=False).keys[0].name == "app"


def test_a_key_with_no_ladders_listed_gains_none():
    assert read(ladder(top="keys: [{name: a, key: k, ladders: []}]")).keys[0].ladders == {}
    assert list(read(ladder(top="keys: [{name: a, key: k, ladders: [chat]}]")).keys[0].ladders) == ["chat"]
    assert "has no value" in str(refusal(ladder(top="keys: [{name: a, key: k, ladders: }]")))


def test_the_built_in_ladder_takes_its_servers_from_the_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LADDER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LADDER_A100_URL", "http://a100:8000/")
    monkeypatch.setenv("LADDER_A100_MODEL", "llama")
    (chat,) = builtin_settings().ladders.values()
    assert (chat.aliases, [one.name for one in chat.rungs]) == (("*",), ["h100", "a100", "l4", "cpu", "cached"])
    assert [(one.url, one.model) for one in chat.rungs[:2]] == [((), None), (("http://a100:8000/v1",), "llama")]


def test_the_fingerprint_follows_a_secrets_file_and_the_version_does_not(file):
    before = Source.read(file)
    fingerprint = before.fingerprint()
    (file.parent / "next-key").write_text("search-3")
    assert before.reread().fingerprint() != fingerprint
    assert before.reread().version == before.version


def test_a_swapped_symlink_is_followed(tmp_path):
    for name in ("old", "new"):
        (tmp_path / f"{name}.yaml").write_text(ladder(f"{{name: {name}, url: gpu}}"))
    (tmp_path / "ladder.yaml").symlink_to("old.yaml")
    source = Source.read(tmp_path / "ladder.yaml")
    (tmp_path / "next").symlink_to("new.yaml")
    (tmp_path / "next").replace(tmp_path / "ladder.yaml")
    assert source.reread().settings().ladders["chat"].rungs[0].name == "new"


@pytest.mark.parametrize(
    ("rule", "fix"), [(exposure, "allow_anonymous"), (local_models, "ladder model serve"), (local_caches, "Redis")]
)
def test_where_the_router_runs_can_rule_a_file_out(rule, fix):
    assert fix in str(refusal(ladder("{name: cpu, kind: local}", "{name: cached, kind: cache}"), rules=[rule]))
    shared = ladder("{name: gpu, url: gpu}", "{name: c, kind: cache, url: 'redis://r'}", top="allow_anonymous: true")
    assert read(shared, rules=[rule]).allow_anonymous


def test_a_field_beats_a_merge_wherever_it_stands_and_an_earlier_source_beats_a_later():
    sources = "&a {name: a, url: a, model: first}", "&b {name: b, url: b, model: second, max_concurrency: 2}"
    merged = read(ladder(*sources, "{name: c, <<: [*a, *b], url: c}")).ladders["chat"].rungs[2]
    assert (merged.name, merged.url, merged.model, merged.max_concurrency) == ("c", ("http://c/v1",), "first", 2)
