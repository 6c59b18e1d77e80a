"""Where Ray keeps the cluster's state, so that workers go on serving while a new head pod takes over.

A head that finds this empty disowns every worker, so it is a Valkey of its own, on a volume. Like Ray's own ports,
which give as much, it has no password and is guarded by a NetworkPolicy.
"""

from fallback_ladder.deploy.render import valkey
from fallback_ladder.deploy.render.objects import Object, make, present
from fallback_ladder.deploy.render.pods import pod_template
from fallback_ladder.deploy.render.site import Site
from fallback_ladder.rungs.config.nodes import Pods

_COMPONENT = "ray-store"
_SETTINGS = {"--protected-mode": "no", "--appendonly": "yes", "--appendfsync": "always", "--save": ""}
_AS_THE_ROUTER = ("nodeSelector", "affinity", "tolerations", "priorityClassName", "imagePullSecrets")


def fault_tolerance(site: Site) -> Object:
    return {"redisAddress": f"{_name(site)}.{site.namespace}.svc:{valkey.PORT}"}


def ray_store(site: Site, router_overlay: Object) -> list[Object]:
    name, storage_class = _name(site), site.deploy.router.storage_class
    if not (storage_class or site.on_gke):
        message = "is not set, so Ray's store waits for the cluster's default StorageClass, which EKS may lack"
        site.report.note(("deploy", "router", "storage_class"), message, "name one, or use --router deployment")
    claim = present(
        accessModes=["ReadWriteOnce"], storageClassName=storage_class, resources={"requests": {"storage": "10Gi"}}
    )
    volume = {"persistentVolumeClaim": {"claimName": name}}
    spec = valkey.pod(site, _SETTINGS, 512, volume, command=["valkey-server"]) | {"priorityClassName": site.router_name}
    overlay = {field: value for field, value in router_overlay.items() if field in _AS_THE_ROUTER}
    return [
        make("v1", "PersistentVolumeClaim", name, site.namespace, spec=claim),
        *valkey.served(site, _COMPONENT, pod_template(valkey.labels(site, _COMPONENT), spec, overlay, Pods())),
    ]


def _name(site: Site) -> str:
    return f"{site.deploy.name}-{_COMPONENT}"
