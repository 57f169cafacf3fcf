"""Signals, the program's end and forks: each hook runs once, in the process that owns the device."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.envs import eventually

from .driving import outcomes, report_of
from .places import (
    BASE_ENV,
    CLIENT_LOCAL,
    CLIENT_REMOTE,
    LINKS,
    WITH_RAY,
    everywhere,
)

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

START_UP = 100
each_signal = pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGQUIT", "SIGINT"])


@pytest.fixture(scope="module")
def launcher():
    """Gives the process of ``program``, with Ray or without."""
    processes = {}

    def get(with_ray):
        if with_ray not in processes:
            command = [sys.executable, "-m", "tests.conformance.program", *([] if with_ray else ["--no-ray"])]
            processes[with_ray] = subprocess.Popen(
                command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, text=True
            )
        return processes[with_ray]

    yield get
    for process in processes.values():
        process.kill()
        process.communicate()


class Run:
    """One run of the program. Over a link, ``site`` has its server, in this process."""

    def __init__(self, process, log, site):
        self._process, self._log, self.site = process, log, site

    def events(self, name):
        lines = self._log.read_text().split("\n")[:-1]
        return [facts for facts in map(json.loads, lines) if name in (None, facts["event"])]

    def wait_for(self, name):
        eventually(lambda: self.events(name) or self.events("exit") or self._process.poll() is not None, START_UP)
        assert self.events(name), self.events(None)
        return self.events(name)[0]

    def send(self, name):
        os.kill(self.wait_for("ready")["pid"], getattr(signal, name))

    def hooks(self):
        """By episode, once the program has ended. Each ran once, in the program itself, and before ``close()``."""
        self.wait_for("exit")
        events = [facts for facts in self.events(None) if facts["event"] in ("hook", "close")]
        own_close = [] if self.site and self.site.place.link == "client" else ["close"]
        assert [facts["event"] for facts in events] == ["hook", "hook", *own_close]
        assert {facts["pid"] for facts in events} == {self.wait_for("start")["pid"]}
        hooks = {facts["id"]: facts for facts in events[:2]}
        assert hooks.keys() == {"idle", "busy"}
        return hooks


@pytest.fixture
def launch(launcher, tmp_path):
    @contextlib.contextmanager
    def launched(place, route="wait"):
        log, process = tmp_path / "log", launcher(place in WITH_RAY)
        log.touch()
        with place.open() if place.link else contextlib.nullcontext() as site:
            order = {"place": place.name, "route": route, "log": str(log), "address": site and site.env.address}
            print(json.dumps(order), file=process.stdin, flush=True)
            run = Run(process, log, site)
            try:
                yield run
            finally:
                if run.events("start") and not run.events("exit"):
                    os.kill(run.wait_for("start")["pid"], signal.SIGKILL)

    return launched


def stops_safely(run, name, statuses, other_cause=None):
    run.send(name)
    hooks, cause = run.hooks(), "KeyboardInterrupt" if name == "SIGINT" else name
    if other_cause and other_cause in hooks["busy"]["error"]:
        cause = other_cause
    assert run.wait_for("exit")["status"] in statuses
    assert [(hook["outcome"], cause in hook["error"]) for hook in hooks.values()] == [("aborted", True)] * 2, hooks
    if run.site:
        assert outcomes(run.site.env, 2) == {"idle": "aborted", "busy": "aborted"}
        report = report_of(run.site.env, "busy")
        assert report.total_reward == hooks["busy"]["reward"]  # The link has carried the last steps.
        assert cause in str(report.error)


@everywhere(slow=WITH_RAY)
@each_signal
def test_a_signal_runs_the_hooks_and_then_ends_the_program(place, name, launch):
    # Once PyTorch is in use, Python exits with 1 after Ctrl-C, with this library or without.
    statuses = [-getattr(signal, name), *([1] if name == "SIGINT" and place in WITH_RAY else [])]
    # Ctrl-C also ends the old API stack's sampler, and the env may notice that before the program's end.
    other_cause = "cannot sample again after Ctrl-C" if name == "SIGINT" and place is BASE_ENV else None
    with launch(place) as run:
        stops_safely(run, name, statuses, other_cause)


@everywhere(among=[CLIENT_REMOTE, CLIENT_LOCAL])
@each_signal
def test_so_it_does_if_the_client_is_used_on_another_thread(place, name, launch):
    with launch(place, "thread") as run:
        stops_safely(run, name, [-getattr(signal, name)])


@everywhere(slow=WITH_RAY)
def test_ctrl_z_stops_the_device_before_the_process_and_after_fg_the_driver_starts_again(place, launch):
    with launch(place, "restart") as run:
        for count in (1, 2):
            run.send("SIGTSTP")
            eventually(lambda: len(run.events("suspended")) == count)  # noqa: B023
            events = [facts["event"] for facts in run.events(None)]
            since_ready = events[len(events) - events[::-1].index("ready") :]
            assert (since_ready[0], since_ready[-1], since_ready.count("hook")) == ("stop", "suspended", 1)
            run.send("SIGCONT")
            eventually(lambda: len(run.events("ready")) > count)  # noqa: B023
        assert [facts["by"] for facts in run.events("suspended")] == [signal.SIGTSTP] * 2


@everywhere(among=LINKS)
def test_a_trainer_that_is_busy_does_not_keep_the_program_from_its_end(place, launch):
    with launch(place) as run:
        run.wait_for("ready")
        with run.site.stalled():
            assert run.site.trainer.asleep.wait(START_UP)
            run.send("SIGTERM")
            assert [hook["outcome"] for hook in run.hooks().values()] == ["aborted"] * 2
            assert run.wait_for("exit")["status"] == -signal.SIGTERM
            assert outcomes(run.site.env, 2) == {"idle": "aborted", "busy": "aborted"}


@everywhere(slow=WITH_RAY)
def test_the_drivers_exception_reaches_each_hook_and_fails_the_program(place, launch):
    with launch(place, "exception") as run:
        assert all("the cable is pulled" in hook["error"] for hook in run.hooks().values())
        assert run.wait_for("exit")["status"] == 1
        if run.site:
            assert report_of(run.site.env, "busy").total_reward == 21


@everywhere(slow=WITH_RAY)
def test_a_forked_child_is_refused_and_leaves_its_parents_episodes_alone(place, launch):
    with launch(place, "fork") as run:
        hooks = run.hooks()
        assert all(run.wait_for("child called")["refused"])
        assert run.wait_for("child ended")["status"] == -signal.SIGTERM
        assert (hooks["busy"]["outcome"], hooks["busy"]["reward"]) == ("ended", 41)
        if run.site:
            assert outcomes(run.site.env, 2) == {"idle": "aborted", "busy": "ended"}
