"""One Valkey pod that only the router reaches. It never evicts, since it would drop whole keys."""

from collections.abc import Mapping

from fallback_ladder.deploy.render import objects
from fallback_ladder.deploy.render.objects import COMPONENT, INSTANCE, Object
from fallback_ladder.deploy.render.site import Site

PORT = 6379
_IMAGE = "valkey/valkey:9.1.3"
_IMAGE_USER = 999


def labels(site: Site, component: str) -> dict[str, str]:
    return {INSTANCE: site.deploy.name, COMPONENT: component}


def pod(site: Site, settings: Mapping[str, str], memory_mib: int, data: Object, **fields: object) -> Object:
    """`data` is the volume's source, and `fields` are the container's."""
    settings = {"--dir": "/data", "--maxmemory-policy": "noeviction", **settings}
    probe, memory = {"tcpSocket": {"port": "valkey"}, "periodSeconds": 10}, f"{memory_mib}Mi"
    container = {
        "name": "valkey",
        "image": site.deploy.cache.image or _IMAGE,
        **fields,
        "args": [word for pair in settings.items() for word in pair],
        "ports": [{"name": "valkey", "containerPort": PORT}],
        "resources": {"requests": {"cpu": "100m", "memory": memory}, "limits": {"memory": memory}},
        "readinessProbe": probe,
        "livenessProbe": probe | {"failureThreshold": 6},
        "securityContext": objects.unprivileged(_IMAGE_USER) | {"readOnlyRootFilesystem": True},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    return {
        **site.placement(site.router_name),
        "securityContext": {"fsGroup": _IMAGE_USER},
        "containers": [container],
        "volumes": [{"name": "data", **data}],
    }


def served(site: Site, component: str, template: Object) -> list[Object]:
    name, namespace, selector = f"{site.deploy.name}-{component}", site.namespace, labels(site, component)
    return [
        objects.network_policy(name, namespace, selector, objects.admit([site.router_peer], PORT)),
        objects.service(name, namespace, selector, "valkey", PORT),
        objects.deployment(name, namespace, selector, template, replicas=1, strategy={"type": "Recreate"}),
    ]
