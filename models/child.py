"""The parent's handle on one worker process (see worker.py).

A process, unlike a thread, can be stopped in mid-download, gives its memory back and crashes alone.
"""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Literal

from .spec import ModelError, ModelSpec

REPLY_MARK = "ladder-reply "
_LINES_QUOTED = 2  # llama.cpp gives the cause first, and then each caller says that it failed
_LOG_PREFIX = re.compile(r"^[\d.]+ E (\w+ +)?\w+: ")

_FORCED = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "GGML_NO_BACKTRACE": "1",  # or a crash waits for a debugger
}
_DEFAULTS = {
    "HF_HUB_VERBOSITY": "error",
    "OPENBLAS_NUM_THREADS": "1",  # numpy multiplies no matrices here
    # A thread that spins while it waits takes the core from the thread it waits for when the machine is busy.
    "GOMP_SPINCOUNT": "1000",
}


def child_environment(environment: Mapping[str, str]) -> dict[str, str]:
    # LLAMA_* variables are meant for some other llama.cpp, and can turn on logging of prompts.
    return _DEFAULTS | {name: value for name, value in environment.items() if not name.startswith("LLAMA_")} | _FORCED


class Child:
    """`reply` and `wait` belong to one thread; `end` may be called from any."""

    def __init__(
        self, task: Literal["prepare", "serve"], spec: ModelSpec, environment: Mapping[str, str], **details: object
    ) -> None:
        self._task = task
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if task == "serve" else None,
                env=child_environment(environment),
                start_new_session=True,  # out of reach of Ctrl-C: the parent drains first
                errors="replace",
            )
        except OSError as error:
            raise ModelError(f"Cannot start the model's process: {error}. Check memory and process limits.") from None
        self.pid = self._process.pid
        job = {"task": task, "spec": asdict(spec), "parent": os.getpid(), **details}
        assert self._process.stdin
        # Anyone can read a command line, so the key goes by pipe. `reply` reports an early death.
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            print(json.dumps(job), file=pipe)

    def reply(self) -> dict[str, str]:
        """Wait until the model is prepared, or being served."""
        output: list[str] = []
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(REPLY_MARK):
                reply: dict[str, str] = json.loads(line.removeprefix(REPLY_MARK))
                if "error" in reply:
                    raise ModelError(reply["error"])
                if "failure" not in reply:
                    return reply
                output.append(reply["failure"])
                break
            if line.strip() and len(output) < _LINES_QUOTED:
                output.append(_LOG_PREFIX.sub("", line.strip()))
        else:
            output.append(f"its process {self.wait()}")
        raise ModelError(
            f"Cannot {self._task} the model: {'; '.join(output).rstrip('.')}. "
            "Check that its files are sound and that there is enough memory."
        )

    def wait(self) -> str:
        """Wait for the process to end, and say how it did."""
        status = self._process.wait()
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"

    def end(self) -> None:
        if self._task == "prepare":  # it has partial files to delete; a server has nothing to save
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()
        assert self._process.stdout
        self._process.stdout.close()
