"""Tasks as drivers. The test's own coroutine is the sampler, and moves the clock."""

import asyncio
import gc
import itertools
import sys
import threading

import pytest

from safe_external_env import ActionTimeoutError, EpisodeClosedError, TooManyEpisodesError, play
from safe_external_env.core import loop_hooks
from safe_external_env.core.loop_waker import LoopWaker
from safe_external_env.core.threads import RESERVE_SIZE
from testkit.clock import Call
from testkit.envs import MultiRig, Rig, answer, eventually, handle, obs, turns, waiting_steps

from ..samplers.test_interface import Decider
from .test_races import reaper


class AsyncRig(Rig):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.loops = []

    async def run(self):
        await self.script(self)

    async def on_episode_closed(self, report):
        await asyncio.sleep(0)
        if self.hook:
            await self.hook(report)
        self.loops.append(asyncio.get_running_loop())
        self.reports.append(report)


async def one_step(env, name=None, **options):
    async with env.episode(name) as episode:
        action = await episode.get_action(obs(0), **options)
        await episode.log_returns(1)
        await episode.end(obs(1))
    return action


@pytest.mark.parametrize("rig", [Rig, AsyncRig])
def test_a_task_waits_for_a_slot_and_an_action_while_the_loop_runs(clock, rig):
    async def main():
        tasks = [asyncio.create_task(one_step(env, name)) for name in "ab"]
        for task, action in zip(tasks, (3, 4)):
            while not env.episode_stats().unread_steps or (step := waiting_steps(env)[-1]).last:
                await turns()
            assert env.open_episodes()[0].started_at.startswith(__file__)
            answer(env, step, action)
            assert await task == action
            assert env.reports[-1].episode_id == step.episode.episode_id  # The block waited for its hook.

    with rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
        asyncio.run(main())
    assert env.outcomes == {"a": "ended", "b": "ended"}


def test_each_timeout_holds_for_a_task(clock):
    async def main():
        falls_back = asyncio.create_task(one_step(env, timeout=1, fallback=9))
        aborts = asyncio.create_task(one_step(env))
        refused = asyncio.create_task(env.episode(timeout=0.5).__aenter__())
        await turns()
        for seconds, task in ((0.5, refused), (0.5, falls_back), (1, aborts)):
            assert not task.done()
            clock.advance(seconds)
            await asyncio.wait([task])
        assert falls_back.result() == 9
        assert (type(aborts.exception()), type(refused.exception())) == (ActionTimeoutError, TooManyEpisodesError)

    with AsyncRig(max_concurrent=2, on_limit="wait", action_timeout=2, clock=clock) as env:
        asyncio.run(main())


@pytest.mark.parametrize("rig", [Rig, AsyncRig])
@pytest.mark.parametrize("cancels", [1, 2])
def test_cancelling_at_each_await_closes_the_episode_and_runs_the_hook_once(clock, rig, cancels):
    """The world moves one event at a time, and the task is cancelled after each in turn."""

    def serve():
        for step in waiting_steps(env):
            answer(env, step, 1)

    async def drive():
        async with env.episode("task") as episode:
            for t in range(2):
                await episode.get_action(obs(t))
                await episode.log_applied(2)
                await asyncio.sleep(0)
            await episode.end(obs(2))

    async def main(point):
        holder = await env.episode("holder").__aenter__()
        task = asyncio.create_task(drive())
        for moment in range(point):
            if moment == 2:
                await holder.end(None)
            elif moment % 3 == 0:
                serve()
            clock.settle()
            await asyncio.sleep(0)
        finished = task.done()
        for _ in range(cancels):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        assert task.cancelled() != finished
        stats = env.episode_stats()
        assert (stats.waiting, [e.episode_id for e in env.open_episodes()]) == (0, ["holder"] * (point <= 2))
        if point <= 2:
            await holder.end(None)
        return finished

    outcomes = set()
    for point in itertools.count():
        with rig(max_concurrent=1, on_limit="wait", clock=clock) as env:
            finished = asyncio.run(main(point))
            eventually(lambda: len(env.reports) == env.episode_stats().started)
            env.start_episode("the slot is free", timeout=1)
        assert len(env.reports) == len(env.outcomes)
        outcomes.add(env.outcomes.get("task"))
        if finished:
            break
    assert outcomes == {None, "aborted", "ended"}


