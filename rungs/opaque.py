"""A base for objects that are made for every request and hold its key or its prompt."""

from msgspec import Struct


class Opaque(Struct, eq=False):
    """It is as quick to make as any Struct, but its `repr` shows no field, so none can reach a log."""

    __repr__ = object.__repr__
