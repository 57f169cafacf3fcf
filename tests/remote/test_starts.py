"""Starts over the link that meet a hook or a pause, and must hold no slot of the server's meanwhile."""

import threading

import pytest

from safe_external_env import PolicyClient, TooManyEpisodesError, connect
from testkit.clock import Call
from testkit.envs import Rig, eventually, obs
from testkit.servers import Server, answering


def test_a_hook_that_starts_an_episode_does_not_wait_for_its_own_slot():
    def hook(report):
        refusals.append(pytest.raises(TooManyEpisodesError, client.start_episode))

    refusals = []
    with (
        answering(Server(max_concurrent=1, on_limit="wait")) as server,
        PolicyClient(server.address, "remote", on_episode_closed=hook) as client,
    ):
        client.end_episode(client.start_episode(), None)
        eventually(lambda: refusals)


def test_a_rig_that_is_paused_while_its_start_waits_gives_the_slot_back_and_starts_afresh():
    def drive(env):
        with env.episode("mine") as episode:
            moved.set()
            episode.end(obs(episode.get_action(obs(1))))

    env, moved = Rig(drive), threading.Event()
    with (
        answering(Server(max_concurrent=1, on_limit="wait")) as server,
        PolicyClient(server.address, "remote") as other,
    ):
        holder = other.start_episode()
        rig = Call(connect, env, server.address, inference_mode="remote")
        eventually(lambda: server.episode_stats().waiting)
        env.pause()
        other.end_episode(holder, None)
        eventually(lambda: env.episode_stats().waiting)
        other.end_episode(other.start_episode(timeout=30), None)
        assert not moved.is_set()
        env.resume()
        assert (rig.result().started, env.outcomes) == (1, {"mine": "ended"})
