"""Convert a value that was written with a unit, such as `10m`, to the plain number that its field takes."""

import re

_SECONDS = {
    name: size
    for size, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_MEGABYTES = {
    letter + ending: base**power / 1e6
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_UNITS = {"seconds": _SECONDS, "megabytes": _MEGABYTES}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}) ?([a-z]+) ?")


def conversion_fix(value: object, field: str) -> str | None:
    """For `1h30m` in `ttl_seconds`, the advice to write 5400. A field's name says which unit it takes."""
    unit = next((word for word in field.split("_") if word in _UNITS), None)
    if unit is None or not isinstance(value, str) or _PART.sub("", text := value.strip().lower()):
        return None
    parts, sizes = _PART.findall(text), _UNITS[unit]
    if not parts or any(name not in sizes for _, name in parts):
        return None
    total = sum(float(number) * sizes[name] for number, name in parts)
    return f"write {total:.12g}, which is {value.strip()} in {unit} with no unit"
