"""The env's promises under ``play``, each in a process that has no Ray. ``test_shutdown.py`` has the signals."""

import subprocess
import sys

import pytest

from .program import ROOT

START = """
import sys, uuid
sys.modules["ray"] = sys.modules["torch"] = None
from safe_external_env import DeviceClaimedError, EpisodeClosedError, TooManyEpisodesError, play
from testkit.envs import Rig, eventually, obs

def outcomes(script, **options):
    env = Rig(script, **options)
    play(env, lambda observation: 3)
    return [report.outcome.value for report in env.reports]

def refused(error, call):
    try:
        call()
    except error:
        print(error.__name__)
"""

LIMIT = """
def script(env):
    with env.episode() as episode:
        refused(TooManyEpisodesError, env.start_episode)
        episode.end(obs(episode.get_action(obs(0))))
    env.end_episode(env.start_episode(), None)

print(*outcomes(script, max_concurrent=1))
"""
REAPER = """
def script(env):
    frozen = env.start_episode()
    eventually(lambda: env.reports)
    refused(EpisodeClosedError, lambda: env.get_action(frozen, obs(0)))

print(*outcomes(script, idle_timeout=0.05))
"""
WITH_BLOCK = """
def script(env):
    def fail():
        with env.episode() as episode:
            episode.get_action(obs(0))
            raise OSError
    refused(OSError, fail)
    print(len(env.reports))

print(*outcomes(script))
"""
EXCLUSIVE = """
name = uuid.uuid4().hex
def rival():
    return outcomes(lambda env: env.end_episode(env.start_episode(), None), exclusive=name)

outcomes(lambda env: refused(DeviceClaimedError, rival), exclusive=name)
print(*rival())
"""


@pytest.mark.parametrize(
    ("program", "output"),
    [
        pytest.param(LIMIT, "TooManyEpisodesError ended ended", id="limit"),
        pytest.param(REAPER, "EpisodeClosedError reaped", id="reaper"),
        pytest.param(WITH_BLOCK, "OSError 1 aborted", id="with block"),
        pytest.param(EXCLUSIVE, "DeviceClaimedError ended", id="exclusive"),
    ],
)
def test_it_holds(program, output):
    printed = subprocess.check_output([sys.executable, "-c", START + program], cwd=ROOT, text=True, timeout=60)
    assert printed.split() == output.split()
