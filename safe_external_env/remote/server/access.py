"""Who may connect: the two tokens, and the web pages that are allowed."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from collections.abc import Collection

from ..connection import checked_token
from ..wire import WireError


class Access:
    """A client drives its own episodes. An operator sees and pauses everyone's, so needs a token of its own.

    It keeps only digests, so that no token shows in a debugger or a crash report.
    """

    def __init__(
        self, token: str | None = None, operator_token: str | None = None, origins: Collection[str] = ()
    ) -> None:
        checked_token(token)
        checked_token(operator_token, "operator_token")
        if token is not None and token == operator_token:
            raise ValueError(
                "operator_token is the same as token, so every client could see and pause the others. Make another "
                "with secrets.token_urlsafe()."
            )
        if isinstance(origins, str) or not all(isinstance(origin, str) for origin in origins):
            raise TypeError(f"origins must be a list such as ['https://game.example'], but it is {origins!r}.")
        self.origins = frozenset(origins)
        self._client_digest = None if token is None else _digest(token)
        self._operator_digest = None if operator_token is None else _digest(operator_token)

    def check_host(self, host: str) -> None:
        if self._client_digest is None and not _is_loopback(host):
            raise ValueError(
                f"host={host!r} lets other machines in, so it needs a token. Make one with "
                "secrets.token_urlsafe(), and pass it as token= to the server and to each client."
            )

    def check_client(self, token: object) -> None:
        if self._client_digest is not None and not _matches(token, self._client_digest):
            raise WireError("The token is wrong or missing. Pass the one that the server was given as token=.")

    def check_operator(self, token: object) -> None:
        if self._operator_digest is not None:
            if not _matches(token, self._operator_digest):
                raise WireError(
                    "The operator's token is wrong or missing, and a client's token is not enough. Set "
                    "SAFE_EXTERNAL_ENV_OPERATOR_TOKEN to the one that the server was given as operator_token=."
                )
        elif self._client_digest is not None:
            raise WireError(
                "This server has a token but no operator_token, so it takes no operators. Start it with "
                "operator_token=, and set SAFE_EXTERNAL_ENV_OPERATOR_TOKEN to the same."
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
