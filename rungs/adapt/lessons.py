"""What one server has refused, and what it took instead."""

from collections import OrderedDict
from typing import Any, NamedTuple

from fallback_ladder.rungs.codec import dumps, loads
from fallback_ladder.rungs.protocols.base import Json

SECONDS = 3600.0  # then the request is tried as it came once more, since servers are upgraded
MAX_SIGNATURE_BYTES = 16 * 2**20
_MAX_LESSONS = 64  # for one pupil
_ENTRY_BYTES = 200
Pupil = tuple[str | None, str | None]  # a tenant and a model


class Case(NamedTuple):
    """The requests that a lesson is about."""

    hint: str
    effort: Any  # that they ask for, if the hint is the effort
    fields: frozenset[str]  # that they have, where the refusal named these too, as in "no effort with tools"

    @classmethod
    def of(cls, hint: str, body: Json, fields: frozenset[str]) -> "Case":
        return cls(hint, body.get(hint) if hint == "reasoning_effort" else None, fields)


class Lessons:
    """Each tenant has its own, so that nothing one of them sends can change another's requests."""

    def __init__(self) -> None:
        self._settings: dict[Pupil, dict[Case, tuple[Any, float]]] = {}  # with the time at which each lapses
        self._signatures: OrderedDict[tuple[Pupil, str], bytes] = OrderedDict()  # by call id, oldest first
        self.signature_bytes = 0

    def learn(self, pupil: Pupil, case: Case, setting: Any, now: float) -> None:
        known = self._settings.setdefault(pupil, {})
        known.pop(case, None)
        known[case] = setting, now + SECONDS
        if len(known) > _MAX_LESSONS:
            del known[next(iter(known))]

    def recall(self, pupil: Pupil, body: Json, now: float) -> dict[str, Any]:
        """The setting of each hint that this body is known to need."""
        if not (known := self._settings.get(pupil)):
            return {}
        return {
            case.hint: setting
            for case, (setting, lapses) in known.items()
            if now < lapses and case.fields <= body.keys() and case == Case.of(case.hint, body, case.fields)
        }

    def summary(self, now: float) -> list[str]:
        """For status. It holds nothing that a client wrote."""
        lessons = (lesson for known in self._settings.values() for lesson in known.items())
        return sorted({f"{case.hint}={setting}" for case, (setting, lapses) in lessons if now < lapses})

    def keep_signature(self, pupil: Pupil, call_id: str, extra_content: Any) -> None:
        """The server wants it back with the call, and most clients have nowhere to keep it."""
        if (pupil, call_id) in self._signatures:
            self._forget((pupil, call_id))
        kept = self._signatures[pupil, call_id] = dumps(extra_content)
        self.signature_bytes += len(kept) + len(call_id) + _ENTRY_BYTES
        while self.signature_bytes > MAX_SIGNATURE_BYTES:
            self._forget(next(iter(self._signatures)))

    def signature(self, pupil: Pupil, call_id: str) -> Any:
        return (kept := self._signatures.get((pupil, call_id))) and loads(kept)

    def _forget(self, key: tuple[Pupil, str]) -> None:
        self.signature_bytes -= len(self._signatures.pop(key)) + len(key[1]) + _ENTRY_BYTES
