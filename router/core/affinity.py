"""Which of a rung's endpoints takes a request, and whether a session should rather go to another rung.

Every replica ranks the endpoints of a conversation alike, by rendezvous hashing. So replicas agree without a word
between them, and losing an endpoint moves only its own conversations.
"""

import zlib

from fallback_ladder.router.core.endpoint import Endpoint
from fallback_ladder.router.core.need import Need
from fallback_ladder.router.core.tenants import Priority

# A conversation leaves its endpoint when that holds more than this many times the idlest one's load, plus the slack.
BUSIER_FACTOR, BUSIER_SLACK = 1.25, 4
# A long prompt's cost on an endpoint is counted in tokens to prefill.
COLD_COST = 16  # for each of its own: they also delay others, and evict what others would reuse
SHARED_COST = 1 / 8  # for each that many sessions share, since every endpoint will need those anyway
DOUBT_COST = 4  # for each that was sent there once, but has probably been evicted
REQUEST_COST = 256  # for each request in flight there
HELD_COST = 1 / 32  # for each token that active sessions have in the cache
COST_SLACK = 2048  # its own endpoint may cost this much more than the cheapest
# A replica sees only some of a server's sessions, so it also admits none while the server reports this much KV use.
# The conversation's hash picks the limit, so that all replicas tend to admit the same ones.
SHARED_KV_LIMITS = (0.25, 0.7)


def best_of(endpoints: list[Endpoint], need: Need, now: float) -> Endpoint:
    if need.prefixes:
        return _cheapest(endpoints, need, now)
    idlest = min(endpoints, key=_busyness)
    if need.conversation is None:
        return idlest
    home = _home(endpoints, need.conversation)
    return home if _busyness(home) <= _busyness(idlest) * BUSIER_FACTOR + BUSIER_SLACK else idlest


def is_welcome(endpoint: Endpoint, need: Need, now: float) -> bool:
    """False if this long prompt would evict sessions that the endpoint holds and that matter as much."""
    capacity, priority = endpoint.capacity, need.claim.priority if need.claim else Priority.NORMAL
    if not _busyness(endpoint) or priority is Priority.HIGH or (capacity.low and priority is not Priority.LOW):
        return True
    if not capacity.warmth.is_relied_on or capacity.warmth.holds(need.prefixes):
        return True
    if capacity.share.replicas > 1:
        least, most = SHARED_KV_LIMITS
        if (capacity.load.kv_usage or 0) > least + (most - least) * _mix(need.conversation or 0) / 2**64:
            return False
    return capacity.warmth.can_keep(need.prefixes, now)


def _cheapest(endpoints: list[Endpoint], need: Need, now: float) -> Endpoint:
    key, shared_tokens = need.conversation or 0, 0
    match need.prefixes:
        case (_, (opening, tokens), (session, _)) if any(one.capacity.warmth.is_shared(opening) for one in endpoints):
            key, shared_tokens = session, tokens
        case ((_, tokens), _, *_):
            shared_tokens = tokens
    costs = {endpoint: _cost(endpoint, need, shared_tokens, now) for endpoint in endpoints}
    most = min(costs.values()) + COST_SLACK
    return _home([endpoint for endpoint, cost in costs.items() if cost <= most], key)


def _cost(endpoint: Endpoint, need: Need, shared_tokens: int, now: float) -> float:
    capacity, warmth = endpoint.capacity, endpoint.capacity.warmth
    load = capacity.waiting_weight + _busyness(endpoint) * REQUEST_COST + warmth.active_tokens(now) * HELD_COST
    warm = warmth.warm_tokens(need.prefixes)
    doubtful = max(0, warmth.sent_tokens(need.prefixes) - max(warm, shared_tokens))
    return load - max(warm, shared_tokens) * COLD_COST - min(warm, shared_tokens) * SHARED_COST - doubtful * DOUBT_COST


def _home(endpoints: list[Endpoint], conversation: int) -> Endpoint:
    return max(endpoints, key=lambda endpoint: _mix(conversation ^ zlib.crc32(endpoint.url.encode())))


def _busyness(endpoint: Endpoint) -> int:
    return len(endpoint.capacity.flights) + endpoint.capacity.elsewhere


def _mix(value: int) -> int:
    for _ in range(2):
        value = (value ^ value >> 29) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
    return value
