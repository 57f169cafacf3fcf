"""The watcher that keeps Ray from killing a runner before its hook has run. A sleeping process stands in for Ray."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from safe_external_env.rllib.exit import sigterm_watcher

from ..support.envs import eventually


def catches_sigterm(process):
    [caught] = [line for line in Path(f"/proc/{process.pid}/status").read_text().split("\n") if "SigCgt" in line]
    return int(caught.split()[1], 16) >> (signal.SIGTERM - 1) & 1


@pytest.fixture
def killer():
    with subprocess.Popen(["sleep", "100"]) as process:
        yield process
        process.kill()


@pytest.fixture
def watcher(tmp_path, killer):
    if sys.platform != "linux":
        pytest.skip("it reads /proc")
    watcher = sigterm_watcher.Watcher(str(tmp_path), [killer])
    eventually(lambda: catches_sigterm(watcher._process))
    yield watcher
    if watcher._process.returncode is None:
        watcher.dismiss()


def stopped(process):
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


def test_the_killer_is_held_until_the_last_env_lets_go(tmp_path, killer, watcher):
    folder = str(tmp_path)
    with sigterm_watcher.wanted(folder):
        with sigterm_watcher.wanted(folder):
            assert not sigterm_watcher.has_begun(folder)
            watcher._process.terminate()
            eventually(lambda: sigterm_watcher.has_begun(folder) and stopped(killer))
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGINT):
            watcher._process.send_signal(number)
        killer.send_signal(signal.SIGCONT)  # As `timeout` does.
        eventually(lambda: stopped(killer))
    assert watcher._process.wait(30) == 0
    assert not stopped(killer)
    assert not sigterm_watcher.has_begun(folder)


def test_a_stuck_env_does_not_hold_it_for_ever(tmp_path, killer, watcher):
    with sigterm_watcher.wanted(str(tmp_path)):
        watcher._process.terminate()
        eventually(lambda: stopped(killer))
        assert watcher._process.wait(30) == 0
        assert not stopped(killer)


def test_a_watcher_that_is_killed_leaves_nothing_behind(tmp_path, killer, watcher):
    with sigterm_watcher.wanted(str(tmp_path)):
        watcher._process.terminate()
        eventually(lambda: sigterm_watcher.has_begun(str(tmp_path)) and stopped(killer))
        watcher._process.kill()
        watcher.dismiss()
    assert not stopped(killer)
    sigterm_watcher.Watcher(str(tmp_path), [killer]).dismiss()
    assert not sigterm_watcher.has_begun(str(tmp_path))


@pytest.mark.parametrize("case", ["SIGTERM with no env", "Ctrl-C and a dismissal"])
def test_nothing_else_is_a_cause_to_signal_it(tmp_path, killer, watcher, case):
    killer.send_signal(signal.SIGSTOP)  # Any reprieve would end in SIGCONT.
    eventually(lambda: stopped(killer))
    if case == "SIGTERM with no env":
        watcher._process.terminate()
    else:
        with sigterm_watcher.wanted(str(tmp_path)):
            watcher._process.send_signal(signal.SIGINT)
            watcher.dismiss()
    assert watcher._process.wait(30) == 0
    assert stopped(killer)
