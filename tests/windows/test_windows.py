"""The package without Ray on Windows. ``nox -s windows`` runs these under Wine."""

import asyncio
import json
import statistics
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest

from safe_external_env import ActionTimeoutError, DeviceClaimedError, PolicyServer, connect, load_recording, play
from safe_external_env.core.clock import Clock
from testkit.envs import ACTIONS, OBSERVATIONS, Rig, endless, eventually, obs

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows, or Wine")

ROOT = Path(__file__).parents[2]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=100)


@pytest.fixture
def address():
    with PolicyServer(ACTIONS, OBSERVATIONS, port=0) as server:
        server.start()
        threading.Thread(target=play, args=(server, lambda observation: 7)).start()
        yield server.address


def two_episodes(actions):
    def script(env):
        for _ in range(2):
            with env.episode() as episode:
                actions.append(episode.get_action(obs(0)))
                episode.end(obs(1))

    return Rig(script)


def test_play():
    actions = []
    assert play(two_episodes(actions), lambda observation: 3).ended == 2
    assert actions == [3, 3]


def test_connect(address):
    actions = []
    assert connect(two_episodes(actions), address, inference_mode="remote").ended == 2
    assert actions == [7, 7]


def test_asyncio():
    class Async(Rig):
        async def run(self):
            await asyncio.gather(*(self.one(number) for number in range(5)))

        async def one(self, number):
            async with self.episode() as episode:
                assert await episode.get_action(obs(number)) == number
                await episode.end(obs(0))

        async def on_episode_closed(self, report):
            await asyncio.sleep(0.01)
            self.reports.append(report)

    env = Async()
    play(env, lambda observation: int(observation[0]))
    assert [report.outcome for report in env.reports] == ["ended"] * 5


def test_the_reaper_stops_a_frozen_driver():
    with Rig(idle_timeout=0.05) as env:
        env.start_episode("frozen")
        eventually(lambda: env.outcomes == {"frozen": "reaped"})


def test_exclusive_holds_between_processes_and_ends_with_a_killed_holder():
    name = uuid.uuid4().hex
    program = f"from testkit.envs import Rig; Rig(exclusive={name!r}).start(); print('held', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with pytest.raises(DeviceClaimedError, match=f"process {holder.pid}"):
                play(Rig(endless, exclusive=name), lambda observation: 0)
        finally:
            holder.kill()
    for _ in range(2):
        assert play(Rig(endless, exclusive=name), lambda observation: 0, episodes=1).ended == 1


def test_a_recording_reads_back_and_the_command_shows_it(tmp_path):
    folder = tmp_path / "runs é"
    play(two_episodes([]), lambda observation: 3, record=folder)
    episodes = list(load_recording(folder))
    assert [episode.actions.tolist() for episode in episodes] == [[3], [3]]
    done = python("-m", "safe_external_env", "show", str(folder))
    assert (done.returncode, done.stdout.count("ended")) == (0, 2), done.stderr
    done = python("-m", "safe_external_env", "show", str(folder), "--at", f"{episodes[0].began.astimezone():%H:%M}")
    assert done.returncode == 0, done.stderr


def test_the_command_asks_a_server_for_its_status(address):
    done = python("-m", "safe_external_env", "status", address, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rigs"] == []


def test_the_clock_does_not_move_in_steps():
    clock, readings = Clock(), set()
    for _ in range(200):
        readings.add(clock.now())
        sum(range(100))
    assert len(readings) > 100


def test_a_short_timeout_is_neither_cut_nor_stretched_to_a_tick():
    waits = []
    with Rig() as env:
        episode_id = env.start_episode()
        for _ in range(60):
            began = time.perf_counter()
            assert env.get_action(episode_id, obs(0), timeout=0.003, fallback=5) == 5
            waits.append(time.perf_counter() - began)
        pytest.raises(ActionTimeoutError, env.get_action, episode_id, obs(0), timeout=0.003)
    assert min(waits) >= 0.003
    assert statistics.median(waits) < 0.012  # A tick is 15.6 ms.


@pytest.mark.parametrize(
    "place", ["play", "play, frozen driver", "play, asyncio", "connect", "client", "waiting for an action"]
)
def test_ctrl_c_runs_the_hook(address, place):
    done = python("-m", "tests.windows.script", place, "SIGINT", address)
    assert done.stdout.splitlines() == ["hook KeyboardInterrupt()"], done.stderr
    assert done.stderr.splitlines()[-1] == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("place", "event"),
    [
        ("play", "SIGBREAK"),
        ("play, policy stuck in C", "SIGBREAK"),
        ("connect", "SIGBREAK"),
        ("client", "SIGBREAK"),
        ("play", "closed console"),
    ],
)
def test_sigbreak_runs_the_hook_and_ends_the_process(address, place, event):
    done = python("-m", "tests.windows.script", place, event, address)
    assert done.stdout.splitlines() == ["hook EnvClosedError('The process got SIGBREAK.')"], done.stderr
    assert done.returncode == 21  # The signal's number.