def test_a_task_goes_through_plain_overrides_and_keeps_its_own_keywords():
    class Old(Rig):
        def get_action(self, episode_id, observation):
            return 10 * super().get_action(episode_id, observation)

    async def main():
        return await asyncio.gather(*(one_step(env, timeout=0.01 / n, fallback=n) for n in (1, 2, 3)))

    with Old() as env:
        assert asyncio.run(main()) == [10, 20, 30]


def test_several_agents():
    async def main():
        async with env.episode() as game:
            await game.log_action({"x": obs(0), "y": obs(0)}, {"x": 1, "y": 2})
            await game.log_returns({"y": 3}, multiagent_terminated_dict={"y": True})
            game.keep_alive()
            await game.end({}, truncated=True)

    with MultiRig() as env:
        asyncio.run(main())
        last = waiting_steps(env)[-1].turns
    assert (last["x"].truncated, last["y"].terminated, last["y"].reward) == (True, True, 3)


def test_thousands_of_tasks_take_no_threads_and_share_their_passes():
    threads, passes = [], []

    async def script(env):
        assert await asyncio.gather(*(one_step(env) for _ in range(5000))) == [1] * 5000

    async def hook(report):
        threads.append(threading.active_count())

    def serve():
        handle(env).begin()
        while True:
            steps = [step for step in handle(env).take() if step.needs_answer]
            passes.append(len(steps))
            handle(env).answer(steps, [{"agent0": 1}] * len(steps))

    before, env = threading.active_count(), AsyncRig(script, hook=hook)
    env.start()
    eventually(lambda: env.episode_stats().unread_steps == 5000)
    assert handle(env).run_to_end(serve).ended == 5000
    assert max(passes) == 5000
    # run(), the reaper, and one that watches the loop if a hook is slow to begin.
    assert max(threads) <= before + 3 + RESERVE_SIZE


@pytest.mark.parametrize("route", ["ended", "reaped", "closed", "run raises", "run returns"])
def test_an_async_hook_runs_on_the_loop_of_an_async_run(route):
    loops = []

    async def script(env):
        loops.append(asyncio.get_running_loop())
        episode = await env.episode().__aenter__()
        if route == "ended":
            await episode.end(None)
        elif route == "run raises":
            raise OSError("cable")
        elif route == "closed":
            env.close()  # Which must not block the loop that the hook needs.
        while route != "run returns" and not env.reports:
            await asyncio.sleep(0.001)

    with AsyncRig(script, idle_timeout=0.01 if route == "reaped" else None) as env:
        env.start()
        env.join(20)
        assert env.loops == loops
        assert env.reports[0].outcome == (route if route in ("ended", "reaped") else "aborted")


@pytest.mark.parametrize("loop", ["none", "closed", "stopped"])
def test_an_async_hook_gets_a_fresh_loop_if_its_own_is_gone(loop):
    own = asyncio.new_event_loop()
    with AsyncRig() as env:
        env.start_episode() if loop == "none" else own.run_until_complete(env.episode().__aenter__())
        if loop == "closed":
            own.close()
    own.close()
    assert len(env.reports) == 1
    assert env.loops[0] is not own


def test_a_loop_that_keeps_a_hook_waiting_is_reported_and_one_that_then_stops_is_replaced(clock, caplog):
    loop = asyncio.new_event_loop()

    def block():
        clock.advance(5)
        assert caplog.text == ""
        clock.advance(loop_hooks.LOOP_PATIENCE)
        loop.stop()

    with AsyncRig(idle_timeout=5, clock=clock) as env:
        loop.run_until_complete(env.episode("a").__aenter__())
        loop.call_soon(block)
        loop.run_forever()
        assert "'a' has waited 1 s for the loop of thread 'MainThread'" in caplog.text
        assert env.reports == []
        clock.advance(0.1)
        assert env.outcomes == {"a": "reaped"}
        loop.run_until_complete(turns())  # It still holds the first request to run the hook.
        loop.close()
        assert len(env.reports) == 1


