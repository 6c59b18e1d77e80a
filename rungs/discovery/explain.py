"""Say in one sentence why a rung lacks pods. No I/O."""

import textwrap
from collections.abc import Mapping, Sequence

from fallback_ladder.rungs.config.discover import Discover
from fallback_ladder.rungs.discovery.objects import Node, Pod, is_on_rung
from fallback_ladder.rungs.discovery.signals import MISCONFIGURATION, QUOTA, STOCKOUT, Signal, Signals

# What an operator can fix comes before what they can only wait for.
_CAUSES = (MISCONFIGURATION, QUOTA, STOCKOUT)
_BAD_POD_SPEC = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError"}
_QUOTE_WIDTH = 240


def explain(
    config: Discover, namespace: str, pods: Sequence[Pod], nodes: Mapping[str, Node], signals: Signals
) -> tuple[str | None, str | None]:
    """The cause, if the cluster makes one plain, and the sentence. Both are None when nothing is missing."""
    wanted = [pod for pod in pods if pod.is_wanted]
    waiting = [pod for pod in wanted if pod.needs_node]
    placed = [pod for pod in wanted if pod.node and is_on_rung(pod, nodes, config.accelerator)]
    starting = [pod for pod in placed if not pod.is_ready]
    stuck = [_stuck(pod.name, *pod.stuck) for pod in starting if pod.stuck]
    if waiting:
        scheduler = [Signal(None, pod.unschedulable) for pod in waiting if pod.unschedulable]
        fact = f"{_count(waiting)} waiting for a node"
        return _sentence(fact, [*stuck, *signals.found, *scheduler], signals.forbidden)
    if starting:
        return _sentence(f"{_count(starting)} not ready", stuck)
    if placed:
        return None, None
    if wanted:
        others = sorted({name for pod in wanted for name in nodes.get(pod.node or "", Node()).accelerators})
        fact = f"No pod is on a node with {config.accelerator} (they are on {', '.join(others) or 'unlabelled nodes'})"
        return _sentence(fact, signals.found, signals.forbidden)
    if pods:
        return _sentence("Every pod is leaving or has ended", [])
    labels = ", ".join(f"{key}={value}" for key, value in (config.selector or {}).items())
    return _sentence(
        f"No pod in namespace {namespace} has {labels}: it is scaled to zero, or the selector is wrong", []
    )


def count_missing(config: Discover, pods: Sequence[Pod], nodes: Mapping[str, Node]) -> int:
    unready = (pod for pod in pods if pod.is_wanted and not pod.is_ready)
    return sum(pod.needs_node or is_on_rung(pod, nodes, config.accelerator) for pod in unready)


def _stuck(name: str, reason: str, message: str) -> Signal:
    cause = MISCONFIGURATION if reason in _BAD_POD_SPEC else None
    return Signal(cause, f"{name} is in {reason} ({message})" if message else f"{name} is in {reason}")


def _count(pods: Sequence[Pod]) -> str:
    return "1 pod is" if len(pods) == 1 else f"{len(pods)} pods are"


def _sentence(fact: str, signals: Sequence[Signal], forbidden: Sequence[str] = ()) -> tuple[str | None, str]:
    """Quote the first signal of each cause, or failing that the first of all."""
    firsts = (next((signal for signal in signals if signal.cause == cause), None) for cause in _CAUSES)
    quoted = [signal for signal in firsts if signal] or signals[:1]
    cause = quoted[0].cause if quoted else None
    text = f"{fact}: {'; '.join(_tidy(signal.text) for signal in quoted)}" if quoted else fact
    if forbidden and not cause:
        text += f" (the router may not read {' or '.join(forbidden)}, which could say why)"
    return cause, f"{text}."


def _tidy(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.shorten(printable, _QUOTE_WIDTH, placeholder=" [...]").rstrip(".")
