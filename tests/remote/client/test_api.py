"""``connect`` and ``PolicyClient`` against a server that is sampled by hand."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import (
    EnvClosedError,
    EpisodeClosedError,
    InvalidStepError,
    LinkError,
    PolicyClient,
    TooManyEpisodesError,
    UnsupportedError,
    connect,
    load_recording,
)
from safe_external_env.core.listeners import Listener
from safe_external_env.core.threads import ReserveThread
from safe_external_env.core.turns import SOLO
from safe_external_env.remote.client import api as client_module
from safe_external_env.remote.client import relay
from safe_external_env.remote.client.dialer import Dialer
from safe_external_env.samplers.interface import handle_of
from testkit.envs import MultiRig, Rig, endless, eventually, obs
from testkit.servers import PATIENCE, MultiServer, Server, answering

from .scripted import Scripted


def client_of(server, **options):
    return PolicyClient(server.address, "remote", **{"link_timeout": PATIENCE, **options})


@contextlib.contextmanager
def pair(server=None, **options):
    reports = []
    with (
        answering(server or Server(**options)) as server,
        client_of(server, on_episode_closed=reports.append) as client,
    ):
        client.reports = reports
        yield server, client


def test_connect_returns_after_so_many_episodes_with_all_of_them_delivered():
    env = Rig(endless)
    with answering(Server(max_concurrent=1)) as server:
        stats = connect(env, server.address, inference_mode="remote", episodes=20)
        assert (stats.ended, stats.aborted, stats.lost_steps, server.episode_stats().ended) == (20, 0, 0, 20)
        assert [(report.steps, report.total_reward) for report in server.reports[:20]] == [(5, 5.0)] * 20
    assert env.closing.is_set() and len(env.reports) == 20


def test_connect_raises_what_run_raised_and_the_server_hears_why():
    def script(env):
        env.get_action(env.start_episode(), obs(1))
        raise KeyError("the sensor")

    with answering(Server()) as server:
        pytest.raises(KeyError, connect, Rig(script), server.address, inference_mode="remote")
        eventually(lambda: server.reports)
        assert server.reports[0].outcome == "aborted"


@pytest.mark.parametrize(
    ("env", "options", "error", "words"),
    [
        (lambda: Rig(endless), {"token": "wrong"}, LinkError, "token is wrong"),
        (lambda: Rig(endless, actions=spaces.Discrete(3)), {}, LinkError, r"Discrete\(3\).*Discrete\(10\)"),
        (lambda: MultiRig(endless), {}, LinkError, "MultiAgentPolicyServer"),
        (lambda: Rig(endless, realtime=True), {}, UnsupportedError, "realtime=True too"),
    ],
)
def test_connect_says_why_it_does_not_fit_before_any_episode(env, options, error, words):
    env = env()
    with answering(Server(token="right")) as server:
        pytest.raises(error, connect, env, server.address, **{"token": "right", **options}).match(words)
    assert env.closing.is_set() and env.episode_stats().started == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"address": 9900}, "address must be like"),
        ({"address": "ftp://127.0.0.1:1"}, "address must be like"),
        ({"inference_mode": "near"}, "'local' or 'remote'"),
        ({"link_timeout": None}, "link_timeout must be from"),
        ({"token": b"bytes"}, "token must be a string"),
        ({"name": ""}, "name must be the rig's name"),
        ({"update_interval": -1}, "update_interval must be 0 or more"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, words):
    pytest.raises(ValueError, PolicyClient, **{"address": "ws://127.0.0.1:1", **arguments}).match(words)


def test_a_client_written_for_rllib_changes_only_its_import(caplog):
    with answering(Server()) as server, PolicyClient(f"http://127.0.0.1:{server.port}") as client:
        one, two = client.start_episode(), client.start_episode("two", training_enabled=False)
        assert client.get_action([one, two], {one: obs(1), two: obs(2)}) == {one: 1, two: 2}
        client.log_returns(one, 0.5, info={"object": range(2), "array": np.ones(2)})
        client.log_action(one, obs(3), 7)
        client.update_policy_weights()
        client.end_episode(one, obs(4))
        eventually(lambda: len(server.steps) == 4)
    assert [step.episode.training_enabled for step in server.steps].count(False) == 2
    logged = next(step for step in server.steps if step.actions)
    assert (logged.actions, logged.turns[SOLO].reward) == ({SOLO: 7}, 0.5)
    np.testing.assert_equal(logged.turns[SOLO].info, {"object": "range(0, 2)", "array": np.ones(2)})
    assert caplog.text.count("The server has no snapshot") == 1
    pytest.raises(EnvClosedError, client.start_episode)


def test_the_same_client_serves_several_agents():
    with pair(MultiServer()) as (server, client):
        episode = client.start_episode()
        assert client.get_action(episode, {0: obs(1), "b": obs(2)}) == {0: 1, "b": 2}
        client.log_returns(episode, {0: 1.0, "b": 2.0}, None, {"b": True})
        assert client.get_action(episode, {0: obs(3)}) == {0: 3}
        assert server.steps[-1].turns["b"].terminated and server.steps[-1].turns["b"].reward == 2
        pytest.raises(InvalidStepError, client.get_action, episode, {range(2): obs(1)}).match("id is a number")
        eventually(lambda: server.reports)


def test_nested_spaces_and_a_1080p_frame_arrive_with_their_types():
    observations = spaces.Dict({"camera": spaces.Box(0, 255, (1080, 1920, 3), np.uint8), "gear": spaces.Discrete(3)})
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=-1)])
    frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    server = Server(actions, observations)
    with answering(server, lambda step: {SOLO: ([0.5, -0.5], -1)}), client_of(server) as client:
        force, gear = client.get_action(client.start_episode(), {"camera": frame, "gear": 2})
        assert (force.tolist(), force.dtype, force.flags.writeable, gear) == ([0.5, -0.5], np.float32, True, -1)
        assert (server.steps[0].turns[SOLO].observation["camera"] == frame).all()


def test_a_bad_step_is_refused_here_and_a_huge_one_costs_only_its_episode():
    with pair() as (_, client), client.episode() as other, client.episode() as episode:
        pytest.raises(InvalidStepError, episode.get_action, [1, 2]).match("shape")
        assert episode.get_action(obs(1)) == 1
        episode.log_returns(1, {"video": bytes(2**25)})
        pytest.raises(InvalidStepError, episode.get_action, obs(2)).match("32 MiB")
        assert other.get_action(obs(3)) == 3
        other.end(None)
        assert client.episode_stats().lost_steps == 1


def test_the_limit_holds_over_all_clients_and_names_none_of_them():
    with pair(max_concurrent=1) as (server, first), client_of(server) as second:
        second.end_episode(second.start_episode(), None)  # Or its timeout of 0 would pass while it connects.
        eventually(lambda: server.reports)
        first.start_episode("private")
        refusal = pytest.raises(TooManyEpisodesError, second.start_episode, "again", timeout=0)
        assert refusal.match("max_concurrent=1") and "private" not in str(refusal.value)
        pytest.raises(EpisodeClosedError, second.get_action, "private", obs(1))
        first.end_episode("private", None)
        eventually(lambda: len(server.reports) == 2)
        second.start_episode("again")
        assert second.episode_stats().started == 2


def test_a_start_that_is_given_up_leaves_no_slot_held():
    async def give_up(client):
        async def wait_in_line():
            async with client.episode():
                raise AssertionError("there is no slot")

        task = asyncio.ensure_future(wait_in_line())
        while not server.episode_stats().waiting:
            await asyncio.sleep(0.002)
        task.cancel()
        await asyncio.wait([task])

    with pair(max_concurrent=1, on_limit="wait") as (server, client):
        holder = client.start_episode()
        asyncio.run(give_up(client))
        client.end_episode(holder, None)
        client.start_episode(timeout=PATIENCE)
        assert [report.episode_id for report in client.reports] == [holder]


def test_the_hook_runs_here_when_the_server_evicts():
    with pair(max_concurrent=1, on_limit="evict") as (server, first), client_of(server) as second:
        episode = first.start_episode()
        second.start_episode("private")
        eventually(lambda: first.reports)
        closed = pytest.raises(EpisodeClosedError, first.get_action, episode, obs(1))
        assert closed.match("by the server to make room") and "private" not in str(closed.value)
        assert first.reports[0].outcome == "evicted" and first.episode_stats().evicted == 1


def test_keep_alive_renews_the_servers_lease_and_only_that_does(caplog):
    def script(env):
        with env.episode() as homing:
            env.start_episode("forgotten")
            eventually(lambda: homing.keep_alive() or env.reports)
            for _ in range(25):
                homing.keep_alive()
                time.sleep(0.02)
            homing.end(None)

    env = Rig(script)
    with answering(Server(idle_timeout=1)) as server:
        connect(env, server.address, inference_mode="remote")
    for end in (server, env):
        assert [report.outcome for report in end.reports] == ["reaped", "ended"]
    assert "'forgotten' was reaped by the server after idle_timeout=1" in caplog.text


def test_a_call_renews_the_servers_lease_however_late_the_link_gets_to_it():
    env = Rig(lambda env: (env.start_episode("homing"), env.closing.wait()))
    with ThreadPoolExecutor(1) as pool, contextlib.closing(env), Scripted() as server:
        pool.submit(connect, env, server.address, inference_mode="remote", link_timeout=PATIENCE)
        server.welcome(idle_timeout=0.04)
        server.reply("start")
        first = server.expect("keep_alive")  # The link sends no other until this is answered.
        eventually(env.open_episodes)
        handle_of(env).lifecycle.keep_alive("homing")
        eventually(lambda: env.open_episodes()[0].idle > 0.04)
        server.send("ok", episode=first["episode"])
        server.expect("keep_alive")


def test_a_fallback_and_an_applied_action_reach_the_server():
    with pair() as (server, client), client.episode(explore=False) as episode:
        server.sampling.clear()
        assert episode.get_action(obs(1), timeout=0.01, fallback=9) == 9
        server.sampling.set()
        assert episode.get_action(obs(2)) == 2
        episode.log_applied(8)
        episode.end(obs(3))
        eventually(lambda: len(server.steps) == 3)
        assert [(s.applied, s.late, s.turns[SOLO].info) for s in server.steps[1:]] == [
            ({SOLO: 9}, True, {"fallback": True}),
            ({SOLO: 8}, False, {"proposed_action": 2, "applied_action": 8}),
        ]
        assert server.episode_stats().late_actions == 1 and not server.steps[0].episode.explore


def test_a_start_waits_for_the_server_to_come_up_and_to_come_back(port):
    with PolicyClient(f"127.0.0.1:{port}", "remote") as client, ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            pytest.raises(LinkError, client.start_episode, timeout=0.05).match("in time.*trainer runs")
            start = pool.submit(client.start_episode)
            with answering(Server(port=port)):
                episode = start.result(PATIENCE)
                assert client.get_action(episode, obs(4)) == 4
            pytest.raises(EpisodeClosedError, client.get_action, episode, obs(5)).match("closed")


def test_closing_wakes_a_start_that_waits_for_the_server(port):
    with ThreadPoolExecutor(1) as pool:
        with PolicyClient(f"127.0.0.1:{port}") as client:
            start = pool.submit(client.start_episode)
        assert isinstance(start.exception(PATIENCE), EnvClosedError)


def test_a_start_that_the_server_loses_while_it_waits_for_a_slot_here_goes_to_the_next_server(port):
    def script(env):
        env.start_episode("first")
        env.end_episode(env.start_episode("second"), None)

    env = Rig(script, max_concurrent=1, on_limit="wait")
    with ThreadPoolExecutor(1) as pool, contextlib.closing(env):
        with answering(Server(port=port)) as server:
            done = pool.submit(connect, env, server.address, inference_mode="remote")
            eventually(lambda: env.episode_stats().waiting)
        with answering(Server(port=port)):
            done.result(PATIENCE)
    assert env.outcomes == {"first": "aborted", "second": "ended"}


def test_closing_wakes_a_start_that_waits_for_a_slot():
    with pair(max_concurrent=1, on_limit="wait") as (server, holder), ThreadPoolExecutor(1) as pool:
        holder.start_episode()
        env = Rig(lambda env: env.start_episode())
        done = pool.submit(connect, env, server.address, inference_mode="remote")
        eventually(lambda: server.episode_stats().waiting)
        env.close()
        assert not env.is_alive() and done.result(PATIENCE).started == 0


def test_connect_returns_and_counts_what_a_busy_server_never_took(monkeypatch, caplog):
    monkeypatch.setattr(relay, "WINDOW", 2)
    monkeypatch.setattr(client_module, "DRAIN_WAIT", 0.1)

    def script(env):
        with env.episode() as episode:
            for t in range(10):
                episode.get_action(obs(t), timeout=0.005, fallback=0)
                episode.log_returns(1)
            episode.end(None)

    with answering(Server()) as server:
        server.sampling.clear()
        assert connect(Rig(script), server.address, inference_mode="remote").lost_steps == 10
    assert "closed with 10 steps" in caplog.text


def test_closing_does_not_hang_if_a_cancellation_is_swallowed(monkeypatch):
    dialing = threading.Event()

    async def dial(self, hello):
        if not dialing.is_set():
            dialing.set()
            with contextlib.suppress(asyncio.CancelledError):  # As wait_for may, before Python 3.12.
                await asyncio.sleep(PATIENCE)
        raise OSError("down")

    monkeypatch.setattr(Dialer, "dial", dial)
    before = set(threading.enumerate())
    with PolicyClient("127.0.0.1:1"):
        dialing.wait()
        [link] = [thread for thread in set(threading.enumerate()) - before if not isinstance(thread, ReserveThread)]
    assert not link.is_alive()


def test_a_start_that_waits_for_a_slot_here_keeps_its_lease_on_the_server():
    def script(env):
        with ThreadPoolExecutor(1) as pool, env.episode() as first:
            second = pool.submit(env.start_episode)
            for _ in range(75):
                first.keep_alive()
                time.sleep(0.02)
            first.end(None)
        env.end_episode(second.result(), None)

    with answering(Server(idle_timeout=1)) as server:
        connect(Rig(script, max_concurrent=1, on_limit="wait"), server.address, inference_mode="remote")
    assert [report.outcome for report in server.reports] == ["ended", "ended"]


def test_the_rigs_name_its_mode_its_latencies_and_why_it_aborts_are_sent():
    def script(env):
        with contextlib.suppress(KeyError), env.episode() as episode:
            episode.get_action(obs(1))
            episode.log_action(obs(2), 3)
            episode.get_action(obs(3))
            raise KeyError("the sensor")

    class Versions(Listener):
        def acted(self, record, actions, chosen_by, latency, weights_version, now):
            seen.append((record.rig, chosen_by, weights_version))
            latencies.append(latency)

    env, seen, latencies = Rig(script), [], []
    handle_of(env).lifecycle.listen(Versions())
    with Scripted() as server, ThreadPoolExecutor(1) as pool:
        done = pool.submit(connect, env, server.address, inference_mode="remote", name="left")
        hello = server.welcome()
        assert (hello["name"], hello["inference_mode"], hello["confirms_safe"]) == ("left", "remote", True)
        server.reply("start")
        requests = [
            server.reply("get_action", "action", action=1, weights_version=7),
            server.reply("log_action"),
            server.reply("get_action", "action", action=2),
            server.reply("abort"),
        ]
        done.result(PATIENCE)
    assert seen == [("left", "policy", 7), ("left", "driver", None), ("left", "policy", None)]
    assert [request.get("latency") for request in requests] == [None, latencies[0], None, latencies[2]]
    assert [requests[-1][key] for key in ("outcome", "error")] == ["aborted", "KeyError: 'the sensor'"]
    assert "the sensor" in requests[-1]["reason"]


def test_a_client_records_under_its_name_and_a_bad_folder_is_refused_at_once(tmp_path):
    pytest.importorskip("mcap")
    (tmp_path / "file").touch()
    bad, env = tmp_path / "file" / "runs", Rig(endless)
    pytest.raises(OSError, PolicyClient, "127.0.0.1:1", record=bad).match("runs")
    pytest.raises(OSError, connect, env, "127.0.0.1:1", record=bad).match("runs")
    with answering(Server()) as server:
        connect(env, server.address, inference_mode="remote", episodes=1, name="left", record=tmp_path / "runs")
        with client_of(server, name="right", record=tmp_path / "runs") as client, client.episode() as episode:
            episode.end(obs(episode.get_action(obs(7))))
    recorded = [(episode.rig, episode.actions.tolist()) for episode in load_recording(tmp_path / "runs")]
    assert recorded == [("left", [0, 1, 2, 3, 4]), ("right", [7])]


def test_a_start_behind_a_full_window_keeps_its_timeout_and_the_rest_is_sent_at_the_close(monkeypatch):
    monkeypatch.setattr(relay, "WINDOW", 1)
    monkeypatch.setattr(
        "safe_external_env.remote.client.relay.HOOK_GRACE", 10 * PATIENCE
    )  # It must not wait for an answer that cannot come.

    def drive():
        with client.episode() as episode:
            for t in range(3):
                episode.log_action(obs(t), 0)
            episode.end(None)
        pytest.raises(LinkError, client.start_episode, timeout=0.2).match("it is behind")
        client.close()

    with Scripted() as server, client_of(server) as client, ThreadPoolExecutor(1) as pool:
        server.welcome()
        driven = pool.submit(drive)
        server.reply("start")
        for kind in ("log_action", "log_action", "log_action", "end"):
            server.expect(kind)
        server.disconnect()
        driven.result(PATIENCE)


def test_a_second_connect_says_to_build_a_new_env():
    env = Rig(endless)
    with answering(Server()) as server:
        connect(env, server.address, inference_mode="remote", episodes=1)
        pytest.raises(EnvClosedError, connect, env, server.address, inference_mode="remote").match("Build a new env")


def test_a_task_waits_for_the_server_without_holding_up_its_loop(port):
    async def enter(client, timeout):
        async with client.episode(timeout=timeout) as episode:
            await episode.end(None)

    async def main(client):
        with pytest.raises(LinkError, match="could not be reached in time"):
            await enter(client, 0.01)
        cancelled, patient = (asyncio.ensure_future(enter(client, None)) for _ in range(2))
        await asyncio.sleep(0)
        cancelled.cancel()
        with answering(Server(port=port)):
            await asyncio.wait_for(patient, PATIENCE)

    with PolicyClient(f"127.0.0.1:{port}", "remote") as client:
        asyncio.run(main(client))
        assert client.episode_stats().started == client.episode_stats().ended == 1


@pytest.mark.parametrize(("own", "servers", "holds"), [(None, 20, 20), (10, 20, 10), (30, 20, 20), (30, None, 30)])
def test_the_shorter_of_the_envs_and_the_latest_servers_action_timeout_holds(port, own, servers, holds):
    env = Rig(lambda env: handle_of(env).supervisor.stopped.wait(), action_timeout=own)
    with ThreadPoolExecutor(1) as pool, env:
        pool.submit(connect, env, f"127.0.0.1:{port}", inference_mode="remote")
        for given, expected in [(5, 5), (servers, holds)]:
            with answering(Server(port=port, action_timeout=given)):
                eventually(lambda expected=expected: handle_of(env).lifecycle.action_timeout == expected)
