"""Local inference, with the sample policy and a server that is sampled by hand."""

import asyncio
import contextlib
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest

from safe_external_env import PolicyClient, SafeExternalEnvError
from safe_external_env.core.turns import SOLO
from safe_external_env.policies import SnapshotDecider
from safe_external_env.remote import wire
from safe_external_env.remote.client import local, relay
from safe_external_env.samplers.interface import handle_of
from testkit.envs import eventually
from testkit.policies import COMMANDS, MIXED, assert_same, needs, sample_episode
from testkit.proxy import Proxy
from testkit.servers import COMMAND, PATIENCE, READING, local_server, sample_snapshot

from ...conformance.driving import drivers_id
from ..child import Child
from ..raw import greeted
from .scripted import Scripted

pytestmark = needs("onnxruntime")


@contextlib.contextmanager
def pair(update_interval=10.0, **options):
    with (
        local_server(**options) as server,
        PolicyClient(server.address, "local", update_interval, link_timeout=PATIENCE) as client,
    ):
        yield server, client


def version_in_use(server, client):
    def own_steps():  # Those of an earlier episode may still be arriving.
        return [step for step in server.steps if drivers_id(step.episode) == episode.id]

    with client.episode() as episode:
        episode.get_action(READING)
        episode.end(None)
    eventually(lambda: len(own_steps()) == 2)
    decisions = own_steps()[0].decisions
    return decisions and decisions[SOLO].version


def test_threads_and_tasks_get_the_policys_actions_and_the_server_gets_the_decisions():
    recorded = sample_episode()

    async def as_a_task():
        async with client.episode() as episode:
            return [await episode.get_action(observation) for observation, _ in recorded]

    with pair() as (server, client):
        server.sampling.clear()
        episode = client.start_episode()
        in_a_thread = [client.get_action(episode, observation) for observation, _ in recorded]
        server.sampling.set()
        for actions in (in_a_thread, asyncio.run(as_a_task())):
            assert_same(actions, [action for _, action in recorded])
        eventually(lambda: len(server.steps) == 2 * len(recorded) + 1)
        arrived = [step for step in server.steps if step.episode is server.steps[0].episode]
        assert_same([step.actions[SOLO] for step in arrived], in_a_thread, 0)
        assert all(step.chooser == "policy" and step.decisions[SOLO].outputs for step in arrived)


def test_new_weights_are_taken_as_they_come_and_with_none_the_client_asks(caplog):
    with pair() as (server, client):
        assert version_in_use(server, client) == 0
        for version in (1, None, 2):
            handle_of(server).snapshots.publish(version and sample_snapshot(version), True)
            eventually(lambda version=version: version_in_use(server, client) == version)
    assert caplog.text.count("asked of the server") == 1


def test_without_an_update_interval_the_weights_change_only_when_asked():
    with pair(update_interval=None) as (server, client):
        assert version_in_use(server, client) == 0
        handle_of(server).snapshots.publish(sample_snapshot(1), True)
        assert [version_in_use(server, client) for _ in range(20)] == [0] * 20
        client.update_policy_weights()
        assert version_in_use(server, client) == 1


def test_an_episode_that_began_remotely_stays_so_since_its_state_is_on_the_server():
    with pair(mode="remote") as (server, client), client.episode() as episode:
        episode.get_action(READING)
        handle_of(server).snapshots.publish(sample_snapshot(1), True)
        eventually(lambda: version_in_use(server, client) == 1)
        episode.get_action(READING)
        assert server.steps[-1].actions is None
        episode.end(None)


def test_a_client_without_onnx_runtime_says_so_and_asks(monkeypatch, caplog):
    with local_server() as server:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
        with PolicyClient(server.address) as client:
            assert version_in_use(server, client) is None
    assert "onnxruntime" in caplog.text


