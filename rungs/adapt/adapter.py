"""Find the form of one request that one server takes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import field

from fallback_ladder.rungs.adapt import forced_call, history
from fallback_ladder.rungs.adapt.hints import ENGINE_GUESSES, GUESSES, HINTS, Hint
from fallback_ladder.rungs.adapt.lessons import Case, Lessons, Pupil
from fallback_ladder.rungs.config.schema import BodyRules
from fallback_ladder.rungs.engines.plain import Engine
from fallback_ladder.rungs.opaque import Opaque
from fallback_ladder.rungs.protocols.base import Json
from fallback_ladder.rungs.protocols.generation import limit_of
from fallback_ladder.rungs.protocols.tool_calls import is_call_required
from fallback_ladder.rungs.transport.failure import Failure, Kind, NotAsAsked, ServerError

MAX_TRIES = 6  # after the first
_LONGEST_REFUSAL = 2000
# A refusal that names one of these, or another field of the body, is about what the client means.
_MEANING = frozenset({"temperature", "top_p", "top_k", "seed", "logprobs", "image", "image_url", "tools"})
_NOT_MEANING = {
    "model",
    "messages",
    "prompt",
    "stream",
    "user",
    *(name for one in HINTS.values() for name in one.fields),
}

_A_TOOL_OR_SCHEMA = re.compile(r"tools[\[.]\d|invalid (json.)?schema|schema for")
_CANNOT = r"(not|n't|no endpoints found that) (support|accept) "
_LACKS = {
    "images": re.compile(
        rf"{_CANNOT}(multi.?modal|vision|image)(?!.*format)|not an? (multi.?modal|vision)|text.only"
        r"|(multi.?modal|vision|images?|image.(inputs?|url|content)) (is |are )?(not |only |un)(supported|enabled)"
        r"|unknown variant .image_url"
    ),
    "tools": re.compile(rf"{_CANNOT}(tools|tool (use|call)|function call)(?!.* with )"),
}


class _Step(NamedTuple):
    settings: dict[str, Any]  # by hint
    refusal: str  # its words
    fields: frozenset[str]  # the others that it named


class Adapter(Opaque):
    """Call `apply` for each body that is sent, `amend` after a refusal, and `was_taken` once the answer is good.

    A step is remembered only if the server then stopped giving the refusal that led to it.
    """

    _engine: Engine
    _rules: BodyRules
    _lessons: Lessons
    _now: float
    is_cpu: bool
    changes: Sequence[str] = ()  # that the last `apply` made
    _pupil: Pupil = (None, None)
    _settings: dict[str, Any] = field(default_factory=dict)
    _steps: list[_Step] = field(default_factory=list)
    _given: Json = field(default_factory=dict)  # the last body, before any hint was changed

    def apply(self, body: Json, pupil: Pupil) -> Json:
        self._pupil, is_chat = pupil, "messages" in body
        if not self._steps:
            self._settings = self._lessons.recall(pupil, body, self._now)
            if known := (self.is_cpu and self._engine.cpu_hints) or self._engine.hints:
                self._settings = {**known, **self._settings}
            if is_chat and len(body["messages"]) > 2 and history.may_have_late_results(body["messages"]):
                self._settings["tool_results"] = "moved"
        if self._lessons.signature_bytes and is_chat:
            find = partial(self._lessons.signature, self._pupil)
            body = body | {"messages": history.with_signatures(body["messages"], find)}
        self._given = body
        if not self._settings:
            return body
        body, self.changes = self._rewritten(self._settings)
        return body

    def amend(self, failure: Failure) -> bool:
        """Whether there is another form to try."""
        if not self._given:
            return False
        words = _words(failure)
        if len(self._steps) == MAX_TRIES:  # the next request need not start again from nothing
            self._remember(words)
            return False
        fields = frozenset(re.findall(r"\w\w+", words)) & (_MEANING | self._given.keys() - _NOT_MEANING)
        current = self._rewritten(self._settings)[0]
        for names, clue in self._candidates(failure, words, fields):
            if settings := self._next_settings(names, clue, current):
                self._steps.append(_Step(settings, words, frozenset(fields & self._given.keys())))
                self._settings |= settings
                return True
        return False

    def is_about_a_hint(self, failure: Failure) -> bool:
        """Whether a refusal that `amend` could not get past is this server's quirk, and not the client's mistake."""
        return any(hint.name in self._settings for hint in _naming(_words(failure)))

    def was_taken(self) -> None:
        if self._steps:
            self._remember(None)

    def restore(self, answer: Json) -> None:
        """Make a whole answer that of the client's own request."""
        if "tool_choice=enforced" in self.changes and is_call_required(self._given):
            forced_call.restore_call(answer)

    def keep_signatures(self, extra_content: Mapping[str, Any]) -> None:
        """Given what the server attached to each of its calls, by id."""
        for call_id, extra in extra_content.items():
            if extra:
                self._lessons.keep_signature(self._pupil, call_id, extra)

    def _candidates(self, failure: Failure, words: str, fields: frozenset[str]) -> Iterator[tuple[Iterable[str], str]]:
        """Hints to change together, the likeliest first, each with the words to choose their settings by."""
        if isinstance(failure, NotAsAsked):
            yield [failure.field], ""
        is_rejected = failure.kind is Kind.REJECTED
        if not (failure.error and (is_rejected or failure.kind is Kind.FAILED)):  # a chat template may raise a 500
            return
        named = _naming(words)
        harmless = [hint.name for hint in named if hint.is_harmless]
        if is_rejected:
            for hint in named:
                yield dict.fromkeys([*harmless, hint.name]), words
            if HINTS["max_tokens"] in named and any("limit_name" in step.settings for step in self._steps):
                yield ["max_tokens"], "too high"  # the other name did not help
        else:
            yield harmless, words
        is_settled = any(hint.name in self._given or hint.name == "call_ids" for hint in named)
        if not is_rejected or is_settled or _A_TOOL_OR_SCHEMA.search(words):
            return
        # A field's name may be a plain word, or what a hint clashes with, so one try is worth it. "Tools" usually is.
        if fields - {"tools"} and any(step.refusal == words for step in self._steps):
            return
        if re.search(rf"\b{limit_of(self._given) or 'max_tokens'}\b", words):
            yield ["max_tokens"], words
        for hint in HINTS.values():
            if hint.suggested and re.search(hint.suggested, words):
                yield [hint.name], words
        for group in () if fields else GUESSES if self._engine.name == "openai" else ENGINE_GUESSES:
            if not any(step.refusal == words and step.settings.keys() & group for step in self._steps):
                yield group, ""

    def _next_settings(self, names: Iterable[str], words: str, current: Json) -> dict[str, Any]:
        """For each hint, its first setting that has not been tried and that makes a difference."""
        found = {}
        for name in names:
            tried = [step.settings[name] for step in self._steps if name in step.settings]
            for setting in HINTS[name].settings(self._given, words):
                if setting in tried:
                    continue
                body, changes = self._rewritten(self._settings | {name: setting})
                if body != current and (f"{name}={setting}" in changes or not tried):
                    found[name] = setting
                    break
        return found

    def _rewritten(self, settings: dict[str, Any]) -> tuple[Json, list[str]]:
        body, changes = self._given, []
        for name, hint in HINTS.items():
            if name in settings and not self._is_ruled(hint):
                earlier, body = body, hint.rewrite(body, settings[name])
                changes += [] if body is earlier else [f"{name}={settings[name]}"]
        return body, changes

    def _is_ruled(self, hint: Hint) -> bool:
        rules = self._rules
        renamed = () if hint.name == "max_tokens" else (*rules.rename, *rules.rename.values())
        return any(name in rules.set or name in rules.drop or name in renamed for name in hint.fields)

    def _remember(self, last_refusal: str | None) -> None:
        outcomes = [*(step.refusal for step in self._steps[1:]), last_refusal]
        for step, outcome in zip(self._steps, outcomes, strict=True):
            for name, setting in step.settings.items():
                is_proved = outcome != step.refusal and self._settings[name] == setting
                if is_proved and HINTS[name].is_lesson(self._given, step.refusal):
                    self._lessons.learn(self._pupil, Case.of(name, self._given, step.fields), setting, self._now)


def lacking_feature(error: ServerError, features: frozenset[str]) -> str | None:
    """A feature of the request that the refusal says this model does not have at all."""
    words = error.message[:_LONGEST_REFUSAL].lower()
    return next((feature for feature, lack in _LACKS.items() if feature in features and lack.search(words)), None)


def _words(failure: Failure) -> str:
    error = failure.error
    said = f"{error.param or ''} {error.message} {error.details}" if error else failure.summary
    return " ".join(said[:_LONGEST_REFUSAL].lower().split())


def _naming(words: str) -> list[Hint]:
    """The hints that these words name, in the order in which they do."""
    found = [(match.start(), hint) for hint in HINTS.values() if hint.named and (match := re.search(hint.named, words))]
    return [hint for _, hint in sorted(found, key=lambda pair: pair[0])]
