"""Refuses a connection to any host but this one, in each Python that has this folder on its path.

Ray 2.2 has no setting for loopback. Each of its processes picks an address by connecting a socket to a
public one, and takes 127.0.0.1 if that is refused.
"""

import errno
import socket

_connect = socket.socket.connect


def connect(self, address):
    if self.family in (socket.AF_INET, socket.AF_INET6) and address[0] not in ("127.0.0.1", "::1", "localhost"):
        raise PermissionError(errno.EPERM, f"The tests stay on 127.0.0.1, and may not connect to {address[0]}")
    _connect(self, address)


socket.socket.connect = connect
