"""The one way to a Kubernetes API server: find credentials, and make a client with them.

lightkube supplies the authentication. Objects stay plain dictionaries, because its typed client can ask for neither
strict field validation nor a delete precondition.
"""

import json
import os
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

import httpx2
import yaml
from lightkube import ConfigError, KubeConfig, SingleConfig
from lightkube.config import client_adapter
from lightkube.config.kubeconfig import DEFAULT_KUBECONFIG, SERVICE_ACCOUNT

from fallback_ladder.rungs.codec import loads
from fallback_ladder.rungs.loopback import is_loopback

Object = dict[str, Any]

_TIMEOUT = httpx2.Timeout(60, connect=10)
_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class KubeError(Exception):
    """A failure in words fit to show. `status` is the HTTP status, or None if no server answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class NoCredentials(KubeError):
    """There is nothing usable to connect with, and nothing was contacted."""


@dataclass(frozen=True)
class Credentials:
    server: str
    context: str
    namespace: str  # the context's, or the pod's own
    _config: SingleConfig = field(repr=False)
    _proxy: str | None = field(default=None, repr=False)
    _proxy_from_environment: bool = False

    def client(self) -> httpx2.Client:
        with _loading("the credentials"):
            return client_adapter.Client(self._config, self._parameters())

    def async_client(self) -> httpx2.AsyncClient:
        """Reads certificates from disk, so call it off the event loop."""
        with _loading("the credentials"):
            return client_adapter.AsyncClient(self._config, self._parameters())

    def _parameters(self) -> client_adapter.ConnectionParams:
        return client_adapter.ConnectionParams(_TIMEOUT, trust_env=self._proxy_from_environment, proxy=self._proxy)


def load_credentials(kubeconfig: Path | None = None, context: str | None = None) -> Credentials:
    """In kubectl's order: the given file, `KUBECONFIG`, ~/.kube/config, then the pod's service account."""
    named = [kubeconfig] if kubeconfig else [Path(p) for p in os.environ.get("KUBECONFIG", "").split(os.pathsep) if p]
    wanted = named or [Path(DEFAULT_KUBECONFIG)]
    if files := [path.expanduser() for path in wanted if os.path.exists(path.expanduser())]:
        with _loading(" and ".join(map(str, files))):
            return _from_files(files, context)
    missing = " or ".join(map(str, wanted))
    if named or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise NoCredentials(f"no Kubernetes credentials: there is no {missing}; set KUBECONFIG to a kubeconfig file")
    with _loading("this pod's service account (is automountServiceAccountToken off?)"):
        config = KubeConfig.from_service_account(SERVICE_ACCOUNT).get()
        assert config
        return Credentials(config.cluster.server, "in-cluster", config.namespace.strip(), config)


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError:  # its message would quote the file, tokens and all
        raise NoCredentials(f"cannot use {source}: it is not valid YAML") from None
    except (ConfigError, OSError, ValueError) as error:
        raise NoCredentials(f"cannot use {source}: {error}") from None
    except (AttributeError, KeyError, TypeError):
        raise NoCredentials(f"cannot use {source}: it is not a kubeconfig") from None


def _from_files(files: list[Path], context: str | None) -> Credentials:
    entries: dict[str, dict[str, Object]] = {"context": {}, "cluster": {}, "user": {}}
    for file in files:  # the first file to define a name wins
        document = yaml.safe_load(file.read_bytes()) or {}
        context = context or document.get("current-context")
        for kind, known in entries.items():
            for entry in document.get(f"{kind}s") or []:
                known.setdefault(entry["name"], _anchored(entry[kind] or {}, file.absolute().parent))
    if context is None or context not in entries["context"]:
        problem = f"it has no context named {context}" if context else "it has no current context"
        raise ValueError(f"{problem} (contexts: {', '.join(entries['context']) or 'none'})")
    chosen = entries["context"][context]
    cluster, user = entries["cluster"].get(chosen.get("cluster", ""), {}), entries["user"].get(chosen.get("user", ""))
    if not cluster.get("server"):  # lightkube would try localhost:8080
        raise ValueError(f"context {context} names no server")
    if user and any(name.startswith("as") for name in user):  # to ignore it would act with more rights than intended
        raise ValueError("impersonation (`as`) is not supported")
    config = KubeConfig.from_dict(
        {
            "clusters": [{"name": "chosen", "cluster": cluster}],
            "users": [{"name": "chosen", "user": _with_exec_info(user or {})}],
            "contexts": [{"name": context, "context": chosen | {"cluster": "chosen", "user": "chosen"}}],
        }
    ).get(context)
    assert config
    is_remote = not is_loopback(urlsplit(cluster["server"]).hostname)
    return Credentials(cluster["server"], context, config.namespace, config, cluster.get("proxy-url"), is_remote)


def _anchored(entry: Object, folder: Path) -> Object:
    """Paths in a kubeconfig are relative to that file."""
    entry = entry | {name: str(folder / entry[name]) for name in _FILE_FIELDS if entry.get(name)}
    if (plugin := entry.get("exec")) and os.sep in plugin["command"]:
        entry["exec"] = plugin | {"command": str(folder / plugin["command"])}
    return entry


def _with_exec_info(user: Object) -> Object:
    """lightkube refuses v1 plugins, which answer as v1beta1 ones do, and does not tell a plugin which it is."""
    if not (plugin := user.get("exec")):
        return user
    info = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": {"interactive": False}}
    environment = [*(plugin.get("env") or []), {"name": "KUBERNETES_EXEC_INFO", "value": json.dumps(info)}]
    return user | {"exec": plugin | {"apiVersion": "client.authentication.k8s.io/v1beta1", "env": environment}}


@contextmanager
def reaching_the_server() -> Iterator[None]:
    """Turn whatever can go wrong around a request into a KubeError."""
    try:
        yield
    except (httpx2.TimeoutException, TimeoutError):
        raise KubeError("the Kubernetes API server does not answer") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError) as error:
        raise KubeError(f"cannot reach the Kubernetes API server: {str(error) or type(error).__name__}") from None
    except (ConfigError, OSError) as error:
        raise KubeError(f"cannot get a Kubernetes token: {' '.join(str(error).split())}") from None
    except (KeyError, TypeError, json.JSONDecodeError):
        raise KubeError("cannot get a Kubernetes token: the kubeconfig's exec plugin printed none") from None


def decode(response: httpx2.Response) -> Object:
    """The object in a response that has been read, or the server's reason for refusing."""
    try:
        body = loads(response.content)
    except ValueError:
        body = None
    status = response.status_code
    if response.is_success and isinstance(body, dict):
        return body
    if status == 401:
        raise KubeError("the Kubernetes API server does not accept these credentials", status)
    message = body.get("message") if isinstance(body, dict) else None
    raise KubeError(str(message or f"the server answered {status} with no Kubernetes object"), status)


