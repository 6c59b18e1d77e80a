"""Rendered objects on a real kube-apiserver with the upstream CRDs. No controller runs."""

import itertools

import pytest
from render.rendering import FILES, Output, rendered, with_deploy

from fallback_ladder.deploy.render import to_yaml
from support.daemon import eventually

TARGETS = ("gke", "karpenter")
ENFORCE = "pod-security.kubernetes.io/enforce"
LABELS = {"gke": "cloud.google.com/compute-class", "karpenter": "fallback-ladder/rung"}
GROUPS = {"Pod": "", "ReplicationController": "", "Job": "batch", "CronJob": "batch"}
GROUPS |= dict.fromkeys(("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"), "apps")


def test_every_object_of_every_mode_passes_a_strict_dry_run(kube):
    texts = [path.read_text() for path in FILES.values()]
    texts.append(with_deploy("gke", monitoring={"collector": "none", "prometheus_url": "http://prometheus:9090"}))
    modes = itertools.product(texts, TARGETS, ("rayservice", "deployment"))
    objects = [one for text, target, router in modes for one in Output(text, target, router=router).objects]
    objects = list({repr(one): one for one in objects}.values())
    namespace = kube.namespace()  # a dry run creates none for the objects after it
    for one in objects:
        one["metadata"] |= {"namespace": namespace} if "namespace" in one["metadata"] else {}
    done = kube.apply(to_yaml(objects), dry_run=True)
    assert done.stdout.count("(server dry run)") == len(objects) > 200
    assert done.stderr == ""


def test_rays_pod_templates_are_valid_pods(kube):
    """The RayService's schema checks less than the API server will when KubeRay makes the pods."""
    output, pods = rendered("everything"), kube.namespace()
    cluster = output.spec("RayService")["rayClusterConfig"]
    kube.apply([output.one("PriorityClass", "router")])
    kube.call("PATCH", f"/api/v1/namespaces/{pods}", {"metadata": {"labels": {ENFORCE: "restricted"}}})
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"], output.spec("Deployment", "ray-store")):
        pod = group["template"] | {"metadata": group["template"]["metadata"] | {"name": "router"}}
        kube.call("POST", f"/api/v1/namespaces/{pods}/pods", pod, dryRun="All", fieldValidation="Strict")


def workload(kind, fields):
    labels = {"app": "test"}
    pod = {"containers": [{"name": "a", "image": "a"}], **fields}
    if GROUPS[kind] == "batch":
        job = {"template": {"spec": pod | {"restartPolicy": "Never"}}}
        spec = job if kind == "Job" else {"schedule": "@daily", "jobTemplate": {"spec": job}}
    else:
        selector = {"matchLabels": labels} if GROUPS[kind] else labels
        spec = (
            pod if kind == "Pod" else {"selector": selector, "template": {"metadata": {"labels": labels}, "spec": pod}}
        )
    return {"metadata": {"name": "test"}, "spec": spec}


def collection(namespace, kind):
    return f"{f'/apis/{GROUPS[kind]}' if GROUPS[kind] else '/api'}/v1/namespaces/{namespace}/{kind.lower()}s"


def required(**expression):
    terms = {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}}


def paths(label, value):
    """Each way to ask for the nodes, with the word that its refusal has."""
    preferred = [
        {"weight": 1, "preference": {"matchExpressions": [{"key": label, "operator": "In", "values": [value]}]}}
    ]
    return [
        ("nodeSelector", {"nodeSelector": {label: value}}),
        ("affinity", required(key=label, operator="In", values=["other", value])),
        ("affinity", required(key=label, operator="Exists")),
        ("affinity", {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}}),
        ("toleration", {"tolerations": [{"key": label, "value": value, "effect": "NoSchedule"}]}),
        ("toleration", {"tolerations": [{"key": label, "operator": "Equal", "value": value}]}),
        ("toleration", {"tolerations": [{"key": label, "operator": "Exists"}]}),
        ("toleration", {"tolerations": [{"operator": "Exists"}]}),
    ]


def unrelated(label):
    return [
        {},
        {"nodeSelector": {"disk": "ssd"}},
        {"nodeSelector": {label: "someone-elses"}},
        {"affinity": {"podAntiAffinity": {}}},
        required(key="disk", operator="Exists"),
        required(key=label, operator="DoesNotExist"),
        {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}, {"key": label, "value": "someone-elses"}]},
        {"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]},
    ]


