"""Errors and Ctrl-C in sample(), and a trainer that has stopped waiting for it."""

import contextlib
import os
import random
import signal
import threading
import time

import numpy as np
import pytest

from safe_external_env import EpisodeClosedError
from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.clock import Call
from testkit.envs import MultiRig, Rig, eventually, obs
from testkit.runners import config_for, for_agents, report, running
from testkit.samplers import built, configure, rows, steps_sampled

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

import torch
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, MultiAgentEpisodeReplayBuffer

both_rigs = pytest.mark.parametrize("rig", [Rig, MultiRig])
both_modes = pytest.mark.parametrize("realtime", [False, True])


def counting(env):
    """Three episodes in step, in which the observation and the reward are the time."""
    while True:
        ids = [env.start_episode() for _ in range(3)]
        with contextlib.suppress(EpisodeClosedError):
            for t in range(7):
                env.get_actions({episode_id: for_agents(env, obs(t)) for episode_id in ids})
                for episode_id in ids:
                    env.log_returns(episode_id, for_agents(env, t))
                time.sleep(env.pace)
        for episode_id in ids:
            with contextlib.suppress(EpisodeClosedError):
                env.end_episode(episode_id, for_agents(env, obs(7)))


def replay_buffer(rig):
    return (MultiAgentEpisodeReplayBuffer if rig is MultiRig else EpisodeReplayBuffer)(10**6)


@both_rigs
@both_modes
def test_an_error_in_on_sample_end_aborts_the_episodes_and_its_batch_is_counted(rig, realtime):
    lost, buffer, env = [], replay_buffer(rig), rig(realtime=realtime)

    def fail_the_second_time(samples, **kwargs):
        if buffer.get_num_timesteps() and not lost:
            lost.append(sum(map(len, samples)))
            raise OSError("disk full")

    def step(*times):
        for t in times:
            env.get_action("a", for_agents(env, obs(t)))
            env.log_returns("a", for_agents(env, 1))

    with running(env, config_for(env).callbacks(on_sample_end=fail_the_second_time)) as runner:
        env.start_episode("a")
        driver = Call(step, *range(3 if realtime else 9))
        buffer.add(runner.sample(num_timesteps=2))
        driver = Call(lambda first: (first.result(), step(3, 4)), driver) if realtime else driver
        driver.join(30 * realtime)
        pytest.raises(OSError, runner.sample, num_timesteps=2).match("disk full")
        eventually(lambda: env.outcomes == {"a": "aborted"})
        driver.join(30)
        if realtime:  # The last action was carried out, so a step is still to come.
            buffer.add(runner.sample(num_timesteps=1))
        assert report(runner)["external_env"]["steps_dropped"] == lost[0] == 2


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("rig", "realtime", "interrupts"),
    [
        *((rig, realtime, 50) for rig in (Rig, MultiRig) for realtime in (False, True)),
        *(pytest.param(Rig, realtime, 2000, marks=pytest.mark.slow) for realtime in (False, True)),
    ],
)
def test_ctrl_c_at_any_moment_leaves_no_driver_blocked_and_the_runner_usable(rig, realtime, interrupts):
    env, buffer, chance = rig(counting, realtime=realtime), replay_buffer(rig), random.Random(0)
    env.pace, armed, struck = 0.0005 * realtime, [], 0

    def interrupt(number, frame):
        while frame and frame.f_code.co_name != "sample":
            frame = frame.f_back
        if frame and armed:
            armed.clear()
            raise KeyboardInterrupt

    def take(chunks):
        for row in rows(chunks):
            t = row.observation[0]
            assert (row.reward, row.next_observation[0]) == (t, t + 1) or (row.truncated and row.reward in (0, t))
        buffer.add(chunks)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with running(env, sample_timeout_s=40) as runner:
            take(runner.sample(num_timesteps=3))
            while struck < interrupts:
                timer = threading.Timer(chance.uniform(0, 0.003), os.kill, (os.getpid(), signal.SIGUSR1))
                armed.append(True)
                timer.start()
                try:
                    while timer.is_alive():
                        chunks = runner.sample(num_timesteps=3)
                        assert chunks, "the driver is blocked"
                        take(chunks)
                except KeyboardInterrupt:
                    struck += 1
                timer.join()
            armed.clear()
            take(Call(runner.sample, num_timesteps=50).result())
            assert len(runner._collector.processor._builders) <= 6
            assert report(runner)["episode_return_max"] == sum(range(7))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert env.episode_stats().aborted >= interrupts / 4


