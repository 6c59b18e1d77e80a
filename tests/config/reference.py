"""The lists of fields in docs/ladder-file.md, from the models that read the file."""

import re
from typing import get_args

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from fallback_ladder.rungs.config import Settings, schema

_LIST = re.compile(r"(<!-- (fields|names): (\w+)((?: - \w+)*) -->\n).*?(<!-- end -->)", re.DOTALL)


def sections(annotation=Settings):
    """Every model that a ladder file can hold, by name."""
    if not (isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel)):
        return {name: model for inner in get_args(annotation) for name, model in sections(inner).items()}
    inner = [sections(field.annotation) for field in annotation.model_fields.values()]
    return {annotation.__name__: annotation} | {name: model for found in inner for name, model in found.items()}


def listed(page):
    return {match[3] for match in _LIST.finditer(page)}


def with_lists(page):
    """Fill in each `<!-- fields: Model -->`, or `Model - Base` for the fields that it adds to or changes in Base.

    `<!-- names: Model -->` gives only their names, and leaves the descriptions to the schema.
    """
    models = sections() | {name: getattr(schema, name) for name in ("Timings", "BaseRung", "ModelRung")}

    def filled(match):
        start, form, model, bases, end = match.groups()
        shown = {item for base in bases.split(" - ")[1:] for item in _items(models[base]).values()}
        items = {name: item for name, item in _items(models[model]).items() if item not in shown}
        lines = items.values() if form == "fields" else [", ".join(f"`{name}`" for name in items)]
        return "\n".join([start.rstrip(), *lines, end])

    return _LIST.sub(filled, page)


def _items(model):
    properties = model.model_json_schema()["properties"]
    kind_first = sorted(model.model_fields.items(), key=lambda item: item[0] != "kind")
    return {name: _item(name, field, properties[name]) for name, field in kind_first}


def _item(name, field, described):
    assert field.description, f"{name} has no description"
    if name == "kind":
        return f"- `kind: {field.default}`: {field.description}"
    notes = "; ".join(filter(None, [_choices(described), _default(field)]))
    return f"- `{name}`{f' ({notes})' if notes else ''}: {field.description}"


def _choices(described):
    if options := described.get("anyOf"):
        return " or ".join(filter(None, map(_choices, options)))
    if described.get("type") == "array":
        inner = _choices(described["items"])
        return f"list of {inner}" if inner else "list"
    if "const" in described:
        return f"may be `{described['const']}`"
    return ", ".join(f"`{choice}`" for choice in described.get("enum", ()))


def _default(field):
    if field.is_required():
        return "required"
    if field.default_factory or isinstance(field.default, BaseModel) or field.default in (None, ()):
        return ""
    if isinstance(field.default, frozenset):
        return f"default `[{', '.join(sorted(field.default))}]`"
    value = to_jsonable_python(field.default)
    return f"default `{str(value).lower() if isinstance(value, bool) else value}`"
