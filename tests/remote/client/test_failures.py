"""One end is killed, suspended or cut off. The client is always a process of its own, with no Ray."""

import contextlib
import time

import pytest

from testkit.envs import eventually
from testkit.proxy import Proxy
from testkit.servers import MODES, local_server

from ..child import Child

LINK_TIMEOUT = 1.5
FATES = ["killed", pytest.param("suspended", marks=pytest.mark.slow), pytest.param("cut off", marks=pytest.mark.slow)]


def befall(fate, child, proxy):
    if fate == "cut off":
        proxy.silent = True
    else:
        child.signal({"killed": "SIGKILL", "suspended": "SIGSTOP"}[fate])
    return time.monotonic()


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("mode", MODES)
def test_the_hook_runs_on_the_client_in_time_and_the_driver_goes_on_afterwards(mode, fate):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Child("serve", mode))
        proxy = stack.enter_context(Proxy(server.hear()["port"]))
        client = stack.enter_context(Child("drive", proxy.address, mode, LINK_TIMEOUT))
        assert client.hear() == {"started": True}

        began = befall(fate, server, proxy)
        hooks = [client.hear(), client.hear()]
        assert [(hook["outcome"], hook["error"]) for hook in hooks] == [("aborted", "LinkError")] * 2
        assert hooks[0]["hook"] != hooks[1]["hook"]
        assert max(hook["at"] for hook in hooks) - began < LINK_TIMEOUT + 0.5

        proxy.silent = False
        if fate == "suspended":
            server.signal("SIGCONT")
        elif fate == "killed":
            stack.enter_context(Child("serve", mode, proxy.target)).hear()
        assert client.hear() == {"started": True}


@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("mode", MODES)
def test_the_server_frees_the_slots_of_a_client_that_is_gone(mode, fate):
    with (
        local_server(mode, max_concurrent=2) as server,
        Proxy(server.port) as proxy,
        Child("drive", proxy.address, mode, LINK_TIMEOUT) as client,
    ):
        client.hear()
        eventually(lambda: len(server.steps) > 2)
        assert (server.steps[0].chooser == "policy") == (mode == "local")
        began = befall(fate, client, proxy)
        eventually(lambda: len(server.reports) == 2)
        assert time.monotonic() - began < LINK_TIMEOUT + 0.5
        assert server.episode_stats().aborted == 2
        eventually(lambda: server.steps[-1].last)


@pytest.mark.long
def test_an_update_of_15_seconds_aborts_nothing():
    pytest.importorskip("onnxruntime")
    with (
        local_server() as server,
        Child("drive", server.address, "local", 2) as local,
        Child("drive", server.address, "remote", 2) as remote,
    ):
        assert local.hear() == remote.hear() == {"started": True}
        server.sampling.clear()
        time.sleep(15)
        before = len(server.steps)
        server.sampling.set()
        eventually(lambda: sum(step.actions is None for step in server.steps[before:]) > 5)
        assert (server.episode_stats().open, server.reports, local.heard(), remote.heard()) == (4, [], [], [])
