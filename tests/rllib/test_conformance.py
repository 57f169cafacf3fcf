"""Each sampler's batches against what the driver did, row by row.

An observation is (episode, agent, time), so every row names itself. A reward and an info do too.
"""

import random
import threading
from collections import defaultdict

import numpy as np
import pytest

from safe_external_env.rllib.versions import RAY

from ..support import samplers
from ..support.envs import MultiRig, Rig
from ..support.samplers import rows, sampling

FILLER = -1
MODES = ["truncate_episodes", "complete_episodes"]


class Play:
    """Drives one episode, and writes down the rows that must come of it."""

    def __init__(self, env, number, expected, multi=False, trained=True):
        self.env, self.number, self.multi = env, number, multi
        self.expected = expected if trained else defaultdict(list)
        self.id = env.start_episode(training_enabled=trained)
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
            self.took(seen, actions)

    def took(self, seen, actions):
        assert actions.keys() == seen.keys() - self.flags.keys()
        for agent in list(self.flags):
            self.close_row(agent, seen, self.flags.pop(agent))
        for agent, action in actions.items():
            self.close_row(agent, seen, None)
            self.pending[agent] = {"observation": seen[agent].tolist(), "action": int(action), "reward": None}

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
        for agent in list(self.pending):
            self.close_row(agent, seen, self.flags.get(agent, "truncated" if truncated else "terminated"))

    def abandon(self):
        self.env._safe_external_env.lifecycle.abort([self.env._episodes[self.id]], None, "by the test")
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


def conforms(sampler, mode, script, multi=False, width=1, fragment=7):
    """Sample until all that ``script`` did has arrived, and compare."""
    expected, finished = defaultdict(list), threading.Event()
    fillers = defaultdict(list)

    def drive(env):
        script(lambda number, **options: Play(env, number, expected, multi, **options))
        finished.set()
        while True:  # Pushes the script's last steps out of each half-full fragment.
            plays = [Play(env, FILLER, fillers, multi) for _ in range(width)]
            for _ in range(3):
                for play in plays:
                    play.step()
            for play in plays:
                play.end()

    env = (MultiRig if multi else Rig)(drive)
    policies = {"policies": {"even", "odd"}, "mapping": lambda a: ("even", "odd")[a % 2]} if multi else {}
    actual, filler_rows = defaultdict(list), 0
    with sampling(sampler, env, batch_mode=mode, rollout_fragment_length=fragment, **policies) as worker:
        while filler_rows < 3 * width * max(fragment, 3):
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
    return env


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


def steps(play, count, rewarded=True):
    for t in range(count):
        play.step()
        if rewarded:
            play.reward(info=t % 3 == 1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampler", samplers.ALL)
def test_serial_episodes_with_every_kind_of_ending(sampler, mode):
    def script(begin):
        for number in range(36):
            play = begin(number)
            play.reward()  # Before any action.
            steps(play, 1 + number % 5)
            ending = number % 6
            if ending == 0:
                play.reward()  # Adds up with the one before.
                play.end()
            elif ending == 1:
                play.end(truncated=True)
            elif ending == 2:
                play.end(agents=())
            elif ending == 3:
                play.abandon()
            elif ending == 4:
                steps(play, 1, rewarded=False)
                play.abandon()
            else:
                play.end()
                begin(100 + number).end()  # No action, so no row.
                begin(200 + number).abandon()

    conforms(sampler, mode, script)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampler", samplers.CONCURRENT)
def test_one_thread_steps_five_episodes_in_turn(sampler, mode):
    def script(begin):
        chance = random.Random(0)
        plays = [begin(number) for number in range(5)]
        for number in range(5, 40):
            for _ in range(3):
                for play in plays:
                    steps(play, 1)
            leaver = plays.pop(chance.randrange(5))
            leaver.end() if number % 3 else leaver.abandon()
            plays.append(begin(number))
        for play in plays:
            play.end(truncated=True)

    conforms(sampler, mode, script, width=7)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampler", samplers.CONCURRENT)
def test_many_threads(sampler, mode):
    def script(begin):
        def work(thread):
            for number in range(thread * 10, thread * 10 + 10):
                play = begin(number)
                steps(play, 1 + number % 4)
                play.end()

        threads = [threading.Thread(target=work, args=(thread,), daemon=True) for thread in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    conforms(sampler, mode, script, width=10)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampler", samplers.CONCURRENT)
def test_get_actions(sampler, mode):
    def script(begin):
        plays = [begin(number) for number in range(6)]
        for _ in range(9):
            seen = {play: play.observe([0]) for play in plays}
            actions = plays[0].env.get_actions({play.id: seen[play][0] for play in plays})
            for play in plays:
                play.took(seen[play], {0: actions[play.id]})
                play.reward(info=True)
        for play in plays:
            play.end()

    conforms(sampler, mode, script, width=8)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampler", samplers.CONCURRENT)
def test_logged_episodes_train_beside_an_endless_untrained_one(sampler, mode):
    def script(begin):
        live = begin(999, trained=False)
        for number in range(12):
            steps(live, 2)
            play = begin(number)
            for t in range(4):
                play.step(logged=None if t == 2 else (number + t) % 10)
                play.reward()
            play.end()
        live.end()

    conforms(sampler, mode, script, width=4)


def game(begin, number, chance):
    """Agents join, act alone or together, are rewarded out of turn, and leave with or without a last look."""
    play, present, newcomer = begin(number), [0, 1], 2
    for _ in range(chance.randrange(1, 16)):
        if chance.random() < 0.25 or not present:
            present.append(newcomer)
            newcomer += 1
        movers = chance.sample(present, chance.choice([1, 1, len(present)]))
        leavers = [agent for agent in play.flags if chance.random() < 0.5]
        play.step([*movers, *leavers], logged=3 if chance.random() < 0.15 else None)
        acted = [agent for agent in present if agent in play.pending]
        play.reward(chance.sample(acted, chance.randrange(len(acted) + 1)), info=chance.random() < 0.3)
        for agent in acted:
            if chance.random() < 0.12:
                play.leave(agent, chance.choice(["terminated", "truncated"]))
                present.remove(agent)
    if chance.random() < 0.3:
        play.abandon()
    else:
        play.reward(present)
        play.end(chance.sample(present, chance.randrange(len(present) + 1)), truncated=chance.random() < 0.3)


@pytest.mark.parametrize(
    ("sampler", "mode", "fragment"),
    [(sampler, mode, 7) for sampler in samplers.CONCURRENT for mode in MODES]
    # The old API stack fails on a fragment that is shorter than one round of turns.
    + [("runner", MODES[0], fragment) for fragment in (1, 2) if "runner" in samplers.ALL],
)
def test_agents_join_take_turns_and_finish_early(sampler, mode, fragment):
    def script(begin):
        chance = random.Random(fragment)
        for number in range(40):
            game(begin, number, chance)

    conforms(sampler, mode, script, multi=True, width=3, fragment=fragment)
