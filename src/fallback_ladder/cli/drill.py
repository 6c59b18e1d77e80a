"""`ladder drill`: the real router over simulated servers that fail on a timeline."""

from typing import Annotated, NoReturn

import typer

from fallback_ladder.cli import rehearsal
from fallback_ladder.cli.shared import BAD_USAGE, FAILED, fail, reporting_mistakes

_INTERRUPTED = 130
_FLEET = "fleet"
_FLEET_SECONDS = 180  # about
_ABOUT_FLEET = "Three routers share limits through bursts, restarts and a failing store. Needs valkey-server."


def command(
    scenario: rehearsal.ScenarioArgument = None,
    config: rehearsal.ConfigOption = None,
    ladder: rehearsal.LadderOption = None,
    fleet: rehearsal.FleetOption = None,
    hysteresis: Annotated[
        int | None, typer.Option(min=0, max=100_000, metavar="N", help="Try this promotion_hysteresis.")
    ] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Host the router on Ray Serve.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The router's loopback port. 0 picks a free one.")] = 0,
    as_json: rehearsal.JsonOption = False,
    report: rehearsal.ReportOption = None,
    list_: Annotated[bool, typer.Option("--list", help="List the shipped scenarios.")] = False,
    print_: Annotated[bool, typer.Option("--print", help="Print the scenario's YAML, to start your own from.")] = False,
) -> None:
    """Rehearse a failure: the real router, simulated servers and live traffic. It contacts no real backend.

    \b
    Examples:
      ladder drill
      ladder drill stockout --config ladder.yaml --report drill.html
      ladder drill hang --print > mine.yaml && ladder drill mine.yaml
    """
    from dataclasses import replace
    from pathlib import Path

    from fallback_ladder.loadtests.scenario.rehearsal import plan_scenario
    from fallback_ladder.loadtests.scenario.schema import find, read_scenario, shipped, shipped_text
    from fallback_ladder.rungs.config.document import read_text

    if list_:
        for name in shipped():
            each = read_scenario(find(name))
            typer.echo(f"{name:17} {each.seconds:4g} s  {each.about}")
        typer.echo(f"{_FLEET:17} {_FLEET_SECONDS:4} s  {_ABOUT_FLEET}")
        return
    if scenario == _FLEET and not Path(_FLEET).is_file():
        if config or ladder or fleet or hysteresis is not None or port or report or print_:
            fail("The fleet drill has no scenario file, and takes only --ray and --json.", BAD_USAGE)
        _drill_fleet(ray, as_json)
    name = scenario or rehearsal.DEFAULT_SCENARIO
    with reporting_mistakes():
        document = find(name)
        if print_:
            typer.echo(shipped_text(name) if name in shipped() else read_text(Path(name)), nl=False)
            return
        plan = plan_scenario(document, rehearsal.subject_of(config, ladder, fleet))
    rehearsal.check_report(report, scenario, config)
    if hysteresis is not None:
        note = f"promotion_hysteresis is set to {hysteresis}."
        plan = replace(plan, fleet=plan.fleet.with_hysteresis(hysteresis), notes=(*plan.notes, note))

    from fallback_ladder.loadtests.drill.host import LadderHost
    from fallback_ladder.loadtests.drill.process import DrillError
    from fallback_ladder.loadtests.drill.progress import showing
    from fallback_ladder.loadtests.drill.run import drill

    try:
        with showing(plan) as watcher:
            result = drill(plan, LadderHost(ray or plan.fleet.replicas > 1), port, watcher)
    except DrillError as error:
        fail(error)
    except KeyboardInterrupt:
        fail("Stopped before the end, so nothing was judged.", _INTERRUPTED)
    rehearsal.conclude(result, as_json, report)


def _drill_fleet(ray: bool, as_json: bool) -> NoReturn:
    import msgspec
    import uvloop

    from fallback_ladder.loadtests.drill.process import DrillError
    from fallback_ladder.loadtests.findings import verdicts
    from fallback_ladder.loadtests.fleet.run import drill_fleet

    try:
        findings = uvloop.run(drill_fleet(ray, lambda trial: typer.echo(f"Trying: {trial}", err=True)))
    except DrillError as error:
        fail(error)
    except KeyboardInterrupt:
        fail("Stopped before the end, so nothing was judged.", _INTERRUPTED)
    passed = all(finding.is_met for finding in findings)
    result = {"version": 1, "simulated": True, "passed": passed, "findings": findings}
    typer.echo(msgspec.json.encode(result) if as_json else f"The servers are simulated.\n\n{verdicts(findings)}")
    raise typer.Exit(0 if passed else FAILED)
