"""How the terminal and the page both put a result into words."""

from fallback_ladder.loadtests.results.result import Result, Rung

SIMULATED = "Simulated servers: no GPU took part."


def duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{round(seconds / 3600, 1):g} h"


def percent(share: float) -> str:
    """A share that is not quite none or all never shows as either."""
    shown = f"{share:.1%}"
    return "<0.1%" if share and shown == "0.0%" else ">99.9%" if share < 1 and shown == "100.0%" else shown


def stand_in(rung: Rung) -> str:
    return f"{rung.servers} \u00d7 {rung.profile}, {rung.slots} slots" if rung.profile else rung.kind


def verdict(result: Result) -> str:
    if result.invalid:
        return "Invalid"
    if not result.runs[0].verdicts:
        return "Done"
    return "Passed" if result.passed else "Failed"


def summary(result: Result) -> str:
    what = f"{duration(result.seconds)} of ladder {result.ladder}, from {result.source}"
    if result.kind == "drill":
        return f"{what}, live."
    return f"{what}, replayed in {duration(result.wall_seconds)}."


def figures(result: Result) -> dict[str, list[str]]:
    """A row for each figure and a column for each run."""
    runs = result.runs

    def seconds(*values: float | None) -> str:
        return "-" if None in values else " / ".join(f"{value:.2f}" for value in values) + " s"

    rows = {"Requests": [f"{run.requests:,}" for run in runs]}
    rows |= {f"On {rung}": [percent(run.shares[rung]) for run in runs] for rung in runs[0].shares}
    rows |= {
        "Unanswered": [f"{run.unanswered:,}" for run in runs],
        "Unanswered, with room": [f"{run.failed_with_room:,}" for run in runs],
        "Corrupt": [f"{run.corrupt:,}" for run in runs],
        "Tools run / twice": [f"{run.calls:,} / {run.repeated_calls:,}" for run in runs],
        "Streams continued": [f"{run.resumed:,}" for run in runs],
        "Moves between rungs": ["-" if run.moves is None else f"{run.moves:,}" for run in runs],
        "Minutes degraded": ["-" if run.degraded_minutes is None else f"{run.degraded_minutes:,.1f}" for run in runs],
        "First token, p50 / p99": [seconds(run.first_token_p50, run.first_token_p99) for run in runs],
        "Whole answer, p50 / p99": [seconds(run.latency_p50, run.latency_p99) for run in runs],
    }
    if result.kind == "replay":  # no text is replayed
        del rows["Corrupt"]
    if result.kind == "replay" or not any(run.calls for run in runs):
        del rows["Tools run / twice"]
    return rows
