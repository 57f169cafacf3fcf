"""The watcher that keeps Ray from killing a runner before its hook has run. Sleeping processes stand in for Ray."""

import math
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from safe_external_env.rllib.exit import sigterm_watcher
from testkit.envs import eventually


def catches_sigterm(process):
    [caught] = [line for line in Path(f"/proc/{process.pid}/status").read_text().split("\n") if "SigCgt" in line]
    return int(caught.split()[1], 16) >> (signal.SIGTERM - 1) & 1


def sleeping():
    with subprocess.Popen(["sleep", "100"]) as process:
        yield process
        process.kill()


head, raylet = pytest.fixture(name="head")(sleeping), pytest.fixture(name="raylet")(sleeping)


@pytest.fixture
def watcher(tmp_path, head, raylet):
    if sys.platform != "linux":
        pytest.skip("it reads /proc")
    watcher = sigterm_watcher.Watcher(str(tmp_path), [head, raylet])
    eventually(lambda: catches_sigterm(watcher._process))
    yield watcher
    if watcher._process.returncode is None:
        watcher.dismiss()


def stopped(process):
    return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED


def test_ray_is_suspended_until_the_last_env_lets_go_and_then_its_head_ends_first(tmp_path, head, raylet, watcher):
    folder = str(tmp_path)
    with sigterm_watcher.delaying_sigterm(folder):
        with sigterm_watcher.delaying_sigterm(folder):
            assert not sigterm_watcher.sigterm_came(folder)
            watcher._process.terminate()
            eventually(lambda: sigterm_watcher.sigterm_came(folder) and stopped(raylet))
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGINT):
            watcher._process.send_signal(number)
        raylet.send_signal(signal.SIGCONT)  # As `timeout` does.
        eventually(lambda: stopped(raylet) and stopped(head))
    assert watcher._process.wait(30) == 0
    assert head.wait(30) == -signal.SIGKILL and not stopped(raylet)
    assert not sigterm_watcher.sigterm_came(folder)


def test_a_stuck_env_does_not_hold_it_for_ever(tmp_path, raylet, watcher):
    with sigterm_watcher.delaying_sigterm(str(tmp_path)):
        watcher._process.terminate()
        eventually(lambda: stopped(raylet))
        assert watcher._process.wait(30) == 0
        assert not stopped(raylet)


def test_the_wait_for_envs_ends_with_the_last_env_or_at_its_deadline(tmp_path):
    folder = str(tmp_path)
    with sigterm_watcher.delaying_sigterm(folder):
        deadline = time.monotonic() + 0.05
        sigterm_watcher.wait_for_envs(folder, deadline)
        assert time.monotonic() >= deadline
    sigterm_watcher.wait_for_envs(folder, math.inf)
    with sigterm_watcher.delaying_sigterm(folder):  # It would block if the wait had kept its lock.
        pass


def test_a_watcher_that_is_killed_leaves_nothing_behind(tmp_path, head, raylet, watcher):
    with sigterm_watcher.delaying_sigterm(str(tmp_path)):
        watcher._process.terminate()
        eventually(lambda: sigterm_watcher.sigterm_came(str(tmp_path)) and stopped(raylet))
        watcher._process.kill()
        watcher.dismiss()
    assert not stopped(raylet)
    sigterm_watcher.Watcher(str(tmp_path), [head, raylet]).dismiss()
    assert not sigterm_watcher.sigterm_came(str(tmp_path))


@pytest.mark.parametrize("case", ["SIGTERM with no env", "Ctrl-C and a dismissal"])
def test_nothing_else_is_a_cause_to_signal_it(tmp_path, head, raylet, watcher, case):
    raylet.send_signal(signal.SIGSTOP)  # Any delay would end in SIGCONT.
    eventually(lambda: stopped(raylet))
    if case == "SIGTERM with no env":
        watcher._process.terminate()
    else:
        with sigterm_watcher.delaying_sigterm(str(tmp_path)):
            watcher._process.send_signal(signal.SIGINT)
            watcher.dismiss()
    assert watcher._process.wait(30) == 0
    assert stopped(raylet) and head.poll() is None
