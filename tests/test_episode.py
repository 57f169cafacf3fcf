import contextlib
import itertools
import sys

import pytest

from safe_external_env import EpisodeClosedError
from testkit.clock import Latch
from testkit.envs import Rig, obs


@pytest.mark.parametrize("error", [OSError("sensor"), KeyboardInterrupt(), SystemExit(), GeneratorExit()])
def test_any_exception_aborts_the_episode_and_propagates(error, caplog):
    with Rig() as env:
        with pytest.raises(type(error)), env.episode():
            raise error
        assert [(report.outcome, report.error) for report in env.reports] == [("aborted", error)]
        assert "left without" not in caplog.text
        assert ("was aborted after 0 steps, by OSError: sensor." in caplog.text) == isinstance(error, OSError)


def test_a_dropped_generator_closes_its_episode():
    def steps():
        with env.episode():
            yield

    with Rig() as env:
        next(steps())
        assert env.episode_stats().aborted == 1


def test_a_clean_exit_without_end_is_aborted_and_warns_once(caplog):
    with Rig() as env:
        for _ in range(3):
            with env.episode():
                pass
        assert env.episode_stats().aborted == 3
        [warning] = caplog.records
        assert "without episode.end()" in warning.message
        assert __file__ in warning.message


def test_an_ended_episode_stays_ended_and_refuses_more():
    with Rig() as env:
        with pytest.raises(EpisodeClosedError, match="ended"), env.episode() as episode:
            episode.end(obs(0))
            episode.log_returns(1)
        assert [report.outcome for report in env.reports] == ["ended"]


def test_nothing_opens_until_the_block_is_entered():
    with Rig() as env:
        episode = env.episode()
        with pytest.raises(TypeError, match=r"with env\.episode\(\)"):
            episode.get_action(obs(0))
        assert env.episode_stats().started == 0
        with contextlib.ExitStack() as stack:
            stack.enter_context(episode)
            assert env.open_episodes()[0].started_at.startswith(__file__)
        with pytest.raises(TypeError, match="one `with` block"):
            episode.__enter__()


def test_an_interrupt_between_the_start_and_the_block_leaks_nothing():
    class Interrupted(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            super().start_episode(episode_id, training_enabled)
            raise KeyboardInterrupt

    with Interrupted() as env:
        with pytest.raises(KeyboardInterrupt), env.episode():
            pass
        assert env.episode_stats().aborted == 1


def test_an_interrupt_while_waiting_for_an_action_aborts_the_episode(clock, monkeypatch):
    def interrupted(signal, deadline):
        raise KeyboardInterrupt

    with Rig(idle_timeout=None, clock=clock) as env:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(clock, "wait", interrupted)
            env.get_action(env.start_episode(), obs(0))
        assert (env.episode_stats().aborted, env.episode_stats().unread_steps) == (1, 0)


def test_the_block_is_not_left_while_another_thread_still_runs_its_hook(clock):
    """Or a `finally` around the block could disconnect the motor before the hook has stopped it."""
    frozen, hook = Latch(clock), Latch(clock)

    def drive():
        with env.episode():
            frozen.wait()

    with Rig(idle_timeout=1, clock=clock, hook=lambda report: hook.wait()) as env:
        driver = clock.call(drive)
        clock.advance(1)
        frozen.open()
        assert driver.blocked
        hook.open()
        assert driver.result() is None


@pytest.mark.parametrize("stop", [None, int])
def test_ctrl_c_at_any_call_in_a_block_leaves_the_counts_right_and_runs_the_hook_once(stop):
    """Python delivers signals where a function begins, so interrupt at each of those in turn."""

    def interrupt(frame, event, argument):
        # Nothing can guard the first line of __exit__, or of the clean-up that it calls.
        if frame.f_code.co_name == "__exit__" and "safe_external_env" in frame.f_code.co_filename:
            sys.settrace(None)
        elif frame.f_code.co_name == "<genexpr>":
            pass  # Python would report an exception in its finalizer, and go on.
        elif "safe_external_env" in frame.f_code.co_filename and next(calls) == point:
            raise KeyboardInterrupt

    for point in itertools.count():
        calls, env = itertools.count(), Rig(max_concurrent=1)
        try:
            sys.settrace(interrupt)
            with env.episode(stop=stop) as episode:
                episode.log_action(obs(0), 1)
                episode.end(obs(1))
        except KeyboardInterrupt:
            stats = env.episode_stats()
            assert (stats.open, stats.started) == (0, stats.ended + stats.aborted), point
            assert len(env.reports) == stats.started, point
            env.start_episode()
        finally:
            sys.settrace(None)
            env.close()
        if next(calls) <= point:
            break
    assert point > 40
