"""What a rule is, and what it reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import cleandoc
from typing import Any, Literal, TypeVar

from fallback_ladder.deploy.lint.field import Field
from fallback_ladder.deploy.lint.manifest import Inputs, Manifest

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")
Subject = TypeVar("Subject")


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    file: str
    line: int
    message: str
    why: str
    fix: str


@dataclass(frozen=True)
class Fault:
    """A rule's complaint about one field. `severity` and `why` default to the rule's."""

    at: Field
    message: str
    fix: str
    severity: Severity | None = None
    why: str = ""


@dataclass(frozen=True)
class Rule:
    id: str
    severity: Severity
    catches: str
    why: str
    subjects: Callable[[Inputs], Iterable[Any]]
    check: Callable[[Any], Iterable[Fault]]

    def faults(self, inputs: Inputs) -> Iterable[tuple[Manifest, Fault]]:
        for subject in inputs.view(self.subjects):
            manifest = subject if isinstance(subject, Manifest) else subject.manifest
            yield from ((manifest, fault) for fault in self.check(subject))


def rule(
    rule_id: str, severity: Severity, subjects: Callable[[Inputs], list[Subject]]
) -> Callable[[Callable[[Subject], Iterable[Fault]]], Rule]:
    """Make a rule of a check. Its docstring has two paragraphs, what it catches and why that matters.

    `ladder lint --rules` prints both, and findings quote the second.
    """

    def make(check: Callable[[Subject], Iterable[Fault]]) -> Rule:
        catches, _, why = cleandoc(check.__doc__ or "").partition("\n\n")
        return Rule(rule_id, severity, " ".join(catches.split()), " ".join(why.split()), subjects, check)

    return make
