"""The last command that a device gets is the ``stop`` of ``episode(stop=...)``."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from safe_external_env import EpisodeClosedError, TooManyEpisodesError
from safe_external_env.core.devices import same_device
from safe_external_env.core.hooks import HOOK_GRACE, HOOK_WAIT
from safe_external_env.core.stops import LEAVE_GRACE
from safe_external_env.process import supervisor
from testkit.clock import Latch
from testkit.envs import Rig, eventually, handle, lifecycle, turns


class Motor:
    def __init__(self):
        self.commands = []

    def write(self, command="on"):
        self.commands.append(command)

    def off(self):
        self.write("off")


def hang(env, latch, motor, episode_id="hung", stop=None):
    """A driver whose write takes effect only when the latch opens."""
    with env.episode(episode_id, stop=stop or motor.off):
        latch.wait()
        motor.write()


def test_it_comes_before_the_hook_while_the_driver_hangs_and_again_as_the_driver_leaves(clock):
    motor, write = Motor(), Latch(clock)
    with Rig(idle_timeout=1, clock=clock, hook=lambda report: motor.write("hook")) as env:
        driver = clock.call(hang, env, write, motor)
        clock.advance(1)
        assert motor.commands == ["off", "hook"]
        write.open()
        driver.result()
        assert motor.commands == ["off", "hook", "on", "off"]
        assert not lifecycle(env).stops.unfinished


def test_it_is_called_once_if_leaving_closes_the_episode_and_twice_after_end():
    left, ended = Motor(), Motor()
    with Rig() as env:
        with pytest.raises(OSError), env.episode(stop=left.off):
            raise OSError
        with env.episode(stop=ended.off) as episode:
            episode.end(None)
            ended.write("home")
        assert (left.commands, ended.commands) == (["off"], ["off", "home", "off"])
        assert not lifecycle(env).stops.unfinished


def test_the_slot_stays_taken_until_the_first_call_returns_and_a_stuck_one_is_named(clock, caplog):
    stopping, write = Latch(clock), Latch(clock)
    with Rig(max_concurrent=1, on_limit="wait", idle_timeout=1, clock=clock) as env:
        clock.call(hang, env, write, Motor(), stop=stopping.wait)
        start = clock.call(env.start_episode, "next")
        clock.advance(1), clock.advance(HOOK_WAIT)
        assert start.blocked and "stop is still running for episode 'hung'" in caplog.text
        stopping.open()
        clock.advance(LEAVE_GRACE)
        assert start.result() == "next"
        write.open()


def test_one_that_raises_is_logged_and_keeps_neither_the_hook_nor_the_second_call_from_coming(caplog):
    def stop():
        calls.append(1)
        raise OSError("bus error")

    calls = []
    with Rig(max_concurrent=1) as env:
        with env.episode("a", stop=stop) as episode:
            episode.end(None)
        env.start_episode(timeout=0)
        assert (len(calls), env.outcomes) == (2, {"a": "ended"})
        assert caplog.text.count("stop raised for 'a'") == 2


def test_the_second_call_waits_for_the_first_but_not_for_ever(clock):
    def stop():
        calls.append(1)
        if len(calls) == 1:
            stopping.wait()

    calls, stopping, write = [], Latch(clock), Latch(clock)
    with Rig(idle_timeout=1, clock=clock) as env:
        clock.call(hang, env, write, Motor(), stop=stop)
        clock.advance(1)
        write.open()
        assert len(calls) == 1
        clock.advance(HOOK_GRACE)
        assert len(calls) == 2
        stopping.open()


def test_the_second_call_does_not_wait_for_a_slow_hook(clock):
    motor, hook, write = Motor(), Latch(clock), Latch(clock)
    with Rig(idle_timeout=1, clock=clock, hook=lambda report: hook.wait()) as env:
        clock.call(hang, env, write, motor)
        clock.advance(1)
        write.open()
        assert motor.commands == ["off", "on", "off"]
        hook.open()


@pytest.mark.parametrize("limit", [1, 2, None])
def test_a_late_second_call_first_aborts_the_episode_that_has_the_motor_now(clock, limit):
    def later():
        with env.episode("later", stop=motor.off) as episode:
            goes_on.wait()
            episode.log_returns(1)

    def off():
        open_at_each_stop.append(env.episode_stats().open)

    motor, write, goes_on, open_at_each_stop = Motor(), Latch(clock), Latch(clock), []
    motor.off = off
    with Rig(max_concurrent=limit, max_aborts=1, clock=clock) as env:
        clock.call(hang, env, write, motor)
        handle(env).abort(None, None, fault=False)
        second = clock.call(later)
        clock.advance(LEAVE_GRACE)
        assert env.episode_stats().open == 1
        write.open()
        goes_on.open()
        pytest.raises(EpisodeClosedError, second.result).match("'hung' left its block late")
        assert open_at_each_stop == [0] * 4 and not env.episode_stats().paused


@pytest.mark.parametrize(("limit", "outcome"), [(1, "aborted"), (2, None)])
def test_another_stop_means_another_motor_unless_there_is_only_one_slot(clock, limit, outcome):
    write, other = Latch(clock), Latch(clock)
    with Rig(max_concurrent=limit, clock=clock) as env:
        clock.call(hang, env, write, Motor())
        handle(env).abort(None, None)
        clock.call(hang, env, other, Motor(), "later")
        clock.advance(LEAVE_GRACE)
        write.open()
        assert env.outcomes.get("later") == outcome
        other.open()


def test_a_late_second_call_aborts_the_episode_that_has_the_motor_in_another_env(clock):
    motor, write, goes_on = Motor(), Latch(clock), Latch(clock)
    with Rig(idle_timeout=1, clock=clock) as old, Rig(max_concurrent=2, max_aborts=1, clock=clock) as new:
        clock.call(hang, old, write, motor)
        clock.advance(1), clock.advance(LEAVE_GRACE)
        clock.call(hang, new, goes_on, motor, "same motor")
        clock.call(hang, new, goes_on, Motor(), "another motor")
        write.open()
        assert new.outcomes == {"same motor": "aborted"} and not new.episode_stats().paused
        goes_on.open()


def test_an_episode_that_another_env_opens_during_the_late_call_is_aborted_after_it(clock):
    def stop():
        calls.append(1)
        if len(calls) == 2:
            stopping.wait()

    calls, (write, stopping, goes_on) = [], (Latch(clock) for _ in range(3))
    with Rig(idle_timeout=1, clock=clock) as old, Rig(max_concurrent=1, clock=clock) as new:
        clock.call(hang, old, write, Motor(), stop=stop)
        clock.advance(1), clock.advance(LEAVE_GRACE)
        write.open()
        clock.call(hang, new, goes_on, Motor(), "later", stop)
        stopping.open()
        assert new.outcomes == {"later": "aborted"}
        goes_on.open()


def test_copies_of_an_env_that_share_a_stop_do_not_abort_each_other_at_an_ordinary_end(clock):
    motor, goes_on = Motor(), Latch(clock)
    with Rig(clock=clock) as one, Rig(clock=clock) as other:
        with one.episode(stop=motor.off) as episode:
            episode.end(None)
            clock.call(hang, other, goes_on, motor)
        assert other.episode_stats().open == 1
        goes_on.open()


def test_an_episode_beside_it_with_the_same_stop_is_aborted_by_a_late_call_but_not_by_an_ordinary_end(clock):
    motor, write, goes_on = Motor(), Latch(clock), Latch(clock)
    with Rig(clock=clock) as env:
        clock.call(hang, env, write, motor)
        clock.call(hang, env, goes_on, motor, "beside")
        clock.advance(1)
        with env.episode("ordinary", stop=motor.off) as episode:
            episode.end(None)
        handle(env).abort([lifecycle(env).open["hung"]], None)
        clock.advance(LEAVE_GRACE)
        assert env.episode_stats().open == 1
        write.open()
        assert env.outcomes == {"ordinary": "ended", "hung": "aborted", "beside": "aborted"}
        goes_on.open()


@pytest.mark.parametrize("limit", [1, None])
def test_two_threads_that_take_turns_lose_no_episode_however_slow_the_hook(clock, limit):
    def first():
        with env.episode("first", stop=stop) as episode:
            episode.end(None)
            leaves.wait()

    def stop():
        calls.append(1)
        if len(calls) == 2:
            stopping.wait()

    calls, (hook, leaves, stopping, last) = [], (Latch(clock) for _ in range(4))
    with Rig(max_concurrent=limit, on_limit="wait", clock=clock, hook=lambda report: hook.wait()) as env:
        clock.call(first)
        clock.call(hang, env, last, Motor(), "second", stop)
        for latch, seconds in ((hook, 5), (leaves, LEAVE_GRACE / 2), (stopping, 5)):
            clock.advance(seconds)
            assert env.episode_stats().started == 1
            latch.open()
        assert [episode.episode_id for episode in env.open_episodes()] == ["second"]
        last.open()


def test_a_start_gives_up_on_a_device_whose_stop_is_stuck(clock):
    stopping, write = Latch(clock), Latch(clock)
    with Rig(idle_timeout=1, clock=clock) as env:
        clock.call(hang, env, write, Motor(), stop=stopping.wait)
        clock.advance(1)
        second = clock.call(hang, env, write, Motor(), "second", stopping.wait)
        clock.advance(HOOK_GRACE)
        pytest.raises(TooManyEpisodesError, second.result).match("'hung'.*same device")
        assert env.episode_stats().waiting == 0
        stopping.open(), write.open()


def test_a_start_that_waits_for_a_stuck_second_call_names_it(clock, caplog):
    def stop():
        calls.append(1)
        if len(calls) == 2:
            stopping.wait()

    def drive():
        with env.episode("a", stop=stop) as episode:
            episode.end(None)

    calls, stopping = [], Latch(clock)
    with Rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        clock.call(drive)
        start = clock.call(env.start_episode, "next")
        clock.advance(HOOK_WAIT)
        assert start.blocked and "stop is still running for episode 'a'" in caplog.text
        stopping.open()
        assert start.result() == "next"


def test_a_block_is_not_entered_under_a_stop_that_an_override_kept_its_start_from_waiting_for():
    class Forwarding(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(super().start_episode).result()

    def stop():
        if not stopping.is_set():
            stopping.set()
            stopped.wait(20)

    stopping, stopped = threading.Event(), threading.Event()
    with Forwarding() as env, env.episode(stop=stop):
        handle(env).abort(None, None)
        assert stopping.wait(20)
        try:
            with pytest.raises(TooManyEpisodesError, match="same device"), env.episode(stop=stop):
                pass
        finally:
            stopped.set()


def test_functions_that_do_the_same_to_the_same_objects_name_one_device():
    def spellings(motor, channel):
        return [
            motor.off,
            motor.commands.clear,
            lambda: motor.off(),
            lambda own=motor: own.off(),
            partial(motor.write, 0),
            partial(Motor.write, motor, command=0),
            lambda: print(channel + 1000),
            partial(motor.write, [0, 0]),
            partial(motor.write, np.zeros(2)),
            partial(motor.write, {"speed": (np.float32(0), 0)}),
            partial(bus.write, [channel, 0]),
            partial(bus.write, np.int64(channel)),
            partial(Motor.write, motor.commands),
            partial(asyncio.to_thread, partial(motor.write, 0)),
            retried(lambda: motor.off()),
        ]

    def retried(function):
        def again():
            return function() or again()

        return again

    left, right, bus = Motor(), Motor(), Motor()
    for one, same, other in zip(spellings(left, 0), spellings(left, 0), spellings(right, 1)):
        assert same_device(one, same) and not same_device(one, other), one


def test_a_stop_that_changes_a_variable_of_its_own_still_names_its_device(clock):
    def stop():
        nonlocal calls
        calls += 1

    calls, write, goes_on = 0, Latch(clock), Latch(clock)
    with Rig(clock=clock) as env:
        clock.call(hang, env, write, Motor(), stop=stop)
        handle(env).abort(None, None)
        clock.settle()
        clock.call(hang, env, goes_on, Motor(), "later", stop)
        clock.advance(LEAVE_GRACE)
        write.open()
        outcome = env.outcomes.get("later")
        goes_on.open()
        assert outcome == "aborted"


def test_closing_stops_the_motor_again_for_a_driver_that_may_never_leave(clock):
    def drive():
        with env.episode(stop=motor.off):
            write.wait()
            motor.write("home")
            homing.wait()

    motor, write, homing = Motor(), Latch(clock), Latch(clock)
    env = Rig(clock=clock)
    clock.call(drive)
    closing = clock.call(env.close)
    write.open()
    clock.advance(LEAVE_GRACE)
    closing.result()
    assert motor.commands == ["off", "home", "off"]
    homing.open()


def test_each_suspension_and_then_the_close_stop_the_motor_of_a_driver_that_is_still_homing(clock):
    def drive():
        with env.episode(stop=motor.off):
            for move in moves:
                move.wait()
                motor.write("home")

    def suspend():
        handle(env).supervisor.abort_for_suspension()
        handle(env).supervisor.wait_until_devices_stop()
        handle(env).supervisor.end_suspension()

    motor, moves, env = Motor(), [Latch(clock) for _ in range(3)], Rig(clock=clock)
    clock.call(drive)
    for move, interruption in zip(moves, [suspend, suspend, env.close]):
        call = clock.call(interruption)
        clock.advance(LEAVE_GRACE)
        call.result()
        last = motor.commands[-1]
        move.open()
        assert last == "off"


def test_closing_stops_the_motor_once_more_when_it_gives_up_on_run(monkeypatch):
    class Homing(Rig):
        def run(self):
            with self.episode(stop=motor.off):
                motor.write()
                homing.wait(20)

        def close(self):
            motor.write("home")  # Stands for a write of the driver's that lands while the env waits for run().

    monkeypatch.setattr(supervisor, "UNWIND_WAIT", 0.01)
    motor, homing, env = Motor(), threading.Event(), Homing()
    env.start()
    eventually(lambda: motor.commands)
    env.close()
    last = motor.commands[-2:]
    homing.set()
    env.join(20)
    assert last == ["home", "off"]


def test_it_covers_what_an_override_of_the_start_switches_on(clock):
    class Homes(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            started = super().start_episode(episode_id, training_enabled)
            motor.write("home")
            write.wait()
            motor.write()
            return started

    motor, write = Motor(), Latch(clock)
    with Homes(idle_timeout=1, clock=clock) as env:
        driver = clock.call(hang, env, write, motor)
        clock.advance(1)
        write.open()
        pytest.raises(EpisodeClosedError, driver.result)
        assert motor.commands == ["home", "off", "on", "off"] and not lifecycle(env).stops.unfinished


def test_an_earlier_episode_of_an_override_is_not_waited_for_or_remembered(clock):
    class WarmsUp(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            self.end_episode(super().start_episode(), None)
            return super().start_episode()

    def drive():
        with env.episode(stop=motor.off) as episode:
            episode.end(None)

    motor = Motor()
    with WarmsUp(clock=clock) as env:
        driver = clock.call(drive)
        assert not driver.blocked and not lifecycle(env).stops.unfinished
        driver.result()


def test_ctrl_c_as_the_driver_leaves_does_not_lose_the_second_call(clock, monkeypatch):
    def ctrl_c(*arguments):
        monkeypatch.undo()
        raise KeyboardInterrupt

    motor = Motor()
    with Rig(max_concurrent=1, clock=clock) as env:
        with pytest.raises(KeyboardInterrupt), env.episode(stop=motor.off) as episode:
            episode.end(None)
            motor.write("home")
            monkeypatch.setattr(lifecycle(env), "abort_and_wait", ctrl_c)
        clock.settle()
        assert motor.commands == ["off", "home", "off"]
        env.start_episode(timeout=0)


def test_a_block_is_not_entered_if_its_episode_closed_on_the_way_in():
    class Slow(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            started = super().start_episode(episode_id, training_enabled)
            self.pause(abort=True)
            return started

    with Slow() as env, pytest.raises(EpisodeClosedError, match="because of a pause"), env.episode():
        pytest.fail("entered")


def generator():
    yield


@pytest.mark.parametrize(("stop", "words"), [(0, "no parentheses"), (generator, "yield"), (Motor.off, "no arguments")])
def test_a_stop_that_could_not_work_is_refused_before_anything_starts(stop, words):
    with Rig() as env:
        pytest.raises(TypeError, env.episode, stop=stop).match(words)


@pytest.mark.parametrize("kind", ["async def", "lambda"])
@pytest.mark.parametrize("in_task", [False, True])
def test_an_async_stop_is_awaited_before_a_plain_hook(kind, in_task):
    async def off():
        await turns()
        motor.off()
        loops.add(asyncio.get_running_loop())

    async def main():
        async with env.episode(stop=stop) as episode:
            await episode.end(None)
        assert loops == {asyncio.get_running_loop()}

    motor, loops, stop = Motor(), set(), off if kind == "async def" else lambda: off()
    with Rig(hook=lambda report: motor.write(asyncio._get_running_loop() or "hook")) as env:
        if in_task:
            asyncio.run(main())
        else:
            with env.episode(stop=stop) as episode:
                episode.end(None)
        assert motor.commands == ["off", "hook", "off"]


def test_a_plain_hook_that_is_stuck_after_an_async_stop_is_named_by_its_line(clock, caplog):
    async def off():
        pass

    hook, write = Latch(clock), Latch(clock)
    with Rig(max_concurrent=1, on_limit="wait", idle_timeout=1, clock=clock, hook=lambda report: hook.wait()) as env:
        clock.call(hang, env, write, Motor(), stop=off)
        clock.advance(1)
        clock.call(env.start_episode)
        clock.advance(HOOK_WAIT)
        hook.open(), write.open()
        assert "on_episode_closed is still running" in caplog.text and "envs.py:" in caplog.text


def test_a_plain_stop_needs_no_loop_and_blocks_none(clock):
    async def main():
        async with env.episode(stop=lambda: threads.append(threading.current_thread())):
            frozen.wait()

    threads, frozen = [], Latch(clock)
    with Rig(idle_timeout=1, clock=clock) as env:
        loop = clock.call(asyncio.run, main())
        clock.advance(1)
        assert len(threads) == 1
        frozen.open(settle=False)
        loop.result()
        assert len(threads) == 2 and loop not in threads


@pytest.mark.parametrize("hook", [None, lambda report: 1 / 0])
def test_a_log_handler_that_blocks_keeps_no_slot_and_delays_no_stop(clock, hook):
    class Blocks(logging.Handler):
        def handle(self, record):
            terminal.wait()

    motor, terminal, write = Motor(), Latch(clock), Latch(clock)
    logger, handler = logging.getLogger("safe_external_env"), Blocks()
    with Rig(max_concurrent=1, idle_timeout=1, clock=clock, hook=hook) as env:
        clock.call(hang, env, write, motor)
        logger.addHandler(handler)
        try:
            clock.advance(1)
            write.open()
            clock.advance(HOOK_WAIT)
            assert (motor.commands, env.start_episode("next", timeout=0)) == (["off", "on", "off"], "next")
        finally:
            logger.removeHandler(handler)
            terminal.open()
