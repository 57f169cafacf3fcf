"""What ``ray.init()`` adds to the script's process, and a Ray whose private parts have moved."""

import subprocess
import sys

import pytest
import ray

from safe_external_env.rllib.exit import ray_private

from ...process.program import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.every_version]

START = """
import os, signal, time, psutil, ray
signal.signal(signal.SIGHUP, signal.SIG_DFL)

def command(child):
    while not child.cmdline():  # It is empty for a moment after Popen has returned.
        time.sleep(0.01)
    return " ".join(child.cmdline())

def state():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    watchers = [child for child in children if "sigterm_watcher" in command(child)]
    print("state", len(watchers), "default" if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL else "handled")

def init():
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
"""


def run(program, monkeypatch):
    monkeypatch.setenv("RLLIB_TEST_NO_TORCH_IMPORT", "1")  # It halves the time to start.
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    done = subprocess.run([sys.executable, "-c", START + program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("state")], done.stderr


def test_ray_shutdown_undoes_what_ray_init_added(monkeypatch):
    program = "from safe_external_env import ExternalEnv; init(); state(); ray.shutdown(); state()"
    states, log = run(program, monkeypatch)
    assert states == ["state 1 handled", "state 0 default"]
    assert "private part" not in log


MOVED = """
import ray.experimental.internal_kv as store, ray.rllib.env.external_env
hooks, client = vars(ray._private.worker).pop("_post_init_hooks"), vars(store).pop("internal_kv_get_gcs_client")
import safe_external_env
ray._private.worker._post_init_hooks, store.internal_kv_get_gcs_client = hooks, client

from testkit.envs import Rig
print("state", safe_external_env.play(Rig(lambda env: env.start_episode()), lambda observation: 0).aborted)
"""


def test_a_private_name_that_has_moved_costs_only_its_feature(monkeypatch):
    states, log = run(MOVED, monkeypatch)
    assert states == ["state 1"]
    assert log.count(f"A private part of Ray {ray.__version__} is not as") == 1
    assert "_post_init_hooks" in log
    assert "a remote env's hook may not run" in log


def test_an_env_in_a_worker_still_runs_where_ray_has_moved_what_it_asks_for(ray_cluster):
    def task():
        import logging.handlers

        from safe_external_env import play
        from safe_external_env.rllib.exit import runner_side
        from testkit.envs import Rig

        def moved(*arguments):
            raise AttributeError("moved")

        log = logging.handlers.BufferingHandler(100)
        logging.getLogger("safe_external_env").addHandler(log)
        ray_private.head_address = runner_side.Store = moved
        aborted = play(Rig(lambda env: env.start_episode()), lambda observation: 0).aborted
        return aborted, [record.getMessage() for record in log.buffer]

    aborted, messages = ray.get(ray.remote(max_calls=1)(task).remote())
    assert aborted == 1
    assert any("If Ray dies, this env's hook may not run" in message for message in messages)
