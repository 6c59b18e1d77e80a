"""The file in the ConfigMap behaves as the original does, and holds no secret."""

import pytest
from render.rendering import FILES, Output, gpu, ladder, refusal, rendered

from fallback_ladder.deploy.render import to_yaml
from fallback_ladder.rungs.config import Source
from fallback_ladder.rungs.config.checks import exposure, local_caches, local_models


def in_cluster(output):
    return Source("ladder.yaml", output.ladder_text).settings(
        secrets=False, rules=[exposure, local_models, local_caches]
    )


def rungs(settings):
    return {rung.name: rung for rung in settings.all_rungs()}


@pytest.mark.parametrize("target", ["gke", "karpenter"])
@pytest.mark.parametrize("name", ["gke", "everything"])
def test_only_addresses_change(name, target):
    before, after = Source.read(FILES[name]).settings(secrets=False), in_cluster(rendered(name, target))
    assert [one.policy for one in after.ladders.values()] == [one.policy for one in before.ladders.values()]
    moved = {"kind", "nodes", "discover", "url", "path", "quantization"}
    for old, new in zip(before.all_rungs(), after.all_rungs(), strict=True):
        assert old.model_dump(exclude=moved | {"api_key"}).items() <= new.model_dump().items()
        assert bool(getattr(old, "api_key", None)) == bool(getattr(new, "api_key", None))


def test_each_rung_discovers_its_own_pods():
    output = rendered("everything")
    found = rungs(in_cluster(output))
    for name in ("h100", "tpu", "a100", "cpu", "l4"):
        discover = found[name].discover
        (server,) = [
            one
            for one in output.all("Deployment")
            if discover.selector.items() <= one["spec"]["template"]["metadata"]["labels"].items()
        ]
        container = server["spec"]["template"]["spec"]["containers"][0]
        assert name in server["metadata"]["name"] and server["metadata"]["namespace"] == discover.namespace
        assert (container["args"][0], container["ports"][0]["containerPort"]) == (found[name].model, discover.port)


def test_the_cpu_rung_keeps_its_deadlines_and_what_it_supports():
    cpu = rungs(in_cluster(rendered("everything")))["cpu"]
    assert (cpu.cpu, cpu.supports, cpu.stall_timeout_seconds) == (True, {"json"}, 45)


@pytest.mark.parametrize(
    ("target", "labels"),
    [("gke", ["nvidia-h100-80gb", "nvidia-a100-80gb", "nvidia-l4"]), ("karpenter", ["h100", "a100", "l4"])],
)
def test_a_groups_rungs_differ_by_their_nodes_label(target, labels):
    group = list(in_cluster(rendered("cross-gpu", target)).all_rungs())[:3]
    assert [rung.discover.accelerator for rung in group] == labels
    assert {(rung.model, rung.context_tokens, *rung.discover.selector.values()) for rung in group} == {
        ("org/small", 8192, "cross-chat-gpu")
    }


def test_secrets_stay_references_into_one_secret(monkeypatch, tmp_path):
    for name in ("APP_KEY", "SERVER_KEY", "HOSTED_KEY", "LADDER_CACHE_PASSWORD"):
        monkeypatch.setenv(name, f"s3cret-{name}")
    (tmp_path / "next-key").write_text("s3cret-file")
    output = Output(FILES["everything"].read_text().replace("/secrets", str(tmp_path)), router="deployment")
    assert "s3cret" not in to_yaml(output.objects) + output.notes and not output.all("Secret")
    router = output.container("router")
    assert {one["name"]: one["valueFrom"]["secretKeyRef"] for one in router["env"]} == {
        name: {"name": "keys", "key": name} for name in ("APP_KEY", "HOSTED_KEY", "LADDER_CACHE_PASSWORD", "SERVER_KEY")
    }
    assert f"${{file:{router['volumeMounts'][1]['mountPath']}/next-key}}" in output.ladder_text
    assert output.pod("router")["volumes"][1]["secret"] == {"secretName": "keys"}
    assert output.container("h100")["env"][-1]["valueFrom"]["secretKeyRef"]["key"] == "SERVER_KEY"


@pytest.mark.parametrize(
    "text",
    [
        ladder(gpu(), keys="[{name: a, key: hunter2}]"),
        ladder(gpu(), keys="[{name: a, key: ['${A}', hunter2]}]"),
        ladder(gpu(), keys="[{name: a, key: '${A:-hunter2}'}]"),
        ladder(gpu(rung="api_key: hunter2")),
        ladder(gpu("args: [--api-key, hunter2]")),
        ladder(gpu("args: '--hf-token=${HF_TOKEN}'")),
        ladder(gpu("pod: {containers: [{name: server, env: [{name: HF_TOKEN, value: hunter2}]}]}")),
        ladder("{name: a, url: 'http://a', headers: {authorization: Bearer hunter2}}"),
        ladder("{name: a, url: 'http://a', headers: {x-api-key: hunter2}}"),
        ladder("{name: a, url: 'http://a/v1?key=hunter2'}"),
        ladder(gpu(), "{name: c, kind: cache, url: 'redis://:hunter2@cache'}"),
        ladder(gpu()).replace(
            "    rungs", "    policy: {max_degraded_seconds: 9, alert_webhook: 'https://a/hunter2'}\n    rungs"
        ),
    ],
    ids=range(12),
)
def test_a_literal_secret_is_refused_with_the_fix_and_not_repeated(text, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    message = refusal(text)
    assert "secret" in message and "fix:" in message and "hunter2" not in message


def test_a_router_with_no_keys_must_be_asked_for():
    assert "allow_anonymous" in refusal(ladder(gpu(), allow_anonymous="false"))


def test_a_similar_rung_is_kept_with_a_note_and_its_hash_key_must_be_a_reference():
    def with_secret(secret):
        return ladder(gpu(), "{name: c, kind: cache}", f"{{name: like, kind: similar, hash_key: '{secret}'}}")

    output = Output(with_secret("${HASH_KEY}"))
    assert rungs(in_cluster(output))["like"].max_wrong == 0.02
    assert "runs in each router pod" in output.notes
    assert "rungs[2].hash_key" in str(refusal(with_secret("written-out")))
