"""A rendered deployment on the test API server, with its router running as a local process.

The test plays the kubelet. Model servers are simulated, each on a loopback address of its own. Only addresses and
paths are changed in what was rendered.
"""

import asyncio
import itertools
import re
import sys
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import httpx
import yaml
from discovery.stage import Stage, condition
from render.rendering import Output, with_deploy

from fallback_ladder.deploy.render.router import LADDER_PATH
from fallback_ladder.loadtests.sim.server import SimServer
from support.daemon import Daemon
from support.ray_cluster import RayCluster
from support.tools import LADDER, free_port

SECRET = {"APP_KEY": "the-app-key", "OPS_KEY": "the-ops-key", "LADDER_CACHE_PASSWORD": "the-cache-password"}


class Deployed:
    def __init__(self, kube, valkey, folder, file, target, router):
        self.kube, self.folder, self.stage = kube, folder, Stage(kube)
        self.name = self.namespace = self.stage.namespace
        self.output = Output(with_deploy(file, name=self.name, namespace=self.name, tenancy={}), target, router=router)
        self.port, self._server_port, self._valkey = free_port(), free_port(), valkey
        self.url = f"http://127.0.0.1:{self.port}"
        self._addresses = (f"127.0.0.{number}" for number in itertools.count(2))
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            stack.callback(self._clear)
            self.kube.apply(self.output.objects)
            self._valkey.client.config_set("requirepass", SECRET["LADDER_CACHE_PASSWORD"])
            start = self._start_on_ray if self.output.all("RayService") else self._start_plain
            start(self._write_ladder_file(), stack)
            headers = {"authorization": f"Bearer {SECRET['OPS_KEY']}"}
            self.http = httpx.AsyncClient(base_url=self.url, headers=headers, timeout=60, trust_env=False)
            await stack.enter_async_context(self.http)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def _clear(self):
        self.stage.clear()
        cluster_wide = [one for one in self.output.objects if "namespace" not in one["metadata"]]
        self.kube.kubectl("delete", "--wait=false", "--ignore-not-found", "-f", "-", input=cluster_wide)

    def _write_ladder_file(self):
        text = self.output.ladder_text.replace("port: 8000", f"port: {self._server_port}")
        text = re.sub(r"@[-\w.]+\.svc:6379", f"@127.0.0.1:{self._valkey.port}", text)
        assert ".svc" not in text
        (path := self.folder / "ladder.yaml").write_text(text)
        return str(path)

    def _environment(self, pod):
        variables = {
            each["name"]: each.get("value") or SECRET[each["valueFrom"]["secretKeyRef"]["key"]]
            for each in pod["containers"][0].get("env", [])
        }
        return variables | {"KUBECONFIG": self.kube.as_service_account(self.namespace, pod["serviceAccountName"])}

    def _start_plain(self, path, stack):
        pod = self.output.pod("router")
        container = pod["containers"][0]
        here = {LADDER_PATH: path, "--host=0.0.0.0": "--host=127.0.0.1", "--port=8000": f"--port={self.port}"}
        assert here.keys() <= set(container["args"])
        variables = (f"{name}={value}" for name, value in self._environment(pod).items())
        arguments = (here.get(word, word) for word in (*container["command"][1:], *container["args"]))
        self._run(["env", *variables, *LADDER, *arguments], pod, stack)

    def _start_on_ray(self, path, stack):
        """`serve run` hands the config to the same controller call as KubeRay's request to the dashboard does."""
        spec = self.output.spec("RayService")
        config = yaml.safe_load(spec["serveConfigV2"].replace(LADDER_PATH, path))
        config["http_options"] |= {"host": "127.0.0.1", "port": self.port}
        (self.folder / "serve.yaml").write_text(yaml.safe_dump(config))
        (workers,) = spec["rayClusterConfig"]["workerGroupSpecs"]
        pod, cpus = workers["template"]["spec"], workers["replicas"] * int(workers["rayStartParams"]["num-cpus"])
        cluster = RayCluster(cpus=cpus, environment=self._environment(pod))  # one node stands for all the pods
        stack.callback(cluster.stop)
        serve = Path(sys.executable).with_name("serve")
        self._run(cluster.command(serve, "run", self.folder / "serve.yaml"), pod, stack)

    def _run(self, command, pod, stack):
        self.router = Daemon(command, self.folder / "router.log")
        stack.callback(self.router.stop)
        paths = (pod["containers"][0]["readinessProbe"]["httpGet"]["path"], "/readyz")

        def is_ready():
            with suppress(httpx.TransportError):
                return all(httpx.get(self.url + path, trust_env=False, timeout=30).is_success for path in paths)

        self.router.wait_until(is_ready, 200)

    def pending(self, workload, name, **spec):
        template = self.output.spec("Deployment", workload)["template"]
        pod = {"metadata": template["metadata"] | {"name": name}, "spec": template["spec"] | spec}
        self.kube.call("POST", self.stage.pods, pod)

    async def pod(self, workload, name, node="somewhere"):
        """A ready pod of a rendered Deployment, and the server in it."""
        model, address = self.output.container(workload)["args"][0], next(self._addresses)
        server = await self._stack.enter_async_context(SimServer(model=model, host=address, port=self._server_port))
        self.pending(workload, name, nodeName=node)
        addresses = {"podIP": address, "podIPs": [{"ip": address}]}
        self.stage.status(name, phase="Running", conditions=[condition("Ready")], **addresses)
        return server

    async def status(self):
        return (await self.http.get("/ladder/status")).raise_for_status().json()

    async def rung(self, name):
        return next(rung for rung in (await self.status())["ladders"]["chat"]["rungs"] if rung["name"] == name)

    async def has(self, rung, **states):
        """Wait until the rung's endpoints are just these pods, in these states."""

        async def holds():
            return {each["name"]: each["state"] for each in (await self.rung(rung))["endpoints"]} == states

        await soon(holds, f"{rung} to have {states}")

    async def ask(self, text="Hello", **fields):
        return await self.http.post(**self._question(text, **fields))

    def stream(self, **fields):
        return self.http.stream("POST", **self._question("Go on", stream=True, **fields))

    def _question(self, text, **fields):
        body = {"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": 12, **fields}
        headers = {"authorization": f"Bearer {SECRET['APP_KEY']}"}
        return {"url": "/v1/chat/completions", "json": body, "headers": headers}

    @asynccontextmanager
    async def traffic(self, clients=3):
        """Streams, back to back. Yields how many each rung has answered; any other ending counts by its status."""
        endings, done = Counter(), asyncio.Event()

        async def client(number):
            for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
                response = await self.ask(f"Question {turn} of client {number}", stream=True)
                is_whole = response.text.endswith("data: [DONE]\n\n") and '"error"' not in response.text
                endings[response.headers["x-ladder-rung"] if is_whole else response.status_code] += 1
                await asyncio.sleep(0.02)

        tasks = [asyncio.create_task(client(number)) for number in range(clients)]
        try:
            yield endings
        finally:
            done.set()
            await asyncio.gather(*tasks)


async def soon(check, what, seconds=90):
    """The first true value of `check`, which may be a coroutine function. The simulated servers run meanwhile."""
    deadline = asyncio.get_running_loop().time() + seconds
    while not (value := await found if asyncio.iscoroutine(found := check()) else found):
        assert asyncio.get_running_loop().time() < deadline, f"waited {seconds} s for {what}"
        await asyncio.sleep(0.05)
    return value
