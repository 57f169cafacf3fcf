"""The lifecycle against a model that is too simple to be wrong."""

from collections import Counter, defaultdict

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from safe_external_env import ActionTimeoutError, EpisodeClosedError, InvalidStepError, TooManyEpisodesError
from testkit.clock import FakeClock
from testkit.envs import Rig, answer, obs, waiting_steps

IDLE, TIMEOUT = 5, 3
picks = st.integers(0, 50)


class Model(RuleBasedStateMachine):
    env = None

    @initialize(limit=st.sampled_from([1, 2, 4]), on_limit=st.sampled_from(["raise", "wait", "evict"]))
    def build(self, limit, on_limit):
        self.clock, self.limit, self.on_limit = FakeClock(), limit, on_limit
        options = {"max_concurrent": limit, "on_limit": on_limit, "idle_timeout": IDLE, "action_timeout": TIMEOUT}
        self.env = Rig(clock=self.clock, **options)
        self.names, self.rejected = 0, 0
        self.open = []
        self.idle = {}  # In the order of the last call, with its time.
        self.asking = {}
        self.queued = {}
        self.outcomes = {}
        self.acted, self.earned = Counter(), Counter()
        self.read = defaultdict(list)

    def admit(self, name):
        self.open.append(name)
        self.touch(name)

    def touch(self, name):
        self.idle.pop(name, None)
        if name not in self.asking:
            self.idle[name] = self.clock.now()

    def close(self, name, outcome, error=EpisodeClosedError):
        self.open.remove(name)
        self.idle.pop(name, None)
        self.outcomes[name] = outcome
        if name in self.asking:
            pytest.raises(error, self.asking.pop(name)[0].result)
        if self.queued:
            waiter = next(iter(self.queued))
            assert self.queued.pop(waiter).result() == waiter
            self.admit(waiter)

    def pick(self, number):
        known = [*self.open, *self.open, *self.outcomes, "unknown"]
        return known[number % len(known)]

    def call(self, name, method, *args):
        """Make a call that does not block. False if the episode is closed, as the call must then say."""
        if name not in self.open:
            pytest.raises(EpisodeClosedError, method, name, *args)
            return False
        method(name, *args)
        self.touch(name)
        return True

    @rule()
    def start(self):
        self.names += 1
        name = f"e{self.names}"
        call = self.clock.call(self.env.start_episode, name)
        if len(self.open) == self.limit and self.on_limit == "evict":
            self.close(next(iter(self.idle or self.open)), "evicted")
        if len(self.open) < self.limit:
            assert call.result() == name
            self.admit(name)
        elif self.on_limit == "wait":
            self.queued[name] = call
        else:
            pytest.raises(TooManyEpisodesError, call.result)
            self.rejected += 1

    @rule(number=picks)
    def ask(self, number):
        name = self.pick(number)
        call = self.clock.call(self.env.get_action, name, obs(self.acted[name]))
        if name in self.idle:
            self.asking[name] = (call, self.clock.now())
            self.touch(name)
        else:
            pytest.raises(InvalidStepError if name in self.asking else EpisodeClosedError, call.result)

    @rule(number=picks)
    def log(self, number):
        name = self.pick(number)
        if name not in self.asking and self.call(name, self.env.log_action, obs(self.acted[name]), 1):
            self.acted[name] += 1

    @rule(number=picks, reward=st.integers(1, 9))
    def reward(self, number, reward):
        name = self.pick(number)
        if name not in self.asking and self.call(name, self.env.log_returns, reward) and self.acted[name]:
            self.earned[name] += reward

    @rule(number=picks)
    def end(self, number):
        name = self.pick(number)
        if self.call(name, self.env.end_episode, obs(self.acted[name])):
            self.close(name, "ended")

    @rule()
    def sample(self):
        for step in waiting_steps(self.env):
            name = step.episode.episode_id
            self.read[name].append(step)
            if not step.last and step.actions is None:
                answer(self.env, step, self.acted[name] % 10)
                assert self.asking.pop(name)[0].result() == self.acted[name] % 10
                self.acted[name] += 1
                self.touch(name)

    @rule(seconds=st.integers(1, 4))
    def wait(self, seconds):
        for _ in range(seconds):
            self.clock.advance(1)
            now = self.clock.now()
            for name in [name for name, since in self.idle.items() if now - since >= IDLE]:
                self.close(name, "reaped")
            for name in [name for name, (_, since) in self.asking.items() if now - since >= TIMEOUT]:
                self.close(name, "aborted", ActionTimeoutError)

    @invariant()
    def agrees(self):
        self.clock.settle()
        stats, counts = self.env.episode_stats(), Counter(self.outcomes.values())
        assert sorted(episode.episode_id for episode in self.env.open_episodes()) == sorted(self.open)
        assert (stats.rejected, stats.waiting, stats.open) == (self.rejected, len(self.queued), len(self.open))
        assert [stats.ended, stats.aborted, stats.reaped, stats.evicted] == [
            counts[outcome] for outcome in ("ended", "aborted", "reaped", "evicted")
        ]
        assert stats.started == len(self.open) + len(self.outcomes)
        assert (self.env.outcomes, len(self.env.reports)) == (self.outcomes, len(self.outcomes))

    def teardown(self):
        if self.env is None:
            return
        self.env.close()
        self.clock.settle()
        for step in waiting_steps(self.env):
            self.read[step.episode.episode_id].append(step)
        for report in self.env.reports:
            name = report.episode_id
            turns = [step.turns["agent0"] for step in self.read[name]]
            assert report.steps == self.acted[name]
            assert len(turns) == (report.steps + 1 if report.steps else 0)
            assert [turn.observation[0] for turn in turns[:-1]] == list(range(report.steps))
            assert sum(turn.reward for turn in turns) == self.earned[name]
            assert [turn.done for turn in turns[:-1]] == [False] * report.steps
            assert all(turn.done and turn.terminated == (report.outcome == "ended") for turn in turns[-1:])


def test_the_lifecycle_agrees_with_its_model():
    options = settings(max_examples=80, stateful_step_count=40, deadline=None, database=None)
    run_state_machine_as_test(seed(2026)(Model), settings=options)
