"""What a client is told of its key's limits: each API's usual headers, and the 429."""

import math
import random
import time
from collections.abc import Callable
from functools import lru_cache

from fallback_ladder.router.core.tenants import Tenant
from fallback_ladder.router.http.errors import ApiError, Headers

Header = tuple[bytes, bytes]


def rate_headers(tenant: Tenant, is_anthropic: bool, now: Callable[[], float]) -> Headers:
    """`reset` is when the whole allowance will be back."""
    headers: Headers = []
    at = now()
    for quota in tenant.rates:
        left, seconds = quota.standing(at)
        whole = math.ceil(time.time() + seconds if is_anthropic else seconds)
        limit, remaining, reset = _headers(quota is tenant.requests, quota.size, whole, is_anthropic)
        headers += (limit, (remaining, b"%d" % left), reset)
    return headers


def over_limit(tenant: Tenant, has_waited: bool, now: float) -> ApiError:
    rates = {
        setting: quota.seconds_until_room(now)
        for setting, quota in tenant.quotas.items()
        if quota in tenant.rates and not quota.has_room
    }
    if rates:
        setting = max(rates, key=rates.__getitem__)
        seconds, size = max(math.ceil(rates[setting]), 1), tenant.quotas[setting].size
        message = f"This key has reached its `{setting}` ({size}). Try again in {seconds} s."
        error = ApiError(429, "rate_limit_exceeded", message, kind="rate_limit_error")
    else:
        seconds, size = random.randint(1, 4), tenant.open.size
        message = f"This key already has as many requests in flight as its `max_concurrency` allows ({size})."
        error = ApiError(429, "concurrency_limit_exceeded", message, kind="rate_limit_error")
        error.headers += [(b"x-should-retry", b"false")] if has_waited else []
    error.headers.append((b"retry-after", b"%d" % seconds))
    return error


@lru_cache(maxsize=4096)
def _headers(of_requests: bool, size: float, reset: int, is_anthropic: bool) -> tuple[Header, bytes, Header]:
    """The limit, the name for what is left, and the reset, which is a Unix time for Anthropic and else seconds."""
    unit = b"requests" if of_requests else b"tokens"
    if is_anthropic:
        name, when = b"anthropic-ratelimit-%b-%%b" % unit, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(reset))
    else:
        name, when = b"x-ratelimit-%%b-%b" % unit, f"{reset // 60}m{reset % 60}s" if reset >= 60 else f"{reset}s"
    return (name % b"limit", b"%d" % size), name % b"remaining", (name % b"reset", when.encode())
