"""One model server's address, with a rung's credentials and body rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from fallback_ladder.rungs.codec import dumps, loads
from fallback_ladder.rungs.config.schema import BodyRules, ServerRung
from fallback_ladder.rungs.transport.connection import Address, header_lines
from fallback_ladder.rungs.transport.failure import CONNECTION_ERRORS, Failure, Kind, from_connection, from_response
from fallback_ladder.rungs.transport.pools import read_up_to

MAX_PAGE_BYTES = 8 * 2**20
_OWN_HEADERS = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "fallback-ladder"}


@dataclass(frozen=True)
class Upstream:
    url: str
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)
    model: str | None = None
    engine: str | None = None
    rules: BodyRules = field(default_factory=BodyRules)

    @classmethod
    def of(cls, rung: ServerRung, url: str) -> "Upstream":
        headers = {name: value.get_secret_value() for name, value in rung.headers.items()}
        if rung.api_key:
            headers["authorization"] = f"Bearer {rung.api_key.get_secret_value()}"
        return cls(url, headers, rung.model, rung.engine, rung.body)

    @cached_property
    def headers(self) -> dict[str, str]:
        return {**_OWN_HEADERS, **self.credentials}

    @cached_property
    def chat(self) -> URL:
        return self.api("/chat/completions")

    @cached_property
    def completions(self) -> URL:
        return self.api("/completions")

    @cached_property
    def address(self) -> Address:
        return Address(self.chat.raw_host or "", self.chat.port or 0, self.chat.scheme == "https")

    def head(self, route: str) -> bytes:
        """The start of a POST to one of the API's routes, as it goes on the wire."""
        if route not in self._heads:
            url = self.api(route)
            lines = header_lines({"host": url.host_port_subcomponent or "", "accept": "*/*", **self.headers})
            self._heads[route] = f"POST {url.raw_path_qs} HTTP/1.1\r\n".encode() + lines
        return self._heads[route]

    @cached_property
    def _heads(self) -> dict[str, bytes]:
        return {}

    def api(self, path: str) -> URL:
        base = URL(self.url)
        return base.with_path(base.raw_path + path, encoded=True, keep_query=True)

    def root(self, path: str) -> URL:
        """A route beside the API, such as /health."""
        base = URL(self.url)
        return base.with_path(base.raw_path.removesuffix("/v1") + path, encoded=True, keep_query=True)

    def encode(self, body: dict[str, Any]) -> bytes:
        rules = self.rules
        if rules.drop or rules.rename or rules.set:
            kept = {rules.rename.get(name, name): value for name, value in body.items() if name not in rules.drop}
            body = kept | rules.set
        return dumps(body)


class Page(NamedTuple):
    body: bytes
    headers: Mapping[str, str]

    def json(self) -> Any:
        try:
            return loads(self.body)
        except ValueError:
            return None


@dataclass(frozen=True)
class Caller:
    """The router's own small calls to a server. They raise Failure."""

    server: Upstream
    session: aiohttp.ClientSession

    async def get(self, url: URL) -> Page:
        return await self._call("GET", url, None)

    async def find(self, path: str) -> Page:
        """A route beside the API that this kind of server may not have. If it has not, the page is empty."""
        try:
            return await self.get(self.server.root(path))
        except Failure as failure:
            if failure.error is None:
                raise
            return Page(b"", {})

    async def post(self, url: URL, body: dict[str, Any]) -> Page:
        return await self._call("POST", url, self.server.encode(body))

    async def _call(self, method: str, url: URL, data: bytes | None) -> Page:
        try:
            call = self.session.request(method, url, data=data, headers=self.server.headers, allow_redirects=False)
            async with call as response:
                body = await read_up_to(response, MAX_PAGE_BYTES)
        except CONNECTION_ERRORS as error:
            raise from_connection(error) from None
        if not 200 <= response.status < 300:
            raise from_response(response.status, body)
        if len(body) > MAX_PAGE_BYTES:
            raise Failure(Kind.FAILED, f"{url.name} is larger than {MAX_PAGE_BYTES // 2**20} MiB")
        return Page(body, response.headers)
