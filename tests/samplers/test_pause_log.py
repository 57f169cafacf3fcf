"""A sampler says why it waits during a pause, and goes on after it."""

import threading

import pytest

from safe_external_env.samplers import pause_log as pauses
from safe_external_env.samplers.interface import handle_of
from testkit import samplers
from testkit.clock import Call
from testkit.envs import Rig, endless, eventually
from testkit.runners import report, running
from testkit.samplers import built, configure, needs_runner, rows, sampling, steps_sampled


def explanations(caplog):
    return [message for message in caplog.messages if "Training is waiting" in message]


@pytest.mark.parametrize(
    ("sampler", "realtime"),
    [*((sampler, False) for sampler in samplers.ALL), pytest.param("runner", True, marks=needs_runner)],
)
def test_each_sampler_says_that_it_waits_for_a_paused_env_and_then_samples(sampler, realtime, caplog, monkeypatch):
    monkeypatch.setattr(pauses, "PATIENCE", 0.01)
    env = Rig(endless, realtime=realtime)
    env.pause()
    with sampling(sampler, env, rollout_fragment_length=4) as worker:
        sample = Call(worker.sample)
        eventually(lambda: explanations(caplog))
        env.resume()
        assert [row.observation[0] for row in rows(sample.result())][:4] == [0, 1, 2, 3]
    [line] = explanations(caplog)
    assert "the env is paused" in line


def test_paused_rigs_are_named_as_plain_text_once_a_minute_and_silence_alone_is_not_explained(clock, caplog):
    with Rig(clock=clock) as env:
        handle = handle_of(env)
        log = pauses.PauseLog(handle)
        log.explain_wait()
        assert explanations(caplog) == []
        handle.paused_rigs = lambda: ["left\x1b[2J\n"]
        for seconds, lines in ((0, 1), (59, 1), (1, 2)):
            clock.advance(seconds)
            log.explain_wait()
            assert len(explanations(caplog)) == lines
    assert r"these rigs are paused: 'left\x1b[2J\n'" in explanations(caplog)[0]


@needs_runner
def test_after_a_pause_longer_than_every_timeout_a_remote_runner_has_lost_no_step(clock, caplog):
    env = Rig(endless, clock=clock, idle_timeout=30, action_timeout=30)
    with running(env, worker_index=1, rollout_fragment_length=7, sample_timeout_s=60) as runner:
        chunks = clock.call(runner.sample).result()
        env.pause()
        for _ in range(4):
            sample = clock.call(runner.sample)
            clock.advance(45)
            chunks += sample.result()
        assert len(rows(chunks)) == 10  # The open episode has finished.
        env.resume()
        chunks += clock.call(runner.sample).result()
        health = report(runner)["external_env"]
    assert [row.observation[0] for row in rows(chunks)] == [t % 5 for t in range(17)]
    assert (health["steps_dropped"], health["episodes_aborted"], health["episodes_reaped"]) == (0, 0, 0)
    assert len(explanations(caplog)) == 2


@needs_runner
@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
def test_train_outlasts_a_pause_of_many_sample_timeouts_and_trains_on_every_step():
    def pause_for_a_while(runner):
        runner.env.pause()
        threading.Timer(3, runner.env.resume).start()

    config = configure("runner", lambda context: Rig(lambda env: endless(env, 8)), runners=1, sample_timeout_s=1)
    with built(config) as algorithm:
        algorithm.train()
        algorithm.env_runner_group.foreach_env_runner(pause_for_a_while, local_env_runner=False)
        trained = next(steps for steps in (steps_sampled(algorithm.train()) for _ in range(20)) if steps >= 192)
        [taken] = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: 8 * runner.env.episode_stats().ended + sum(e.steps for e in runner.env.open_episodes()),
            local_env_runner=False,
        )
    assert taken - trained in (0, 1)  # A batch that ends at its deadline may leave one action without its result.
