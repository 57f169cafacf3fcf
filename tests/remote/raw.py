"""A client that speaks the protocol by hand, and can break it."""

import contextlib
import json

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

PATIENCE = 30


class Raw:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, episode=None, **fields):
        self.socket.send(json.dumps({"type": kind, **({} if episode is None else {"episode": episode}), **fields}))

    def read(self):
        """The next message that is not a beat."""
        for _ in range(200):
            message = json.loads(self.socket.recv(PATIENCE))
            if message["type"] != "beat":
                return message
        raise AssertionError("only beats came")

    def ask(self, kind, episode=None, **fields):
        self.send(kind, episode, **fields)
        return self.read()

    def refusal(self):
        message = self.read()
        assert message["type"] == "refused", message
        return message["message"]


@contextlib.contextmanager
def connected(address, **options):
    """It has not said hello."""
    with connect(address, proxy=None, open_timeout=PATIENCE, close_timeout=1, max_size=None, **options) as socket:
        yield Raw(socket)


@contextlib.contextmanager
def greeted(address, options=None, **hello):
    with connected(address, **(options or {})) as raw:
        raw.welcome = raw.ask("hello", **{"version": 1, "link_timeout": 60, **hello})
        assert raw.welcome["type"] == "welcome", raw.welcome
        yield raw


def last_messages(raw):
    messages = []
    with contextlib.suppress(ConnectionClosed):
        while True:
            messages.append(raw.read())
    return messages
