"""Valkey, in place of a cache's file, which pods cannot share."""

import math
from collections.abc import Iterator

from fallback_ladder.deploy.render import objects, valkey
from fallback_ladder.deploy.render.objects import Object
from fallback_ladder.deploy.render.pods import pod_template, read_overlay
from fallback_ladder.deploy.render.site import Site
from fallback_ladder.rungs.config import CacheRung, Settings
from fallback_ladder.rungs.config.nodes import Deploy
from fallback_ladder.rungs.config.problems import FieldPath

PASSWORD = "LADDER_CACHE_PASSWORD"
# An empty password would turn authentication off, and the router puts the password in a URL.
_START = f"""\
case "${PASSWORD}" in
  ""|*[!A-Za-z0-9._~-]*)
    echo "{PASSWORD} must be letters, digits and ._~- only. Try: openssl rand -hex 32" >&2
    exit 2;;
esac
exec valkey-server "$@" --requirepass "${PASSWORD}"
"""


def rendered_caches(settings: Settings) -> Iterator[tuple[FieldPath, CacheRung]]:
    for name, ladder in settings.ladders.items():
        for index, rung in enumerate(ladder.rungs):
            if isinstance(rung, CacheRung) and rung.url is None:
                yield ("ladders", name, "rungs", index), rung


def cache_url(deploy: Deploy) -> str:
    return f"redis://:${{{PASSWORD}}}@{deploy.name}-cache.{deploy.namespace}.svc:{valkey.PORT}/0"


def cache_server(site: Site) -> list[Object]:
    megabytes = math.ceil(sum(rung.max_megabytes for _, rung in rendered_caches(site.settings)))
    if not megabytes:
        return []
    # The router drops the oldest answers by its own count, which leaves out some of Valkey's overhead.
    most, chosen = megabytes * 3 // 2 + 16, site.deploy.cache
    spec = valkey.pod(
        site,
        {"--maxmemory": f"{most}mb", "--save": "300 1", "--stop-writes-on-bgsave-error": "no"},
        2 * most + 64,  # a snapshot can copy every page
        {"emptyDir": {}},
        command=["sh", "-c", _START, "valkey"],
        env=[objects.from_secret(PASSWORD, site.secret, PASSWORD)],
    )
    spec["containers"][0]["args"] += chosen.args
    overlay = read_overlay(chosen, "valkey", ("deploy", "cache"), site.report)
    template = pod_template(
        valkey.labels(site, "cache"), spec | {"priorityClassName": site.servers_name}, overlay, chosen
    )
    return valkey.served(site, "cache", template)
