"""The envs whose episodes are driven by clients on other machines."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Collection
from functools import partial
from ssl import SSLContext
from typing import Any

from ...env import SafeExternalEnv
from ...multi_agent_env import SafeExternalMultiAgentEnv
from .listener import Door
from .sessions import Sessions

_LOOK_FOR_STOP = 0.05


class PolicyServer(SafeExternalEnv):
    """An env that serves ``connect``, ``PolicyClient`` and clients in other languages.

    It listens from the moment that a sampler first needs a step, so a copy that RLlib builds only for its spaces
    takes no port. ``max_concurrent`` holds over all clients.

    Args:
        host: The address to listen at. Any but loopback needs a ``token``.
        port: 0 takes any that is free; ``address`` then tells which.
        token: The secret that clients must show.
        ssl: A server's context with its certificate loaded, for TLS.
        origins: The web pages that may connect, such as ``["https://game.example"]``.
        env_arguments: As for ``SafeExternalEnv``.
    """

    def __init__(
        self,
        action_space: Any,
        observation_space: Any,
        max_concurrent: int | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 9900,
        token: str | None = None,
        ssl: SSLContext | None = None,
        origins: Collection[str] = (),
        **env_arguments: Any,
    ) -> None:
        self.__door = Door(host, port, token, ssl, origins)
        self.__starting = threading.RLock()
        self.__listener: socket.socket | None = None
        super().__init__(action_space, observation_space, max_concurrent, **env_arguments)

    @property
    def address(self) -> str:
        """What a client connects to, such as ``ws://127.0.0.1:9900``."""
        return self.__door.address

    def start(self) -> None:
        """Take the port, and start serving.

        Raises:
            OSError: The port is taken.
        """
        with self.__starting:
            if self.__listener is not None:
                return
            listener = self.__listener = self.__door.bind()
            try:
                super().start()
            except Exception:
                self.__listener = None
                listener.close()
                raise

    async def run(self) -> None:
        parts, listener = self._safe_external_env, self.__listener
        assert listener is not None, "A sampler starts the server. By hand, call start() and not run()."
        with listener:
            warn = partial(parts.lifecycle.notices.rationed, "stranger")
            serving = asyncio.ensure_future(self.__door.serve(listener, Sessions(parts).admit, warn))
            try:
                # Polled, since a thread that waited for it would keep the interpreter from exiting.
                while not serving.done() and not parts.lifecycle.closed:
                    await asyncio.wait([serving], timeout=_LOOK_FOR_STOP)
            finally:
                serving.cancel()
                await asyncio.wait([serving])
            if not serving.cancelled():
                serving.result()


class MultiAgentPolicyServer(PolicyServer, SafeExternalMultiAgentEnv):
    """A ``PolicyServer`` whose values are dicts by agent id, as on ``SafeExternalMultiAgentEnv``."""
