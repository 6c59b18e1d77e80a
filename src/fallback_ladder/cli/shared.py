"""What several commands do alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from fallback_ladder.rungs.config import Source

DEFAULT_FILE = Path("ladder.yaml")
FAILED, BAD_USAGE = 1, 2

LadderFile = Annotated[
    Path | None, typer.Argument(metavar="[FILE]", help="The ladder file.", show_default=str(DEFAULT_FILE))
]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="The same as the FILE argument.")]


def fail(message: object, status: int = FAILED) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(status)


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    """Print what is wrong with a file and exit with status 2."""
    from fallback_ladder.rungs.config import ConfigError

    try:
        yield
    except ConfigError as error:
        fail(error, BAD_USAGE)


def named_file(argument: Path | None, config: Path | None) -> Path | None:
    """The ladder file, whether it was given as the argument or with --config."""
    if argument and config and argument != config:
        fail(f"Two ladder files were named, {argument} and --config {config}. Give only one.", BAD_USAGE)
    return argument or config


def read_source(file: Path | None) -> "Source":
    from fallback_ladder.rungs.config import Source

    if file is None and not DEFAULT_FILE.exists():
        fail(f"There is no {DEFAULT_FILE} here. Name a file, or start one: ladder init > {DEFAULT_FILE}", BAD_USAGE)
    with reporting_mistakes():
        return Source.read(file or DEFAULT_FILE)
