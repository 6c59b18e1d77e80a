"""Which machines carry which accelerators, on GKE and on EC2."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from fallback_ladder.rungs.config.nodes import Nodes


@dataclass(frozen=True)
class Machine:
    name: str
    accelerator: str  # the value of cloud.google.com/gke-accelerator, which names a GPU on either cloud
    gpus: int
    local_ssds: int = 0  # bundled with the shape; a rule must state them to match a reservation
    on_demand: bool = True  # False: offered as Spot or flex-start only, on which Google's pages disagree


@dataclass(frozen=True)
class Gpu:
    name: str
    title: str
    gke: tuple[Machine, ...]
    ec2: tuple[Machine, ...] = ()
    ec2_labels: Mapping[str, str] = field(default_factory=dict)  # what Karpenter puts on a node with this GPU


def _gpu(
    name: str, title: str, gke: Mapping[str, int], ec2: Mapping[str, int], *, ssds_per_gpu: int = 0, **labels: str
) -> Gpu:
    return Gpu(
        name,
        title,
        tuple(Machine(shape, name, n, n * ssds_per_gpu, shape not in _NOT_ON_DEMAND) for shape, n in gke.items()),
        tuple(Machine(shape, name, n) for shape, n in ec2.items()),
        {f"karpenter.k8s.aws/instance-gpu-{key.removeprefix('gpu_')}": value for key, value in labels.items()},
    )


def _sized(family: str) -> dict[str, int]:
    return {f"{family}-{gpus}g": gpus for gpus in (1, 2, 4, 8)}


_NOT_ON_DEMAND = {"a3-highgpu-1g", "a3-highgpu-2g", "a3-highgpu-4g"}
_G2 = {f"g2-standard-{cores}": n for cores, n in {4: 1, 8: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8}.items()}
_G6 = {f"g6.{size}xlarge": n for size, n in {"": 1, 2: 1, 4: 1, 8: 1, 16: 1, 12: 4, 24: 4, 48: 8}.items()}

GPUS: dict[str, Gpu] = {
    gpu.name: gpu
    for gpu in (
        _gpu(
            "nvidia-h100-80gb",
            "H100 80 GB",
            _sized("a3-highgpu"),
            {"p5.4xlarge": 1, "p5.48xlarge": 8},
            ssds_per_gpu=2,
            gpu_name="h100",
        ),
        _gpu("nvidia-h100-mega-80gb", "H100 Mega", {"a3-megagpu-8g": 8}, {}, ssds_per_gpu=2),
        _gpu(
            "nvidia-a100-80gb",
            "A100 80 GB",
            _sized("a2-ultragpu"),
            {"p4de.24xlarge": 8},
            ssds_per_gpu=1,
            gpu_name="a100",
            gpu_memory="81920",
        ),
        _gpu(
            "nvidia-tesla-a100",
            "A100 40 GB",
            _sized("a2-highgpu") | {"a2-megagpu-16g": 16},
            {"p4d.24xlarge": 8},
            gpu_name="a100",
            gpu_memory="40960",
        ),
        _gpu("nvidia-l4", "L4 24 GB", _G2, _G6, gpu_name="l4"),
    )
}
GKE_MACHINES: dict[str, Machine] = {machine.name: machine for gpu in GPUS.values() for machine in gpu.gke}
EC2_MACHINES: dict[str, Machine] = {machine.name: machine for gpu in GPUS.values() for machine in gpu.ec2}

# The slices that fit one host, which is all that one pod can use.
TPU_TOPOLOGIES: dict[str, tuple[str, ...]] = {
    "tpu-v5-lite-podslice": ("1x1", "2x2", "2x4"),
    "tpu-v5p-slice": ("2x2x1",),
    "tpu-v6e-slice": ("1x1", "2x2", "2x4"),
}

MEMORY_GB = {
    **dict.fromkeys(("nvidia-h100-80gb", "nvidia-h100-mega-80gb", "nvidia-a100-80gb"), 80),
    "nvidia-tesla-a100": 40,
    "nvidia-l4": 24,
    "tpu-v5-lite-podslice": 16,
    "tpu-v5p-slice": 95,
    "tpu-v6e-slice": 32,
}


def accelerators_per_pod(nodes: Nodes) -> int:
    if nodes.topology and re.fullmatch(r"\d(x\d){1,2}", nodes.topology, re.ASCII):
        return math.prod(int(side) for side in nodes.topology.split("x"))
    return nodes.count or 1
