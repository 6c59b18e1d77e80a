"""The routes that send a request down a ladder."""

from collections.abc import Callable
from typing import NamedTuple

from fallback_ladder.router.dialects.base import Dialect
from fallback_ladder.rungs.protocols.base import Protocol
from fallback_ladder.rungs.protocols.chat import CHAT
from fallback_ladder.rungs.protocols.text import TEXT


class Api(NamedTuple):
    protocol: Protocol  # what the servers get
    dialect: Callable[[], Dialect] = Dialect  # what the client speaks


APIS = {
    "/v1/chat/completions": Api(CHAT),
    "/v1/completions": Api(TEXT),
}
