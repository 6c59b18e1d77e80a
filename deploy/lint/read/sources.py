"""Find and read the inputs: files, folders and standard input."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from fallback_ladder.deploy.lint.finding import Finding
from fallback_ladder.deploy.lint.manifest import Manifest
from fallback_ladder.deploy.lint.read.documents import read_contents, unreadable
from fallback_ladder.deploy.lint.read.silence import Comment
from fallback_ladder.deploy.lint.read.tree import parse
from fallback_ladder.rungs.config import ConfigError, Problem
from fallback_ladder.rungs.config.document import decode
from fallback_ladder.rungs.config.yaml_tree import Unreadable

STDIN = "<stdin>"
MAX_BYTES = 512 * 1024 * 1024

_SUFFIXES = (".yaml", ".yml", ".json")
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_LOOKS_LIKE_A_MANIFEST = re.compile(r"""\bapiVersion["']?\s*:""")


@dataclass
class Reading:
    files: int = 0
    manifests: list[Manifest] = field(default_factory=list)
    unreadable: list[Finding] = field(default_factory=list)
    comments: list[tuple[str, Comment]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ladder_files: list[str] = field(default_factory=list)

    def add(self, raw: bytes, name: str, *, was_named: bool = True) -> None:
        """A folder holds all sorts of YAML and JSON. There, a broken file counts only if it may be a manifest."""
        self.files += 1
        try:
            text = decode(raw, name)
        except ConfigError as error:
            if was_named or b"apiVersion" in raw:
                problem = error.problems[0]
                self.unreadable.append(unreadable(name, problem.line or 1, problem.message, problem.fix))
            return
        if not was_named and "kind" not in text and "apiVersion" not in text:
            return
        contents = read_contents(text, name)
        self.manifests += contents.manifests
        self.comments += [(name, comment) for comment in contents.comments]
        if was_named or _LOOKS_LIKE_A_MANIFEST.search(text):
            self.unreadable += contents.unreadable
        if was_named and contents.is_ladder_file:
            self.ladder_files.append(name)


def read_paths(paths: Iterable[str]) -> Reading:
    """Raises ConfigError for a path that cannot be read, and where a clean result would mean nothing."""
    reading = Reading()
    sizes: dict[str, int] = {}
    for path in dict.fromkeys(paths):
        if path == "-":
            reading.add(_read_standard_input(), STDIN)
            continue
        is_folder = os.path.isdir(path)
        for file in _files_in(Path(path), reading.notes) if is_folder else [path]:
            raw = _read(file)
            if (real := os.path.realpath(file)) not in sizes:
                sizes[real] = len(raw.strip())
                reading.add(raw, file, was_named=not is_folder)
    if sizes and len(sizes) == reading.files and not any(sizes.values()):
        _refuse(file, "is empty", "check that the command that wrote it succeeded")
    if reading.ladder_files and not reading.manifests:
        fix = "lint what it renders: ladder render FILE --target gke | ladder lint -"
        _refuse(reading.ladder_files[0], "is a ladder file, not a manifest", fix)
    return reading


def _read_standard_input() -> bytes:
    raw = _within_limit(sys.stdin.buffer.read(MAX_BYTES + 1), STDIN) if sys.stdin else b""
    if not raw:
        _refuse(STDIN, "is empty", "check that the command before the pipe succeeded")
    return raw


def _read(file: str) -> bytes:
    try:
        with open(file, "rb") as stream:
            return _within_limit(stream.read(MAX_BYTES + 1), file)
    except (OSError, ValueError) as error:
        _refuse(file, f"cannot be read: {getattr(error, 'strerror', None) or error}", "check the path")


def _within_limit(raw: bytes, name: str) -> bytes:
    if len(raw) > MAX_BYTES:
        _refuse(name, f"is over the limit of {MAX_BYTES >> 20} MiB", "lint fewer kinds or namespaces at a time")
    return raw


def _files_in(top: Path, notes: list[str]) -> list[str]:
    def refuse(error: OSError) -> None:
        _refuse(str(error.filename), f"cannot be read: {error.strerror}", "check its permissions")

    found: list[Path] = []
    patches: set[str] = set()
    for where, folders, names in os.walk(top, onerror=refuse):
        folder = Path(where)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "node_modules")
        if "Chart.yaml" in names and "templates" in folders:
            folders.remove("templates")
            notes.append(f"Skipped {folder / 'templates'}. To check it: helm template {folder} | ladder lint -")
        for name in (name for name in _KUSTOMIZATIONS if name in names):
            if listed := {os.path.realpath(folder / patch) for patch in _patches(folder / name)}:
                patches |= listed
                notes.append(
                    f"Skipped the patches of {folder}. To check them: kubectl kustomize {folder} | ladder lint -"
                )
        found += [folder / name for name in sorted(names) if name.lower().endswith(_SUFFIXES) and name[0] != "."]
    if not found:
        _refuse(str(top), "holds no .yaml, .yml or .json file", "check the path")
    return [str(file) for file in found if file.is_file() and os.path.realpath(file) not in patches]


def _patches(kustomization: Path) -> Iterator[str]:
    """A patch is part of an object, and would be reported for all that it leaves out."""
    try:
        roots = parse(decode(_read(str(kustomization)), str(kustomization)), 1)
    except (ConfigError, Unreadable):
        return
    for root in roots:
        for patch in (*root["patches"], *root["patchesStrategicMerge"]):
            if (path := patch.text or patch["path"].text) and path.isprintable():
                yield path


def _refuse(name: str, message: str, fix: str) -> NoReturn:
    raise ConfigError([Problem(name, None, (), message, fix)]) from None
