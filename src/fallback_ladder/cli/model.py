"""`ladder model`: the CPU rung by itself."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from fallback_ladder.cli.shared import BAD_USAGE, fail
from fallback_ladder.models import DEFAULT_MODEL, ModelError, ModelProcess, ModelSpec, Quantization, check_port, prepare
from fallback_ladder.models.spec import DEFAULT_CONTEXT_TOKENS, MAX_SLOTS
from fallback_ladder.rungs.loopback import is_loopback

app = typer.Typer(
    help="Prepare or serve the CPU model by itself.\n\n\b\nExample:\n  ladder model serve", no_args_is_help=True
)

Model = Annotated[
    str,
    typer.Argument(
        metavar="[MODEL]", help="A hub repository, owner/repo/file.gguf, a checkpoint folder or a .gguf file."
    ),
]
QuantizationOption = Annotated[Quantization, typer.Option(help="8-bit or 4-bit weights.", case_sensitive=False)]


@app.command()
def quantize(model: Model = DEFAULT_MODEL, quantization: QuantizationOption = "q8_0") -> None:
    """Download and convert a model ahead of time, and print the path of its GGUF file.

    \b
    Example:
      ladder model quantize HuggingFaceTB/SmolLM2-135M-Instruct --quantization q4_0
      ladder model quantize sentence-transformers/all-MiniLM-L6-v2
    """
    spec = _spec(model, quantization)
    try:
        with _interruptible():
            typer.echo(prepare(spec))
    except ModelError as error:
        fail(error)
    except KeyboardInterrupt:
        fail("Stopped before the model was ready.")


@app.command()
def serve(
    model: Model = DEFAULT_MODEL,
    quantization: QuantizationOption = "q8_0",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8080,
    context_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Context per slot.", show_default=f"{DEFAULT_CONTEXT_TOKENS}, at most the model's"),
    ] = None,
    slots: Annotated[int, typer.Option(min=1, max=MAX_SLOTS, help="Requests answered at once.")] = ModelSpec.slots,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback with no key.")
    ] = False,
) -> None:
    """Serve a model on the CPU with an OpenAI-compatible API. If LADDER_API_KEY is set, clients must send it.

    \b
    Example:
      ladder model serve ./model.gguf --port 8080
    """
    spec = _spec(model, quantization, context_tokens, slots)
    key = os.environ.get("LADDER_API_KEY")
    if key is not None and not key.strip():
        fail("LADDER_API_KEY is empty. Set it to a key, or unset it.", BAD_USAGE)
    if not (key or allow_anonymous or _resolves_to_loopback(host)):
        fail(
            f"Anyone who can reach {host} could use the model. Set LADDER_API_KEY, or pass --allow-anonymous.",
            BAD_USAGE,
        )
    process = ModelProcess(spec, host=host, port=port, api_key=key and key.strip())
    log = logging.getLogger("fallback_ladder.models")
    log.propagate = False
    log.handlers = [logging.NullHandler()]  # a failure to start is reported once, below
    try:
        with _interruptible():
            check_port(host, port)  # before a download that may take minutes
            process.start()
            process.wait_settled()
            if problem := process.problem:
                fail(problem)
            log.handlers = [logging.StreamHandler()]
            log.setLevel(logging.INFO)
            typer.echo(f"Serving {model} at {process.url}/v1 (Ctrl-C to stop)")
            threading.Event().wait()
    except ModelError as error:
        fail(error)
    except KeyboardInterrupt:
        pass
    finally:
        process.stop()


def _spec(model: str, quantization: Quantization, context_tokens: int | None = None, slots: int = 1) -> ModelSpec:
    try:
        return ModelSpec(model, quantization, context_tokens, slots)
    except ModelError as error:
        fail(error, BAD_USAGE)


def _resolves_to_loopback(host: str) -> bool:
    try:
        return all(is_loopback(str(found[4][0])) for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        fail(f"{host!r} is not a known host name or address. Check --host.", BAD_USAGE)


@contextmanager
def _interruptible() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
