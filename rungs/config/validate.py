"""Check a document against a pydantic model, and say what is wrong in the file's own terms."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

from fallback_ladder.rungs.config.document import Document
from fallback_ladder.rungs.config.problems import ConfigError, FieldPath, Problem, suggest
from fallback_ladder.rungs.config.units import conversion_fix

Model = TypeVar("Model", bound=BaseModel)

_EXPECTED = {
    "int": ("must be a whole number", "write digits only, such as 3"),
    "float": ("must be a number", "write it with no unit and a dot for decimals, such as 1.5"),
    "finite": ("must be a finite number", "write one such as 30"),
    "bool": ("must be true or false", "write `true` or `false`"),
    "string": ("must be text", "give one value, in quotes if it has brackets or a colon"),
    "list": ("must be a list", "write [a, b], or one `- item` to a line"),
    "dict": ("must be a mapping", "write `name: value` lines, indented beneath it"),
}
_EXPECTED |= {"tuple": _EXPECTED["list"], "frozen": _EXPECTED["list"], "model": _EXPECTED["dict"]}


class Section(BaseModel):
    """Part of a file: unknown fields are errors, and no input is ever echoed."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


def mistake(message: str, fix: str) -> PydanticCustomError:
    """The error for a validator to raise."""
    return PydanticCustomError("mistake", "{message}", {"message": message, "fix": fix})


def validate(model: type[Model], document: Document) -> Model:
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        details = error.errors()
    # A misspelt required field is one mistake, not two.
    misspelt = {(*item["loc"][:-1], _fix_for_unknown(model, item)) for item in details if _is_unknown(item)}
    problems = [
        _explain(model, document, item)
        for item in details
        if item["type"] != "missing" or (*item["loc"][:-1], f"did you mean `{item['loc'][-1]}`?") not in misspelt
    ]
    raise ConfigError(dict.fromkeys(problems))


def _is_unknown(error: ErrorDetails) -> bool:
    return error["type"] == "extra_forbidden"


def _explain(model: type[BaseModel], document: Document, error: ErrorDetails) -> Problem:
    kind, context = error["type"], error.get("ctx", {})
    path = _path_in_file(document, error)
    if _is_unknown(error):
        return document.problem(path, "unknown field", _fix_for_unknown(model, error))
    if kind == "missing":
        return document.problem(path, "is required", f"add `{path[-1]}:` with a value")
    converted = conversion_fix(error["input"], next((part for part in reversed(path) if isinstance(part, str)), ""))
    if kind == "mistake":
        return document.problem(path, context["message"], converted or context["fix"])
    if kind in ("literal_error", "enum"):
        choices = re.findall(r"'([^']*)'", context["expected"]) or [context["expected"]]
        return document.problem(path, f"must be {context['expected']}", suggest(str(error["input"]), choices))
    if error["input"] is None:
        return document.problem(path, "has no value", "give it one, or delete the line")
    if kind in ("too_short", "string_too_short"):
        return document.problem(path, "is empty", "give it a value, or delete it")
    if kind.endswith(("_type", "_parsing", "_number")) and (expected := _EXPECTED.get(kind.split("_")[0])):
        return document.problem(path, expected[0], converted or expected[1])
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return document.problem(path, message, "change the value" if kind != "value_error" else "")


def _path_in_file(document: Document, error: ErrorDetails) -> FieldPath:
    """Pydantic's location, less the union tags and list positions that the file does not show."""
    path: FieldPath = ()
    for part in error["loc"]:
        if (*path, part) in document.lines:
            path = (*path, part)
    return (*path, error["loc"][-1]) if error["type"] == "missing" else path


def _fix_for_unknown(root: type[BaseModel], error: ErrorDetails) -> str:
    name = str(error["loc"][-1])
    models = [root]
    for part in error["loc"][:-1]:
        fields = [model.model_fields[str(part)] for model in models if part in model.model_fields]
        inner = [found for field in fields for found in _models_in(field.annotation)]
        tagged = [m for m in models if "kind" in m.model_fields and m.model_fields["kind"].default == part]
        models = inner or tagged or models
    hint: str | None = getattr(models[0], "hints", {}).get(name)
    return hint or suggest(name, [field.alias or known for known, field in models[0].model_fields.items()])


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
