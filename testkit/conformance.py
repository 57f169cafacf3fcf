"""Scripts for a driver, and the check of what a sampler made of them, row by row. It needs no Ray.

An observation is (episode, agent, time), so every row names itself. A reward and an info do too.
"""

import asyncio
import random
import threading
from collections import defaultdict
from typing import Callable, NamedTuple

import numpy as np

from .samplers import RAY


class Actor:
    """Drives one episode, and writes down the rows that must come of it.

    With ``start=False`` the caller enters ``block``, makes the calls, and has the actor only write them down.
    """

    def __init__(self, env, number, expected, multi=False, trained=True, start=True):
        self.env, self.number, self.multi = env, number, multi
        self.expected = expected if trained else defaultdict(list)
        self.block = env.episode(training_enabled=trained)
        self.id = self.block.__enter__().id if start else None
        self.time = self.steps = self.earned = 0
        self.buffers = defaultdict(lambda: np.zeros(3, np.float32))  # Reused, as drivers do.
        self.pending = {}
        self.flags = {}

    def observe(self, agents):
        self.time += 1
        for agent in agents:
            self.buffers[agent][:] = (self.number, agent, self.time)
        return {agent: self.buffers[agent] for agent in agents}

    def step(self, agents=(0,), logged=None, fallback=None):
        """With a ``fallback`` it does not wait at all, so the policy is late nearly every time."""
        seen = self.observe(agents)
        if logged is not None:
            actions = {agent: logged for agent in agents if agent not in self.flags}
            self.env.log_action(self.id, self.unwrap(seen), self.unwrap(actions))
            self.took(seen, actions, asked=False)
        elif fallback is not None:
            before, fallbacks = self.env.episode_stats().late_actions, self.unwrap(dict.fromkeys(agents, fallback))
            actions = self.wrap(self.env.get_action(self.id, self.unwrap(seen), timeout=0, fallback=fallbacks))
            late = self.env.episode_stats().late_actions > before
            assert not late or all(action == fallback for action in actions.values())
            self.took(seen, actions, late=late)
        else:
            self.took(seen, self.wrap(self.env.get_action(self.id, self.unwrap(seen))))

    def took(self, seen, actions, asked=True, late=False):
        assert actions.keys() == seen.keys() - self.flags.keys()
        for agent in list(self.flags):
            self.close_row(agent, seen, self.flags.pop(agent))
        for agent, action in actions.items():
            self.close_row(agent, seen, None)
            row = self.pending[agent] = {"observation": seen[agent].tolist(), "action": _number(action)}
            row.update(reward=None, asked=asked, late=late)
        self.steps += 1

    def apply(self, action, agents=(0,)):
        self.env.log_applied(self.id, self.unwrap(dict.fromkeys(agents, action)))
        for agent in agents:
            row = self.pending[agent]
            row.setdefault("proposed", row["action"])
            row["action"] = action

    def reward(self, agents=(0,), info=False):
        rewards = {agent: self.time + agent / 4 for agent in agents}
        infos = {agent: {"tag": [self.time]} if info else {} for agent in agents}
        self.env.log_returns(self.id, self.unwrap(rewards), self.unwrap(infos))
        self.rewarded(rewards, infos)

    def rewarded(self, rewards, infos):
        self.earned += sum(rewards.values())
        for agent in self.pending.keys() & rewards.keys():
            row = self.pending[agent]
            row["reward"] = (row["reward"] or 0.0) + rewards[agent]
            if infos.get(agent):
                row["tag"] = [self.time]
                infos[agent]["tag"].append("changed after the call")

    def leave(self, agent, ending):
        self.env.log_returns(self.id, {}, **{f"multiagent_{ending}_dict": {agent: True}})
        self.flags[agent] = ending

    def end(self, agents=(0,), truncated=False):
        seen = self.observe(agents)
        self.env.end_episode(self.id, self.unwrap(seen) if seen or self.multi else None, truncated=truncated)
        self.block.__exit__(None, None, None)
        self.ended(seen, truncated)

    def ended(self, seen, truncated=False):
        for agent in list(self.pending):
            self.close_row(agent, seen, self.flags.get(agent, "truncated" if truncated else "terminated"))

    def abandon(self):
        self.block.__exit__(OSError, OSError("the cable is pulled"), None)
        self.abandoned()

    def abandoned(self):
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


def _number(action):
    return None if action is None else np.asarray(action).item()


class Script(NamedTuple):
    """``run(begin)`` drives episodes, each begun with ``begin(number)``. It keeps up to ``width`` of them open."""

    run: Callable
    width: int = 1
    multi: bool = False

    @property
    def name(self):
        return self.run.__name__


