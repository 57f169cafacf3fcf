import pickle
import threading

import pytest

from safe_external_env import DriverStoppedError, EnvClosedError, SafeExternalEnv
from safe_external_env.core import hooks
from safe_external_env.core.listeners import Listener
from safe_external_env.core.threads import ReserveThread
from safe_external_env.process import supervisor
from testkit.clock import PATIENCE, Call, Latch
from testkit.envs import ACTIONS, OBSERVATIONS, Rig, endless, eventually, handle, obs
from testkit.leaks import find_leaks


@pytest.mark.parametrize("error", [None, OSError("cable"), SystemExit(3)])
def test_when_run_stops_episodes_close_steps_arrive_and_then_the_sampler_raises(error):
    def script(env):
        env.log_action(env.start_episode("a"), obs(0), 1)
        env.log_returns("a", 4)
        if error:
            raise error

    with Rig(script) as env:
        env.start()
        env.join(20)
        assert [(report.outcome, report.error) for report in env.reports] == [("aborted", error)]
        assert [handle(env).take()[0].turns["agent0"].reward for _ in range(2)] == [0, 4]
        for call in (handle(env).take, handle(env).take, env.start_episode):
            with pytest.raises(DriverStoppedError, match="Serving thread has stopped") as stopped:
                call()
            assert stopped.value.__cause__ is error
        assert ("raise error" if error else "run() returned") in str(pickle.loads(pickle.dumps(stopped.value)))


def test_close_wakes_every_blocked_caller(clock):
    env = Rig(max_concurrent=2, on_limit="wait", clock=clock)
    calls = [clock.call(env.get_action, env.start_episode(), obs(0))]
    calls += [clock.call(env.get_actions, {env.start_episode(): obs(0)})]
    assert len(handle(env).take()) == 2
    calls += [clock.call(env.start_episode)]
    env.close()
    env.close()
    for call in [*calls, Call(env.start_episode), Call(env.start)]:
        pytest.raises(EnvClosedError, call.result)
    assert [report.outcome for report in env.reports] == ["aborted"] * 2


def test_close_wakes_the_sampler(clock):
    env = Rig(clock=clock)
    sampler = clock.call(handle(env).take)
    env.close()
    pytest.raises(EnvClosedError, sampler.result)


def test_close_unwinds_run_quietly_and_leaves_no_thread(caplog):
    before, unwound = set(threading.enumerate()), []

    def script(env):
        try:
            endless(env)
        finally:
            unwound.append(len(env.reports))

    env = Rig(script)
    env.start()
    handle(env).take()
    env.close()
    assert unwound == [1]
    # Python 3.12's idle threads end a moment later, which the leak fixture checks.
    assert {thread for thread in threading.enumerate() if not isinstance(thread, ReserveThread)} <= before
    assert caplog.text == ""


