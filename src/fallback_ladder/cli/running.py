"""How `ladder status` and `ladder drain` reach a running router."""

import os
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from fallback_ladder.cli.shared import BAD_USAGE, fail
from fallback_ladder.rungs.loopback import is_loopback

Json = dict[str, Any]
DEFAULT_URL = "http://127.0.0.1:8000"
KEY_VARIABLE = "LADDER_API_KEY"
TIMEOUT_SECONDS = 10

RouterUrl = Annotated[str, typer.Option("--url", metavar="URL", help="The router's address, with or without /v1.")]


class RouterError(Exception):
    def __init__(self, message: str, code: str | None = None) -> None:
        """`code` is the router's own, if it answered."""
        super().__init__(printable(message))
        self.code = code


class Router:
    def __init__(self, url: str) -> None:
        """Exits with status 2 if the address or the key cannot be used."""
        import httpx2

        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            fail(f"{KEY_VARIABLE} holds a character that cannot go in a header.", BAD_USAGE)
        try:
            self.url = _base(url)
            address = httpx2.URL(self.url)
        except (ValueError, httpx2.InvalidURL):
            fail(f"--url must be an address such as {DEFAULT_URL}. A key goes in {KEY_VARIABLE}.", BAD_USAGE)
        is_tls = address.scheme == "https"  # loading the certificates would be a tenth of the command's time
        self._http = httpx2.Client(
            base_url=address,
            headers={"authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=TIMEOUT_SECONDS,
            verify=is_tls,
            # A proxy from the environment would reach its own loopback, and see the key.
            transport=httpx2.HTTPTransport(verify=is_tls) if is_loopback(address.host) else None,
        )

    def call(self, method: str, path: str, expected: str, body: Json | None = None) -> Json:
        """The answer, which must hold the field `expected`. Raises RouterError."""
        import httpx2

        try:
            response = self._http.request(method, path, json=body)
        except httpx2.TimeoutException:
            raise RouterError(f"{self.url} did not answer within {TIMEOUT_SECONDS} s.") from None
        except httpx2.RequestError as error:
            raise RouterError(f"Cannot reach a router at {self.url} ({error}). Is that the right --url?") from None
        try:
            answer = response.json()
        except ValueError:
            answer = None
        match answer:
            case dict() if response.is_success and expected in answer:
                return answer
            case {"error": {"code": "invalid_api_key"}} if not self._key:
                raise RouterError(f"This router has keys. Put an admin key in {KEY_VARIABLE}.", "invalid_api_key")
            case {"error": {"code": "invalid_api_key" | "admin_required" as code, "message": str(message)}}:
                raise RouterError(f"{KEY_VARIABLE} was refused. {message}", code)
            case {"error": {"code": str(code), "message": str(message)}} if code != "unknown_route":
                raise RouterError(message, code)
        raise RouterError(f"{self.url} did not answer as a router does (HTTP {response.status_code}). Check --url.")


def printable(text: str) -> str:
    """Keep a server's words from steering the terminal. Importing `rungs.config` for this would slow the start."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _base(url: str) -> str:
    parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or "@" in parts.netloc:
        raise ValueError
    parts.hostname.encode("idna")
    path = parts.path.rstrip("/").removesuffix("/ladder/status").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"
