"""The program a child process runs: read one job from stdin, do it, print one reply (see child.py)."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from .child import REPLY_MARK
from .spec import ModelError, ModelSpec


def main() -> None:
    if not (line := sys.stdin.readline()):
        return  # the parent died first
    job = json.loads(line)
    threading.Thread(target=_die_with, args=(job["parent"],), daemon=True).start()
    try:
        {"prepare": _prepare, "serve": _serve}[job["task"]](ModelSpec(**job["spec"]), job)
    except ModelError as error:
        _reply(error=str(error))
    except Exception as error:
        _reply(failure=f"{type(error).__name__}: {error}")


def _die_with(parent: int) -> None:
    # Unlike PR_SET_PDEATHSIG this works on macOS; unlike a pipe, a fork of the parent cannot keep it alive.
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def _prepare(spec: ModelSpec, job: dict[str, Any]) -> None:
    from .obtain import obtain

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind, which deletes partial files
    try:
        path = obtain(spec)
    finally:
        # The parent answers any reply with SIGTERM, and an exit raised inside an exit prints a traceback.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _reply(path=str(path))


def _serve(spec: ModelSpec, job: dict[str, Any]) -> None:
    from .header import read_header

    path = Path(job["path"])
    if read_header(path).task == "generate":
        from .server import start_server
    else:
        from .encoder_server import start_server

    _server = start_server(spec, path, job["host"], job["port"], job["api_key"])
    # llama.cpp's own handlers would end the server and leave this process looking alive.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    _reply()
    # From here on its messages can quote requests.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    threading.Event().wait()


def _reply(**fields: str) -> None:
    os.write(sys.stdout.fileno(), f"\n{REPLY_MARK}{json.dumps(fields)}\n".encode())


if __name__ == "__main__":
    main()
