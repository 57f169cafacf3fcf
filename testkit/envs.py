"""One configurable env for all tests, and a sampler that a test works by hand."""

import asyncio
import threading
import time

import numpy as np
from gymnasium import spaces

from safe_external_env import SafeExternalEnv, SafeExternalMultiAgentEnv
from safe_external_env.core.turns import SOLO

ACTIONS = spaces.Discrete(10)
OBSERVATIONS = spaces.Box(-1e6, 1e6, (3,), np.float32)


def obs(number):
    return [number, 0, 0]


class Rig(SafeExternalEnv):
    """Runs ``script(env)`` as its driver, or else waits to be closed. Keeps the reports of its hook."""

    def __init__(self, script=None, *, actions=ACTIONS, observations=OBSERVATIONS, clock=None, hook=None, **options):
        super().__init__(actions, observations, _clock=clock, **options)
        self.script, self.hook = script, hook
        self.reports = []
        self.closing = threading.Event()

    def run(self):
        self.script(self) if self.script else self.closing.wait()

    def on_episode_closed(self, report):
        self.reports.append(report)
        if self.hook:
            self.hook(report)

    def close(self):
        self.closing.set()

    @property
    def outcomes(self):
        return {report.episode_id: report.outcome for report in self.reports}


class MultiRig(Rig, SafeExternalMultiAgentEnv):
    pass


def lifecycle(env):
    return env._safe_external_env.lifecycle


def handle(env):
    return env._safe_external_env


def waiting_steps(env):
    """All that is queued for the sampler, without waiting."""
    steps = []
    while handle(env).lifecycle.stats().unread_steps:
        steps += lifecycle(env).step_queue.take()
    return steps


def answer(env, step, action):
    lifecycle(env).step_queue.answer([step], [action if isinstance(action, dict) else {SOLO: action}])


def catch_up(env):
    """The policy answers all that is queued, however late."""
    for step in waiting_steps(env):
        if step.needs_answer:
            answer(env, step, 0)


def act(env, clock, episode_id, observation, action=0):
    """One whole get_action. Returns the step that the sampler saw."""
    call = clock.call(env.get_action, episode_id, observation)
    step = waiting_steps(env)[-1]
    answer(env, step, action)
    assert call.result() == action
    return step


def endless(env, length=5, reward=1.0):
    """A script: episodes of one length, until the env closes."""
    while True:
        with env.episode() as episode:
            for t in range(length):
                episode.get_action(obs(t))
                episode.log_returns(reward)
            episode.end(obs(length))


async def turns(count=20):
    """Let the loop run whatever is ready."""
    for _ in range(count):
        await asyncio.sleep(0)


def eventually(condition, patience=30.0):
    """Wait for something that real threads will bring about."""
    give_up = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.002)