@pytest.mark.parametrize("realtime", [False, True])
def test_a_client_that_runs_ahead_waits_unless_the_server_is_realtime(realtime, monkeypatch):
    monkeypatch.setattr(relay, "LOCAL_WINDOW", 20)

    def drive():
        with client.episode() as episode:
            for t in range(100):
                episode.get_action(READING)
                episode.log_returns(t)
                taken.append(t)
            episode.end(None)

    taken = []
    with pair(realtime=realtime) as (server, client), ThreadPoolExecutor(1) as pool:
        server.sampling.clear()
        handle_of(server).snapshots.publish(sample_snapshot(), False)
        driver = pool.submit(drive)
        if realtime:
            driver.result(PATIENCE)
        else:
            eventually(lambda: len(taken) >= 20)
            assert not wait([driver], 0.3).done
            assert len(taken) <= 42  # The window, and as many more that were decided while it was being filled.
        server.sampling.set()
        driver.result(PATIENCE)
        eventually(lambda: len(server.steps) == 101)
        assert [step.turns[SOLO].reward for step in server.steps[1:]] == list(range(100))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda step: step["decision"]["outputs"].__setitem__(0, np.zeros(1, np.float32)), "of shape"),
        (lambda step: step["decision"]["outputs"].__setitem__(1, step["decision"]["outputs"][1] * np.nan), "NaN"),
        (lambda step: step["action"].update(pump=[np.nan, 0]), "finite"),
        (lambda step: step["observation"].update(speed=[1, 2, 3]), "shape"),
        (lambda step: step.update(decision=[1]), "Bad decision"),
    ],
)
def test_a_step_with_a_wrong_shape_or_nan_is_refused(spoil, words):
    with pair() as (server, client), greeted(server.address) as raw:
        version_in_use(server, client)
        good = server.steps[0]
        decision = sample_snapshot().pack(good.decisions[SOLO])
        step = {"type": "log_action", "episode": "a", "observation": dict(READING), "action": good.actions[SOLO]}
        step["decision"] = decision
        raw.ask("start", "a")
        raw.socket.send(wire.Encoder(True).encode(step))
        assert raw.read()["type"] == "ok"
        spoil(step)
        raw.socket.send(wire.Encoder(True).encode(step))
        reply = raw.read()
        assert reply["error"] == "InvalidStepError" and words in reply["message"]
        eventually(lambda: len(server.steps) == 4)
        assert server.steps[-1].last and version_in_use(server, client) == 0


def test_a_client_that_is_never_closed_delivers_its_last_steps_at_exit():
    with local_server() as server, Child("ported", server.address) as client:
        assert client.process.wait(PATIENCE) == 0
        eventually(lambda: server.reports)
        assert (server.reports[0].outcome, server.reports[0].steps) == ("ended", 5)


@pytest.fixture
def outputs(monkeypatch):
    """Set ``outputs.spoil`` to a function, and it changes the outputs of the client's network."""
    outputs, read = SimpleNamespace(spoil=None), local.read_snapshot

    def read_and_wrap(data):
        snapshot = read(data)
        network = snapshot.network
        snapshot.network = lambda rows: (outputs.spoil or list)(network(rows))
        return snapshot

    monkeypatch.setattr(local, "read_snapshot", read_and_wrap)
    return outputs


@pytest.mark.parametrize("update_interval", [10, None])
def test_a_snapshot_that_gives_nan_is_left_for_the_server_until_the_next(outputs, update_interval, caplog):
    with pair(update_interval) as (server, client):
        with client.episode() as episode:
            episode.get_action(READING)
            outputs.spoil = lambda own: [output * np.nan for output in own]
            assert episode.get_action(READING)["pump"].tolist() == COMMAND["pump"]
            episode.end(None)
        eventually(lambda: server.reports)
        assert [version_in_use(server, client) for _ in range(3)] == [None] * 3
        outputs.spoil = None
        handle_of(server).snapshots.publish(sample_snapshot(1), True)
        eventually(lambda: version_in_use(server, client) == 1)
        assert client.episode_stats().aborted == 0
    assert caplog.text.count("Training has diverged") == 1


