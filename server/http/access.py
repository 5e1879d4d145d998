"""Who may call the server."""

import hashlib
import hmac
import ipaddress
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from precast.runtime.errors import SettingsError
from precast.server.errors import ApiError

KEY_VARIABLE = "PRECAST_API_KEY"


@dataclass(frozen=True, kw_only=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()
    """Those of other sites' pages that may call, or `*`."""
    hosts: tuple[str, ...] | None = ()
    """Names besides loopback's that a request may be addressed to. None allows any."""


def read_key(given: str | None) -> str | None:
    # An empty variable is usually a secret that failed to load, and must not leave the server open.
    key = os.environ.get(KEY_VARIABLE) if given is None else given
    if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
        raise SettingsError(f"The key, from --api-key or {KEY_VARIABLE}, must be visible ASCII and not empty.")
    return key and key.strip()


def read_origins(given: tuple[str, ...]) -> tuple[str, ...]:
    origins = tuple(origin.lower().removesuffix("/") for origin in given)
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
            raise SettingsError(f"{origin!r} is not an origin, such as https://example.com:8443, or *.")
    return origins


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


class Guard:
    """Middleware that keeps out web pages which the user merely visits, and callers without the key."""

    def __init__(self, app: ASGIApp, access: Access, public: Collection[str]) -> None:
        self._app = app
        self._access = access
        self._public = public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                self._check_host(headers.get("host", ""))
                self._check_origin(headers.get("origin"), headers.get("host", ""))
                if scope["path"] not in self._public:
                    self._check_key(headers)
            except ApiError as error:
                app = error.response(scope)
        await app(scope, receive, send)

    def _check_host(self, host: str) -> None:
        """Refuse an unknown host name. By DNS rebinding, a page on another site could look like the same origin."""
        if self._access.hosts is None or not host:
            return
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if not is_loopback(name) and name not in self._access.hosts:
            message = f"This server does not answer to the host {host[:100]!r}. Allow it with --allow-host."
            raise ApiError(403, message, code="host_not_allowed")

    def _check_origin(self, origin: str | None, host: str) -> None:
        allowed = self._access.origins
        if origin not in (None, f"http://{host}", f"https://{host}", *allowed) and "*" not in allowed:
            message = f"Pages from {origin!r:.100} may not call this server. Allow them with --allow-origin."
            raise ApiError(403, message, code="origin_not_allowed")

    def _check_key(self, headers: Headers) -> None:
        if self._access.api_key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Digests are compared, so that the time taken says nothing of the key's length either.
        expected = hashlib.sha256(self._access.api_key.encode()).digest()
        if not any(hmac.compare_digest(hashlib.sha256(key.encode("latin-1")).digest(), expected) for key in offered):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