def test_ctrl_c_at_the_end_of_a_forward_pass_leaves_the_learner_its_gradients(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    env = MultiRig(counting)
    env.pace = 0
    with running(env) as runner:
        monkeypatch.setattr(torch.no_grad, "__exit__", interrupt)
        pytest.raises(KeyboardInterrupt, runner.sample, num_timesteps=3)
    assert torch.is_grad_enabled()


@both_rigs
@pytest.mark.parametrize("when", ["in a call", "between calls"])
def test_a_batch_for_which_the_trainer_has_stopped_waiting_is_kept_for_the_call_that_it_waits_for(rig, when, clock):
    """The trainer calls at 0, 60, 120 and 180 s, and the runner's process stands still until 200 s."""
    env, stands_still = rig(counting, clock=clock, idle_timeout=None), []
    env.pace = 0
    config = config_for(env, rollout_fragment_length=3, sample_timeout_s=60)
    config.callbacks(
        on_sample_end=lambda **_: stands_still and vars(clock).update(_now=clock.now() + stands_still.pop())
    )
    with running(env, config, worker_index=1) as runner:

        def call():
            return Call(lambda: (runner.sample(), report(runner))).result()

        call()
        stands_still.append(200) if when == "in a call" else clock.advance(200)
        for _ in range(3):
            chunks, metrics = call()
            assert (chunks, metrics["num_env_steps_sampled"]) == ([], 0)
        chunks, metrics = next(reply for reply in (call() for _ in range(2)) if reply[0])
    assert [row.observation[0] for row in rows(chunks)] == [1, 1, 1]
    assert (metrics["num_env_steps_sampled"], metrics["external_env"]["steps_dropped"]) == (3, 0)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
def test_a_runner_that_is_suspended_past_the_timeout_loses_no_step():
    def script(env):
        with env.episode() as episode:
            for env.taken in range(10**6):
                episode.get_action(obs(0))
                time.sleep(0.005)

    def ask(algorithm, question):
        return algorithm.env_runner_group.foreach_env_runner(question, local_env_runner=False)[0]

    config = configure("runner", lambda context: Rig(script, idle_timeout=None), runners=1, sample_timeout_s=2)
    with built(config) as algorithm:
        process = ask(algorithm, lambda runner: os.getpid())
        algorithm.train()
        signals = [threading.Timer(t, os.kill, (process, s)) for t, s in ((0.1, signal.SIGSTOP), (5, signal.SIGCONT))]
        for timer in signals:
            timer.start()
        while signals[1].is_alive():
            algorithm.train()
        trained = steps_sampled([algorithm.train() for _ in range(2)][-1])
        assert ask(algorithm, lambda runner: runner.env.taken) == trained


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(("name", "runners"), [("APPO", 1), ("IMPALA", 0)])
def test_an_asynchronous_learner_outlasts_a_pause_and_stops_during_one(name, runners, tmp_path):
    from ray.rllib import algorithms

    def script(env):
        time.sleep(2)
        with contextlib.suppress(EpisodeClosedError), env.episode() as episode:
            while not (tmp_path / "pause").exists():
                episode.get_action(obs(0))
        env.closing.wait()

    config = configure("runner", lambda context: Rig(script), getattr(algorithms, f"{name}Config"), runners=runners)
    config.env_runners(sample_timeout_s=0.3, rollout_fragment_length=10).reporting(min_time_s_per_iteration=0.5)
    with built(config.training(train_batch_size_per_learner=20)) as algorithm:
        trained = (algorithm.train().get("learners", {}).get("default_policy", {}) for _ in range(100))
        assert np.isfinite(next(result["total_loss"] for result in trained if "total_loss" in result))
        (tmp_path / "pause").touch()
        for _ in range(3 * runners):
            algorithm.train()