def compare(sampler, actual, expected):
    cut_before_the_abort = False
    ours = sampler in ("runner", "port")
    if ours and expected and expected[-1]["padding"]:
        expected = expected[:-1]
        if expected and sampler == "runner":
            expected[-1]["ending"] = "truncated"
            # The row may have left in an earlier batch. RLlib bootstraps at a cut as at a truncation.
            cut_before_the_abort = not actual[-1].truncated
    # RLlib's own samplers store an action before the driver has had its say.
    stored = [row["action"] if ours else row.get("proposed", row["action"]) for row in expected]
    want = [(r["observation"], a, r["reward"] or 0.0, r["next"], r["ending"]) for r, a in zip(expected, stored)]
    got = [(*row[:4], "terminated" if row.terminated else "truncated" if row.truncated else None) for row in actual]
    if cut_before_the_abort:
        want[-1] = (*want[-1][:4], None)
    assert got == want

    wanted = [_marks_due(row) for row in expected]
    if sampler.startswith("base_env") and RAY >= (2, 3):
        wanted = [_marks({}), *wanted][: len(wanted)]  # There a row has the info of its observation.
    assert [_marks(row.info) for row in actual] == wanted


def _marks(info):
    flags = (bool(info.get(key)) for key in ("observation_repeated", "fallback"))
    actions = (_number(info.get(key)) for key in ("proposed_action", "applied_action"))
    return (list(info.get("tag", ())), *flags, *actions)


def _marks_due(row):
    applied = row["action"] if "proposed" in row else None
    return (row.get("tag", []), row["repeated"], row["late"], row.get("proposed"), applied)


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


def game(begin, number, chance, fallbacks=0.0, takeovers=0.0):
    """Agents join, act alone or together, are rewarded out of turn, and leave with or without a last look."""
    actor, present, newcomer = begin(number), [0, 1], 2
    for _ in range(chance.randrange(1, 16)):
        if chance.random() < 0.25 or not present:
            present.append(newcomer)
            newcomer += 1
        movers = chance.sample(present, chance.choice([1, 1, len(present)]))
        leavers = [agent for agent in actor.flags if chance.random() < 0.5]
        logged = 3 if chance.random() < 0.15 else None
        actor.step([*movers, *leavers], logged, chance.randrange(10) if chance.random() < fallbacks else None)
        if chance.random() < takeovers:
            actor.apply(chance.randrange(10), chance.sample(movers, chance.randint(1, len(movers))))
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


def takeovers(begin, fallbacks=0.0):
    """Actions are replaced before and after their reward, twice, and just before each kind of ending."""
    chance = random.Random(0)
    for number in range(24):
        actor = begin(number)
        for _ in range(chance.randrange(1, 12)):
            actor.step(fallback=chance.randrange(10) if chance.random() < fallbacks else None)
            for call in chance.choices([lambda own: own.apply(chance.randrange(10)), Actor.reward, id], k=2):
                call(actor)
        actor.abandon() if number % 4 == 0 else actor.end(truncated=number % 4 == 1)


def fallbacks_and_takeovers(begin):
    takeovers(begin, fallbacks=0.4)


def games_with_takeovers(begin, fallbacks=0.0):
    chance = random.Random(1)
    for number in range(16):
        game(begin, number, chance, fallbacks, takeovers=0.4)


def games_with_fallbacks_and_takeovers(begin):
    games_with_takeovers(begin, fallbacks=0.4)


async def task(begin, number, agents=(0,)):
    """One episode in three is cancelled, between two steps."""
    actor = begin(number, start=False)
    try:
        async with actor.block as episode:
            for t in range(1 + number % 4):
                seen = actor.observe(agents)
                actor.took(seen, actor.wrap(await episode.get_action(actor.unwrap(seen), timeout=60)))
                rewards = {agent: t + agent / 4 for agent in agents}
                await episode.log_returns(actor.unwrap(rewards))
                actor.rewarded(rewards, {})
            if number % 3 == 0:
                asyncio.current_task().cancel()
                await asyncio.sleep(60)
            seen = actor.observe(agents)
            await episode.end(actor.unwrap(seen))
            actor.ended(seen)
    except asyncio.CancelledError:
        actor.abandoned()


def tasks(begin, width, agents=(0,)):
    async def main():
        for first in range(0, 18, width):
            await asyncio.gather(*(task(begin, first + offset, agents) for offset in range(width)))

    asyncio.run(main())


def one_task_at_a_time(begin):
    tasks(begin, 1)


def many_tasks(begin):
    tasks(begin, 6)


def many_tasks_with_two_agents(begin):
    tasks(begin, 3, agents=(0, 1))


SERIAL = [Script(every_kind_of_ending), Script(takeovers), Script(one_task_at_a_time)]
CONCURRENT = [
    Script(five_episodes_in_turn, width=7),
    Script(many_threads, width=10),
    Script(get_actions, width=8),
    Script(logged_beside_an_untrained_episode, width=4),
    Script(many_tasks, width=12),
]
GAMES = [
    Script(agents_join_take_turns_and_finish_early, width=3, multi=True),
    Script(games_with_takeovers, width=3, multi=True),
    Script(many_tasks_with_two_agents, width=6, multi=True),
]
LATE = [Script(fallbacks_and_takeovers), Script(games_with_fallbacks_and_takeovers, width=3, multi=True)]
SCRIPTS = [*SERIAL, *CONCURRENT, *GAMES, *LATE]
