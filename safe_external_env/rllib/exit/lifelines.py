"""Notices at once that another process has ended, on any machine, by a lifeline: an idle connection to its port.

The peer's kernel keeps the connection up and ends it, so a peer that is busy or suspended is never taken for dead.
"""

from __future__ import annotations

import errno
import selectors
import socket
import threading

Address = tuple[str, int]

SILENCE = 10  # Seconds after which a machine that answers nothing counts as gone.
_LOOK_EVERY = 0.25  # At the event that ends the watch.
_RECONNECT_AFTER = 0.005
_NO_PEER = (errno.ECONNREFUSED, errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)


def hold(address: Address, until: threading.Event) -> bool:
    """Wait for ``until``. False if the peer goes first. Raises ``OSError`` if it cannot be watched."""
    reached = False
    while not until.is_set():
        try:
            with socket.create_connection(address, SILENCE) as connection:
                reached = True
                _wait_for_hangup(connection, until)
        except (ConnectionResetError, ConnectionAbortedError, BrokenPipeError):
            reached = True
        except OSError as error:
            if not reached:
                raise  # It may be alive behind a firewall.
            if isinstance(error, socket.timeout) or error.errno in _NO_PEER:
                return False
            until.wait(_LOOK_EVERY)  # Our own trouble, such as no descriptor left.
        # A server also hangs up on a client that says nothing, so only the next attempt tells.
        until.wait(_RECONNECT_AFTER)
    return True


def refuses(address: Address) -> bool:
    """Whether it is certain that nothing serves ``address``."""
    try:
        socket.create_connection(address, _LOOK_EVERY).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _wait_for_hangup(connection: socket.socket, until: threading.Event) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    idle = "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE"  # The name on macOS.
    for option, value in ((idle, 1), ("TCP_KEEPINTVL", 1), ("TCP_KEEPCNT", SILENCE - 1)):
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    with selectors.DefaultSelector() as selector:  # A timeout on the socket would raise as a dead machine does.
        selector.register(connection, selectors.EVENT_READ)
        while not until.is_set():
            if selector.select(_LOOK_EVERY) and not connection.recv(4096):
                return
