import re

import pytest

from safe_external_env import TooManyEpisodesError
from testkit.clock import Latch
from testkit.envs import Rig, obs


def test_the_slot_is_freed_only_when_the_hook_returns_and_the_lock_is_not_held(clock):
    latch = Latch(clock)
    with Rig(max_concurrent=2, on_limit="wait", clock=clock, hook=lambda report: latch.wait()) as env:
        env.start_episode("a"), env.start_episode("b")
        clock.call(env.end_episode, "a", None)
        waiter = clock.call(env.start_episode)
        env.log_action("b", obs(0), 1)
        assert waiter.blocked
        latch.open()
        assert not waiter.blocked


@pytest.mark.parametrize("error", [RuntimeError("relay stuck"), SystemExit("relay stuck")])
def test_a_hook_that_raises_is_logged_and_frees_the_slot(clock, caplog, error):
    def hook(report):
        raise error

    with Rig(max_concurrent=1, idle_timeout=1, clock=clock, hook=hook) as env:
        clock.call(env.end_episode, env.start_episode(), None).result()
        env.start_episode()
        clock.advance(1)
        assert [record.exc_info[1] for record in caplog.records if record.exc_info] == [error, error]
        assert env.start_episode("third") == "third"


def test_stuck_hooks_delay_no_other_reaping(clock):
    latch = Latch(clock)
    with Rig(idle_timeout=10, clock=clock, hook=lambda report: latch.wait()) as env:
        for _ in range(40):
            env.start_episode()
        clock.advance(5)
        env.start_episode("later")
        clock.advance(5)
        assert len(env.reports) == 40
        clock.advance(5)
        assert env.outcomes["later"] == "reaped"
        latch.open()


def test_a_hook_that_starts_an_episode_is_refused_rather_than_left_waiting_for_itself():
    refusals = []
    with Rig(max_concurrent=1, on_limit="wait") as env:
        env.hook = lambda report: refusals.append(pytest.raises(TooManyEpisodesError, env.start_episode))
        env.end_episode(env.start_episode(), None)
    assert len(refusals) == 1


def test_hooks_may_close_the_env():
    env = Rig(hook=lambda report: env.close())
    for name in "abc":
        env.start_episode(name)
    env.end_episode("a", None)
    env.close()
    assert env.outcomes == {"a": "ended", "b": "aborted", "c": "aborted"}


def test_the_report():
    with Rig() as env:
        with env.episode("a") as episode:
            episode.log_action(obs(0), 1)
            episode.log_returns(2)
            episode.end(obs(1))
        [report] = env.reports
        assert (report.episode_id, report.steps, report.total_reward, report.error) == ("a", 1, 2, None)
        assert report.outcome == f"{report.outcome}" == str(report.outcome) == "ended"
        assert report.started_at.startswith(__file__)


def test_a_hook_that_keeps_a_start_waiting_is_named_with_its_line(clock, caplog):
    latch = Latch(clock)
    with Rig(max_concurrent=1, on_limit="wait", clock=clock, hook=lambda report: latch.wait()) as env:
        clock.call(env.end_episode, env.start_episode("stuck"), None)
        waiter = clock.call(env.start_episode)
        for _ in range(3):
            clock.advance(10)
        [warning] = caplog.messages
        assert re.search(r"still running for episode 'stuck', 10 s after it closed, at .*envs\.py:\d+", warning)
        latch.open()
        waiter.result()
