"""How long a status takes with 1,000 clients, beside 100.

python -m benchmarks.status

Each server is a process of its own, and each client has an open episode with some steps. A status is timed as the
command makes it: connect, say hello, ask, and read the reply.
"""

import argparse
import contextlib
import json
import resource
import subprocess
import sys
from functools import partial

from websockets.sync.client import connect

from .side_by_side import race, report

SERVER = """
import sys, threading
sys.modules["ray"] = None
from gymnasium.spaces import Discrete
from safe_external_env import PolicyServer, play

server = PolicyServer(Discrete(2), Discrete(2), port=0)
server.start()
print(server.address, flush=True)
threading.Thread(target=lambda: (sys.stdin.read(), server.close()), daemon=True).start()
play(server, lambda observation: 1)
"""


def ask(socket, *messages):
    """Sends them in one frame, and returns the last reply."""
    socket.send(json.dumps(messages))
    return [json.loads(socket.recv(60)) for _ in messages][-1]


def hello(**fields):
    return {"type": "hello", "version": 1, "link_timeout": 600, **fields}


@contextlib.contextmanager
def server_with(clients, steps):
    step = {"type": "get_action", "episode": "a", "observation": 0, "reward": 1, "latency": 0.001}
    server = subprocess.Popen([sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with server, contextlib.ExitStack() as sockets:
        address = server.stdout.readline().strip()
        for number in range(clients):
            socket = sockets.enter_context(connect(address, proxy=None, ping_interval=None))
            ask(socket, hello(name=f"rig {number}"), {"type": "start", "episode": "a"}, *[step] * steps)
        try:
            yield address
        finally:
            server.stdin.close()  # It closes first, or it would warn of lost connections.
            server.wait()


def status(address, clients):
    with connect(address, proxy=None, max_size=None, ping_interval=None) as socket:
        ask(socket, hello(operator=True))
        rigs = ask(socket, {"type": "status"})["rigs"]
    assert sum(rig["open_episodes"] for rig in rigs) == clients
    return 1


def main(few, many, steps, rounds):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    with server_with(few, steps) as small, server_with(many, steps) as large:
        names = f"{many:,} clients", f"{few:,} clients"
        times = race(dict(zip(names, [partial(status, large, many), partial(status, small, few)])), rounds)
    report(times, *names, target=many / few)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs=2, default=[100, 1000], metavar=("FEW", "MANY"))
    parser.add_argument("--steps", type=int, default=100, help="of each client; a rig keeps 100 latencies")
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    main(*options.clients, options.steps, options.rounds)
