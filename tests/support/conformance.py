"""Scripts for a driver, and the check of what a sampler made of them, row by row. It needs no Ray.

An observation is (episode, agent, time), so every row names itself. A reward and an info do too.
"""

import contextlib
import random
import threading
from collections import defaultdict
from typing import Callable, NamedTuple

import numpy as np

from .envs import MultiRig, Rig
from .samplers import RAY, rows, sampling

FILLER = -1


class Actor:
    """Drives one episode, and writes down the rows that must come of it."""

    def __init__(self, env, number, expected, multi=False, trained=True):
        self.env, self.number, self.multi = env, number, multi
        self.expected = expected if trained else defaultdict(list)
        self.block = env.episode(training_enabled=trained)
        self.id = self.block.__enter__().id
        self.time = 0
        self.buffers = defaultdict(lambda: np.zeros(3, np.float32))  # Reused, as drivers do.
        self.pending = {}
        self.flags = {}

    def observe(self, agents):
        self.time += 1
        for agent in agents:
            self.buffers[agent][:] = (self.number, agent, self.time)
        return {agent: self.buffers[agent] for agent in agents}

    def step(self, agents=(0,), logged=None):
        seen = self.observe(agents)
        if logged is None:
            self.took(seen, self.wrap(self.env.get_action(self.id, self.unwrap(seen))))
        else:
            actions = {agent: logged for agent in agents if agent not in self.flags}
            self.env.log_action(self.id, self.unwrap(seen), self.unwrap(actions))
            self.took(seen, actions, asked=False)

    def took(self, seen, actions, asked=True):
        assert actions.keys() == seen.keys() - self.flags.keys()
        for agent in list(self.flags):
            self.close_row(agent, seen, self.flags.pop(agent))
        for agent, action in actions.items():
            self.close_row(agent, seen, None)
            self.pending[agent] = {"observation": seen[agent].tolist(), "action": int(action), "reward": None}
            self.pending[agent]["asked"] = asked

    def reward(self, agents=(0,), info=False):
        rewards = {agent: self.time + agent / 4 for agent in agents}
        infos = {agent: {"tag": [self.time]} if info else {} for agent in agents}
        self.env.log_returns(self.id, self.unwrap(rewards), self.unwrap(infos))
        for agent in self.pending.keys() & set(agents):
            row = self.pending[agent]
            row["reward"] = (row["reward"] or 0.0) + rewards[agent]
            if info:
                row["tag"] = [self.time]
                infos[agent]["tag"].append("changed after the call")

    def leave(self, agent, ending):
        self.env.log_returns(self.id, {}, **{f"multiagent_{ending}_dict": {agent: True}})
        self.flags[agent] = ending

    def end(self, agents=(0,), truncated=False):
        seen = self.observe(agents)
        self.env.end_episode(self.id, self.unwrap(seen) if seen or self.multi else None, truncated=truncated)
        self.block.__exit__(None, None, None)
        for agent in list(self.pending):
            self.close_row(agent, seen, self.flags.get(agent, "truncated" if truncated else "terminated"))

    def abandon(self):
        self.block.__exit__(OSError, OSError("the cable is pulled"), None)
        for agent in list(self.pending):
            self.close_row(agent, {}, self.flags.get(agent, "truncated"), abandoned=agent not in self.flags)

    def close_row(self, agent, seen, ending, abandoned=False):
        row = self.pending.pop(agent, None)
        if row:
            row["padding"] = abandoned and row["reward"] is None
            row["repeated"] = agent not in seen
            row["next"] = seen[agent].tolist() if agent in seen else row["observation"]
            row["ending"] = ending
            self.expected[self.number, agent].append(row)

    def wrap(self, value):
        return value if self.multi else {0: value}

    def unwrap(self, by_agent):
        return by_agent if self.multi else by_agent[0]


class Script(NamedTuple):
    """``run(begin)`` drives episodes, each begun with ``begin(number)``. It keeps up to ``width`` of them open."""

    run: Callable
    width: int = 1
    multi: bool = False

    @property
    def name(self):
        return self.run.__name__


def conforms(sampler, script, mode="truncate_episodes", fragment=7, link=contextlib.nullcontext):
    """Sample until all that ``script`` did has arrived, and compare.

    ``link(env)`` is a context manager that gives the env to be sampled, when that is not the driver's own.
    """
    expected, finished = defaultdict(list), threading.Event()
    fillers = defaultdict(list)

    def drive(env):
        script.run(lambda number, **options: Actor(env, number, expected, script.multi, **options))
        finished.set()
        while True:  # Pushes the script's last steps out of each half-full fragment.
            actors = [Actor(env, FILLER, fillers, script.multi) for _ in range(script.width)]
            for _ in range(3):
                for actor in actors:
                    actor.step()
            for actor in actors:
                actor.end()

    settings = {"batch_mode": mode, "rollout_fragment_length": fragment}
    if script.multi:
        settings.update(policies={"even", "odd"}, mapping=lambda agent: ("even", "odd")[agent % 2])
    actual, filler_rows = defaultdict(list), 0
    with link((MultiRig if script.multi else Rig)(drive)) as env, sampling(sampler, env, **settings) as worker:
        while filler_rows < 3 * script.width * max(fragment, 3):
            for row in rows(worker.sample()):
                number, agent, _ = map(int, row.observation)
                if number == FILLER:
                    filler_rows += 1
                else:
                    actual[number, agent].append(row)
    assert finished.is_set()
    for key in {*expected, *actual}:
        compare(sampler, actual[key], expected[key])
    assert sum(map(len, actual.values())) > 0


