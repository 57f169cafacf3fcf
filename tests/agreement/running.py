"""Runs a program in one process or over a connection, and notes what the driver and the trainer each saw.

The test's own thread is the sampler, and every call of the driver has a thread of its own. No call begins before the
one before it has returned or is held by the sampler, so a program has one interleaving.
"""

import contextlib
import itertools
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from safe_external_env import MultiAgentPolicyServer, PolicyClient, PolicyServer, SafeExternalEnvError
from safe_external_env.core.capabilities import Capabilities
from testkit.envs import ACTIONS, OBSERVATIONS, MultiRig, Rig, handle

from ..conformance.linear_policy import linear_snapshot
from .programs import MOST_OPEN

PATIENCE = 30
WEIGHTS_VERSION = 5
ROUND_TRIP = "round-trip"  # In the ids of episodes that are no part of the program.


def drivers_id(episode_id):
    """A server puts the client's number before the id, and a client the start's number after it."""
    return episode_id.rpartition(":")[2].rpartition("/")[2].partition("#")[0]


class Run:
    """Args:
        policy: The action for each observation, by its first number. Those that it lacks are made up.

    Attributes:
        results: For each call, by its place in the program, what it returned or the class of what it raised.
        steps: What the sampler took, by episode.
        answers: The sampler's actions, by episode and step number.
    """

    def __init__(self, policy=()):
        self.policy = dict(policy)
        self.results, self.steps, self.answers = {}, defaultdict(list), {}
        self.drivers_reports, self.trainers_reports = {}, {}
        self._blocks = {}
        self._waiting = {}  # For each call that waits: its future, and the episodes for which it still waits.
        self._to_hold = set()  # The observations of the call that is being made.
        self._held = {}
        self._round_trips = itertools.count()

    def in_one_process(self, program, several_agents, folder):
        with (MultiRig if several_agents else Rig)(hook=self._closed_at_driver, record=folder) as env:
            self.trainers_reports = self.drivers_reports
            self._begin_sampling(env, None)
            self._run(program, env)
        return self

    def over_a_connection(self, program, several_agents, mode, rigs_folder, servers_folder):
        server_class = MultiAgentPolicyServer if several_agents else PolicyServer
        server = server_class(ACTIONS, OBSERVATIONS, port=0, record=servers_folder)
        server.on_episode_closed = lambda report: self.trainers_reports.update({drivers_id(report.episode_id): report})
        with contextlib.closing(server):
            snapshot = linear_snapshot(OBSERVATIONS, ACTIONS, WEIGHTS_VERSION, scale=1) if mode == "local" else None
            self._begin_sampling(server, snapshot)
            server.start()
            options = {"on_episode_closed": self._closed_at_driver, "link_timeout": PATIENCE, "record": rigs_folder}
            with PolicyClient(server.address, mode, **options) as client:
                self._round_trip(client)
                if mode == "local":
                    client.update_policy_weights()
                self._run(program, client)
        return self

    def _closed_at_driver(self, report):
        self.drivers_reports[report.episode_id] = report

    # The driver

    def _run(self, program, driver):
        self._driver = driver
        self._threads = ThreadPoolExecutor(MOST_OPEN + 8)
        try:
            for place, call in enumerate(program):
                self._make(place, call)
            for episode_id in list(self._blocks):
                self._abort(episode_id)
                self._stop_waiting_for(episode_id)
            self._sample_until(lambda: self.trainers_reports.keys() >= self.drivers_reports.keys())
        finally:
            self._threads.shutdown(wait=False)

    def _make(self, place, call):
        if call.name == "answer":
            self._stop_waiting_for(call.episode)
        elif call.name in ("get_action", "get_actions") and "fallback" not in call.keywords:
            self._ask(place, call)
        else:
            self._note_result(place, self._begin(call))  # The sampler does nothing meanwhile, so a fallback is used.
            if call.name in ("end_episode", "abort"):
                self._stop_waiting_for(call.episode)

    def _begin(self, call):
        method = {"start_episode": self._start, "abort": self._abort}.get(call.name) or getattr(self._driver, call.name)
        return self._threads.submit(method, call.episode, *call.arguments, **call.keywords)

    def _start(self, episode_id, **keywords):
        self._blocks[episode_id] = self._driver.episode(episode_id, **keywords)
        self._blocks[episode_id].__enter__()

    def _abort(self, episode_id):
        if episode_id in self._blocks:
            self._blocks.pop(episode_id).__exit__(OSError, OSError("jammed"), None)

    def _ask(self, place, call):
        asked = call.episode if call.name == "get_actions" else {call.episode: call.arguments[0]}
        self._to_hold = {number for observations in asked.values() for number in _numbers(observations)}
        held_before, future = set(self._held), self._begin(call)
        self._sample_until(lambda: future.done() or self._held.keys() - held_before)
        if len(asked) > 1:  # The steps of one call reach a server one by one.
            self._catch_up()
        self._to_hold = set()
        if future.done():
            self._note_result(place, future)
            self._learn_policy(call, asked, future)
        else:
            self._waiting[place] = (future, self._held.keys() - held_before)

    def _learn_policy(self, call, asked, future):
        """With local inference the snapshot chooses, and a run in one process has to choose the same."""
        if future.exception() is None and not any(isinstance(seen, dict) for seen in asked.values()):
            actions = future.result() if call.name == "get_actions" else {call.episode: future.result()}
            self.policy.update({asked[episode_id][0]: action for episode_id, action in actions.items()})

    def _stop_waiting_for(self, episode_id):
        """Answer its held step. The round trips see that a close and an answer reach a server in the same order."""
        if episode_id in self._held:
            self._round_trip(self._driver)
            self._answer(self._held.pop(episode_id))
            self._round_trip(self._driver)
        for place, (future, episodes) in list(self._waiting.items()):
            episodes.discard(episode_id)
            if not episodes:
                del self._waiting[place]
                self._note_result(place, future)

    def _note_result(self, place, future):
        try:
            self.results[place] = future.result(PATIENCE)
        except SafeExternalEnvError as error:
            self.results[place] = type(error).__name__

    def _round_trip(self, driver):
        """When a server has replied to a start, it has received all that was sent before."""
        if isinstance(driver, PolicyClient):
            driver.end_episode(driver.start_episode(f"{ROUND_TRIP}-{next(self._round_trips)}", timeout=PATIENCE), None)

    # The sampler

    def _begin_sampling(self, env, snapshot):
        self._handle = handle(env)
        self._handle.attach(Capabilities("The test", overlapping=True))
        self._handle.snapshots.publish(snapshot, True)

    def _catch_up(self):
        """Take all that was sent. A server makes an episode's next step only when the one before is answered."""
        while True:
            self._round_trip(self._driver)
            if not self._sample(0):
                return

    def _sample_until(self, condition):
        give_up = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < give_up, "it never happened"
            self._sample(0.001)
        self._sample(0)

    def _sample(self, patience):
        steps = self._handle.take(self._handle.clock.now() + patience, bulk=True)
        for step in steps:
            episode_id = drivers_id(step.episode.episode_id)
            self.steps[episode_id].append(step)
            if step.needs_answer and any(turn.observation[0] in self._to_hold for turn in step.turns.values()):
                self._held[episode_id] = step
            elif step.needs_answer:
                self._answer(step)
        return bool(steps)

    def _answer(self, step):
        numbers = {agent: int(turn.observation[0]) for agent, turn in step.turns.items() if not turn.done}
        actions = {agent: self.policy.get(number, number % 10) for agent, number in numbers.items()}
        self.answers[drivers_id(step.episode.episode_id), step.number] = actions
        self._handle.answer([step], [actions], WEIGHTS_VERSION)


def _numbers(observations):
    return [each[0] for each in (observations.values() if isinstance(observations, dict) else [observations])]
