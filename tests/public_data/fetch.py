"""Downloads the public files that some tests read into .shared/, for a checkout that has no ../shared.

    uv run tests/public_data/fetch.py

Each file is pinned by commit and checksum in sources.yaml. It has been tested against a loopback server only.
"""

import hashlib
from pathlib import Path
from typing import Annotated, NamedTuple

import httpx
import typer
import yaml

HERE = Path(__file__).resolve().parent


class Pin(NamedTuple):
    name: str
    address: str
    sha256: str

    def matches(self, content):
        return hashlib.sha256(content).hexdigest() == self.sha256


def pins(sources=HERE / "sources.yaml"):
    return [
        Pin(name, f"/{source['repository']}/{source['commit']}/{file['path']}", file["sha256"])
        for source in yaml.safe_load(sources.read_text())["sources"]
        for name, file in source["files"].items()
    ]


def fetch(http, pin, target):
    """Returns what went wrong, if anything. A file appears only when it is whole and right."""
    if target.exists() and pin.matches(target.read_bytes()):
        return None
    try:
        response = http.get(pin.address)
    except httpx.HTTPError as error:
        return f"{type(error).__name__}: {error}"
    if not response.is_success:
        return f"HTTP {response.status_code}"
    if not pin.matches(response.content):
        return "its checksum is not the pinned one"
    target.parent.mkdir(parents=True, exist_ok=True)
    (partial := target.with_name(f".{target.name}.part")).write_bytes(response.content)
    partial.replace(target)
    return None


def main(
    folder: Annotated[Path, typer.Option(help="Where to put the files.")] = HERE.parents[1] / ".shared",
    base_url: Annotated[
        str, typer.Option(help="GitHub's raw files, or a mirror.")
    ] = "https://raw.githubusercontent.com",
    sources: Annotated[Path, typer.Option(exists=True, help="The list of files.")] = HERE / "sources.yaml",
):
    """Download the tests' public data. Files that are already there are kept."""
    wanted, failures = pins(sources), 0
    with httpx.Client(base_url=base_url, follow_redirects=True, timeout=30) as http:
        for pin in wanted:
            if problem := fetch(http, pin, folder / pin.name):
                failures += 1
                typer.echo(f"{base_url}{pin.address}: {problem}", err=True)
    typer.echo(f"{len(wanted) - failures} of {len(wanted)} files are in {folder}.")
    raise typer.Exit(bool(failures))


if __name__ == "__main__":
    typer.run(main)
