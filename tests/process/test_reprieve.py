"""The watcher that keeps Ray from killing a runner before its hook has run. A sleeping process stands in for Ray."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from safe_external_env.process import reprieve

from ..support.envs import eventually


def catches_sigterm(process):
    [caught] = [line for line in Path(f"/proc/{process.pid}/status").read_text().split("\n") if "SigCgt" in line]
    return int(caught.split()[1], 16) >> (signal.SIGTERM - 1) & 1


@pytest.fixture
def killer():
    with subprocess.Popen(["sleep", "100"]) as process:
        yield psutil.Process(process.pid)
        process.kill()


@pytest.fixture
def watcher(tmp_path, killer):
    if sys.platform != "linux":
        pytest.skip("it reads /proc")
    watcher = reprieve.Watcher(str(tmp_path), [killer.pid])
    eventually(lambda: catches_sigterm(watcher._process))
    yield watcher
    if watcher._process.returncode is None:
        watcher.dismiss()
    assert watcher._process.returncode == 0


def stopped(process):
    return process.status() == psutil.STATUS_STOPPED


def test_the_killer_is_held_until_the_last_env_lets_go(tmp_path, killer, watcher):
    folder = str(tmp_path)
    with reprieve.wanted(folder):
        with reprieve.wanted(folder):
            assert not reprieve.has_begun(folder)
            watcher._process.terminate()
            eventually(lambda: reprieve.has_begun(folder) and stopped(killer))
        watcher._process.terminate()
        os.kill(killer.pid, signal.SIGCONT)  # As `timeout` does.
        eventually(lambda: stopped(killer))
    watcher._process.wait(30)
    assert not stopped(killer)


def test_a_stuck_env_does_not_hold_it_for_ever(tmp_path, killer, watcher):
    with reprieve.wanted(str(tmp_path)):
        watcher._process.terminate()
        watcher._process.wait(30)
        assert reprieve.has_begun(str(tmp_path))
        assert not stopped(killer)


def test_nothing_is_held_for_no_env(tmp_path, watcher):
    watcher._process.terminate()
    watcher._process.wait(30)
    assert not reprieve.has_begun(str(tmp_path))


def test_ctrl_c_and_a_dismissal_stop_no_env(tmp_path, watcher):
    with reprieve.wanted(str(tmp_path)):
        watcher._process.send_signal(signal.SIGINT)
        watcher.dismiss()
        assert not reprieve.has_begun(str(tmp_path))
