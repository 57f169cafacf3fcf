"""The two ends of a link, in this process or in a child that cannot import Ray or PyTorch."""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from safe_external_env import MultiAgentPolicyServer, PolicyServer
from safe_external_env.core.turns import SOLO
from safe_external_env.samplers.interface import STOPS, handle_of
from testkit.envs import ACTIONS, OBSERVATIONS
from testkit.policies import COMMANDS, MIXED, SAMPLE, needs

ROOT = Path(__file__).parents[2]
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


def say(**facts):
    """From a child, to its ``hear``."""
    sys.__stdout__.write(json.dumps(facts) + "\n")
    sys.__stdout__.flush()


class Child:
    """Runs a function of ``module``."""

    module = "tests.remote.children"

    def __init__(self, function, *args, **kwargs):
        code = (
            f"import json, sys; sys.modules.update(ray=None, torch=None); "
            f"import {self.module} as module; args, kwargs = json.loads(sys.argv[1]); "
            f"module.{function}(*args, **kwargs)"
        )
        command = [sys.executable, "-c", code, json.dumps([args, kwargs])]
        self.process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def hear(self, patience=PATIENCE):
        facts = self._lines.get(timeout=patience)
        assert facts is not None, f"the child ended with {self.process.wait()}"
        return facts

    def heard(self):
        """What it has said so far."""
        return [facts for facts in (self._lines.get() for _ in range(self._lines.qsize())) if facts]

    def tell(self, line=""):
        """Give it the line that it is waiting for."""
        print(line, file=self.process.stdin, flush=True)

    def signal(self, name):
        os.kill(self.process.pid, getattr(signal, name))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self._reader.join()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                if line.endswith("\n"):
                    self._lines.put(json.loads(line))
        self._lines.put(None)
