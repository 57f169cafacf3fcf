"""Kills a driver that records, and checks what is left. The tests do it a few times, and the benchmark a hundred."""

import subprocess
import sys
import time

from safe_external_env import load_recording

from .envs import eventually

# It notes in a file, which SIGKILL leaves whole, when each step was done. One episode is open all the while.
DRIVER = """
import itertools, sys, time
sys.modules["ray"] = None
from gymnasium import spaces
from safe_external_env import SafeExternalEnv, play

folder, notes, pause = sys.argv[1], open(sys.argv[2], "wb", buffering=0), float(sys.argv[3])

class Driver(SafeExternalEnv):
    def step(self, name, number):
        self.get_action(name, [number, 0, 0])
        self.log_returns(name, number)
        notes.write(f"{name} {number} {time.time()}\\n".encode())

    def run(self):
        self.start_episode("long")
        for count in itertools.count():
            self.step("long", count)
            name = self.start_episode(f"short{count}")
            for number in range(20):
                self.step(name, number)
                if pause:
                    time.sleep(pause)
            self.end_episode(name, [20, 0, 0])

play(Driver(spaces.Discrete(10), spaces.Box(-1e6, 1e6, (3,))), lambda seen: int(seen[0]) % 10, record=folder)
"""


def assert_driven(episode, whole_last_step=True):
    """Each step's number is its observation and its reward, and the number's last digit is its action.

    Args:
        whole_last_step: False if a crash may have come before the last reward.
    """
    numbers = episode.step_numbers.tolist()
    assert episode.observations[: len(episode), 0].tolist() == numbers
    assert episode.actions.tolist() == [number % 10 for number in numbers]
    rewarded = len(numbers) if whole_last_step else len(numbers) - 1
    assert episode.rewards[:rewarded].tolist() == numbers[:rewarded]
    if len(episode.observations) > len(episode) > 0:
        assert episode.observations[-1, 0] == numbers[-1] + 1


def kill_and_read(folder, after, pause):
    """Returns how many steps were read back, and the age at the kill of the oldest that was not."""
    notes = folder / "notes.txt"
    with subprocess.Popen([sys.executable, "-c", DRIVER, str(folder), str(notes), str(pause)]) as driver:
        try:
            eventually(lambda: notes.exists() and notes.stat().st_size, patience=60)
            time.sleep(after)
            assert driver.poll() is None
        finally:
            killed = time.time()
            driver.kill()
    read = set()
    for episode in load_recording(folder):
        assert_driven(episode, whole_last_step=episode.outcome is not None)
        assert episode.missing_steps == 0
        assert episode.outcome is None or len(episode) == 20
        read.update((episode.id, str(number)) for number in episode.step_numbers)
    done = [line.split() for line in notes.read_text().split("\n")[:-1]]
    return len(read), max((killed - float(when) for *step, when in done if tuple(step) not in read), default=0.0)
