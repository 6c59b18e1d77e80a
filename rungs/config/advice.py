"""Ladders that are valid but will disappoint."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from fallback_ladder.models import ModelError
from fallback_ladder.models.source import locate
from fallback_ladder.models.spec import DEFAULT_CONTEXT_TOKENS
from fallback_ladder.rungs.config.checks import Finding
from fallback_ladder.rungs.config.problems import FieldPath
from fallback_ladder.rungs.config.same_as import repeats
from fallback_ladder.rungs.config.schema import Ladder, LocalRung, ModelRung, Rung, ServerRung, Settings, StaticRung

MUCH_SMALLER = 4  # times
# SERVICE.NAMESPACE.svc. One more label in front names a single pod.
_SERVICE_HOST = re.compile(r"[^.]+\.[^.]+\.svc(\.cluster\.local)?\.?")

Placed = list[tuple[FieldPath, Rung]]


def disappointments(settings: Settings, contexts: Mapping[tuple[str, str], int]) -> Iterator[Finding]:
    """`contexts` holds what probes found, by ladder and rung."""
    if settings.keys and not any(key.admin for key in settings.keys):
        yield ("keys",), "none is an admin key, so nobody can read status or drain a rung", "give one `admin: true`"
    yield from repeats(settings)
    for name, ladder in settings.ladders.items():
        path = ("ladders", name, "rungs")
        rungs: Placed = [((*path, index), rung) for index, rung in enumerate(ladder.rungs) if rung.enabled]
        yield from _depth(path, [rung for _, rung in rungs], ladder)
        found = {rung: tokens for (owner, rung), tokens in contexts.items() if owner == name}
        yield from _contexts(rungs, found, DEFAULT_CONTEXT_TOKENS if ladder.task == "generate" else 0)
        for here, rung in rungs:
            yield from _rung(here, rung, ladder)


def _depth(path: FieldPath, rungs: list[Rung], ladder: Ladder) -> Iterator[Finding]:
    fix = "add a floor, such as `- {name: cpu, kind: local}`, a server with `cpu: true`, or a `static` rung"
    if ladder.task != "generate":
        fix = "add a floor, such as `- {name: cpu, kind: local, model: OWNER/NAME}`, or a server with `cpu: true`"
    if not rungs:
        yield path, "every rung is disabled, so every request is refused", "enable one"
    elif len(rungs) == 1:
        yield path, "has a single rung in service, so there is nothing to fall back to", "add a rung that fails apart"
    elif not any(_is_floor(rung) for rung in rungs):
        yield path, "has no floor beneath the GPUs, so a wide stockout refuses every new prompt", fix


def _is_floor(rung: Rung) -> bool:
    """Whether it answers a new prompt with no GPU of one's own. A cache answers only repeats."""
    if not isinstance(rung, ServerRung):
        return isinstance(rung, LocalRung | StaticRung)
    is_hosted = rung.balanced and any(url.startswith("https:") and not _is_service(url) for url in rung.url)
    return rung.cpu or is_hosted or bool(rung.nodes and not rung.nodes.accelerator)


def _contexts(rungs: Placed, found: Mapping[str, int], local_default: int) -> Iterator[Finding]:
    largest, holder = 0, ""
    for here, rung in rungs:
        if not isinstance(rung, ModelRung):
            continue
        default = local_default if isinstance(rung, LocalRung) else 0
        tokens = rung.context_tokens or found.get(rung.name) or default
        if tokens and tokens * MUCH_SMALLER <= largest:
            message = f"`{rung.name}` has a much smaller context than `{holder}` ({tokens:,} tokens to {largest:,})"
            yield (*here, "context_tokens"), message, "raise it, or accept that longer prompts pass this rung by"
        if tokens > largest:
            largest, holder = tokens, rung.name


def _rung(here: FieldPath, rung: Rung, ladder: Ladder) -> Iterator[Finding]:
    if isinstance(rung, ServerRung) and not rung.balanced and any(map(_is_service, rung.url)):
        message = "is a Kubernetes Service, so one bad pod takes the rung down and one pod's load stands for all"
        yield (*here, "url"), message, "use `discover:` in place of `url`, or set `balanced: true`"
    if isinstance(rung, ModelRung) and ladder.policy.max_wait_seconds < rung.overflow_after_seconds < float("inf"):
        message = "is longer than `max_wait_seconds`, so overflow never reaches this rung"
        yield (*here, "overflow_after_seconds"), message, "lower it, or write `never`"
    if isinstance(rung, LocalRung):
        try:
            locate(rung.model)
        except ModelError:
            yield (*here, "model"), "is neither a file or folder here nor a hub name", "check the path"


def _is_service(url: str) -> bool:
    return bool(_SERVICE_HOST.fullmatch(urlsplit(url).hostname or ""))
