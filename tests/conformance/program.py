"""A user's program, in any place, for the tests that need a process of their own.

Importing Ray takes seconds. So this process imports it once, and then forks a program for each line of its input.
The fork carries on as the main thread of an ordinary script, and exits as one.
"""

import contextlib
import gc
import itertools
import json
import os
import resource
import signal
import sys
import threading
import time
from functools import partial

if "--no-ray" in sys.argv:
    sys.modules.update(ray=None, torch=None)

from safe_external_env import EpisodeClosedError, PolicyClient, SafeExternalEnv, UnsupportedError, connect
from testkit import samplers
from testkit.envs import ACTIONS, OBSERVATIONS, obs

from .places import LINK_TIMEOUT, PLACES, RUNNER, SNAPSHOT, Driver

LONGEST = 120  # No program outlives this, whatever becomes of its test.


class Program:
    """One episode is idle, and one steps. What happens goes to the ``log``, a line of JSON each."""

    def __init__(self, place, route, log, address):
        self.place = {own.name: own for own in PLACES}[place]
        self.route, self.log, self.address = route, log, address

    def say(self, event, **facts):
        with open(self.log, "a") as log:
            log.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")

    def hook(self, report):
        time.sleep(0.05)  # A process that did not wait for its hooks would be gone by now.
        self.say(
            "hook", id=report.episode_id, outcome=report.outcome, reward=report.total_reward, error=repr(report.error)
        )

    def drive(self, driver):
        while self.route == "restart":
            stop = partial(self.say, "stop")
            with contextlib.suppress(EpisodeClosedError), driver.episode(stop=stop) as episode:
                episode.get_action(obs(0))
                self.say("ready")
                while True:
                    episode.get_action(obs(0))
                    time.sleep(0.001)
        with driver.episode("idle"), driver.episode("busy") as episode:
            for t in itertools.count():
                episode.get_action(obs(t))
                episode.log_returns(1)
                if t == 20:
                    self.say("ready")
                    if self.route == "fork":
                        self.fork(driver)
                    if self.route == "exception":
                        raise OSError("the cable is pulled")
                if t == 40 and self.route == "fork":
                    episode.end(obs(t))
                    return
                time.sleep(0.001)

    def fork(self, driver):
        child = os.fork()
        if child:
            self.say("child ended", status=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            return
        signal.alarm(10)
        calls = [
            driver.start_episode,
            lambda: driver.get_action("busy", obs(0)),
            lambda: driver.end_episode("idle", None),
        ]
        if self.place.link == "client":
            calls.append(driver.update_policy_weights)
        self.say("child called", refused=[is_refused(call) for call in calls])
        driver.close()
        os.kill(os.getpid(), signal.SIGTERM)  # As multiprocessing ends its workers.
        time.sleep(LONGEST)

    def run(self):
        options = {"inference_mode": self.place.mode, "link_timeout": LINK_TIMEOUT}
        if self.place.link == "client":
            client = PolicyClient(self.address, on_episode_closed=self.hook, **options)
            if self.route == "thread":
                thread = threading.Thread(target=self.drive, args=(client,), daemon=True)
                thread.start()
                thread.join()
            else:
                self.drive(client)
        elif self.place.link:
            connect(Rig(self), self.address, **options)
        else:
            self.place.trainer(Rig(self)).run()


class Rig(SafeExternalEnv):
    def __init__(self, program):
        super().__init__(ACTIONS, OBSERVATIONS)
        self.program = program

    def run(self):
        self.program.drive(self)

    def on_episode_closed(self, report):
        self.program.hook(report)

    def close(self):
        self.program.say("close")


def is_refused(call):
    try:
        call()
    except UnsupportedError:
        return True
    return False


def warm_up():
    """Import what the samplers import late, and trace the policy, which the exporter then remembers."""
    if samplers.HAS_RUNNER:
        for place in (RUNNER, SNAPSHOT):
            place.trainer(Driver(ACTIONS, OBSERVATIONS)).release()
    gc.freeze()  # Or each program would spend a second of its exit on Ray's objects.


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job begins with these ignored.
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warm_up()
    for line in sys.stdin:
        program = Program(**json.loads(line))
        child = os.fork()
        if child == 0:
            signal.alarm(LONGEST)
            if program.route == "restart":
                os.setpgid(0, 0)  # A job of its own, as a shell makes. Otherwise the system may ignore SIGTSTP.
            program.say("start")
            return program.run()
        while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            program.say("suspended", by=os.WSTOPSIG(status))
        program.say("exit", status=os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    main()
