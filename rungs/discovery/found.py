"""What discovery tells the router about one rung."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Member:
    url: str  # the API's base, ending in /v1
    name: str | None = None  # its pod
    leaving: str | None = None  # why it should get no new work


@dataclass(frozen=True, slots=True)
class Found:
    members: tuple[Member, ...] = ()
    cause: str | None = None  # what the cluster says of missing pods: stockout, quota or misconfiguration
    explanation: str | None = None  # one sentence on why pods are missing
    problem: str | None = None  # why the members may be out of date
    missing: int = 0  # pods that are wanted, but have no node or are not ready


def base_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
