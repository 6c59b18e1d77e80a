"""Programs and reference files that some tests need. Where one is absent, those tests skip and say so."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LADDER = [sys.executable, "-m", "fallback_ladder"]


def missing(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; .ci/run installs it")


def program(name):
    """The path of a program on PATH, or among those that `.ci/run` installs."""
    found = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if not found:
        missing(name)
    return found


def shared(*parts):
    """A reference file or folder, from ../shared or from what tests/public_data/fetch.py downloaded."""
    for folder in (ROOT.parent / "shared", ROOT / ".shared"):
        if (path := folder.joinpath(*parts)).exists():
            return path
    name = "/".join(parts)
    if name.startswith("captures"):
        pytest.skip("../shared/captures is absent; these responses of real servers are not public data")
    pytest.skip(f"../shared/{name} is absent; `uv run tests/public_data/fetch.py` downloads the public data")


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]
