"""What answers an env's steps in each place. ``run()`` blocks until the env stops, and keeps the rows to train on."""

import contextlib
import copy
import os
import threading
from unittest import mock

import numpy as np

from safe_external_env import SafeExternalMultiAgentEnv, play
from safe_external_env.core.capabilities import Capabilities
from safe_external_env.samplers.interface import STOPS, handle_of
from testkit import samplers
from testkit.samplers import Row, plain

from .linear_policy import linear_snapshot

FRAGMENT = 7


class Trainer:
    """While ``awake`` is clear, it stops at its next chance, as for an update. Then it sets ``asleep``.

    Attributes:
        rows: What it has to train on.
        choices: Each observation that it was shown, with the action for it. RLlib's samplers keep none.
    """

    sampler = None  # Its name in ``support.conformance.compare``.
    fragment = 1  # The most steps of one episode that it holds back from ``rows``.

    def __init__(self, env):
        self.env, self.rows, self.choices = env, [], []
        self.multi = isinstance(env, SafeExternalMultiAgentEnv)
        self.awake, self.asleep = threading.Event(), threading.Event()
        self.awake.set()
        self._actions = copy.deepcopy(env.action_space)
        self._actions.seed(0)

    def run(self):
        try:
            self._sample()
        except Exception as error:
            stop = error if isinstance(error, STOPS) else error.__cause__  # The stock runner wraps it.
            if not isinstance(stop, STOPS) or stop.__cause__ is not None:  # The cause is what the env's run() raised.
                raise

    def diverge(self):
        """From its next chance on, the policy gives NaN. The actions must be a Box."""
        self._actions.sample = lambda: np.full(self._actions.shape, np.nan)

    def release(self):
        """After ``run()`` has returned."""

    def _wait_until_awake(self):
        if not self.awake.is_set():
            self.asleep.set()
            self.awake.wait()
            self.asleep.clear()


class Play(Trainer):
    """It keeps no rows. Set ``policy`` to replace the random one."""

    def __init__(self, env, **arguments):
        super().__init__(env)
        self.policy, self._arguments = self._random, arguments

    def _sample(self):
        play(self.env, self._choose, **self._arguments)

    def _choose(self, observation):
        self._wait_until_awake()
        action = self.policy(observation)
        self.choices.append((observation, action))
        return action

    def _random(self, observation):
        return {agent: self._actions.sample() for agent in observation} if self.multi else self._actions.sample()


class Gymnasium(Trainer):
    """Any trainer's loop of ``reset`` and ``step``."""

    sampler = "face"

    def _sample(self):
        while True:
            observation, done = self.env.reset()[0], False
            while not done:
                self._wait_until_awake()
                action = self._actions.sample()
                self.choices.append((observation, action))
                following, reward, terminated, truncated, info = self.env.step(action)
                values = (plain(observation), plain(action), reward, plain(following))
                self.rows.append(Row(*values, terminated, truncated, info))
                observation, done = following, terminated or truncated


class Port(Trainer):
    """Stands behind a server as the runner does, with no Ray. With ``snapshot``, it has a policy for local clients."""

    sampler = "port"
    weights_version = 7

    def __init__(self, env, snapshot=False):
        super().__init__(env)
        self.steps = []
        self._handle, self._unfinished = handle_of(env), {}
        wanted = snapshot and not self.multi
        self.snapshot = (
            linear_snapshot(env.observation_space, env.action_space, self.weights_version) if wanted else None
        )

    def diverge(self):
        super().diverge()
        if self.snapshot:
            version = self.weights_version + 1
            self.snapshot = linear_snapshot(self.env.observation_space, self.env.action_space, version, scale=np.nan)
            self._handle.snapshots.publish(self.snapshot, True)

    def _sample(self):
        handle = self._handle
        handle.attach(Capabilities("The test's trainer"))
        handle.snapshots.publish(self.snapshot, True)
        handle.begin()
        while True:
            steps = handle.take(handle.clock.now() + 0.01, bulk=True)
            if not self.awake.is_set():
                handle.snapshots.publish(self.snapshot, False)
                self._wait_until_awake()
                handle.snapshots.publish(self.snapshot, True)
            for step in steps:
                actions = step.actions or {a: self._actions.sample() for a, turn in step.turns.items() if not turn.done}
                self._keep(step, actions)
                if step.needs_answer:
                    handle.answer([step], [actions], self.weights_version)

    def _keep(self, step, actions):
        self.steps.append(step)
        for agent, action in (step.applied or {}).items():
            observation, _ = self._unfinished[step.episode, agent]
            self._unfinished[step.episode, agent] = (observation, plain(action))
        for agent, turn in step.turns.items():
            if not turn.first:
                observation, action = self._unfinished.pop((step.episode, agent))
                row = Row(
                    observation,
                    action,
                    turn.reward,
                    plain(turn.observation),
                    turn.terminated,
                    turn.truncated,
                    turn.info,
                )
                if step.episode.training_enabled and not turn.padding:
                    self.rows.append(row)
            if not turn.done:
                self.choices.append((turn.observation, actions[agent]))
                self._unfinished[step.episode, agent] = (plain(turn.observation), plain(actions[agent]))


class Rllib(Trainer):
    """One of RLlib's real samplers, named as in ``support.samplers``, with no algorithm around it.

    Args:
        adjust: Given the config, to change it.
        inspect: Given the worker and each of its samples.
    """

    def __init__(self, env, sampler, snapshot=False, fragment=FRAGMENT, adjust=None, inspect=None, **settings):
        super().__init__(env)
        self.sampler, self.fragment, self._inspect = sampler, fragment, inspect
        self._diverges = False
        if self.multi:
            settings.update(policies={"even", "odd"}, mapping=lambda agent: ("even", "odd")[agent % 2])
        config = samplers.configure(sampler, rollout_fragment_length=fragment, **settings)
        if adjust:
            adjust(config)
        with contextlib.ExitStack() as stack:
            if not snapshot:
                stack.enter_context(mock.patch.dict(os.environ, SAFE_EXTERNAL_ENV_SNAPSHOTS="0"))
            self.worker = stack.enter_context(samplers.sampling(sampler, env, config))
            self.release = stack.pop_all().close

    def diverge(self):
        self._diverges = True

    def _spoil_weights(self):
        import tree

        def spoiled(weights):
            return tree.map_structure(lambda weight: weight * np.nan, weights)

        if self.sampler == "runner":
            self.worker.set_state({"rl_module": spoiled(self.worker.module.get_state()), "weights_seq_no": 1})
        else:
            self.worker.set_weights(spoiled(self.worker.get_weights()))

    def _sample(self):
        while True:
            self._wait_until_awake()
            if self._diverges:
                self._spoil_weights()
            sample = self.worker.sample()
            if self._inspect:
                self._inspect(self.worker, sample)
            self.rows += samplers.rows(sample)
