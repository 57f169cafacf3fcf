"""A ``PolicyServer`` on any free port, and a thread that answers its steps in place of a trainer."""

import contextlib
import socket
import threading

import pytest

from safe_external_env import MultiAgentPolicyServer, PolicyServer
from safe_external_env.core.turns import SOLO
from safe_external_env.samplers.interface import STOPS, handle_of

from .envs import ACTIONS, OBSERVATIONS
from .policies import COMMANDS, MIXED, SAMPLE, needs

PATIENCE = 30
MODES = ["remote", pytest.param("local", marks=needs("onnxruntime"))]
READING = {"speed": [1, 2], "gear": 1, "arm": ([1, 2], [[0, 1], [2, 3]])}
COMMAND = {"valve": (1, [1, 3]), "pump": [5, 0]}


class Server(PolicyServer):
    """On any free port. Keeps the reports of its hook."""

    def __init__(self, actions=ACTIONS, observations=OBSERVATIONS, port=0, **options):
        super().__init__(actions, observations, port=port, **options)
        self.reports = []

    def on_episode_closed(self, report):
        self.reports.append(report)

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])


class MultiServer(Server, MultiAgentPolicyServer):
    pass


def echo(step):
    """The action is the observation's first number, so that an answer names its question."""
    return {agent: int(turn.observation[0]) % 10 for agent, turn in step.turns.items() if not turn.done}


@contextlib.contextmanager
def answering(server, policy=echo, capabilities=None, snapshot=None, on_step=None):
    """Sample ``server`` in a thread, into ``server.steps``. Clearing ``server.sampling`` is an update."""
    handle = handle_of(server)
    server.steps, server.sampling = [], threading.Event()
    server.sampling.set()

    def sample():
        with contextlib.suppress(*STOPS):
            while server.sampling.wait():
                for step in handle.take(handle.clock.now() + 0.02, bulk=True):
                    server.sampling.wait()
                    (on_step or server.steps.append)(step)
                    if step.needs_answer:
                        handle.answer([step], [policy(step)])

    if capabilities:
        handle.attach(capabilities)
    handle.snapshots.publish(snapshot, True)
    handle.begin()
    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.close()
        server.sampling.set()
        thread.join()


def sample_snapshot(version=0):
    from safe_external_env.policies import Snapshot

    snapshot = Snapshot.from_bytes(SAMPLE.read_bytes())
    snapshot.version = version
    return snapshot


def local_server(mode="local", on_step=None, **options):
    """A server with the spaces of the sample policy, which in local mode it gives out."""
    snapshot = sample_snapshot() if mode == "local" else None
    return answering(Server(COMMANDS, MIXED, **options), lambda step: {SOLO: COMMAND}, None, snapshot, on_step)


@contextlib.contextmanager
def reserved_port():
    """Held but not listened at, so that only the server under test can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


_RESERVED = contextlib.ExitStack()


def free_port():
    """It stays reserved until this process ends. A Ray that starts before the server would otherwise take it."""
    return _RESERVED.enter_context(reserved_port())
