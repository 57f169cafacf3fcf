"""The client tells the server when an episode's hook has returned. The server holds the slot until then."""

import asyncio
import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from safe_external_env import PolicyClient, TooManyEpisodesError
from testkit.envs import eventually
from testkit.servers import PATIENCE

from .scripted import Scripted


@contextlib.contextmanager
def scripted_pair(hook=None, **welcome):
    with (
        ThreadPoolExecutor(2) as pool,
        Scripted(ignored=["beat"]) as server,
        PolicyClient(server.address, "remote", link_timeout=PATIENCE, on_episode_closed=hook) as client,
    ):
        server.welcome(**welcome)
        try:
            yield server, client, pool
        finally:
            server.disconnect()


def started(server, client, pool):
    """The episode's id here, and on the wire."""
    start = pool.submit(client.start_episode)
    name = server.reply("start")["episode"]
    return start.result(PATIENCE), name


@pytest.mark.parametrize("closed_by", ["the driver", "the server"])
def test_safe_is_sent_once_the_hook_has_returned_and_no_sooner(closed_by):
    returns = threading.Event()
    with scripted_pair(lambda report: returns.wait(PATIENCE)) as (server, client, pool):
        episode, name = started(server, client, pool)
        if closed_by == "the driver":
            pool.submit(client.end_episode, episode, None)
            server.reply("end")
        else:
            server.send("closed", episode=name, outcome="evicted", message="It was evicted.")
            server.reply("abort")
        started(server, client, pool)  # A `safe` that came too soon would be before this start.
        returns.set()
        assert server.expect("safe")["episode"] == name
        started(server, client, pool)


def test_safe_is_sent_before_the_next_start_though_the_end_is_unanswered():
    with scripted_pair() as (server, client, pool):
        episode, name = started(server, client, pool)
        client.end_episode(episode, None)
        pool.submit(client.start_episode)
        assert [server.expect(kind)["episode"] == name for kind in ("end", "safe", "start")] == [True, True, False]


def test_safe_is_not_sent_for_a_refused_start():
    with scripted_pair() as (server, client, pool):
        start = pool.submit(client.start_episode)
        server.reply("start", "error", error="TooManyEpisodesError", message="Full.")
        assert isinstance(start.exception(PATIENCE), TooManyEpisodesError)
        started(server, client, pool)


@pytest.mark.parametrize("then", ["answered", "lost"])
def test_a_start_that_was_given_up_is_safe_once_the_server_has_started_it_and_is_then_forgotten(then):
    async def give_up():
        task = asyncio.ensure_future(client.episode(Name("mine")).__aenter__())
        request = await asyncio.wrap_future(pool.submit(server.expect, "start"))
        task.cancel()
        await asyncio.wait([task])
        return request["episode"]

    class Name(str):
        """Lives for as long as anything remembers the episode."""

        def __init__(self, text):
            names.add(self)

    names, reports = weakref.WeakSet(), []
    with scripted_pair(reports.append) as (server, client, pool):
        name = asyncio.run(give_up())
        server.expect("abort")
        server.send("ok", episode=name)
        assert server.expect("safe")["episode"] == name
        server.send("closed", episode=name, outcome="evicted", message="It was evicted.")
        if then == "answered":
            server.send("ok", episode=name)
        else:
            server.disconnect()
            server.welcome()
        started(server, client, pool)
        eventually(lambda: gc.collect() is None or not names)
        assert reports == []
