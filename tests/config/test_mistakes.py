"""A mistake gets its line, its field and a likely fix, and never anything but a ConfigError."""

import random
from contextlib import suppress

import pytest
import yaml

from fallback_ladder.rungs.config import ConfigError, Source, load
from fallback_ladder.rungs.config.advice import disappointments
from fallback_ladder.rungs.config.document import MAX_FILE_BYTES, decode

from .files import VERSION_1, ladder, read, refusal

GPU = "{name: gpu, url: gpu}"


@pytest.mark.parametrize(
    ("written", "field", "words"),
    [
        ("{name: a, url: a, max_concurency: 4}", ".max_concurency", "did you mean `max_concurrency`?"),
        ("{name: a, url: a, max-concurrency: 4}", ".max-concurrency", "did you mean `max_concurrency`?"),
        ("{name: a, url: a, stall_timeout: 4}", ".stall_timeout", "`stall_timeout_seconds`"),
        ("{nme: a, url: a}", ".nme", "did you mean `name`?"),
        ("{name: a, api_base: a}", ".api_base", "did you mean `url`?"),
        ("{name: a, url: a, resume: any}", ".resume", "under the ladder's `policy:`"),
        ("{name: a, path: cache.db}", ".path", "`kind: cache`"),
        ("{name: a, kind: cache, ttl: 5}", ".ttl", "`ttl_seconds`"),
        ("{name: a, url: a, url: b}", ".url", "duplicate field"),
        ("{name: a}", ".url", "is required"),
        ("{name: a, url: }", ".url", "is empty"),
        ("{name: a, kind: static}", ".text", "is required"),
        ("{name: a, kind: cpu}", "", "`local`, `cache`, `similar` or `static`"),
        ("{name: 'a b', url: a}", ".name", "letters, digits"),
        ("{name: a, url: 'ftp://a'}", ".url", "http://host:8000"),
        ("{name: a, url: 'http:/a'}", ".url", "http://host:8000"),
        ("{name: a, url: [a, 'http://b:99999']}", ".url[1]", "http://host:8000"),
        ("{name: a, url: 'http://a/v1/chat/completions'}", ".url", "usually at /v1"),
        ("{name: a, url: [a, 'http://a/']}", ".url", "twice"),
        ("{name: a, url: a, discover: {dns: a}}", ".url", "not both"),
        ("{name: a, url: a, engine: vlm}", ".engine", "did you mean `vllm`?"),
        ("{name: a, url: a, supports: [tool]}", ".supports[0]", "did you mean `tools`?"),
        ("{name: a, url: a, max_concurrency: 0}", ".max_concurrency", "greater than or equal to 1"),
        ("{name: a, url: a, context_tokens: 8k}", ".context_tokens", "digits only"),
        ("{name: a, url: a, stall_timeout_seconds: 30s}", ".stall_timeout_seconds", "no unit"),
        ("{name: a, url: a, stall_timeout_seconds: nan}", ".stall_timeout_seconds", "finite"),
        ("{name: a, url: a, overflow_after_seconds: -1}", ".overflow_after_seconds", "`never`"),
        ("{name: a, url: a, enabled: maybe}", ".enabled", "true or false"),
        ("{name: a, url: a, headers: {host: b}}", ".headers.host", "sets itself"),
        ('{name: a, url: a, headers: {x: "b\\nc: d"}}', ".headers.x", "one line"),
        ("{name: a, url: a, api_key: k, headers: {Authorization: b}}", ".api_key", "keep one"),
        ("{name: a, url: a, body: {drop: [stream]}}", ".body", "cannot change `stream`"),
        ("{name: a, url: '${A'}", ".url", "malformed"),
        ("{name: a, url: !env A}", ".url", "tags"),
        ("{name: a, url: \u201cgpu\u201d}", ".url", "straight quotes"),
        ("{name: a, kind: cache, path: a, url: 'redis://a'}", ".url", "not both"),
        ("{name: a, kind: cache, url: 'http://a'}", ".url", "redis://host"),
        ("{name: a, kind: cache, url: 'redis://a/cache'}", ".url", "database's number"),
        ("http://gpu:8000", "", "mapping"),
    ],
)
def test_a_mistake_in_a_rung(written, field, words):
    error = refusal(ladder(GPU, written))
    assert len(error.problems) == 1
    assert str(error).startswith(f"ladder.yaml:8: ladders.chat.rungs[1]{field}: ")
    assert words in str(error)
    assert error.problems[0].fix


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "ladder init"),
        ("- a", 1, "is not a ladder file"),
        (ladder().replace("version: 1", ""), 3, "add `version: 1`"),
        (ladder().replace("version: 1", "version: 2\nnovel: 1"), 1, "reads only version 1"),
        (ladder(top="rungs: []"), 2, "under `ladders:`"),
        ("version: 1\nladders:\n  chat:\n    rungs: []", 4, "add a rung"),
        ("version: 1\nladders:\n\tchat: {}", 3, "spaces, not tabs"),
        (f"```yaml\n{ladder()}```", 1, "delete the ``` lines"),
        (ladder().replace("version: 1", "version:\xa01"), 3, "no-break spaces"),
        (ladder() + "---\n" + ladder(), 9, "second document"),
        (ladder("{name: a, url: ${URL}}"), 7, "quotes around a variable"),
        (ladder().replace("policy: {}", "aliases: [*]"), 5, "quotes around a star"),
        (ladder(GPU, GPU), 8, "already named `gpu`"),
        (ladder("{name: c, kind: cache}", GPU), 8, "out of order"),
        (ladder(GPU, "{name: c, kind: cache}", "{name: d, kind: cache}"), 9, "at most one `cache`"),
        (ladder("{name: s, kind: static, text: Sorry}", GPU), 8, "list the static rung last"),
        (ladder(GPU, "{name: s, kind: similar}"), 8, "no cache above it"),
        (ladder(GPU, "{name: c, kind: cache}", "{name: s, kind: similar, supports: tools}"), 9, "only plain text"),
        (ladder(GPU, "{name: c, kind: cache}", "{name: s, kind: similar, max_wrong: 2}"), 9, "0.5"),
        (ladder(GPU, "{name: c, kind: cache}", "{name: s, kind: similar, path: a.db}"), 9, "on the ladder's cache"),
        (ladder(policy="{degraded_below: gpi}"), 5, "did you mean `gpu`?"),
        (ladder(policy="{alert_webhook: 'https://a/b'}"), 5, "set `max_degraded_seconds`"),
        (ladder() + f"  code: {{aliases: [chat], rungs: [{GPU}]}}", 8, "already leads to the ladder `chat`"),
        (ladder(top="keys: [{name: a, key: k, ladders: [caht]}]"), 2, "did you mean `chat`?"),
        (ladder(top="keys: [{name: a, key: k, ladders: {chat: {skip: [hosted]}}}]"), 2, "no rung `hosted`"),
        (ladder(top="keys: [{name: a, key: k}, {name: b, key: k}]"), 2, "also the key of `a`"),
        (ladder(top="keys: [{name: a, key: k}, {name: a, key: l}]"), 2, "already named `a`"),
        (ladder(top="keys: [{name: a, key: k}]\nallow_anonymous: true"), 3, "cannot be true"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_elsewhere(text, line, words):
    (problem,) = refusal(text).problems
    assert problem.line == line
    assert words in str(problem)


def test_every_mistake_is_listed_in_order_up_to_a_screenful():
    error = refusal(ladder(*[f"{{name: r{n}, url: a, enabled: maybe}}" for n in range(25)]))
    assert [problem.line for problem in error.problems] == list(range(7, 32))
    assert str(error).endswith("... and 5 more")


@pytest.mark.parametrize(
    "written",
    [
        "{name: a, url: a, api_key:hunter2}",
        "{name: a, url: a, api_key=hunter2}",
        "{name: a, url: a, api_key: *hunter2}",
        "{name: a, url: a, api_key: !hunter2 }",
        "{name: a, url: a, api_key: 'hunter2}",
        "{name: a, url: a, api_key: hunter2é}",
        "{name: a, url: a, api_key: [hunter2]}",
        "{name: a, url: a, apikey: hunter2}",
        "{name: a, url: a, headers: {x-key:hunter2}}",
        "{name: a, url: 'http://me:hunter2@a'}",
        "{name: a, kind: cache, url: 'redis://:hunter2@a:port'}",
    ],
)
def test_a_mistake_beside_a_secret_does_not_show_it(written):
    assert "hunter2" not in str(refusal(ladder(written)))


def test_a_files_text_cannot_steer_the_terminal():
    assert "\x1b" not in str(refusal(ladder(top='"\\e[2J": 1')))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read"),
        (b"version: 1\nname: caf\xe9\n", "ladder.yaml:2: is not UTF-8"),
        (b"version: 1\nname: \x07\n", "ladder.yaml:2: holds a control character"),
        (b"#" * (MAX_FILE_BYTES + 1), "over the limit of 1 MiB"),
        (b"a: " + b"[" * 5000 + b"]" * 5000, "nested more than 32 deep"),
        (b"a: &a [*a]", "nested more than 32 deep"),
        (b"a: &a {<<: *a}", "nested more than 32 deep"),
        (b"a0: &a0 [x]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(28)), "100,000"),
    ],
    ids=["absent", "latin-1", "control", "large", "deep", "circular", "circular merge", "multiplying"],
)
def test_a_file_past_a_limit_or_not_text_is_refused(tmp_path, content, words):
    if content is not None:
        (tmp_path / "ladder.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=words):
        load(tmp_path / "ladder.yaml")


def test_a_file_at_the_size_limit_is_read(tmp_path):
    (tmp_path / "ladder.yaml").write_text(ladder().ljust(MAX_FILE_BYTES, "#"))
    assert list(load(tmp_path / "ladder.yaml").ladders) == ["chat"]


def _is_read_or_refused(text):
    try:
        settings = read(text, secrets=False)
    except ConfigError as error:
        assert error.problems and all(problem.line and problem.message for problem in error.problems), text
        assert str(error).replace("\n", "").isprintable()
        return False
    settings.secrets()
    Source("ladder.yaml", text).locate(disappointments(settings, {}))
    return True


SPLINTERS = [*(bytes([byte]) for byte in b"\0\t\n \"'#&*!|>%@`:,-?[]{}\\\xff"), b"${", b"<<: ", b"\\U", b"\xe2\x80\xa8"]
ODD_VALUES = [None, "", " ", [], {}, [[]], [{}], [None], {"kind": []}, {"a": None}, -1, 0, 1e308, 10**400, "nan", True]
ODD_VALUES += ["${", "${file:\0}", "${file:~/}", "${UNSET}", "http://[", "http://a:b", "~x", "\ud800", "\0", "é" * 300]


def test_damaged_bytes_are_read_or_refused(rounds=150):
    dice, outcomes = random.Random(1), set()
    for _ in range(rounds):
        raw = bytearray(VERSION_1.read_bytes())
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(raw))
            raw[at : at + dice.choice([0, 0, 1, 20])] = dice.choice(SPLINTERS)
        with suppress(ConfigError):
            outcomes.add(_is_read_or_refused(decode(bytes(raw), "ladder.yaml")))
    assert outcomes == {True, False}


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def test_any_value_in_any_field_is_read_or_refused(rounds=120):
    dice, outcomes = random.Random(2), set()
    data = yaml.safe_load(VERSION_1.read_text())
    places = list(_places(data))
    for _ in range(rounds):
        holder, key = dice.choice(places)
        kept, holder[key] = holder[key], dice.choice(ODD_VALUES)
        outcomes.add(_is_read_or_refused(yaml.safe_dump(data)))
        holder[key] = kept
    assert outcomes == {True, False}


