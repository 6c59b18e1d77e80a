"""Follow a rung's pods: watch them and the nodes, and ask for the cluster's signals while some are missing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from fallback_ladder.rungs.config.discover import Discover
from fallback_ladder.rungs.discovery.explain import count_missing, explain
from fallback_ladder.rungs.discovery.found import Found, Member
from fallback_ladder.rungs.discovery.inquiry import inquire
from fallback_ladder.rungs.discovery.mirror import Collection, Mirror, mirrored
from fallback_ladder.rungs.discovery.objects import Node, Pod, members, read_node, read_pod
from fallback_ladder.rungs.discovery.signals import Signals

INQUIRY_SECONDS = 15.0  # between looks at the cluster's signals, which only explain
INQUIRY_REST_SECONDS = 1.0  # the least, however fast pods change
OPTIONAL_NODES_SECONDS = 1.0  # how long the first report waits for nodes that it can do without

_NODES = Collection("/api/v1/nodes", read_node)


async def follow_pods(config: Discover, report: Callable[[Found], None], known: tuple[Member, ...]) -> None:
    labels = ",".join(f"{key}={value}" for key, value in sorted((config.selector or {}).items()))
    selected = Collection("/api/v1/namespaces/{namespace}/pods", read_pod, config.namespace, labels)
    changed = asyncio.Event()
    async with mirrored(selected, changed) as pods, mirrored(_NODES, changed) as nodes, asyncio.TaskGroup() as tasks:
        rung = _Rung(config, pods, nodes, changed, known)
        await rung.wait_for_first_view()
        tasks.create_task(rung.keep_inquiring())
        while True:
            changed.clear()
            for found in rung.update():
                report(found)
            await changed.wait()


class _Rung:
    def __init__(
        self,
        config: Discover,
        pods: Mirror[Pod],
        nodes: Mirror[Node],
        changed: asyncio.Event,
        known: tuple[Member, ...],
    ) -> None:
        self._config, self._pods, self._nodes, self._changed, self._known = config, pods, nodes, changed, known
        self._members: dict[str, Member] = {}
        self._signals = Signals()
        self._concerns: list[Pod] = []  # the pods whose signals could explain what is missing
        self._concerns_changed = asyncio.Event()

    async def wait_for_first_view(self) -> None:
        await self._settled(self._pods)
        if not self._pods.failure:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self._config.accelerator else OPTIONAL_NODES_SECONDS):
                    await self._settled(self._nodes)

    async def _settled(self, mirror: Mirror[Pod] | Mirror[Node]) -> None:
        while not (mirror.is_loaded or mirror.failure):
            self._changed.clear()
            await self._changed.wait()

    def update(self) -> list[Found]:
        """What to report, in order."""
        problem = self._problem()
        if not self._pods.is_loaded or (self._config.accelerator and not self._nodes.is_loaded):
            return [Found(self._known, problem=problem or "still waiting for the Kubernetes API server")]
        pods, nodes = sorted(self._pods.items.values(), key=lambda pod: pod.name), self._nodes.items
        before, now = self._members, members(self._config, pods, nodes)
        self._members = now
        is_serving = any(not member.leaving for member in now.values())
        self._note_concerns(pods, is_serving)
        cause, explanation = explain(self._config, self._pods.namespace or "", pods, nodes, self._signals)
        steps = [tuple(now.values())]
        # A new pod at an old pod's address has earned nothing, so the address is seen to go before it comes back.
        vacated = {member.url for uid, member in before.items() if uid not in now}
        if any(member.url in vacated for member in now.values()):
            steps.insert(0, tuple(member for member in now.values() if member.url not in vacated))
        missing = count_missing(self._config, pods, nodes)
        return [Found(step, cause, explanation, problem, missing) for step in steps]

    def _problem(self) -> str | None:
        if self._pods.failure:
            return str(self._pods.failure)
        if self._config.accelerator and self._nodes.failure:
            return f"`accelerator` needs to read nodes: {self._nodes.failure}"
        return None

    def _note_concerns(self, pods: list[Pod], is_serving: bool) -> None:
        # A rung that shares its workload can be empty with no pod pending: they all settled for another accelerator.
        is_passed_over = bool(self._config.accelerator) and not is_serving
        concerns = [pod for pod in pods if pod.needs_node or (is_passed_over and pod.is_wanted)]
        if [pod.uid for pod in concerns] != [pod.uid for pod in self._concerns]:
            self._concerns_changed.set()
        self._concerns = concerns
        if not concerns:
            self._signals = Signals()

    async def keep_inquiring(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(INQUIRY_SECONDS):
                    await self._concerns_changed.wait()
            self._concerns_changed.clear()
            if self._concerns and not self._pods.failure:
                self._signals = await inquire(self._pods.namespace or "", self._concerns, self._config.accelerator)
                self._changed.set()
                await asyncio.sleep(INQUIRY_REST_SECONDS)