class SlowToUnwind(Rig):
    """Its run() returns only once close() waits for that."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.awaited = threading.Event()
        wait = supervisor.wait_for_event
        monkeypatch.setattr(supervisor, "wait_for_event", lambda *args: self.awaited.set() or wait(*args))

    def run(self):
        self.awaited.wait(PATIENCE)


def test_close_waits_for_a_run_that_another_thread_is_starting(monkeypatch):
    env, start, closings = SlowToUnwind(monkeypatch), threading.Thread.start, []
    lock, wanted = handle(env).supervisor._lock, threading.Event()

    class WatchedLock:
        def __enter__(self):
            wanted.set()
            lock.acquire()

        def __exit__(self, *error):
            lock.release()

    def start_after_close_has_begun(thread):
        if thread is env:
            handle(env).supervisor._lock = WatchedLock()
            closings.append(Call(env.close))
            assert wanted.wait(PATIENCE)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_after_close_has_begun)
    env.start()
    closings[0].result()
    assert not env.is_alive()


def test_close_waits_for_a_run_whose_start_was_cut_short_by_ctrl_c(monkeypatch):
    env, start = SlowToUnwind(monkeypatch), threading.Thread.start
    supervise = supervisor.Supervisor._supervise

    def supervise_late(*args):
        env.awaited.wait(PATIENCE)
        supervise(*args)

    def start_and_be_interrupted(thread):
        start(thread)
        if thread is env:
            raise KeyboardInterrupt

    monkeypatch.setattr(supervisor.Supervisor, "_supervise", supervise_late)
    monkeypatch.setattr(threading.Thread, "start", start_and_be_interrupted)
    pytest.raises(KeyboardInterrupt, env.start)
    env.close()
    assert not env.is_alive()


def test_close_does_not_wait_for_a_run_that_got_no_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    env = SlowToUnwind(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        pytest.raises(RuntimeError, env.start)
    env.close()
    assert not env.awaited.is_set()


def test_close_waits_a_bounded_time_for_a_run_that_is_stuck(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "UNWIND_WAIT", 0.01)
    release = threading.Event()
    env = Rig(lambda env: release.wait())
    env.start()
    env.close()
    assert env.is_alive()
    assert "run() is still going" in caplog.text
    release.set()


def test_close_waits_a_bounded_time_for_a_hook_that_is_stuck(clock, caplog):
    latch = Latch(clock)
    env = Rig(clock=clock, hook=lambda report: latch.wait())
    env.start_episode()
    closing = clock.call(env.close)
    assert closing.blocked
    clock.advance(hooks.HOOK_WAIT)
    closing.result()
    assert "on_episode_closed is still running" in caplog.text
    latch.open()


def test_run_may_close_its_own_env():
    env = Rig(lambda env: (env.start_episode(), env.close()))
    env.start()
    env.join(20)
    assert (env.is_alive(), env.episode_stats().aborted) == (False, 1)


@pytest.mark.parametrize("calls_super", [False, True])
def test_each_own_close_runs_once_and_after_the_hooks(calls_super):
    events = []

    class Device:
        def close(self):
            events.append("device")

    class Middle(SafeExternalEnv, Device):
        def on_episode_closed(self, report):
            events.append("hook")

    class Leaf(Middle):
        def close(self):
            events.append("leaf")
            if calls_super:
                super().close()

    env = Leaf(ACTIONS, OBSERVATIONS)
    env.start_episode()
    env.close()
    env.close()
    assert events == ["hook", "leaf", *["device"] * calls_super]


def test_an_own_close_that_raises_still_lets_the_env_close():
    class Broken(Rig):
        def close(self):
            raise OSError("port")

    env = Broken(endless)
    env.start()
    eventually(lambda: env.episode_stats().open)
    pytest.raises(OSError, env.close)
    assert (env.is_alive(), env.episode_stats().open) == (False, 0)


def test_the_leak_fixture_sees_a_thread_and_an_open_episode():
    before, release = set(threading.enumerate()), threading.Event()
    Rig().start_episode("forgotten")
    threading.Thread(target=lambda: release.wait(), name="stray").start()
    leaks = [leak for leak in find_leaks(before, patience=0) if not leak.endswith("-reserve")]
    release.set()
    assert [leak.split(":")[0] for leak in leaks] == ["open episode 'forgotten'", "thread stray"]


def test_a_second_closer_waits_for_the_subclasses_own_close():
    entered, finish = threading.Event(), threading.Event()

    class Slow(Rig):
        def close(self):
            entered.set()
            finish.wait(20)

    env = Slow()
    first = Call(env.close)
    entered.wait(20)
    second = Call(env.close)
    second.join(0.2)
    assert second.blocked
    finish.set()
    assert first.result() is second.result() is None


def test_ctrl_c_in_close_does_not_skip_the_subclasses_own(monkeypatch):
    env = Rig()

    def interrupted(timeout):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(env._safe_external_env.supervisor, "_wait_for_run", interrupted)
    pytest.raises(KeyboardInterrupt, env.close)
    assert env.closing.is_set()


@pytest.mark.parametrize("closer", ["the owner", "a hook"])
def test_listeners_hear_of_the_close_after_the_hooks_and_no_hook_waits_for_them(clock, closer):
    events, disk, motor = [], Latch(clock), Latch(clock)

    class Recorder(Listener):
        def env_closed(self):
            events.append("flushing")
            disk.wait()

    def hook(report):
        if report.episode_id == "slow":
            motor.wait()
        elif closer == "a hook":
            env.close()
        events.append(report.episode_id)

    env = Rig(clock=clock, hook=hook)
    handle(env).lifecycle.listen(Recorder())
    env.start_episode("slow"), env.start_episode("quick")
    closing = clock.call(env.close) if closer == "the owner" else clock.call(env.end_episode, "quick", None)
    assert events == ["quick"]
    motor.open()
    assert events == ["quick", "slow", "flushing"]
    assert closing.blocked is (closer == "the owner")
    disk.open()
    closing.result()