class Api:
    """A blocking client for objects of any kind. Every failure is a KubeError."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.warnings: list[str] = []  # the server's Warning headers, oldest first
        self._http = credentials.client()
        self._kinds: dict[str, dict[str, Object]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        params: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        content = None if body is None else json.dumps(body)
        headers = {"content-type": content_type, "accept": "application/json"}
        with reaching_the_server():
            response = self._http.request(method, path, content=content, params=params, headers=headers)
        self.warnings += response.headers.get_list("warning")
        return decode(response)

    def resource(self, api_version: str, kind: str) -> Object | None:
        """How the server names a kind (`name`, `namespaced`), or None if it does not serve it."""
        if api_version not in self._kinds:
            try:
                listed = self.request("GET", _root(api_version))["resources"]
            except KubeError as error:
                if error.status != 404:
                    raise
                listed = []
            self._kinds[api_version] = {item["kind"]: item for item in listed if "/" not in item["name"]}
        return self._kinds[api_version].get(kind)

    def path(self, api_version: str, kind: str, namespace: str | None = None, name: str | None = None) -> str:
        """The path of an object or, with no name, of its collection. With no namespace, that of all namespaces."""
        if not (resource := self.resource(api_version, kind)):
            raise KubeError(f"this cluster does not serve {kind} in {api_version}", 404)
        scope = ["namespaces", namespace] if resource["namespaced"] and namespace else []
        parts = [*scope, resource["name"], *([name] if name else [])]
        return "/".join([_root(api_version), *(quote(part, safe=":") for part in parts)])


def _root(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
