"""Runs ``script.py`` in a session of its own, and reads what its env did."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from safe_external_env.process.device_lock import Claim
from testkit.envs import eventually

ROOT = Path(__file__).parents[2]
SAFE_STOP = ["busy", "idle", "closed"]
PATIENCE = 100
_WITHOUT_AN_ALGORITHM = ("local with ray", "actor", "task", "trial", "detached", "task of a detached actor")


class Program:
    """A runner ends when it finds its raylet gone. It looks every ``raylet_check`` seconds.

    Ray's own interval, a second, would let a hook that nothing waits for finish by luck, most of the time.
    """

    def __init__(self, folder, place, route="wait", address=None, raylet_check=0.01):
        self.log, self.output = folder / f"log-{time.time_ns()}", folder / "output"
        self.log.touch()
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
        variables["RAY_raylet_death_check_interval_milliseconds"] = str(round(raylet_check * 1000))
        variables.pop("RAY_ADDRESS", None)
        if address:
            variables["RAY_ADDRESS"] = address
        if place in _WITHOUT_AN_ALGORITHM:
            variables["RLLIB_TEST_NO_TORCH_IMPORT"] = "1"  # It halves the time to start.
        command = [sys.executable, "-m", "tests.process.script", place, route, str(self.log)]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=variables, stdout=output, stderr=output, start_new_session=True
            )
        self.struck = None
        self.descendants = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._find_descendants()
        for process in [self.process, *self.descendants]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        print(self.output.read_text())  # Shown if the test fails.

    def wait_for(self, text):
        eventually(lambda: self.process.poll() is not None or self._entries(text), PATIENCE)
        assert self._entries(text), f"the script ended before {text!r}"
        self._find_descendants()

    def send(self, number, target="script"):
        self.wait_for("ready")
        self.struck = self.struck or time.time()
        remote = int(self._entries("running")[0][1]) != self.process.pid
        if remote and (number, target) == (signal.SIGTERM, "group"):
            self.suspend_ray()  # Only the watcher lets it go on.
        (os.killpg if target == "group" else os.kill)(self.process.pid, number)

    def suspend_ray(self):
        """Force the usual order of a race that a busy machine can turn: Ray does not get to kill the runner."""
        self.wait_for("ready")
        for process in self.ray_processes():
            process.suspend()

    def finish(self):
        """Wait until the script and the env's process are gone, and see that the device is free."""
        self.wait_for("running")
        self.process.wait(PATIENCE)
        eventually(lambda: not self.env_lives(), PATIENCE)
        Claim(str(self.log), "the next driver").release()
        return self.process.returncode

    def assert_hooks_run_soon(self):
        """For an env whose process may live on."""
        eventually(lambda: "closed" in self.events or not self.env_lives())
        self.assert_hooks_ran()

    def assert_hooks_ran(self, *afterwards):
        assert self.events == [*SAFE_STOP, *afterwards]
        assert self.delay < 3

    def env_lives(self):
        try:
            return psutil.Process(int(self._entries("running")[0][1])).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def ray_processes(self):
        """The head and the raylet that the script started, unless they have ended."""
        found = []
        for process in set(self.descendants):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() in ("raylet", "gcs_server") and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    @property
    def events(self):
        """In order, except that the two hooks, which run side by side, are sorted."""
        events = [text for _, _, text in self._entries() if text not in ("running", "ready", "ending")]
        hooks = iter(sorted(text for text in events if text in ("busy", "idle")))
        return [next(hooks) if text in ("busy", "idle") else text for text in events]

    @property
    def delay(self):
        """Seconds from the signal, or the start of the route, to the end of the last hook."""
        began = self.struck or float(self._entries("ending")[0][0])
        return max(float(when) for when, _, _ in self._entries("busy") + self._entries("idle")) - began

    def _entries(self, text=None):
        entries = [line.split(" ", 2) for line in self.log.read_text().split("\n")[:-1]]
        return [entry for entry in entries if text in (None, entry[2])]

    def _find_descendants(self):
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.descendants += psutil.Process(self.process.pid).children(recursive=True)