def test_a_snapshot_whose_steps_the_server_refuses_is_not_used_again(outputs):
    with pair() as (server, client):
        outputs.spoil = lambda own: [own[0], *(output * np.nan for output in own[1:])]
        client.get_action(client.start_episode(), READING)
        eventually(lambda: client.episode_stats().aborted)
        assert version_in_use(server, client) is None


def test_a_failure_of_the_policy_in_one_episode_does_not_cut_another_short(monkeypatch):
    held, gate, forward = threading.Event(), threading.Event(), relay.Relay.forward

    def forward_unless_held(own):
        if held.is_set():
            gate.wait(PATIENCE)
        forward(own)

    def bad_action(decider, steps, timeout):
        return [({SOLO: {**COMMAND, "pump": [np.inf, 0]}}, {})]

    monkeypatch.setattr(relay.Relay, "forward", forward_unless_held)
    with pair() as (server, client):
        good, bad = client.start_episode(), client.start_episode()
        held.set()
        client.get_action(good, READING)
        client.log_returns(good, 100)
        client.end_episode(good, READING, truncated=True)
        monkeypatch.setattr(SnapshotDecider, "__call__", bad_action)
        pytest.raises(SafeExternalEnvError, client.get_action, bad, READING)
        gate.set()
        eventually(lambda: len(server.reports) == 2)
        assert [(r.steps, r.total_reward) for r in server.reports if r.outcome == "ended"] == [(1, 100)]
        assert version_in_use(server, client) is None


def test_an_update_of_the_weights_outlasts_the_load_of_older_ones(monkeypatch):
    read, offer = local.read_snapshot, local.LocalPolicy.offer
    loading, offers = threading.Event(), []

    def slowly(data):
        snapshot = read(data)
        if snapshot.version == 1:
            loading.set()
            eventually(lambda: len(offers) == 3)
        elif snapshot.version == 2:
            time.sleep(0.2)
        return snapshot

    monkeypatch.setattr(local, "read_snapshot", slowly)
    monkeypatch.setattr(local.LocalPolicy, "offer", lambda own, message: (offer(own, message), offers.append(1)))
    with pair() as (server, client):
        assert version_in_use(server, client) == 0
        handle_of(server).snapshots.publish(sample_snapshot(1), True)
        assert loading.wait(PATIENCE)
        handle_of(server).snapshots.publish(sample_snapshot(2), True)
        client.update_policy_weights()
        assert version_in_use(server, client) == 2


@pytest.mark.parametrize(("serves", "versions"), [(False, [1, 0, 0]), (True, [1, 1, 0])])
def test_an_open_episode_takes_a_trainers_new_weights_but_not_a_replaced_file(serves, versions):
    def give_policy(version):
        server.expect("get_policy")
        server.send("policy", policy=sample_snapshot(version).to_bytes(), serves=serves)

    def start():
        started = pool.submit(client.start_episode)
        server.reply("start")
        return started.result(PATIENCE)

    def step(episode):
        client.get_action(episode, READING)
        request = server.reply("log_action")
        assert request["latency"] > 0
        return request["decision"]["version"]

    with (
        ThreadPoolExecutor(1) as pool,
        Scripted(COMMANDS, MIXED) as server,
        PolicyClient(server.address, "local", None, link_timeout=PATIENCE) as client,
    ):
        server.welcome()
        give_policy(1)
        older = start()
        first = step(older)
        updated = pool.submit(client.update_policy_weights)
        give_policy(0)  # A restored checkpoint's version is lower, too.
        updated.result(PATIENCE)
        assert [first, step(older), step(start())] == versions
        server.disconnect()


def test_sigterm_waits_for_the_last_steps_to_arrive():
    with (
        local_server(realtime=True) as server,
        Proxy(server.port, delay=0.1) as proxy,
        Child("terminated_in_mid_episode", proxy.address, 40) as client,
    ):
        assert client.process.wait(PATIENCE) == -signal.SIGTERM
        eventually(lambda: server.steps and server.steps[-1].last)
        assert [step.turns[SOLO].reward for step in server.steps[1:]] == list(range(40))
        assert "SIGTERM" in server.steps[-1].episode.reason
