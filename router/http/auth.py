"""Who is asking."""

import hashlib
import ipaddress
from collections.abc import Mapping

from starlette.types import Scope

from fallback_ladder.router.http.errors import ApiError
from fallback_ladder.rungs.config import Key, Settings
from fallback_ladder.rungs.loopback import is_loopback


class Keyring:
    """Keys are looked up by digest, so the time taken tells nothing of how close a guess came."""

    def __init__(self, settings: Settings, is_vetted: bool) -> None:
        """`is_vetted` says that the host has already checked who can reach it."""
        self._owners = {_digest(secret.get_secret_value().encode()): key for key in settings.keys for secret in key.key}
        self._allows_anonymous = settings.allow_anonymous or is_vetted

    def identify(self, headers: Mapping[bytes, bytes], scope: Scope) -> Key | None:
        """The key of a caller who asks for a model, or None where none is set."""
        key = self.authenticate(headers, scope)
        if key and key.admin == "read":
            message = "This key has `admin: read`, so it may only read status, usage and metrics."
            raise ApiError(403, "read_only_key", message, kind="permission_error")
        return key

    def authenticate(self, headers: Mapping[bytes, bytes], scope: Scope) -> Key | None:
        """The caller's key, whatever it may do, or None where none is set."""
        if not self._owners:
            if not self._allows_anonymous and (peer := scope.get("client")) and _is_remote(peer[0]):
                message = "This router has no keys, so it serves only its own machine. Set `keys` or `allow_anonymous`."
                raise ApiError(403, "anonymous_not_allowed", message, kind="permission_error")
            return None
        token = _token(headers)
        if key := self._owners.get(_digest(token)):
            return key
        message = "The API key is not valid." if token else "Send an API key, as `Authorization: Bearer KEY`."
        error = ApiError(401, "invalid_api_key", message, kind="authentication_error")
        error.headers.append((b"www-authenticate", b"Bearer"))
        raise error

    def require_admin(self, headers: Mapping[bytes, bytes], scope: Scope, to_read: bool = False) -> None:
        key = self.authenticate(headers, scope)
        if key and not (key.admin if to_read else key.admin is True):
            message = f"This needs a key with `admin: true`{' or `admin: read`' if to_read else ''}."
            raise ApiError(403, "admin_required", message, kind="permission_error")

    def may_see_tenants(self, headers: Mapping[bytes, bytes]) -> bool:
        key = self._owners.get(_digest(_token(headers)))
        return bool(key.admin) if key else not self._owners


def position_of(key: Key, headers: Mapping[bytes, bytes]) -> int:
    """Which of its secrets was sent, counting from 1. The caller must already have been identified."""
    return [secret.get_secret_value().encode() for secret in key.key].index(_token(headers)) + 1 if key.key[1:] else 1


def _token(headers: Mapping[bytes, bytes]) -> bytes:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")


def _digest(token: bytes) -> bytes:
    return hashlib.blake2s(token).digest()


def _is_remote(peer: str) -> bool:
    try:
        ipaddress.ip_address(peer)
    except ValueError:
        return False  # a Unix socket, or a test client
    return not is_loopback(peer)