def compare(sampler, actual, expected):
    cut_before_the_abort = False
    if sampler == "runner" and expected and expected[-1]["padding"]:
        expected = expected[:-1]
        if expected:
            expected[-1]["ending"] = "truncated"
            # The row may have left in an earlier batch. RLlib bootstraps at a cut as at a truncation.
            cut_before_the_abort = not actual[-1].truncated
    want = [(r["observation"], r["action"], r["reward"] or 0.0, r["next"], r["ending"]) for r in expected]
    got = [(*row[:4], "terminated" if row.terminated else "truncated" if row.truncated else None) for row in actual]
    if cut_before_the_abort:
        want[-1] = (*want[-1][:4], None)
    assert got == want

    infos = [(row.info.get("tag"), bool(row.info.get("observation_repeated"))) for row in actual]
    infos = [(None if tag is None else list(tag), repeated) for tag, repeated in infos]
    wanted = [(row.get("tag"), row["repeated"]) for row in expected]
    if sampler.startswith("base_env") and RAY >= (2, 3):
        wanted = [(None, False), *wanted][: len(wanted)]  # There a row has the info of its observation.
    assert infos == wanted


def steps(actor, count, rewarded=True):
    for t in range(count):
        actor.step()
        if rewarded:
            actor.reward(info=t % 3 == 1)


def every_kind_of_ending(begin):
    for number in range(36):
        actor = begin(number)
        actor.reward()  # Before any action.
        steps(actor, 1 + number % 5)
        ending = number % 6
        if ending == 0:
            actor.reward()  # Adds up with the one before.
            actor.end()
        elif ending == 1:
            actor.end(truncated=True)
        elif ending == 2:
            actor.end(agents=())
        elif ending == 3:
            actor.abandon()
        elif ending == 4:
            steps(actor, 1, rewarded=False)
            actor.abandon()
        else:
            actor.end()
            begin(100 + number).end()  # No action, so no row.
            begin(200 + number).abandon()


def five_episodes_in_turn(begin):
    chance = random.Random(0)
    actors = [begin(number) for number in range(5)]
    for number in range(5, 40):
        for _ in range(3):
            for actor in actors:
                steps(actor, 1)
        leaver = actors.pop(chance.randrange(5))
        leaver.end() if number % 3 else leaver.abandon()
        actors.append(begin(number))
    for actor in actors:
        actor.end(truncated=True)


def many_threads(begin):
    def work(thread):
        for number in range(thread * 10, thread * 10 + 10):
            actor = begin(number)
            steps(actor, 1 + number % 4)
            actor.end()

    threads = [threading.Thread(target=work, args=(thread,), daemon=True) for thread in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def get_actions(begin):
    actors = [begin(number) for number in range(6)]
    for _ in range(9):
        seen = {actor: actor.observe([0]) for actor in actors}
        actions = actors[0].env.get_actions({actor.id: seen[actor][0] for actor in actors})
        for actor in actors:
            actor.took(seen[actor], {0: actions[actor.id]})
            actor.reward(info=True)
    for actor in actors:
        actor.end()


def logged_beside_an_untrained_episode(begin):
    live = begin(999, trained=False)
    for number in range(12):
        steps(live, 2)
        actor = begin(number)
        for t in range(4):
            actor.step(logged=None if t == 2 else (number + t) % 10)
            actor.reward()
        actor.end()
    live.end()


def game(begin, number, chance):
    """Agents join, act alone or together, are rewarded out of turn, and leave with or without a last look."""
    actor, present, newcomer = begin(number), [0, 1], 2
    for _ in range(chance.randrange(1, 16)):
        if chance.random() < 0.25 or not present:
            present.append(newcomer)
            newcomer += 1
        movers = chance.sample(present, chance.choice([1, 1, len(present)]))
        leavers = [agent for agent in actor.flags if chance.random() < 0.5]
        actor.step([*movers, *leavers], logged=3 if chance.random() < 0.15 else None)
        acted = [agent for agent in present if agent in actor.pending]
        actor.reward(chance.sample(acted, chance.randrange(len(acted) + 1)), info=chance.random() < 0.3)
        for agent in acted:
            if chance.random() < 0.12:
                actor.leave(agent, chance.choice(["terminated", "truncated"]))
                present.remove(agent)
    if chance.random() < 0.3:
        actor.abandon()
    else:
        actor.reward(present)
        actor.end(chance.sample(present, chance.randrange(len(present) + 1)), truncated=chance.random() < 0.3)


def agents_join_take_turns_and_finish_early(begin):
    chance = random.Random(7)
    for number in range(40):
        game(begin, number, chance)


SERIAL = [Script(every_kind_of_ending)]
CONCURRENT = [
    Script(five_episodes_in_turn, width=7),
    Script(many_threads, width=10),
    Script(get_actions, width=8),
    Script(logged_beside_an_untrained_episode, width=4),
]
GAMES = [Script(agents_join_take_turns_and_finish_early, width=3, multi=True)]
SCRIPTS = [*SERIAL, *CONCURRENT, *GAMES]
