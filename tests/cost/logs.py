"""Logs for tests to read. Times are seconds after 09:00 UTC on 14 March 2026."""

import json
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1.log"  # as release 0.1.0 wrote it
START = datetime(2026, 3, 14, 9, tzinfo=UTC)
_IDS = count()


def time_at(seconds):
    return (START + timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")


def line(at, event, **fields):
    whole = {"time": time_at(at), "event": event, "ladder": "chat"} | fields
    return json.dumps(whole, separators=(",", ":"), ensure_ascii=False) + "\n"


def request(at, tenant="web", rung="h100", **fields):
    """It arrives at `at`, and takes two seconds."""
    usual = {"format": 2, "id": f"r{next(_IDS)}", "outcome": "ok", "status": 200, "degraded": rung != "h100"}
    sizes = {"seconds": 2, "waited_seconds": 0, "prompt_tokens": 100, "completion_tokens": 50}
    return line(at + 2, "request", tenant=tenant, rung=rung, **(usual | sizes | fields))


def hosted(at, tenant="web", reason="down", **fields):
    return request(at, tenant, "hosted", reasons={"h100": reason}, cost=0.25, **fields)


def refused(at, tenant="batch", **fields):
    nothing = {"prompt_tokens": 0, "completion_tokens": 0, "degraded": False}
    reasons = {"h100": "down", "hosted": "over_budget"}
    return request(at, tenant, "none", outcome="refused", status=503, reasons=reasons, **nothing, **fields)


def change(at, to, reason=None, rung="h100"):
    return line(at, "rung", rung=rung, to=to, reason=reason)


def hours(minute, cost, **fields):
    return line(
        minute * 60 + 60, "hourly_cost", format=2, rung="h100", minute=time_at(minute * 60), cost=cost, **fields
    )


def stockout(tenant="web", why="no nodes in us-east1-b"):
    """The top rung is out from 130 s to 730 s."""
    return [
        *(request(10, tenant), request(20, "batch"), request(30, "batch"), request(40, "batch")),
        *(hours(0, 2), hours(1, 2)),
        change(130, "down", "probe failed"),
        hosted(135, tenant, "failed", failures=["h100: connection reset"], resumed_from=["h100"], estimated=True),
        line(150, "cause", rung="h100", cause="stockout", reason=why),
        *(hosted(200, tenant), hosted(500, "batch"), refused(600)),
        *(change(725, "recovering", "it answers again"), change(730, "up"), request(800, tenant)),
    ]  # fmt: skip


def write(path, lines):
    path.write_text("".join(lines), "utf-8")
    return str(path)
