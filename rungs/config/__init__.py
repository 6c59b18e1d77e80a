"""The ladder file. `read_document` and `validate` serve any other YAML that users write."""

from fallback_ladder.rungs.config.document import Document, parse_document, read_document
from fallback_ladder.rungs.config.problems import ConfigError, Problem, printable, suggest
from fallback_ladder.rungs.config.schema import (
    CacheRung,
    Key,
    Ladder,
    LocalRung,
    ModelRung,
    Policy,
    Rung,
    ServerRung,
    Settings,
    SimilarRung,
    StaticRung,
    Timings,
)
from fallback_ladder.rungs.config.source import Source, builtin_settings, load
from fallback_ladder.rungs.config.validate import Section, mistake, validate

__all__ = [
    "CacheRung",
    "ConfigError",
    "Document",
    "Key",
    "Ladder",
    "LocalRung",
    "ModelRung",
    "Policy",
    "Problem",
    "Rung",
    "Section",
    "ServerRung",
    "Settings",
    "SimilarRung",
    "Source",
    "StaticRung",
    "Timings",
    "builtin_settings",
    "load",
    "mistake",
    "parse_document",
    "printable",
    "read_document",
    "suggest",
    "validate",
]
