"""The operator's end of a connection: one request about a server's rigs, and its reply."""

from __future__ import annotations

import asyncio
from ssl import SSLContext
from typing import Literal

from ..errors import LinkError
from .client.dialer import Dialer
from .wire import Message

PATIENCE = 10.0


class OperatorClient:
    """The arguments are as for ``connect``. A malformed one raises ``ValueError``."""

    def __init__(self, address: str, token: str | None, ssl: SSLContext | Literal[False] | None = None) -> None:
        self._dialer = Dialer(address, token, ssl, PATIENCE, operator=True)

    def ask(self, request: Message) -> Message:
        """Connect, send ``request``, and hang up. ``docs/protocol.md`` lists the requests and their replies.

        Raises:
            LinkError: The server cannot be reached, refuses the token, or does not answer.
            ValueError: The server knows no such rig.
        """
        reply = asyncio.run(_ask(self._dialer, request))
        if reply["type"] == "error":
            raise ValueError(reply.get("message"))
        return reply


async def _ask(dialer: Dialer, request: Message) -> Message:
    try:
        connection = await dialer.dial({})
    except LinkError:
        raise
    except OSError as error:
        raise LinkError(f"The server at {dialer.name} cannot be reached: {error}. See that it runs.") from None
    replies: asyncio.Queue[Message | None] = asyncio.Queue()
    connection.deliver_to(replies.put_nowait)
    connection.on_lost = lambda: replies.put_nowait(None)
    try:
        connection.send(request)
        reply = await asyncio.wait_for(replies.get(), PATIENCE)
        if reply is None:
            raise LinkError(f"The server at {dialer.name} did not answer: {connection.reason}.")
        return reply
    except asyncio.TimeoutError:
        raise LinkError(f"The server at {dialer.name} did not answer within {PATIENCE:g} s.") from None
    finally:
        connection.close("the operator is done")
        connection.transport.abort()
        await connection.gone
