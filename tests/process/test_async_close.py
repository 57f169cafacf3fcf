"""A subclass's ``async def close``, by each way that an env is closed; and a close on the loop of an async hook."""

import asyncio
import threading
import time
import warnings

import pytest

from safe_external_env import DriverStoppedError, SafeExternalEnv, play
from testkit.envs import ACTIONS, OBSERVATIONS, eventually, obs


class Device(SafeExternalEnv):
    def __init__(self):
        super().__init__(ACTIONS, OBSERVATIONS)
        self.events = []

    def on_episode_closed(self, report):
        time.sleep(0.02)
        self.events.append("hook")

    async def close(self):
        await asyncio.sleep(0.02)
        self.close_loop = asyncio.get_running_loop()
        self.events.append("closed")
        return "result"


def with_block(env):
    with env:
        pass


async def awaited(env):
    assert await env.close() == "result"
    assert env.close_loop is asyncio.get_running_loop()


async def as_a_task(env):
    assert await asyncio.create_task(env.close()) == "result"


async def not_awaited(env):
    """As when a notebook calls ``algo.stop()``."""
    env.close()
    while len(asyncio.all_tasks()) > 1:
        await asyncio.sleep(0.005)


@pytest.mark.parametrize(
    "route",
    [
        pytest.param(lambda env: env.close(), id="plain call"),
        pytest.param(with_block, id="with block"),
        pytest.param(lambda env: asyncio.run(env.close()), id="asyncio.run"),
        pytest.param(lambda env: asyncio.run(awaited(env)), id="awaited"),
        pytest.param(lambda env: asyncio.run(as_a_task(env)), id="as a task"),
        pytest.param(lambda env: asyncio.run(not_awaited(env)), id="not awaited"),
    ],
)
def test_it_runs_once_and_after_the_hooks(route):
    env = Device()
    env.start_episode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        route(env)
        assert env.events == ["hook", "closed"]
        env.close()
    assert env.events == ["hook", "closed"]
    assert [warning for warning in caught if warning.category is RuntimeWarning] == []


@pytest.mark.parametrize("on_a_loop", [False, True])
def test_play_has_awaited_it_when_it_returns(on_a_loop):
    class Plain(Device):
        def run(self):
            self.start_episode()

    async def notebook():
        play(env, lambda observation: 0)
        return list(env.events)

    env = Plain()
    if on_a_loop:
        assert asyncio.run(notebook()) == ["hook", "closed"]
    else:
        play(env, lambda observation: 0)
        assert env.events == ["hook", "closed"]


@pytest.mark.parametrize("run_ends", ["by itself", "at EnvClosedError", "when close() says so", "by closing the env"])
def test_it_runs_on_the_loop_of_an_async_run(run_ends, caplog):
    class Async(Device):
        async def run(self):
            self.run_loop, self.told = asyncio.get_running_loop(), asyncio.Event()
            async with self.episode() as episode:
                moving.set()
                if run_ends == "at EnvClosedError":
                    await episode.get_action(obs(0))
                elif run_ends == "when close() says so":
                    await self.told.wait()
                elif run_ends == "by closing the env":
                    await self.close()

        async def close(self):
            self.told.set()
            await super().close()

    env, moving = Async(), threading.Event()
    env.start()
    assert moving.wait(20)
    if run_ends.startswith("by"):
        env.join(20)
    env.close()
    assert (env.events, env.is_alive()) == (["hook", "closed"], False)
    assert env.close_loop is env.run_loop
    assert "run()" not in caplog.text.replace("because run() returned", "")


def test_the_trainer_still_hears_what_an_async_run_raised():
    class Broken(Device):
        async def run(self):
            raise OSError("cable")

    with Broken() as env:
        env.start()
        env.join(20)
        assert env.events == ["closed"]
        with pytest.raises(DriverStoppedError, match="cable"):
            env.start_episode()


def test_it_runs_though_the_loop_of_run_is_frozen():
    class Frozen(Device):
        async def run(self):
            frozen.set()
            thaw.wait(20)

        async def close(self):
            await super().close()
            thaw.set()

    env, frozen, thaw = Frozen(), threading.Event(), threading.Event()
    env.start()
    assert frozen.wait(20)
    env.close()
    assert (env.events, env.is_alive()) == (["closed"], False)


def test_its_error_reaches_the_caller():
    class Broken(Device):
        async def close(self):
            raise OSError("port")

    pytest.raises(OSError, Broken().close)


@pytest.mark.parametrize("hook", ["async def", "lambda"])
def test_a_close_on_the_loop_of_an_async_hook_does_not_hold_the_hook_up(hook):
    async def stop(env, report):
        env.events.append("hook")

    class AsyncHook(Device):
        on_episode_closed = stop if hook == "async def" else lambda self, report: stop(self, report)

        def close(self):
            self.events.append("closed")

    async def main():
        async with env.episode():
            began = time.monotonic()
            env.close()
            assert env.episode_stats().aborted == 1
            assert time.monotonic() - began < 5  # Half of what close() would wait for a hook.

    env = AsyncHook()
    asyncio.run(main())
    eventually(lambda: env.events == ["hook", "closed"])
