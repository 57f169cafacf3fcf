"""Who may connect, and how: the two tokens, TLS, and the web pages that are allowed."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from ssl import SSLContext
from typing import Literal

from .. import tls, tokens
from ..connection import checked_token
from ..wire import WireError


class Access:
    """A client drives its own episodes. An operator sees and pauses everyone's, so needs a token of its own.

    It keeps only digests, so that no token shows in a debugger or a crash report. The arguments are the server's.

    Attributes:
        context: For connections that begin with TLS. None if the server takes none.
        needs_tls: A plain connection gets no further than the health check. That is not so where only operators have
            a token, since the clients then have nothing to key TLS with.
        scheme: Of the server's address. TLS that is keyed by a token keeps ``ws``.
    """

    def __init__(
        self,
        host: str,
        token: str | None = None,
        operator_token: str | None = None,
        ssl: SSLContext | Literal[False] | None = None,
        origins: Collection[str] = (),
    ) -> None:
        if not isinstance(host, str):
            raise TypeError(f"host must be a name or an address, such as '127.0.0.1', but it is {host!r}.")
        if not (ssl is None or ssl is False or isinstance(ssl, SSLContext)):
            raise TypeError(
                "ssl must be None, for TLS that is keyed by the token; False, for no TLS; or an ssl.SSLContext with "
                f"your certificate loaded. But it is {ssl!r}."
            )
        check_tokens(host, token, operator_token, keyed=ssl is None)
        if isinstance(origins, str) or not all(isinstance(origin, str) for origin in origins):
            raise TypeError(f"origins must be a list such as ['https://game.example'], but it is {origins!r}.")
        self.origins = frozenset(origins)
        self._client_digest = None if token is None else _digest(token)
        self._operator_digest = None if operator_token is None else _digest(operator_token)
        keys = {name: key for name, key in ((tls.CLIENT, token), (tls.OPERATOR, operator_token)) if key is not None}
        self.context = tls.server_context(keys) if ssl is None and keys else ssl or None
        self.needs_tls = bool(ssl) or (ssl is None and token is not None)
        self.scheme = "wss" if ssl else "ws"

    @property
    def has_token(self) -> bool:
        return self._client_digest is not None

    def check_client(self, token: object) -> None:
        if self._client_digest is not None and not _matches(token, self._client_digest):
            raise WireError("The token is wrong or missing. Pass the one that the server was given as token=.")

    def check_operator(self, token: object) -> None:
        if self._operator_digest is not None:
            if not _matches(token, self._operator_digest):
                raise WireError(
                    "The operator's token is wrong or missing, and a client's token is not enough. Set "
                    f"{tokens.OPERATOR} to the one that the server was given as operator_token=."
                )
        elif self._client_digest is not None:
            raise WireError(
                "This server has a token but no operator_token, so it takes no operators. Start it with "
                f"operator_token=, and set {tokens.OPERATOR} to the same."
            )


def check_tokens(host: str, token: str | None, operator_token: str | None, keyed: bool) -> None:
    """Raise if they would not protect a server at ``host``. With ``keyed``, they are the keys of its TLS."""
    checked_token(token)
    checked_token(operator_token, "operator_token")
    if token is not None and token == operator_token:
        raise ValueError(
            "operator_token is the same as token, so every client could see and pause the others. Make another "
            "with secrets.token_urlsafe()."
        )
    if _is_loopback(host):
        return
    if token is None:
        raise ValueError(
            f"host={host!r} lets other machines in, so it needs a token. Make one with "
            "secrets.token_urlsafe(), and pass it as token= to the server and to each client."
        )
    for name, value in (("token", token), ("operator_token", operator_token)):
        if keyed and value is not None and len(value) < tls.SHORTEST_PUBLIC_TOKEN:
            raise ValueError(
                f"host={host!r} lets other machines in, and any of them could guess so short a {name} offline. Make "
                f"one of {tls.SHORTEST_PUBLIC_TOKEN} characters or more with secrets.token_urlsafe()."
            )


def _matches(token: object, digest: bytes) -> bool:
    # Digests are compared, so that the time does not tell the token's length either.
    return type(token) is str and hmac.compare_digest(_digest(token), digest)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
