import contextlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from safe_external_env import DeviceClaimedError
from safe_external_env.process import device_lock
from testkit.envs import Rig


@pytest.fixture
def name(monkeypatch):
    monkeypatch.setattr(device_lock, "_HANDOVER", 0)
    return uuid.uuid4().hex


@contextlib.contextmanager
def holding(name, then="", **variables):
    """Another process whose driver has the device. It is killed at the end."""
    program = f"""
import os, sys
sys.modules["ray"] = None
from testkit.envs import Rig
env = Rig(exclusive={name!r})
env.start()
print("held", flush=True)
{then}
sys.stdin.read()
"""
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, **variables}, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, **options) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            yield holder
        finally:
            holder.kill()


def test_a_second_driver_fails_before_its_run_and_succeeds_after_the_first_closes(name):
    with Rig(exclusive=name) as second, Rig(exclusive=f"{name} too") as other:
        with Rig(exclusive=name) as first:
            first.start()
            other.start()
            with pytest.raises(DeviceClaimedError, match=rf"Rig in process {os.getpid()}.*num_env_runners=1"):
                second.reset()
            assert second.ident is None
        second.start()
        assert second.is_alive()


def test_the_claim_ends_with_the_process_whatever_its_temporary_folder(name, tmp_path):
    with holding(name, TMPDIR=str(tmp_path)) as holder, Rig(exclusive=name) as env:
        with pytest.raises(DeviceClaimedError, match=f"process {holder.pid}") as caught:
            env.start()
        assert "This very process" not in str(caught.value)
    with Rig(exclusive=name) as env:
        env.start()
        assert env.is_alive()


@pytest.mark.parametrize("text", ["../escape", "{folder}/planted", "a\0b", "x" * 5000, "arm \udc80 é"], ids=range(5))
def test_the_name_does_not_steer_the_path(name, tmp_path, text):
    held = device_lock.Claim(text.format(folder=tmp_path) + name, "test")
    path = held._lock.path
    held.release()
    assert path.parent == Path("/tmp")
    assert len(path.name) == len("safe_external_env-.lock") + 64
    assert list(tmp_path.iterdir()) == []


def test_the_error_says_when_this_process_is_the_holder_and_how_to_evaluate(name):
    with Rig(exclusive=name) as first, Rig(exclusive=name) as second:
        first.start()
        with pytest.raises(DeviceClaimedError, match=r"This very process holds it: call stop\(\)") as caught:
            second.start()
    assert "self.episode(training_enabled=False, explore=False)" in str(caught.value)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can lock a byte of a folder")
def test_the_claim_survives_a_cleaner_of_the_temporary_folder(name):
    held = device_lock.Claim(name, "test")
    held.release()
    with holding(name), Rig(exclusive=name) as env, Rig(exclusive=f"{name} too") as other:
        held._lock.path.unlink()
        held._note.unlink()
        with pytest.raises(DeviceClaimedError, match="left no name"):
            env.start()
        other.start()


def test_a_forked_helper_does_not_keep_the_claim_of_a_killed_holder(name):
    with holding(name, then="os.fork() or print('forked', flush=True)") as holder:
        assert holder.stdout.readline() == "forked\n"
        [helper] = psutil.Process(holder.pid).children()
        with pytest.raises(DeviceClaimedError, match=f"process {holder.pid}"):
            device_lock.Claim(name, "too early")
        holder.kill()
        holder.wait()
        device_lock.Claim(name, "the next").release()
        assert helper.status() != psutil.STATUS_ZOMBIE


def test_a_forked_helper_that_exits_leaves_the_claim_with_its_parent(name):
    with holding(name, then="os.fork() or sys.exit(env.close()); os.wait(); print('gone', flush=True)") as holder:
        assert holder.stdout.readline() == "gone\n"
        with pytest.raises(DeviceClaimedError, match=f"process {holder.pid}"):
            device_lock.Claim(name, "a rival")