def test_a_hook_whose_loop_stops_just_before_it_would_begin_still_runs():
    async def main():
        episode = await env.episode().__aenter__()
        loop.stop()
        await episode.end(None)

    def off_the_main_thread():
        task = loop.create_task(main())
        loop.run_forever()
        assert env.reports == []
        env.close()
        assert len(env.reports) == 1
        loop.run_until_complete(task)

    loop, env = asyncio.new_event_loop(), AsyncRig()
    Call(off_the_main_thread).result()
    loop.close()


def test_the_end_of_asyncio_run_does_not_cut_a_hook_short():
    began = []

    async def hook(report):
        began.append(report)
        await turns(50)

    async def main():
        task = asyncio.create_task(one_step(env))
        await turns()
        task.cancel()
        while not began:
            await turns(1)

    with AsyncRig(hook=hook) as env:
        asyncio.run(main())
        assert [report.outcome for report in env.reports] == ["aborted"]


def test_an_async_hook_may_time_itself_out_and_what_it_raises_is_logged(caplog):
    async def hook(report):
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)  # As asyncio.timeout does.
        await asyncio.Event().wait()

    with AsyncRig(max_concurrent=1, hook=hook) as env:
        for _ in range(2):
            asyncio.run(one_step(env, timeout=0, fallback=1))
    assert [type(record.exc_info[1]) for record in caplog.records] == [asyncio.CancelledError] * 2


def test_a_task_that_is_destroyed_in_its_wait_closes_its_episode():
    with Rig() as env:
        loop, coroutine = asyncio.new_event_loop(), one_step(env, "a")

        async def begin():
            coroutine.send(None)

        loop.run_until_complete(begin())
        loop.close()
        coroutine.close()
        gc.collect()
        eventually(lambda: env.outcomes == {"a": "aborted"})


def test_a_reaped_task_hears_of_it(clock):
    async def main():
        with pytest.raises(EpisodeClosedError, match="reaped"):
            async with env.episode() as episode:
                clock.advance(1)
                await episode.get_action(obs(0))
        assert len(env.reports) == 1

    with AsyncRig(idle_timeout=1, clock=clock) as env:
        asyncio.run(main())


@pytest.mark.skipif(sys.version_info < (3, 11), reason="no task groups")
def test_a_task_group_that_is_closed_is_no_failure(caplog):
    async def drive(env):
        while True:
            await one_step(env)

    async def script(env):
        async with asyncio.TaskGroup() as group:
            for _ in range(3):
                group.create_task(drive(env))

    env = AsyncRig(script)
    assert Call(play, env, lambda observation: 1, episodes=10).result().ended == 10
    assert (len(env.reports), caplog.text) == (env.episode_stats().started, "")


def test_a_task_is_never_held_up_by_a_decider():
    with Rig() as env:
        handle(env).set_decider(decider := Decider())
        assert asyncio.run(one_step(env, timeout=0, fallback=1)) == 1
        assert decider.threads == []


@pytest.mark.parametrize("moment", range(6))
def test_a_sweep_that_cancels_all_tasks_spares_the_hook(moment):
    async def script(env):
        task = asyncio.create_task(one_step(env, timeout=0, fallback=1))
        await turns(moment + 1)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for other in others:
            other.cancel()
        await asyncio.wait([task, *others])
        assert len(env.reports) == 1

    assert play(AsyncRig(script, hook=lambda report: turns(10)), lambda observation: 1).started == 1