@pytest.mark.parametrize("written", ["$OPS_KEY", "os.environ/OPS_KEY", "' $OPS_KEY '"])
@pytest.mark.parametrize("secrets", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        ladder(top="keys: [{name: ops, key: SECRET, admin: true}]"),
        ladder(top="keys: [{name: ops, key: [sk-old, SECRET]}]"),
        ladder("{name: a, url: a, api_key: SECRET}"),
        ladder("{name: a, url: a, headers: {x-key: SECRET}}"),
        ladder("{name: a, kind: cache, url: SECRET}"),
        ladder(policy="{max_degraded_seconds: 5, alert_webhook: SECRET}"),
    ],
    ids=["key", "second key", "api_key", "header", "redis", "webhook"],
)
def test_a_variable_in_another_tools_form_never_becomes_the_secret(text, secrets, written):
    (problem,) = refusal(text.replace("SECRET", written), secrets=secrets).problems
    assert problem.fix == 'write "${OPS_KEY}"'
    assert "SECRET" in text.split("\n")[problem.line - 1]


@pytest.mark.parametrize("key", ["$ecret", "$2b$12$ABC", "$OPS_KEY!", "a$OPS_KEY", "os.environ/", "$"])
def test_a_secret_that_only_resembles_a_variable_is_kept(key):
    assert read(ladder(top=f"keys: [{{name: ops, key: '{key}'}}]")).secrets() == {key}


