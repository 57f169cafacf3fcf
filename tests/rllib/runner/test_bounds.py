"""What a runner keeps is bounded, in bytes too, and what it lets go is counted."""

import gc
import time
import weakref

import numpy as np
import pytest
import tree
from gymnasium import spaces

from safe_external_env.rllib.versions import HAS_RUNNER, RAY
from testkit.clock import Call
from testkit.envs import MultiRig, Rig, eventually, obs
from testkit.runners import config_for, for_agents, play_episode, report, running
from testkit.samplers import rows

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, MultiAgentEpisodeReplayBuffer

pytestmark = pytest.mark.usefixtures("either_path")
both_rigs = pytest.mark.parametrize("rig", [Rig, MultiRig])
WIDE = spaces.Box(0, 1000, (25_000,))  # 100 kB.
ONE_MEGABYTE = {"max_backlog_bytes": 1_000_000}


def wide(t):
    return np.full(WIDE.shape, t)


@both_rigs
@pytest.mark.parametrize("where", ["observation", "info"])
def test_the_backlog_is_bounded_in_bytes(rig, where):
    env = rig(realtime=True, **({"observations": WIDE} if where == "observation" else {}))
    with running(env, attributes=ONE_MEGABYTE) as runner:
        env.start_episode("a")
        for t in range(41):
            env.get_action("a", for_agents(env, wide(t) if where == "observation" else obs(t)))
            env.log_returns("a", for_agents(env, 0), for_agents(env, {"frames": [wide(t).astype(np.float32)]}))
        times = [row.observation[0] for row in rows(runner.sample(num_timesteps=1))]
        assert report(runner)["external_env"]["steps_dropped"] == 40 - len(times)
    assert 3 <= len(times) <= 10
    assert times == list(range(40 - len(times), 40))


@both_rigs
def test_an_endless_episode_under_complete_episodes_comes_in_truncated_pieces(rig, caplog):
    def script(env):
        with env.episode() as episode:
            for t in range(1000):
                episode.get_action(for_agents(env, wide(t)))

    buffer = (MultiAgentEpisodeReplayBuffer if rig is MultiRig else EpisodeReplayBuffer)(100)
    with running(rig(script, observations=WIDE), batch_mode="complete_episodes", attributes=ONE_MEGABYTE) as runner:
        pieces = [piece for _ in range(3) for piece in runner.sample()]
    assert [(len(piece), piece.is_truncated) for piece in pieces] == [(10, True)] * 3
    assert [(row.observation[0], row.truncated) for row in rows(pieces)] == [(t, t % 10 == 9) for t in range(30)]
    assert caplog.text.count("max_backlog_bytes") == 1
    buffer.add(pieces)
    assert len(buffer.sample(num_items=20, n_step=1, sample_episodes=True)) == 20


@pytest.mark.parametrize("sampled", [False, True])
def test_on_episode_end_keeps_neither_dropped_steps_nor_more_than_the_bound(sampled):
    frames, earlier = [], []
    env = Rig(realtime=True, observations=WIDE)
    config = config_for(env).callbacks(
        on_episode_step=lambda episode, **_: frames.append(weakref.ref(episode.get_observations(-1))),
        on_episode_end=lambda prev_episode_chunks, **_: earlier.extend(prev_episode_chunks),
    )
    with running(env, config, attributes=ONE_MEGABYTE) as runner:
        env.start_episode("a")
        for t in range(60):
            env.get_action("a", wide(t))
            if sampled and t % 2:
                runner.sample(num_timesteps=1)
        gc.collect()
        assert sum(frame() is not None for frame in frames) <= 15
        env.end_episode("a", wide(60))
        runner.sample(num_episodes=1)
    times = [row.observation[0] for row in rows(earlier)]
    assert times == list(range(int(times[0]), int(times[-1]) + 1))
    assert times[-1] >= 55


def test_agents_that_pass_through_one_episode_do_not_pile_up_in_the_metrics():
    def script(env):
        with env.episode() as episode:
            for agent in range(400):
                episode.get_action({agent: obs(0)})
                episode.log_returns({agent: 1}, None, {agent: True})
            episode.end({})

    with running(MultiRig(script)) as runner:
        assert sum(len(rows(runner.sample(num_timesteps=20))) for _ in range(20)) == 400
        metrics = report(runner)
    steps = metrics["num_agent_steps_sampled_lifetime"]
    assert (len(steps), sum(steps.values()), steps["other_agents"]) == (101, 400, 300)
    assert metrics["episode_return_mean"] == 400
    assert len(tree.flatten(metrics)) < 500


@pytest.mark.parametrize("game", ["together", "in turns", "with a long wait", "with newcomers"])
def test_a_multi_agent_replay_buffer_takes_what_follows_an_overflow(game):
    if game != "together" and RAY < (2, 60):
        pytest.skip("this Ray's buffer joins chunks only if every agent acts on every step")

    def acting(t):
        return {
            "together": [0, 1],
            "in turns": [t % 3],
            "with a long wait": [0, 1] if t % 45 == 0 else [0],
            "with newcomers": [0, 1 + t // 7],
        }[game]

    env, buffer, t = MultiRig(realtime=True), MultiAgentEpisodeReplayBuffer(1000), 0
    with running(env, train_batch_size=20) as runner:
        env.start_episode("a")
        for steps in (8, 70, 8, 8, 63, 15, 15):
            for t in range(t + 1, t + 1 + steps):  # noqa: B020
                env.get_action("a", {agent: [t, agent, 0] for agent in acting(t)})
                if game == "with newcomers" and t % 7 == 6:
                    env.log_returns("a", {}, None, {1 + t // 7: True})
            buffer.add(runner.sample(num_timesteps=1))
    assert len(buffer.episodes) == 3
    for row in rows(buffer.sample(num_items=500)):
        (then, agent, _), (now, same, _) = row.observation, row.next_observation
        assert agent == same
        assert row.terminated or now == next(t for t in range(int(then) + 1, 999) if agent in acting(t))


@pytest.mark.parametrize(("frozen", "ours"), [(375, True), (500_000, False)], ids=["by Python 3.12", "by the user"])
def test_the_heap_is_frozen_though_some_objects_are_already(monkeypatch, frozen, ours):
    count = gc.get_freeze_count
    monkeypatch.setattr(gc, "get_freeze_count", lambda: frozen)
    with running(Rig(realtime=True)):
        assert (count() > 10_000) == ours
    assert count() < 10_000


def test_the_worst_latency_is_taken_over_the_same_actions_as_the_percentiles():
    env = Rig()
    with running(env) as runner:
        for delay in (0.2, 0):
            episode = Call(play_episode, env, 1)
            eventually(lambda: env.episode_stats().unread_steps)
            time.sleep(delay)
            runner.sample(num_timesteps=1)
            episode.result()
            health = report(runner)["external_env"]
            assert 200 <= health["action_latency_p99_ms"] <= health["action_latency_max_ms"]