def test_ctrl_c_on_the_main_threads_loop_cannot_land_in_the_start_of_a_hook(monkeypatch):
    threads, run = [], loop_hooks.LoopHooks.run
    monkeypatch.setattr(loop_hooks.LoopHooks, "run", lambda *a: (threads.append(threading.current_thread()), run(*a)))
    with AsyncRig() as env:
        asyncio.run(one_step(env, timeout=0, fallback=1))
    assert (len(env.reports), threading.main_thread() in threads) == (1, False)


def test_a_wake_up_that_ctrl_c_cuts_short_is_made_up_for(monkeypatch):
    def interrupt(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def policy(observation):
        monkeypatch.setattr(LoopWaker, "wake", interrupt)
        return 1

    env = AsyncRig(lambda env: one_step(env, "a"))
    pytest.raises(KeyboardInterrupt, play, env, policy)
    assert not env.is_alive()


def test_a_cancelled_task_does_not_leave_the_sampler_asleep(clock):
    async def main():
        tasks = [asyncio.create_task(one_step(env, name)) for name in "ab"]
        await turns()
        steps = waiting_steps(env)
        sampler = clock.call(handle(env).take)
        handle(env).answer(steps, [{"agent0": 1}] * 2)
        tasks[1].cancel()
        await asyncio.wait(tasks)
        assert sampler.result()

    with Rig(clock=clock) as env:
        asyncio.run(main())


@pytest.mark.parametrize("first", ["reaper", "task"])
def test_a_task_whose_loop_freezes_while_it_waits_is_reaped_and_gets_no_stale_action(clock, first):
    async def main():
        task = asyncio.create_task(one_step(env, "a"))
        await turns()
        clock.advance(5)  # Waiting for the policy is not idle.
        answer(env, *waiting_steps(env), 1)
        thread = reaper(clock)
        if first == "task":
            clock.hold(thread)
        clock.advance(1)
        assert env.outcomes == ({"a": "reaped"} if first == "reaper" else {})
        with pytest.raises(EpisodeClosedError, match="reaped"):
            await task
        if first == "task":
            clock.release(thread)

    with Rig(idle_timeout=1, clock=clock) as env:
        asyncio.run(main())


@pytest.mark.parametrize(
    ("settings", "options", "says"),
    [
        ({"action_timeout": 1}, {}, "action_timeout=1 s"),
        ({"action_timeout": 1, "idle_timeout": None}, {"timeout": 0.1, "fallback": 0}, "action_timeout=1 s"),
        ({}, {"timeout": 1}, "within timeout=1 s"),
    ],
)
def test_a_timeout_that_aborts_holds_while_the_loop_is_blocked(clock, settings, options, says):
    async def main():
        task = asyncio.create_task(one_step(env, "a", **options))
        await turns()
        clock.advance(0.9)  # Nothing is awaited from here on, so the loop is blocked.
        assert env.outcomes == {}
        clock.advance(0.2)
        assert env.outcomes == {"a": "aborted"}
        with pytest.raises(ActionTimeoutError, match=says):
            await task

    with Rig(clock=clock, **settings) as env:
        asyncio.run(main())


def test_a_task_that_got_its_action_or_fallback_is_not_aborted_later(clock):
    async def main():
        async with env.episode() as episode:
            asking = asyncio.create_task(episode.get_action(obs(0)))
            await turns()
            answer(env, *waiting_steps(env), 1)
            clock.advance(5)
            assert await asking == 1
            assert await episode.get_action(obs(1), timeout=0, fallback=2) == 2
            clock.advance(5)
            await episode.end(None)

    with Rig(action_timeout=1, clock=clock) as env:
        asyncio.run(main())
        assert env.episode_stats().ended == 1


def test_a_plain_hook_on_the_loops_thread_may_close_the_env(clock):
    async def main():
        async with env.episode() as episode:
            env.end_episode(episode.id, None)  # The clock stands still, so a wait for itself would never end.

    env = Rig(clock=clock, hook=lambda report: env.close())
    Call(asyncio.run, main()).result()
    assert env.closing.is_set()
