"""Holds what the clients saw against a scenario's expectations."""

from dataclasses import dataclass

from fallback_ladder.loadtests.plan.plan import Plan
from fallback_ladder.loadtests.plan.scenario import Expectation, Measure
from fallback_ladder.loadtests.plan.timeline import rung_named
from fallback_ladder.loadtests.results.outcome import Ending
from fallback_ladder.loadtests.results.tally import Recorder

# What each measure is called, and its unit.
_WORDS: dict[Measure, tuple[str, str]] = {
    "failed": ("Failed requests", ""),
    "failed_with_room": ("Failed requests while a rung had room", ""),
    "corrupt": ("Corrupt answers", ""),
    "repeated_calls": ("Tools run twice", ""),
    "resumed": ("Broken streams finished elsewhere", ""),
    "moves": ("Moves between rungs", ""),
    "share": ("Share of requests{on}", "%"),
    "oracle_share": ("Requests{on}, against the oracle's", "%"),
    "back_after": ("Time until requests are back{on}", "s"),
    "throughput": ("Throughput{on}, against its peak", "%"),
    "first_token_p99": ("p99 time to first token{on}", "s"),
    "first_token_p99_rise": ("Rise in p99 time to first token{on}", "s"),
}


@dataclass(frozen=True)
class Verdict:
    measure: Measure
    subject: str
    expected: str
    value: float | None
    """None when there was nothing to measure, which never passes."""
    observed: str
    passed: bool


def judge(plan: Plan, seen: Recorder, oracle: Recorder) -> list[Verdict]:
    return [_verdict(expectation, plan, seen, oracle) for expectation in plan.expectations]


def _verdict(expectation: Expectation, plan: Plan, seen: Recorder, oracle: Recorder) -> Verdict:
    rung = rung_named(expectation.rung, plan.fleet) if expectation.rung else None
    words, unit = _WORDS[expectation.measure]
    subject = words.format(on=f" on {rung or 'the cache'}" if expectation.rung else "")
    if expectation.start or expectation.end:
        subject += f", {expectation.start:g} to {expectation.end or plan.seconds:g} s"
    least, most = expectation.at_least, expectation.at_most
    limits = (("at least", least), ("at most", most))
    expected = " and ".join(f"{word} {_shown(limit, unit)}" for word, limit in limits if limit is not None)
    if expectation.rung and rung is None:
        return Verdict(expectation.measure, subject, expected, None, "the ladder has no cache", False)
    value = _measure(expectation, rung, plan, seen, oracle)
    if value is None:
        observed = "never" if expectation.measure == "back_after" else "no requests to measure"
        return Verdict(expectation.measure, subject, expected, None, observed, False)
    passed = (least is None or value >= least) and (most is None or value <= most)
    return Verdict(expectation.measure, subject, expected, value, _shown(value, unit), passed)


def _measure(expectation: Expectation, rung: str | None, plan: Plan, seen: Recorder, oracle: Recorder) -> float | None:
    start, end = window = (expectation.start, expectation.end or plan.seconds)
    tally = seen.windows[window]
    own = tally.rungs[rung or ""]
    if not tally.requests and expectation.measure != "throughput":
        return None
    match expectation.measure:
        case "failed" | "failed_with_room" | "repeated_calls" | "resumed" | "moves":
            return int(getattr(tally, expectation.measure))
        case "corrupt":
            return tally.endings[Ending.CORRUPT]
        case "share":
            return own.answered / tally.requests
        case "oracle_share":
            best = oracle.windows[window].rungs[rung or ""].answered
            return own.answered / best if best else None
        case "back_after":
            return None if own.first_arrival is None else own.first_arrival - start
        case "throughput":
            if not own.finished:
                return 0.0
            peak = plan.fleet[rung or ""].capacity(own.prompt_tokens / own.finished, own.answer_tokens / own.finished)
            return own.finished / (end - start) / peak
        case "first_token_p99":
            return tally.first_token(rung).percentile(99)
        case "first_token_p99_rise":
            before, during = (each.first_token(rung).percentile(99) for each in (seen.windows[0, start], tally))
            return None if before is None or during is None else during - before


def _shown(value: float, unit: str) -> str:
    if unit == "%":
        return f"{round(value * 100, 1):g}%"
    return f"{round(value, 2):g} s" if unit else f"{value:,.10g}"
