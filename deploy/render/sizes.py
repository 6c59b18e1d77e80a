"""What a pod asks for, and so the most that a workload's nodes can add up to."""

import math
import re

from fallback_ladder.deploy.render.capacity import Capacity
from fallback_ladder.deploy.render.disk import STORAGE
from fallback_ladder.deploy.render.objects import Object
from fallback_ladder.deploy.render.plan import Workload
from fallback_ladder.deploy.render.pods import SERVER, overlaid_container

RESOURCES = {"gpu": "nvidia.com/gpu", "tpu": "google.com/tpu", "cpu": "cpu"}
_CPU_MODEL_CORES = 4


def server_resources(workload: Workload) -> Object:
    disk = {STORAGE: f"{workload.disk}Gi"} if workload.disk > 0 else {}
    if workload.hardware == "cpu":
        # The model takes one thread for each core of the limit.
        cores = str(_CPU_MODEL_CORES)
        return {"requests": {"cpu": cores, "memory": "4Gi"} | disk, "limits": {"cpu": cores}}
    accelerators = {RESOURCES[workload.hardware]: str(workload.count)}
    host = {"cpu": str(2 * workload.count), "memory": f"{8 * workload.count}Gi"}
    return {"requests": host | disk | accelerators, "limits": accelerators}


def node_cores(workload: Workload) -> int:
    """The cores of the largest machine that a CPU workload needs. A node keeps some for itself."""
    resources = overlaid_container(workload.overlay, SERVER).get("resources") or {}
    asked = re.fullmatch(r"(\d+\.?\d*)(m?)", (resources.get("requests") or {}).get("cpu") or "")
    pod = float(asked[1]) / (1000 if asked[2] else 1) if asked else _CPU_MODEL_CORES
    named = [_cores_in(machine.name) for capacity in workload.capacities for machine in capacity.machines]
    return max(1 << int(pod).bit_length(), *named, 4)


def ceiling(workload: Workload, capacities: tuple[Capacity, ...]) -> dict[str, int]:
    """Room for the most pods and one node more, which a migration or a rollout adds before it takes one away."""
    if workload.hardware == "cpu":
        return {"cpu": (workload.most + 1) * node_cores(workload)}
    sizes = {machine.gpus for capacity in capacities for machine in capacity.machines} or {workload.count}
    most = max((math.ceil(workload.most / (size // workload.count)) + 1) * size for size in sizes)
    return {RESOURCES[workload.hardware]: most}


def _cores_in(machine_type: str) -> int:
    if ec2 := re.search(r"[.-](\d*)xl(arge)?$", machine_type):
        return 4 * int(ec2[1] or 1)
    google = re.search(r"-(\d+)(-|$)", machine_type)
    return int(google[1]) if google else 192 if machine_type.endswith("metal") else 0
