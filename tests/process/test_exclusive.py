import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from safe_external_env import DeviceClaimedError
from safe_external_env.process import claim

from ..support.envs import Rig


@pytest.fixture
def name(monkeypatch):
    monkeypatch.setattr(claim, "_HANDOVER", 0)
    return uuid.uuid4().hex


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
    program = f"from tests.support.envs import Rig; Rig(exclusive={name!r}).start(); print('held', flush=True); input()"
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, "TMPDIR": str(tmp_path)}, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, **options) as holder:
        try:
            assert holder.stdout.readline() == "held\n"
            with Rig(exclusive=name) as env, pytest.raises(DeviceClaimedError, match=f"process {holder.pid}"):
                env.start()
        finally:
            holder.kill()
    with Rig(exclusive=name) as env:
        env.start()
        assert env.is_alive()


@pytest.mark.parametrize("text", ["../escape", "{folder}/planted", "a\0b", "x" * 5000, "arm \udc80 é"], ids=range(5))
def test_the_name_does_not_steer_the_path(name, tmp_path, text):
    held = claim.Claim(text.format(folder=tmp_path) + name, "test")
    path = Path(held._lock.lock_file)
    held.release()
    assert path.parent == Path("/tmp")
    assert len(path.name) == len("safe_external_env-.lock") + 64
    assert list(tmp_path.iterdir()) == []
