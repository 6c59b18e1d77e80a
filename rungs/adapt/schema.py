"""Whether a value fits a client's JSON Schema, in bounded time and with no network."""

from collections.abc import Callable
from contextvars import ContextVar
from itertools import count
from typing import Any

from jsonschema import Draft202012Validator, validators
from referencing import Registry

from fallback_ladder.rungs.codec import dumps

MAX_STEPS = 5000
_UNBOUNDED = ("pattern", "uniqueItems", "unevaluatedItems", "unevaluatedProperties")  # each could stall the router
_INEXACT = ("multipleOf",)  # in binary, 19.99 is no multiple of 0.01
_UNCHECKED = frozenset(_UNBOUNDED + _INEXACT)
_steps: ContextVar["count[int]"] = ContextVar("steps")


def _counted(name: str, check: Callable[..., Any]) -> Callable[..., Any]:
    def run(validator: Any, setting: Any, *others: Any) -> Any:
        if next(_steps.get()) > MAX_STEPS:
            raise TimeoutError
        is_old_form = type(setting) is bool and name.startswith("exclusive")  # draft 4's, which OpenAPI kept
        return None if name in _UNCHECKED or is_old_form else check(validator, setting, *others)

    return run


_Validator = validators.create(
    {}, {name: _counted(name, check) for name, check in Draft202012Validator.VALIDATORS.items()}
)


def breaks(value: Any, schema: Any) -> bool:
    """False unless it is sure. A schema that cannot be checked here is left to the server."""
    text = dumps(schema)
    # The library runs the patterns of the first without asking, and leaves our checks for its own under the second.
    if b'"patternProperties"' in text or text.count(b'"$schema"') > ("$schema" in schema):
        return False
    _steps.set(count())
    own = {name: part for name, part in schema.items() if name != "$schema"}
    try:
        errors = _Validator(own, registry=Registry()).iter_errors(value)
        # Since patterns go unchecked, a value may seem to fit several branches. `nullable` is OpenAPI's.
        return any(one.validator not in ("oneOf", "not") or one.context for one in errors if not _is_nullable(one))
    except Exception:  # a schema that is itself wrong fails in any way at all
        return False


def _is_nullable(error: Any) -> bool:
    return error.instance is None and isinstance(error.schema, dict) and error.schema.get("nullable") is True
