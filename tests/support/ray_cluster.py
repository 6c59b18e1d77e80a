"""A Ray cluster on this machine, started as an operator would start one, and kept to loopback."""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from fallback_ladder.router.hosts import ray_settings
from support.daemon import Daemon
from support.tools import free_port

# Without this, a node fails to start now and then on a busy machine.
_PATIENTLY = "from fallback_ladder.router.hosts.internals import choose_agent_ports; choose_agent_ports()\n"
_RAY = [sys.executable, "-c", _PATIENTLY + "from ray.scripts.scripts import main; main()"]
_START = [*_RAY, "start", "--block", "--object-store-memory", 80 * 2**20]
# `ray start` joins a cluster only after looking up the machine's outward address, so this does as Ray's own tests do.
_JOIN = """
import signal, sys
from ray._private import node, parameter
sizes = {"num_cpus": int(sys.argv[2]), "object_store_memory": 80 * 2**20, "min_worker_port": 0, "max_worker_port": 0}
where = {"gcs_address": sys.argv[1], "node_ip_address": "127.0.0.1", "node_manager_port": 0}
joined = node.Node(parameter.RayParams(**where, **sizes, dashboard_agent_listen_port=0, include_log_monitor=False))
print("Ray runtime started")
signal.pause()
"""


class RayCluster:
    """`environment` holds the variables with which a command joins it."""

    def __init__(self, nodes=1, cpus=2, environment=None):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self.address, self.nodes = f"127.0.0.1:{free_port()}", []
        self.environment = (
            ray_settings.node_settings(self.folder)
            | ray_settings.private_token(self.folder)
            | {"HOME": ray_settings.private_home(self.folder), "RAY_ADDRESS": self.address}
            | ({"RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(free_port())} if nodes > 1 else {})
            | (environment or {})
        )
        try:
            port = self.address.split(":")[1]
            head = ["--head", "--port", port, "--include-dashboard", "false", "--temp-dir", self.folder]
            ports = ["--min-worker-port", 0, "--max-worker-port", 0, "--dashboard-agent-listen-port", 0]
            self._start(*_START, *head, *ports, "--num-cpus", cpus)
            for _ in range(nodes - 1):
                own = {"RAY_SERVE_HAPROXY_STATS_PORT": free_port(), "RAY_SERVE_HAPROXY_METRICS_PORT": free_port()}
                self._start(sys.executable, "-c", _PATIENTLY + _JOIN, self.address, cpus, **own)
        except BaseException:
            self.stop()
            raise

    def command(self, *words, **variables):
        return ["env", *(f"{name}={value}" for name, value in (self.environment | variables).items()), *words]

    def processes(self, node):
        return psutil.Process(self.nodes[node].process.pid).children(recursive=True)

    def stop(self):
        for node, daemon in enumerate(self.nodes):
            started = self.processes(node) if daemon.process.poll() is None else []
            daemon.stop()
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, *words, **variables):
        command = self.command(*words, PYTHONUNBUFFERED=1, **variables)
        self.nodes.append(node := Daemon(command, self.folder / f"node-{len(self.nodes)}.log"))
        node.wait_until(lambda: "Ray runtime started" in node.log.read_text(), seconds=180)
