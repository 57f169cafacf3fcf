"""Tasks have the promises that threads have, and no call of theirs blocks the loop."""

import asyncio
import threading
import time

import pytest

from safe_external_env import EnvClosedError
from testkit.envs import eventually, obs

from .driving import outcomes, play_episode, report_of
from .places import CONCURRENT_EPISODES, PATIENCE, RUNNERS, everywhere


async def until(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        await asyncio.sleep(0.002)


async def step_for_ever(driver, episode_id):
    async with driver.episode(episode_id) as episode:
        while True:
            await episode.get_action(obs(0))
            await episode.log_returns(1)


@everywhere()
def test_cancelling_a_task_that_waits_for_the_trainer_aborts_its_episode_and_waits_for_the_hook(place):
    async def hook(report):
        await asyncio.sleep(0.01)
        loops.append(asyncio.get_running_loop())

    async def main():
        with site.stalled():
            task = asyncio.ensure_future(step_for_ever(site.driver, "a"))
            await until(lambda: site.trainer.asleep.is_set() and site.driver.episode_stats().open)
            task.cancel()
            await asyncio.wait([task], timeout=PATIENCE)
            assert task.cancelled() and loops == [asyncio.get_running_loop()]

    loops = []
    with place.open(hook=hook) as site:
        asyncio.run(main())
        assert outcomes(site.driver, 1) == outcomes(site.env, 1) == {"a": "aborted"}


@everywhere()
def test_a_task_that_is_cancelled_while_it_waits_for_a_slot_holds_none(place):
    async def main():
        task = asyncio.ensure_future(step_for_ever(site.driver, "cancelled"))
        await until(lambda: site.env.episode_stats().waiting)
        task.cancel()
        await asyncio.wait([task], timeout=PATIENCE)
        assert task.cancelled()

    with place.open(max_concurrent=1, on_limit="wait") as site:
        site.driver.start_episode("holder")
        asyncio.run(main())
        site.driver.end_episode("holder", None)
        play_episode(site.driver, "next", timeout=PATIENCE)
        assert outcomes(site.driver, 2) == {"holder": "ended", "next": "ended"}


@everywhere()
def test_an_async_hook_runs_for_a_thread_too(place):
    async def hook(report):
        await asyncio.sleep(0)
        done.append(report.episode_id)

    done = []
    with place.open(hook=hook) as site:
        play_episode(site.driver, "a")
        assert done == ["a"]


@everywhere(slow=RUNNERS)
@pytest.mark.parametrize("kind", ["async def", "lambda"])
def test_closing_on_the_loop_that_a_hook_needs_does_not_hold_up_the_hook(place, kind):
    async def stop_motor(report):
        stopped.set()

    async def main():
        task = asyncio.ensure_future(step_for_ever(site.driver, "a"))
        await until(lambda: site.driver.episode_stats().open)
        began = time.monotonic()
        site.driver.close()
        await until(stopped.is_set)
        assert time.monotonic() - began < 5  # close() would give up on a hook after 10 s.
        await asyncio.wait([task], timeout=PATIENCE)
        assert isinstance(task.exception(), EnvClosedError)

    stopped = threading.Event()
    with place.open(hook=stop_motor if kind == "async def" else lambda report: stop_motor(report)) as site:
        asyncio.run(main())
        assert report_of(site.env, "a").outcome == "aborted"


@everywhere(CONCURRENT_EPISODES)
def test_a_hundred_tasks_take_turns_at_the_limit_with_no_thread_each(place):
    async def play():
        async with site.driver.episode() as episode:
            await episode.get_action(obs(0))
            threads.append(threading.active_count())
            await episode.log_returns(1)
            await episode.end(obs(1))

    async def main():
        await asyncio.gather(*(play() for _ in range(100)))

    threads = []
    with place.open(max_concurrent=50, on_limit="wait") as site:
        before = threading.active_count()
        asyncio.run(main())
        eventually(lambda: site.env.episode_stats().ended == 100)
    assert max(threads) - before < 25
