"""The server's side of local inference."""

import contextlib

import numpy as np
import pytest
from websockets.sync.client import connect

from safe_external_env.core.capabilities import Capabilities
from safe_external_env.core.turns import SOLO
from safe_external_env.remote import wire
from safe_external_env.samplers.interface import handle_of
from testkit.envs import eventually
from testkit.policies import COMMANDS, MIXED
from testkit.servers import COMMAND, READING, Server, answering, sample_snapshot

from ..raw import PATIENCE

pytest.importorskip("onnxruntime")


@contextlib.contextmanager
def local_client(server, **sampling):
    """Yields a function that sends a message in MessagePack, and returns the next one."""

    def ask(kind, **fields):
        if kind:
            socket.send(wire.Encoder(True).encode({"type": kind, "episode": "a", **fields}))
        return wire.decode(socket.recv(PATIENCE), True)[0]

    with answering(server, snapshot=sample_snapshot(5), **sampling), connect(server.address, proxy=None) as socket:
        ask("hello", version=1, link_timeout=600)
        ask("start")
        yield ask


def decision(version):
    """For the sample policy, as docs/protocol.md describes it."""
    state = np.zeros((1, 4), np.float32)
    return {
        "action": [np.zeros(2, np.float32), np.zeros((), np.int32), np.zeros(2, np.int32)],
        "seen": [np.zeros(14, np.float32)],
        "outputs": [np.zeros(13, np.float32), state, state],
        "version": version,
    }


def test_restored_weights_are_sent_though_their_version_is_lower():
    server = Server(COMMANDS, MIXED)
    with local_client(server) as ask:
        assert ask("get_policy") == {"type": "policy", "policy": sample_snapshot(5).to_bytes()}
        for version in (2, 2):
            handle_of(server).snapshots.publish(sample_snapshot(version), True)
            assert ask("get_policy", wait=True)["policy"] == sample_snapshot(version).to_bytes()


def test_a_decided_step_goes_through_an_override_and_keeps_its_decision_and_latency():
    class Watching(Server):
        def log_action(self, episode_id, observation, action):
            seen.append(observation["gear"])
            super().log_action(episode_id, observation, action)

    seen, server = [], Watching(COMMANDS, MIXED)
    handle_of(server).step_queue.drain_latencies()
    with local_client(server) as ask:
        for latency in (0.25, "soon", float("nan"), -1):
            reply = ask("log_action", observation=READING, action=COMMAND, decision=decision(4), latency=latency)
            assert reply["type"] == "ok"
        eventually(lambda: len(server.steps) == 4)
    assert seen == [1] * 4
    assert {(step.chooser, step.decisions[SOLO].version) for step in server.steps[:4]} == {("policy", 4)}
    assert list(handle_of(server).step_queue.drain_latencies()[0]) == [0.25]


@pytest.mark.parametrize("trains", [True, False])
def test_a_decision_of_another_network_is_refused_only_if_it_would_be_trained_on(trains):
    with local_client(Server(COMMANDS, MIXED), capabilities=Capabilities(trains=trains)) as ask:
        assert ask("get_policy").get("serves", False) is not trains
        reply = ask("log_action", observation=READING, action=COMMAND, decision={**decision(4), "outputs": []})
        assert reply["type"] == ("error" if trains else "ok")