def test_only_a_literal_secret_is_taken_for_a_variable(monkeypatch):
    monkeypatch.setenv("OPS_KEY", "$REAL")
    rungs = "{name: a, url: a, api_key: '${OPS_KEY}', body: {set: {key: $A}}}", "{name: b, kind: static, text: $B}"
    assert read(ladder(*rungs)).secrets() == {"$REAL"}


@pytest.mark.parametrize(
    ("field", "written", "number"),
    [
        ("url: a, stall_timeout_seconds", "10m", "600"),
        ("url: a, stall_timeout_seconds", "1h30m", "5400"),
        ("url: a, stall_timeout_seconds", "250ms", "0.25"),
        ("url: a, overflow_after_seconds", "1.5 Minutes", "90"),
        ("kind: cache, ttl_seconds", "30d", "2592000"),
        ("kind: cache, max_megabytes", "2GB", "2000"),
        ("kind: cache, max_megabytes", "512Mi", "536.870912"),
    ],
)
def test_the_fix_for_a_value_with_a_unit_keeps_its_meaning(field, written, number):
    (problem,) = refusal(ladder(f"{{name: a, {field}: {written}}}")).problems
    assert problem.fix.startswith(f"write {number}, which is {written} in ")
    read(ladder(f"{{name: a, {field}: {number}}}"))


def test_a_name_that_runs_into_its_value_is_found_even_if_a_merge_supplies_that_field():
    (problem,) = refusal(ladder("&first {name: a, url: a, model: m}", "{<<: *first, name: b, model:n}")).problems
    assert (problem.line, problem.field[-1], problem.fix) == (8, "model", "write `model: ` with a colon and a space")
