"""Where prepared models are kept. A file gets its final name only once it is complete and on disk."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub.constants import HF_ASSETS_CACHE

from .progress import announce
from .source import HubModel, LocalCheckpoint
from .spec import Quantization

FORMAT_VERSION = 1  # raise it whenever the same checkpoint would convert to a different file


def folder() -> Path:
    return Path(HF_ASSETS_CACHE).absolute() / "fallback-ladder" / f"gguf-v{FORMAT_VERSION}"


def path_for(source: HubModel | LocalCheckpoint, quantization: Quantization) -> Path:
    if isinstance(source, HubModel):
        identity = source.name
    else:
        # A checkpoint that was edited in place converts again.
        files = sorted(file for file in source.path.iterdir() if file.suffix in (".json", ".jinja", ".safetensors"))
        files += sorted(source.path.glob("*_Pooling/config.json"))
        identity = repr([(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    label = re.sub(r"[^\w.-]", "_", source.name.rpartition("/")[2].removesuffix(".gguf"), flags=re.ASCII)[:100]
    return folder() / f"{label}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}.{quantization}.gguf"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only process that prepares `path`. The system frees the lock if its holder is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        announce("Waiting for another process that is preparing the same model")
        lock.acquire()
    try:
        for leftover in path.parent.glob(f"{glob.escape(path.name)}.*.partial"):
            leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Give a scratch path, which becomes `path` if the block succeeds."""
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