class Tenants:
    """The rendered policy in force, with a namespace that may use the nodes and one that may not."""

    def __init__(self, kube, target, mode):
        self.kube, self.allowed, self.outsider = kube, kube.namespace("allowed"), kube.namespace("outsider")
        name = f"{mode}-{self.allowed}"  # of its own, so that a policy that lingers is never mistaken for it
        text = with_deploy(target, name=name, tenancy={"admission": mode, "namespaces": [self.allowed]})
        self.objects = [one for one in Output(text, target).objects if one["kind"].startswith("Validating")]
        # Other tests share the API server.
        scope = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": [self.allowed, self.outsider]}
        self.objects[1]["spec"]["matchResources"]["namespaceSelector"]["matchExpressions"].append(scope)
        self.label, self.value = LABELS[target], f"{name}-chat-h100"

    def __enter__(self):
        self.kube.apply(self.objects)
        selecting = {"nodeSelector": {self.label: self.value}}
        eventually(lambda: "may not use" in self.verdict("Pod", selecting), "the policy to load")
        return self

    def __exit__(self, *_):
        self.kube.kubectl("delete", "--wait=false", "-f", "-", input=self.objects)

    def create(self, kind, fields, namespace=None):
        path = collection(namespace or self.outsider, kind)
        return self.kube.http.post(path, json=workload(kind, fields), params={"dryRun": "All"})

    def verdict(self, kind, fields):
        response = self.create(kind, fields)
        return response.headers.get("warning", "") + response.json().get("message", "")


@pytest.mark.parametrize("target", TARGETS)
def test_the_policy_denies_each_path_on_each_kind_and_admits_the_rest(kube, target):
    with Tenants(kube, target, "deny") as tenants:
        ways = paths(tenants.label, tenants.value)
        if target == "karpenter":
            ways.append(("nodeSelector", {"nodeSelector": {"karpenter.sh/nodepool": f"{tenants.value}-spot"}}))
        for kind, (word, fields) in itertools.product(GROUPS, ways):
            denied = tenants.create(kind, fields)
            assert denied.status_code == 403 and word in denied.json()["message"], (kind, fields, denied.text)
            assert tenants.create(kind, fields, tenants.allowed).status_code == 201, (kind, fields)
        for kind, fields in itertools.product(GROUPS, unrelated(tenants.label)):
            admitted = tenants.create(kind, fields)
            assert admitted.status_code == 201, (kind, fields, admitted.text)

        deployments = collection(tenants.outsider, "Deployment")
        kube.call("POST", deployments, workload("Deployment", {}))
        edit = kube.http.put(f"{deployments}/test", json=workload("Deployment", ways[0][1]))
        assert edit.status_code == 403


def test_in_audit_the_policy_warns_and_admits(kube):
    with Tenants(kube, "gke", "audit") as tenants:
        for word, fields in paths(tenants.label, tenants.value):
            response = tenants.create("CronJob", fields)
            assert response.status_code == 201 and word in response.headers["warning"]


def may(kube, who, verb, resource, group="", **where):
    attributes = {"verb": verb, "resource": resource, "group": group, **where}
    review = {"spec": {**who, "resourceAttributes": attributes}}
    return kube.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"]["allowed"]


def test_editors_may_change_classes_and_the_router_may_only_read(kube):
    namespace = kube.namespace()
    output = Output(with_deploy("gke", name="rbac", namespace=namespace, tenancy={"editors": ["platform"]}))
    kube.apply([one for one in output.objects if "Role" in one["kind"]])
    editor, router = {"groups": ["platform"]}, {"user": f"system:serviceaccount:{namespace}:rbac-router"}
    eventually(lambda: may(kube, router, "watch", "nodes"), "the roles to load")
    for verb in ("create", "update", "patch", "delete"):
        assert may(kube, editor, verb, "computeclasses", "cloud.google.com")
        assert not may(kube, router, verb, "computeclasses", "cloud.google.com")
        assert not may(kube, router, verb, "pods", namespace=namespace)
    assert may(kube, router, "watch", "pods", namespace=namespace)
    assert may(kube, router, "get", "computeclasses", "cloud.google.com", name="rbac-chat-h100")
    assert not may(kube, router, "get", "computeclasses", "cloud.google.com", name="another")
    assert not may(kube, router, "list", "pods", namespace="default")
    assert not may(kube, router, "get", "secrets", namespace=namespace)
