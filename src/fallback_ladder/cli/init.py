"""`ladder init`: print a file to start from."""

from importlib.resources import files
from typing import Annotated

import typer

from fallback_ladder.cli.render import Target


def command(
    target: Annotated[
        Target | None,
        typer.Option(help="Give the rungs machines, for `ladder render`.", case_sensitive=False),
    ] = None,
) -> None:
    """Print a commented ladder file to start from.

    \b
    Example:
      ladder init > ladder.yaml
    """
    path = f"deploy/starters/{target.canonical}.yaml" if target else "rungs/config/starter.yaml"
    typer.echo(files("fallback_ladder").joinpath(path).read_text("utf-8"), nl=False)
