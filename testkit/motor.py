"""Simulated motors with hung writes and slow homing. Every episode has a fault, and none may leave its motor on.

Each motor has one slot, and is shared by a thread and a task of asyncio.
"""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from gymnasium.spaces import Discrete

from safe_external_env import ActionTimeoutError, EpisodeClosedError, SafeExternalEnv, TooManyEpisodesError, play

IDLE_TIMEOUT = 0.02
FAULTS = ("hung write", "slow homing", "driver raises", "late action", "pause", "homing after the end")
EXPECTED = (ActionTimeoutError, EpisodeClosedError, TooManyEpisodesError, OSError)
LEFT_ON, STOPPED_UNAWARES = "left on", "stopped under an open episode"
OVERTOOK = "began while the driver before was still in its block"
PROMPT, SLOW = 0, 1  # Observations, which tell the policy how to answer.


class Attempt:
    """One episode's fault, and its commands to the motor."""

    def __init__(self, rig, name, chance):
        self.rig, self.name, self.fault = rig, name, chance.choice(FAULTS)
        self._delay = IDLE_TIMEOUT * chance.uniform(0.5, 3)  # Some end before the reaper comes, and some race it.
        self.entered = self._stopped = False

    def delay(self, fault):
        return self._delay if fault == self.fault else 0

    def request(self):
        return (SLOW, IDLE_TIMEOUT / 10) if self.fault == "late action" else (PROMPT, None)

    def switch_on(self):
        if not self.entered and self.rig.in_blocks:
            self.rig.events.append(OVERTOOK)
        self.entered = True
        self.rig.in_blocks.add(self)
        self.rig.switched_on_by = self

    def misbehave(self):
        if self.fault == "driver raises":
            raise OSError("the encoder did not answer")
        if self.fault == "pause":
            self.rig.pause(abort=True)
            self.rig.resume()
            self.switch_on()

    def stop(self):
        if self._stopped and not self.rig.second_call:
            return
        self._stopped, self.rig.switched_on_by = True, None
        if any(episode.episode_id != self.name for episode in self.rig.open_episodes()):
            self.rig.events.append(STOPPED_UNAWARES)

    def left(self):
        self.rig.in_blocks.discard(self)
        if self.entered:
            self.rig.events.append(self.fault)
        if self.rig.switched_on_by is self:
            self.rig.events.append(LEFT_ON)


class Rig(SafeExternalEnv):
    def __init__(self, episodes, seed, second_call):
        super().__init__(Discrete(2), Discrete(2), max_concurrent=1, on_limit="wait", idle_timeout=IDLE_TIMEOUT)
        self.episodes, self.seed, self.second_call = episodes, seed, second_call
        self.switched_on_by, self.events, self.in_blocks = None, [], set()

    async def run(self):
        await asyncio.gather(asyncio.to_thread(self.in_a_thread), self.in_a_task())

    def attempts(self, driver, episodes):
        chance = random.Random(f"{self.seed} {driver}")
        for number in range(episodes):
            for refusals in itertools.count():
                attempt = Attempt(self, f"{driver} {number} {chance.random()}", chance)
                # With so short a timeout, a start overtakes a driver that hangs, and does not wait for it to leave.
                # It grows, or on a busy machine the refused starts would take all the time that there is.
                timeout = IDLE_TIMEOUT * 2 ** min(refusals - 1, 6)
                yield attempt, self.episode(attempt.name, timeout=timeout, stop=attempt.stop)
                attempt.left()
                if attempt.entered:
                    break

    def in_a_thread(self):
        for attempt, block in self.attempts("thread", self.episodes - self.episodes // 2):
            with contextlib.suppress(*EXPECTED), block as episode:
                time.sleep(attempt.delay("slow homing"))
                attempt.switch_on()
                observation, timeout = attempt.request()
                episode.get_action(observation, timeout=timeout)
                time.sleep(attempt.delay("hung write"))
                attempt.switch_on()
                attempt.misbehave()
                episode.end(PROMPT)
                time.sleep(attempt.delay("homing after the end"))
                attempt.switch_on()

    async def in_a_task(self):
        for attempt, block in self.attempts("task", self.episodes // 2):
            with contextlib.suppress(*EXPECTED):
                async with block as episode:
                    await asyncio.sleep(attempt.delay("slow homing"))
                    attempt.switch_on()
                    observation, timeout = attempt.request()
                    await episode.get_action(observation, timeout=timeout)
                    time.sleep(attempt.delay("hung write"))
                    attempt.switch_on()
                    attempt.misbehave()
                    await episode.end(PROMPT)
                    await asyncio.sleep(attempt.delay("homing after the end"))
                    attempt.switch_on()

    def on_episode_closed(self, report):
        self.events.append(str(report.outcome))


def policy(observation):
    time.sleep(IDLE_TIMEOUT / 2 if observation == SLOW else 0)
    return 1


def strike(episodes, seed=0, motors=8, second_call=True):
    """Count each fault, outcome and broken promise. Without ``second_call``, ``stop`` ignores all but its first."""
    rigs = [Rig(len(range(index, episodes, motors)), f"{seed} {index}", second_call) for index in range(motors)]
    with ThreadPoolExecutor(motors) as pool:
        list(pool.map(lambda rig: play(rig, policy), rigs))
    return Counter(event for rig in rigs for event in rig.events)
