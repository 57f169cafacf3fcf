"""The envs whose episodes are driven by clients on other machines."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
from collections.abc import Collection
from functools import partial
from ssl import SSLContext
from typing import Any, Literal

from ...core.notices import logger
from ...env import SafeExternalEnv
from ...multi_agent_env import SafeExternalMultiAgentEnv
from ...samplers.interface import handle_of
from ...values import arguments
from .access import Access
from .pauses import RigPauses
from .remote_driver import RemoteDriver
from .rigs import Rigs
from .server_socket import ServerSocket
from .sessions import Sessions


class PolicyServer(SafeExternalEnv):
    """An env that serves ``connect``, ``PolicyClient`` and clients in other languages.

    It listens from the moment that a sampler first needs a step, so a copy that RLlib builds only for its spaces
    takes no port. ``max_concurrent`` holds over all clients, and a slot stays taken until its client's hook has
    returned or the connection is lost. ``action_timeout`` binds the clients too. In reports and logs, an episode's id
    begins with its connection's number, as in ``client-3/``.

    A subclass's overrides of the driver's methods see each client's calls, on several threads at once. They may block,
    and must guard what they share. Steps of local inference come through ``log_action``, and count as the driver's if
    an override changes them.

    Args:
        host: The address to listen at. Any but loopback needs a ``token``.
        port: 0 takes any that is free; ``address`` then tells which.
        token: The secret that clients must have. It also keys TLS, so whoever has it can pose as this server. Any
            host but loopback needs 16 characters or more. Unlike ``connect``, the server reads no variable for it.
        operator_token: The secret for the commands ``status``, ``pause`` and ``resume``. A server that has a ``token``
            refuses them without it.
        ssl: False turns TLS off, for a proxy in front or for clients in other languages. A context with your own
            certificate loaded takes the place of the TLS that the token keys.
        origins: The web pages that may connect, such as ``["https://game.example"]``.
        dismiss_clients: At a clean close, tell the connected clients not to wait for it to come back. After a
            signal or an uncaught exception they still wait, since the trainer may be restarted.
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
        operator_token: str | None = None,
        ssl: SSLContext | Literal[False] | None = None,
        origins: Collection[str] = (),
        dismiss_clients: bool = False,
        **env_arguments: Any,
    ) -> None:
        # The names are mangled, so that a subclass may use any of its own.
        self.__server_socket = ServerSocket(host, port, Access(host, token, operator_token, ssl, origins))
        self.__dismiss_clients = arguments.switch(dismiss_clients, "dismiss_clients")
        self.__starting = threading.RLock()
        self.__listening: socket.socket | None = None
        super().__init__(action_space, observation_space, max_concurrent, **env_arguments)
        self.__rigs = Rigs(handle_of(self).clock)
        self.__pauses = RigPauses(handle_of(self), RemoteDriver(self), self.__rigs)
        handle_of(self).paused_rigs = self.__pauses.names

    @property
    def address(self) -> str:
        """What a client connects to, such as ``ws://127.0.0.1:9900``."""
        return self.__server_socket.address

    def start(self) -> None:
        """Take the port, and start serving.

        Raises:
            OSError: The port is taken.
        """
        with self.__starting:
            if self.__listening is not None:
                return
            listening = self.__listening = self.__server_socket.bind()
            try:
                super().start()
            except Exception:
                self.__listening = None
                listening.close()
                raise

    def pause(self, *, abort: bool = False, rig: str | None = None) -> None:
        """Have each start wait for ``resume``, up to its ``timeout``. Open episodes may finish.

        The rigs hold the pause too, so it outlasts a restart of the trainer or of a rig, but not of both at once.

        Args:
            abort: Abort the open episodes now. Each client runs its hooks when it hears of that.
            rig: Pause only the rig of this name, as ``status`` shows it. It stays paused if it connects again.
        """
        rig, abort = arguments.rig_name(rig, "rig"), arguments.switch(abort, "abort")
        self.__pauses.pause(rig, "the trainer called pause()", abort, wait=True)
        if rig is not None and self.__listening is not None and rig not in self.__rigs.by_name:
            logger.warning("%s It is paused if it connects.", self.__rigs.no_such_rig(rig))

    def resume(self, rig: str | None = None) -> None:
        """End the pause of one rig, even while all others stay paused; or, with no ``rig``, every pause.

        That includes a pause that a connected rig has made itself, as with ``max_aborts``.
        """
        self.__pauses.resume(arguments.rig_name(rig, "rig"))

    def _connected_rigs(self) -> list[str]:
        """For the progress that ``train`` shows. Any thread may call it."""
        return [rig.name for rig in self.__rigs.named(None) if rig.addresses]

    def __dismisses(self) -> bool:
        return self.__dismiss_clients and handle_of(self).lifecycle.closed_in_order

    async def run(self) -> None:
        listening = self.__listening
        assert listening is not None, "A sampler starts the server. By hand, call start() and not run()."
        with listening, contextlib.closing(Sessions(self, self.__rigs, self.__pauses)) as sessions:
            warn = partial(handle_of(self).notices.rationed, "refused connection")
            serving = asyncio.ensure_future(
                self.__server_socket.serve(listening, sessions.admit, warn, self.__dismisses)
            )
            stopped = asyncio.ensure_future(sessions.env_stopped.wait())
            try:
                await asyncio.wait([serving, stopped], return_when=asyncio.FIRST_COMPLETED)
                await sessions.send_last_replies()
            finally:
                stopped.cancel()
                serving.cancel()
                await asyncio.wait([serving, stopped])
            if not serving.cancelled():
                serving.result()


class MultiAgentPolicyServer(PolicyServer, SafeExternalMultiAgentEnv):
    """A ``PolicyServer`` whose values are dicts by agent id, as on ``SafeExternalMultiAgentEnv``."""
