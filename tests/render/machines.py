"""The Node objects that GKE or Karpenter would make from a rendered class or pool, by the clouds' published sizes."""

import itertools

from fallback_ladder.deploy.accelerators import EC2_MACHINES, GKE_MACHINES, GPUS

CORES_AND_GIB = {
    "a3-highgpu-8g": (208, 1872),
    "a3-highgpu-1g": (26, 234),
    "a2-ultragpu-2g": (24, 340),
    "a2-ultragpu-1g": (12, 170),
    "g2-standard-8": (8, 32),
    "g2-standard-4": (4, 16),
    "n4-standard-8": (8, 32),
    "n2-standard-8": (8, 32),
    "n2-standard-4": (4, 16),
    "p5.48xlarge": (192, 2048),
    "p4de.24xlarge": (96, 1152),
    "g6.2xlarge": (8, 32),
    "g6.4xlarge": (16, 64),
    "c6i.2xlarge": (8, 16),
}
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}


def tiered(amount, *tiers):
    """What is kept of `amount`, where each tier is its size and the share that is kept of it."""
    starts = itertools.accumulate((size for size, _ in tiers), initial=0)
    return sum(min(max(amount - start, 0), size) * share for start, (size, share) in zip(starts, tiers, strict=False))


def node(machine, labels, taints, gpus, disk):
    """With GKE's reservations, which are the larger, and half a core and a GiB more for DaemonSets."""
    cores, gib = CORES_AND_GIB[machine]
    cores -= 0.5 + tiered(cores, (1, 0.06), (1, 0.01), (2, 0.005), (1000, 0.0025))
    gib -= 1.1 + tiered(gib, (4, 0.25), (4, 0.2), (8, 0.1), (112, 0.06), (10_000, 0.02))
    disk = 0.9 * (0.984 * disk - 4.2) - min(0.5 * disk, 6 + 0.35 * disk, 100)
    allocatable = {
        "cpu": f"{cores * 1000:.0f}m",
        "memory": f"{gib * 1024:.0f}Mi",
        "ephemeral-storage": f"{disk * 1024:.0f}Mi",
        "nvidia.com/gpu": str(gpus),
        "pods": "110",
    }
    labels = labels | {
        "node.kubernetes.io/instance-type": machine,
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64",
    }
    return {"labels": labels, "taints": taints, "allocatable": allocatable}


def someone_elses():
    return node("n2-standard-8", {}, [], 0, 100)


def offered(output, name):
    """One node for each machine type and source of the class, or of the pools, with this name."""
    if output.all("ComputeClass"):
        return [_of_rule(name, rule) for rule in output.spec("ComputeClass", name)["priorities"]]
    pools = [one for one in output.all("NodePool") if one["metadata"]["name"].startswith(f"{name}-")]
    return [each for pool in pools for each in _of_pool(output, pool)]


def _of_rule(name, rule):
    machine = rule.get("machineType") or f"{rule['machineFamily']}-standard-{rule.get('minCores', 8)}"
    labels = {"cloud.google.com/compute-class": name}
    labels |= {"cloud.google.com/gke-spot": "true"} if rule.get("spot") else {}
    taints = [{"key": key, "value": value, "effect": "NoSchedule"} for key, value in labels.items()]
    if known := GKE_MACHINES.get(machine):
        labels["cloud.google.com/gke-accelerator"] = known.accelerator
        taints.append(GPU_TAINT)
    return node(machine, labels, taints, known.gpus if known else 0, rule.get("storage", {}).get("bootDiskSize", 100))


def _of_pool(output, pool):
    template = pool["spec"]["template"]
    required = {one["key"]: one["values"] for one in template["spec"]["requirements"]}
    (volume,) = output.spec("EC2NodeClass", template["spec"]["nodeClassRef"]["name"])["blockDeviceMappings"]
    for machine in required.get("node.kubernetes.io/instance-type", ["c6i.2xlarge"]):
        known = EC2_MACHINES.get(machine)
        labels = template["metadata"]["labels"] | (dict(GPUS[known.accelerator].ec2_labels) if known else {})
        labels["karpenter.sh/nodepool"] = pool["metadata"]["name"]
        (labels["karpenter.sh/capacity-type"],) = required["karpenter.sh/capacity-type"]
        # NVIDIA's device plugin, which offers the GPUs, runs only where this label is.
        gpus = known.gpus if labels.get("nvidia.com/gpu.present") else 0
        yield node(machine, labels, template["spec"]["taints"], gpus, int(volume["ebs"]["volumeSize"][:-2]))
