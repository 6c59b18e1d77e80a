"""`ladder lint`: check node manifests, offline."""

import re
import sys
from typing import Annotated

import typer

from fallback_ladder.cli.shared import BAD_USAGE, FAILED, fail, reporting_mistakes


def command(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH...", help="Files or folders of YAML or JSON; - is standard input."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="IDS", help="Silence these rules, as in C12,C19. May be repeated.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 on a warning, as on an error.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as a JSON list.")] = False,
    rules: Annotated[bool, typer.Option("--rules", help="Describe every rule, and check nothing.")] = False,
) -> None:
    """Find mistakes in ComputeClasses, Karpenter NodePools and the workloads that use them.

    Contacts no cluster. To silence a rule in a file, write: # ladder-lint: ignore C12

    \b
    Examples:
      ladder lint manifests/
      kubectl get computeclasses -o yaml | ladder lint -
    """
    from fallback_ladder.deploy.lint import RULES, lint_paths, output
    from fallback_ladder.rungs.config import printable

    if rules:
        if paths or ignore or strict or as_json:
            fail("--rules takes no path and no other option.", BAD_USAGE)
        typer.echo("\n".join(map(output.describe, RULES.values())))
        return
    ignored = set(re.findall(r"[^\s,]+", " ".join(ignore or ()).upper()))
    if unknown := sorted(ignored - RULES.keys()):
        fail(f"There is no rule {printable(unknown[0])}. The rules are: {', '.join(RULES)}", BAD_USAGE)
    if not paths and (not sys.stdin or sys.stdin.isatty()):
        fail("Name a file or a folder, or pipe manifests in: ladder lint manifests/", BAD_USAGE)
    with reporting_mistakes():
        report = lint_paths(paths or ["-"], ignored)

    for note in report.notes:
        typer.echo(printable(note), err=True)
    if as_json:
        typer.echo(output.as_json(report))
    else:
        typer.echo("\n".join([*map(output.as_text, report.findings), output.summary(report)]))
    if any(each.severity == "error" or (strict and each.severity == "warning") for each in report.findings):
        raise typer.Exit(FAILED)
