"""Scale each workload on the demand that the routers report."""

from fallback_ladder.deploy.render import monitoring
from fallback_ladder.deploy.render.objects import Object, make
from fallback_ladder.deploy.render.plan import Workload
from fallback_ladder.deploy.render.site import Site

_LONGEST_HPA_WINDOW = 3600
_QUERY_SERVICES = {"google": "frontend.monitoring", "operator": "prometheus-operated.{namespace}"}


def scaled_object(workload: Workload, site: Site) -> list[Object]:
    if workload.fewest == workload.most:
        return []
    cooldown = workload.nodes.cooldown_seconds
    trigger = {
        "serverAddress": _prometheus_url(site),
        "query": demand_query(workload, site),
        "threshold": str(_requests_per_replica(workload)),
        "ignoreNullValues": "false",  # a broken scrape must not read as no demand
    }
    behavior = {"scaleDown": {"stabilizationWindowSeconds": min(cooldown, _LONGEST_HPA_WINDOW)}}
    spec = {
        "scaleTargetRef": {"name": workload.name},
        "minReplicaCount": workload.fewest,
        "maxReplicaCount": workload.most,
        "pollingInterval": 15,
        "cooldownPeriod": cooldown,
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
        "triggers": [{"type": "prometheus", "metricType": "AverageValue", "metadata": trigger}],
    }
    return [make("keda.sh/v1alpha1", "ScaledObject", workload.name, workload.namespace, spec=spec)]


def demand_query(workload: Workload, site: Site) -> str:
    """Summed over routers, and over the ladders that share the servers.

    A request that passes several rungs of a group is one request, so one ladder's rungs take the most.
    """
    rungs = {workload.ladder: [member.rung.name for member in workload.members]}
    for member in workload.members:
        for ladder, rung in site.settings.users_of(workload.ladder, member.rung.name):
            rungs.setdefault(ladder, []).append(rung)
    demand = " or ".join(_demand(site, ladder, names) for ladder, names in rungs.items())
    if len(workload.members) == 1:
        return f"sum({demand})"
    if len(rungs) == 1:
        return f"max(sum by (rung) ({demand}))"
    return f"sum(max by (ladder) (sum by (ladder, rung) ({demand})))"


def _demand(site: Site, ladder: str, rungs: list[str]) -> str:
    any_rung = "|".join(rung.replace(".", "[.]") for rung in rungs)
    matcher = f'rung="{rungs[0]}"' if len(rungs) == 1 else f'rung=~"{any_rung}"'
    return f"ladder_rung_demand{{{monitoring.matchers(site, ladder=ladder)},{matcher}}}"


def _requests_per_replica(workload: Workload) -> int:
    if workload.nodes.requests_per_replica:
        return workload.nodes.requests_per_replica
    limits = [member.rung.max_concurrency for member in workload.members if member.rung.max_concurrency]
    return max(1, min(limits) * 3 // 4) if limits else 3 if workload.hardware == "cpu" else 32


def _prometheus_url(site: Site) -> str:
    chosen, here = site.deploy.monitoring, ("deploy", "monitoring", "prometheus_url")
    if chosen.prometheus_url:
        return chosen.prometheus_url
    if chosen.collector == "none":
        site.report.refuse(
            here, "is required with `collector: none`, for KEDA to query", "add it, or fix every `replicas`"
        )
        return ""
    url = f"http://{_QUERY_SERVICES[chosen.collector].format(namespace=site.monitoring_namespace)}.svc:9090"
    if chosen.collector == "google":
        message = f"is not set, so no rung scales until {url} exists, and Google's collector does not install it"
        site.report.note(
            here, message, "deploy the managed service's Prometheus UI (`frontend`), and name its URL here"
        )
    return url
