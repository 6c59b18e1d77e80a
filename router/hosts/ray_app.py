"""The router as a Ray Serve application."""

import asyncio
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import serve

from fallback_ladder.router.fleet.sqlite import state_name
from fallback_ladder.router.hosts import internals
from fallback_ladder.router.hosts.client_limits import unread_seconds
from fallback_ladder.router.hosts.listening import allow_many_sockets, rules_for, tune_allocator, tune_collector
from fallback_ladder.router.hosts.ray_actor import CHECK_IN_SECONDS, ActorCarrier, CheckIn, Meeting, RemoteMeeting
from fallback_ladder.router.hosts.ray_settings import LOG_PATH_VARIABLE
from fallback_ladder.router.live.reload import Reloader
from fallback_ladder.router.observe.journal import Journal, capture_logging
from fallback_ladder.router.observe.log_file import LogFile
from fallback_ladder.router.replica import Hosting, Orders, Replica
from fallback_ladder.router.routes.app import App
from fallback_ladder.rungs.cache.entry import CacheError
from fallback_ladder.rungs.config import ConfigError, Settings, Source
from fallback_ladder.rungs.config.checks import local_caches, local_models
from fallback_ladder.rungs.config.source import Rule

MAX_ONGOING_REQUESTS = 16384  # Serve's own limit also gates the health routes, so the ladder's limits must come first
_MAX_PER_NODE = 100  # the highest cap that Serve takes


@dataclass(frozen=True)
class Launch:
    """What a replica starts from. It holds no expanded secret."""

    source: Source
    rules: list[Rule] | None = None  # with None, the replica works them out from the cluster that it is on
    orders: Orders | None = None
    log_pipe: Path | None = None
    home: str | None = None  # the user's, where Ray's processes were given another
    group: str = field(default_factory=lambda: os.urandom(6).hex())  # tells its replicas from other routers


class Router:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def __serve_build_asgi_app__(self) -> App:
        return App(partial(_make_replica, self._launch))


def bind(launch: Launch, replicas: int, drain_seconds: float, nodes: int = 1) -> Any:
    deployment = serve.deployment(
        serve.ingress()(Router),
        name="Router",
        num_replicas=replicas,
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=drain_seconds + 5,
        graceful_shutdown_wait_loop_s=0.1,
        ray_actor_options={"num_cpus": 0},
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )
    # Ray places a replica that reserves no CPU at random, so without a cap one node may get them all.
    if nodes > 1 and (per_node := math.ceil(replicas / nodes)) <= _MAX_PER_NODE:
        deployment = deployment.options(max_replicas_per_node=per_node)
    return deployment.bind(launch)


def build_app(arguments: Mapping[str, Any]) -> Any:
    if set(arguments) != {"path"}:
        raise ValueError(f"build_app takes one argument, `path`, the ladder file; it got: {', '.join(arguments)}")
    path = Path(arguments["path"])
    drain_seconds = Settings.model_fields["drain_seconds"].default
    with suppress(ConfigError):  # the replicas check the file themselves, and may have a good one to fall back on
        drain_seconds = Source.read(path).settings(secrets=False).drain_seconds
    return bind(Launch(Source(str(path), "", path.absolute())), replicas=1, drain_seconds=drain_seconds)


def count_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


async def _make_replica(launch: Launch) -> Replica:
    if launch.home:
        os.environ["HOME"] = launch.home
    allow_many_sockets()
    tune_allocator()
    tune_collector()
    meeting = RemoteMeeting(serve.get_replica_context().app_name).as_meeting()
    orders = launch.orders
    if orders:
        with suppress(CacheError):
            orders = await meeting.orders() or orders
    rules = await asyncio.to_thread(_cluster_rules) if launch.rules is None else launch.rules
    reloader = await _open((orders and orders.source) or launch.source, rules, meeting)
    journal = _open_journal(launch.log_pipe or os.environ.get(LOG_PATH_VARIABLE))
    capture_logging(journal, "aiohttp", "opentelemetry")
    internals.leave_hang_ups_to_the_router()
    internals.use_client_protocol(lambda: unread_seconds(reloader.settings))
    hosting = Hosting(journal, reloader, orders=orders, is_vetted=True, sets_request_id=True)
    hosting.carrier, hosting.group = ActorCarrier(meeting, state_name(reloader.live)), launch.group
    hosting.task = partial(_check_in_forever, meeting, reloader)
    return Replica(reloader.settings, hosting)


async def _check_in_forever(meeting: Meeting, reloader: Reloader, replica: Replica) -> None:
    name, status = os.urandom(6).hex(), await replica.fleet.status() if replica.orders else None
    while True:
        try:
            orders = await meeting.check_in(name, CheckIn(reloader.live, replica.has_drained(), status), replica.orders)
        except CacheError:
            await asyncio.sleep(CHECK_IN_SECONDS)
        else:
            status = None
            if replica.orders and orders:
                replica.obey(orders)


def _open_journal(path: Path | str | None) -> Journal:
    """Ray sends a replica's own output to a file that nobody collects, so the log may go elsewhere."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644) if path else 2
    except OSError as error:
        (journal := Journal()).note(
            "warning", message=f"The log stays here, since {path} cannot be opened: {error.strerror}"
        )
        return journal
    return Journal(LogFile(descriptor).write)


async def _open(source: Source, rules: list[Rule], meeting: Meeting) -> Reloader:
    """A replica that starts while the file is wrong runs what its siblings run."""
    try:
        return Reloader(source.reread(), rules)
    except ConfigError:
        with suppress(CacheError):
            if last_good := await meeting.last_good_source():
                reloader = Reloader(last_good, rules)
                reloader.offer(source)
                return reloader
        raise


def _cluster_rules() -> list[Rule]:
    address = internals.serve_host()
    return [local_models, *rules_for(address and address[0]), *([local_caches] if count_nodes() > 1 else [])]
