"""`ladder serve`"""

import json
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from fallback_ladder.cli.shared import (
    BAD_USAGE,
    DEFAULT_FILE,
    ConfigFile,
    LadderFile,
    fail,
    named_file,
    read_source,
    reporting_mistakes,
)

if TYPE_CHECKING:
    from fallback_ladder.router.observe.view import Json

_EXAMPLES: dict[str, tuple[str, "Json"]] = {
    "generate": ("chat/completions", {"messages": [{"role": "user", "content": "Say hello."}]}),
    "embed": ("embeddings", {"input": "Hello."}),
    "rerank": ("rerank", {"query": "A greeting", "documents": ["Goodbye.", "Hello."]}),
}
_NO_HAPROXY = (
    "Ray has no HAProxy here, so requests pass through its Python proxy, at about 14 times the CPU. "
    "--no-ray avoids that cost."
)


def command(
    file: LadderFile = None,
    config: ConfigFile = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 picks a free one.")] = 8000,
    replicas: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Copies of the router, on Ray.")] = 1,
    address: Annotated[
        str | None, typer.Option(metavar="RAY", help="An existing Ray cluster to run on: HOST:PORT, or auto.")
    ] = None,
    no_ray: Annotated[bool, typer.Option("--no-ray", help="Run in this one process.")] = False,
) -> None:
    """Serve the ladder. With no file, serve the built-in one.

    Ctrl-C or SIGTERM lets open requests finish; a second one ends them.

    \b
    Examples:
      ladder serve
      LADDER_H100_URL=http://gpu-box:8000 ladder serve
      ladder serve ladder.yaml --host 0.0.0.0 --replicas 2
    """
    file = named_file(file, config)
    if no_ray and (replicas > 1 or address):
        fail("--replicas and --address need Ray. Leave out --no-ray.", BAD_USAGE)
    from fallback_ladder.router.hosts.listening import HostError
    from fallback_ladder.rungs.config import Source

    if file is None and not (DEFAULT_FILE.exists() or DEFAULT_FILE.is_symlink()):
        typer.echo(f"There is no {DEFAULT_FILE} here, so this is the built-in ladder. `ladder init` starts one.")
        source = Source.builtin()
    else:
        source = read_source(file or DEFAULT_FILE)

    def ready(url: str, status: "Json") -> None:
        typer.echo(_summary(url, status, has_keys=bool(source.settings(secrets=False).keys)))

    try:
        with reporting_mistakes():
            if no_ray:
                from fallback_ladder.router.hosts import plain

                plain.serve(source, host, port, ready)
            else:
                from fallback_ladder.router.hosts import ray_driver, ray_settings

                if not (address or ray_settings.has_haproxy()):
                    typer.echo(_NO_HAPROXY)
                typer.echo("Starting Ray Serve. --no-ray starts sooner.", err=True)
                ray_driver.serve(source, host, port, replicas, address, ready)
    except HostError as error:
        fail(error)


def _summary(url: str, status: "Json", has_keys: bool) -> str:
    from fallback_ladder.rungs.config import printable

    lines = [f"Serving on {url}/v1, with a status page at {url}/"]
    for name, ladder in status["ladders"].items():
        lines.append(f"  {name}")
        width = max(len(rung["name"]) for rung in ladder["rungs"])
        for rung in ladder["rungs"]:
            endpoint = rung["endpoints"][0] if rung["endpoints"] else {}
            detail = rung["reason"] or endpoint.get("model") or ""
            detail += " (simulated)" if endpoint.get("simulated") else ""
            lines.append(f"    {rung['name']:{width}}  {rung['state']:4}  {detail}".rstrip())
    first = next(iter(status["ladders"]))
    route, fields = _EXAMPLES[status["ladders"][first]["task"]]
    body = {"model": first, **fields}
    key = ' -H "Authorization: Bearer $LADDER_API_KEY"' if has_keys else ""
    lines += ["Try it:", f"  curl -i {url}/v1/{route}{key} -d {shlex.quote(json.dumps(body))}"]
    return "\n".join(map(printable, lines))
