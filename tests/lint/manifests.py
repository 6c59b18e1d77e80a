"""Small manifests that are sound unless a test changes them."""

import yaml

from fallback_ladder.deploy.lint import lint_text

CLASS_LABEL = "cloud.google.com/compute-class"
CAPACITY = "karpenter.sh/capacity-type"
GPU = "nvidia.com/gpu"
L4 = {"machineType": "g2-standard-8", "gpu": {"type": "nvidia-l4", "count": 1}}
H100 = {"machineType": "a3-highgpu-8g", "gpu": {"type": "nvidia-h100-80gb", "count": 8}}
N4 = {"machineFamily": "n4"}
SPOT = {"spot": True}
FLEX = {"flexStart": {"enabled": True, "nodeRecycling": {"leadTimeSeconds": 3600}}}
RESERVED = {"reservations": {"affinity": "Specific", "specific": [{"name": "mine"}]}}


def make(api_version, kind, name, **body):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}


def given(fields):
    """None deletes a field."""
    return {name: value for name, value in fields.items() if value is not None}


def compute_class(*rules, name="rung", **changes):
    spec = {
        "priorities": list(rules or (L4, L4 | SPOT)),
        "whenUnsatisfiable": "DoNotScaleUp",
        "nodePoolAutoCreation": {"enabled": True},
        "activeMigration": {"optimizeRulePriority": True},
        "autoscalingPolicy": {"gpuConsolidationThreshold": 1, "consolidationDelayMinutes": 30},
    }
    return make("cloud.google.com/v1", "ComputeClass", name, spec=given(spec | changes))


def one_of(key, *values, **more):
    return {"key": key, "operator": "In", "values": list(values), **more}


def pool(*capacity, name="pool", machine="g6.xlarge", node=None, **changes):
    requirements = [one_of(CAPACITY, *capacity or ["on-demand"]), one_of("node.kubernetes.io/instance-type", machine)]
    own = {
        "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "nodes"},
        "requirements": requirements,
        "taints": [{"key": GPU, "effect": "NoSchedule"}] if machine.startswith("g") else None,
        "terminationGracePeriod": "24h",
    }
    spec = {
        "template": {"metadata": {"labels": {"example.com/rung": "l4"}}, "spec": given(own | (node or {}))},
        "limits": {GPU: 8},
        "disruption": {"consolidationPolicy": "WhenEmpty", "consolidateAfter": "30m"},
    }
    return make("karpenter.sh/v1", "NodePool", name, spec=given(spec | changes))


def node_class(**changes):
    tagged = [{"tags": {"karpenter.sh/discovery": "prod"}}]
    spec = {
        "role": "nodes",
        "amiSelectorTerms": [{"alias": "al2023@v20260101"}],
        "subnetSelectorTerms": tagged,
        "securityGroupSelectorTerms": tagged,
    }
    return make("karpenter.k8s.aws/v1", "EC2NodeClass", "nodes", spec=given(spec | changes))


def tolerating(*keys):
    return [{"key": key, "operator": "Exists"} for key in keys]


def deployment(*, gpus=1, selector=None, annotations=None, replicas=2, **changes):
    pod = {
        "nodeSelector": {CLASS_LABEL: "rung"} if selector is None else selector,
        "tolerations": tolerating(GPU, "cloud.google.com/gke-spot"),
        "terminationGracePeriodSeconds": 15,
        "containers": [{"name": "server", "image": "vllm", "resources": {"limits": {GPU: gpus} if gpus else {}}}],
    }
    template = {"metadata": {"labels": {"app": "llm"}, "annotations": annotations or {}}, "spec": given(pod | changes)}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": "llm"}}, "template": template}
    return make("apps/v1", "Deployment", "llm", spec=spec)


def serving(*args, gpus=1):
    return [{"name": "server", "image": "vllm", "args": list(args), "resources": {"limits": {GPU: gpus}}}]


def budget(**spec):
    return make("policy/v1", "PodDisruptionBudget", "llm", spec={"selector": {"matchLabels": {"app": "llm"}}, **spec})


def scaler(query, fewest=0):
    triggers = [{"type": "prometheus", "metadata": {"query": query}}]
    spec = {"scaleTargetRef": {"name": "llm"}, "minReplicaCount": fewest, "triggers": triggers}
    return make("keda.sh/v1alpha1", "ScaledObject", "llm", spec=spec)


def as_yaml(objects):
    return yaml.safe_dump_all(objects if isinstance(objects, list) else [objects], sort_keys=False)


def findings(objects):
    return lint_text(objects if isinstance(objects, str) else as_yaml(objects)).findings
