"""A server that a test works by hand, to see exactly what a client sends, and to answer as no real server would."""

import queue
import threading

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from safe_external_env.remote import wire
from safe_external_env.values.space_codec import describe
from testkit.envs import ACTIONS, OBSERVATIONS
from testkit.servers import PATIENCE


class Scripted:
    def __init__(self, actions=ACTIONS, observations=OBSERVATIONS, ignored=("beat", "safe")):
        self._ignored = ignored
        self._spaces = {"action_space": describe(actions), "observation_space": describe(observations)}
        self._received, self._sockets = queue.SimpleQueue(), []
        self._server = serve(self._read, "127.0.0.1", 0, max_size=None, close_timeout=0.1)
        self._thread = threading.Thread(target=self._server.serve_forever, daemon=True)
        self.address = f"ws://127.0.0.1:{self._server.socket.getsockname()[1]}"

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._thread.join()
        for socket in self._sockets:
            socket.close()

    def receive(self):
        """The client's next message that is not ignored."""
        return self._received.get(timeout=PATIENCE)

    def expect(self, kind):
        """As ``receive``, and it must be of that type."""
        message = self.receive()
        assert message["type"] == kind, message
        return message

    def send(self, kind, **fields):
        self._sockets[-1].send(wire.Encoder(binary=True).encode({"type": kind, **fields}))

    def reply(self, kind, answer="ok", **fields):
        """Answer the next request, and return it."""
        request = self.expect(kind)
        self.send(answer, episode=request["episode"], **fields)
        return request

    def welcome(self, **fields):
        """Returns the hello."""
        hello = self.expect("hello")
        usual = {"version": 1, "multi_agent": False, "realtime": False, "idle_timeout": None, "lacks": {}}
        self.send("welcome", **{**usual, **self._spaces, **fields})
        return hello

    def disconnect(self):
        self._sockets[-1].close()

    def _read(self, socket):
        self._sockets.append(socket)
        try:
            for frame in socket:
                for message in wire.decode(frame, True):
                    if message["type"] not in self._ignored:
                        self._received.put(message)
        except ConnectionClosed:
            pass
