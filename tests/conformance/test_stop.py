"""A device's last command is ``stop``, and a fault that stays pauses the driver: for threads and for tasks."""

import asyncio
import contextlib
import threading

import pytest

from safe_external_env import EnvClosedError, EpisodeClosedError, TooManyEpisodesError
from testkit.clock import Call
from testkit.envs import eventually, obs

from .driving import LONG, outcomes, report_of, still_blocked
from .places import PATIENCE, RUNNERS, everywhere

each_driver = pytest.mark.parametrize("driver", ["thread", "task"])


class Motor:
    def __init__(self):
        self.commands = []
        self.hanging, self.released = threading.Event(), threading.Event()

    def off(self):
        self.commands.append("off")

    def hook(self, report):
        self.commands.append("hook")

    def hung_write(self):
        self.hanging.set()
        self.released.wait(PATIENCE)
        self.commands.append("on")


def drive(site, driver, episode_id, work=lambda: None, **options):
    """One step, then ``work``, which blocks the thread or the task's whole loop, and then the end."""

    async def in_a_task():
        async with site.driver.episode(episode_id, **options) as episode:
            await episode.get_action(obs(0))
            work()
            await episode.log_returns(1)
            await episode.end(obs(1))

    if driver == "task":
        return asyncio.run(in_a_task())
    with site.driver.episode(episode_id, **options) as episode:
        episode.get_action(obs(0))
        work()
        episode.log_returns(1)
        episode.end(obs(1))


def fail():
    raise OSError("too hot")


@everywhere(slow=RUNNERS)
@each_driver
def test_it_comes_before_the_hook_and_again_if_the_driver_was_still_in_the_block(place, driver):
    motor = Motor()
    with place.open(hook=motor.hook) as site:
        pytest.raises(OSError, drive, site, driver, "raises", fail, stop=motor.off)
        assert motor.commands == ["off", "hook"]
        drive(site, driver, "ends", stop=motor.off)
        assert motor.commands[2:] == ["off", "hook", "off"]


@everywhere(slow=RUNNERS)
@each_driver
@pytest.mark.parametrize("route", ["reaper", "pause", "close"])
def test_it_does_not_wait_for_a_hung_write_and_follows_it(place, driver, route):
    motor = Motor()
    with place.open(hook=motor.hook, idle_timeout=LONG if route == "reaper" else None) as site:
        hung = Call(drive, site, driver, "hung", motor.hung_write, stop=motor.off)
        assert motor.hanging.wait(PATIENCE)
        closing = Call({"reaper": int, "pause": lambda: site.env.pause(abort=True), "close": site.driver.close}[route])
        eventually(lambda: "hook" in motor.commands)
        assert motor.commands[0] == "off" and "on" not in motor.commands
        motor.released.set()
        pytest.raises((EpisodeClosedError, EnvClosedError), hung.result)
        assert motor.commands[-1] == "off" and "on" in motor.commands
        closing.result()


@everywhere(slow=RUNNERS)
@each_driver
def test_an_async_one_is_awaited_and_holds_the_slot_until_it_returns(place, driver):
    async def stop():
        motor.hanging.set()
        while not motor.released.is_set():
            await asyncio.sleep(0.002)
        motor.off()

    motor = Motor()
    with place.open(max_concurrent=1, on_limit="wait", hook=motor.hook) as site:
        first = Call(drive, site, driver, "first", fail, stop=stop)
        assert motor.hanging.wait(PATIENCE)
        start = Call(site.driver.start_episode, "next")
        assert still_blocked(start)
        motor.released.set()
        assert (start.result(), motor.commands) == ("next", ["off", "hook"])
        pytest.raises(OSError, first.result)


@everywhere(slow=RUNNERS)
@each_driver
def test_the_second_call_aborts_a_later_episode_before_it_stops_their_motor(place, driver):
    def stop():
        open_at_each_stop.append(site.driver.episode_stats().open)

    old, new, open_at_each_stop = Motor(), Motor(), []
    with place.open(max_concurrent=1, on_limit="evict") as site:
        hung = Call(drive, site, driver, "hung", old.hung_write, stop=stop)
        assert old.hanging.wait(PATIENCE)
        later = Call(drive, site, driver, "later", new.hung_write, stop=stop, timeout=PATIENCE)
        assert new.hanging.wait(PATIENCE)
        old.released.set()
        pytest.raises(EpisodeClosedError, hung.result)
        new.released.set()
        pytest.raises(EpisodeClosedError, later.result).match("left its block late")
        assert open_at_each_stop == [0] * 4
        assert outcomes(site.env, 2) == {"hung": "evicted", "later": "aborted"}


@everywhere(slow=RUNNERS)
@each_driver
def test_max_aborts_pauses_the_driver_until_it_is_resumed(place, driver, caplog):
    with place.open(max_aborts=2) as site:
        for episode_id, work in enumerate([fail, int, fail, fail]):
            with contextlib.suppress(OSError):
                drive(site, driver, str(episode_id), work, timeout=PATIENCE)
        pytest.raises(TooManyEpisodesError, drive, site, driver, "refused", timeout=0).match("max_aborts=2.*too hot")
        assert "paused itself" in caplog.text
        waiting = Call(drive, site, driver, "resumed", fail)
        assert still_blocked(waiting)
        site.driver.resume()
        pytest.raises(OSError, waiting.result)
        assert not site.driver.episode_stats().paused


@everywhere(slow=RUNNERS)
@each_driver
def test_max_aborts_does_not_count_a_pause(place, driver, caplog):
    motor = Motor()
    with place.open(max_aborts=1) as site:
        hung = Call(drive, site, driver, "paused", motor.hung_write)
        assert motor.hanging.wait(PATIENCE)
        site.env.pause(abort=True)
        assert report_of(site.driver, "paused").outcome == "aborted"
        motor.released.set()
        pytest.raises(EpisodeClosedError, hung.result)
        site.env.resume()
        drive(site, driver, "next", timeout=PATIENCE)
        assert "paused itself" not in caplog.text
