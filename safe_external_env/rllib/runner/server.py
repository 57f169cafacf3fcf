"""One round of serving: write the steps that are waiting into episodes, and answer them together."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from ...core.ledger import AgentId
from ...core.records import Record, Step
from ...port import Port
from .backlog import Backlog
from .callbacks import EpisodeCallback
from .direct_policy import DirectPolicy
from .policy import Policy
from .tracks import MultiAgentTrack, SingleAgentTrack, Track

MAX_SCORES = 10_000
_UNKEPT_CHUNK = 100  # An episode that is not trained on is let go in chunks of this many steps.


class Waiting(NamedTuple):
    """Steps that have passed through the env-to-module pipeline, and lack only their actions."""

    steps: list[Step]
    tracks: list[Track]
    policy: Policy
    observed: Any


class Server:
    """Not thread-safe: its callers hold the runner's lock.

    If the user's module, connector or callback raises, every open episode is aborted, so that the
    device is safe while RLlib deals with the error.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._port: Port = runner.env.port
        multi_agent = self._port.schema.multi_agent
        self._track_class = MultiAgentTrack if multi_agent else SingleAgentTrack
        self._count_agent_steps = runner.config.count_steps_by == "agent_steps"
        self._random = np.random.default_rng(runner._seed)
        self._random_spaces: dict[int, Any] = {}
        self._on_created, self._on_start, self._on_step, self._on_end = (
            EpisodeCallback(runner, f"on_episode_{event}") for event in ("created", "start", "step", "end")
        )
        self._tracks: dict[Record, Track] = {}
        self._lifetime_seen, self._steps_since = 0, 0
        self.backlog = Backlog(runner.config.episode_lookback_horizon, remember_chunks=bool(self._on_end))
        self.scores: deque[tuple[Any, ...]] = deque(maxlen=MAX_SCORES)
        self.longest_chunk: int | None = None
        self.configure(runner.config.explore, random_actions=False)

    def configure(self, explore: bool, random_actions: bool) -> None:
        runner = self._runner
        self._explore, self._random_actions = explore, random_actions
        self._policy = DirectPolicy(runner, self._random) if DirectPolicy.serves(runner) else Policy(runner)

    def absorb(self, steps: Sequence[Step]) -> Waiting | None:
        try:
            return self._absorb(steps)
        except BaseException as error:
            self._port.abort(None, error)
            for step in steps:  # Their chunks may be half written, or half preprocessed.
                track = self._tracks.get(step.episode)
                if track:
                    self.backlog.forget(track)
                    self._retire(track)
            raise

    def answer(self, waiting: Waiting) -> None:
        try:
            self._answer(waiting)
        except BaseException as error:
            self._port.abort(None, error)
            raise

    def disregard_past(self) -> None:
        """Count only episodes that the present weights play from their start, as evaluation must."""
        self.backlog.clear()
        self.scores.clear()
        for track in self._tracks.values():
            if track.decisions or track.length or len(track.episode):
                track.kept = track.scored = False

    def _absorb(self, steps: Sequence[Step]) -> Waiting | None:
        live_steps, live, last_steps, last, done = [], [], [], [], []
        for step in steps:
            track = self._open(step.episode) if step.first else self._tracks.get(step.episode)
            if track is None:
                continue
            rows = track.write(step)
            if not step.last:
                live_steps.append(step)
                live.append(track)
            elif rows is not None:
                last_steps.append(step)
                last.append(track)
            if step.last:
                done.append(track)
            if rows is not None and not step.first:
                self._steps_since += 1
                if track.kept:
                    self.backlog.add(track, rows if self._count_agent_steps else 1)

        if last:  # Connectors that rewrite observations must rewrite the last one too.
            self._policy.observe(last_steps, last, self._explore)
        observed = self._policy.observe(live_steps, live, self._explore) if live else None
        if self._on_start or self._on_step:
            for step, track in zip((*last_steps, *live_steps), (*last, *live)):
                (self._on_start if step.first else self._on_step)(track)
        for track in done:
            self._finish(track)
        return Waiting(live_steps, live, self._policy, observed) if live else None

    def _answer(self, waiting: Waiting) -> None:
        runner, policy = self._runner, waiting.policy
        decided = policy.decide(waiting.observed, waiting.tracks, self._explore, self._timestep())
        actions = []
        for step, track, decisions in zip(waiting.steps, waiting.tracks, decided):
            for_env = {}
            for agent_id, decision in decisions.items():
                decision.extras[WEIGHTS_SEQ_NO] = runner._weights_seq_no
                # The module runs even so, to carry its recurrent state and to fill the same columns.
                if step.actions is not None:
                    decision = policy.overrule(decision, track, agent_id, step.actions[agent_id])
                elif self._random_actions:
                    decision = policy.overrule(decision, track, agent_id, self._random_action(agent_id))
                track.decisions[agent_id] = decision
                for_env[agent_id] = decision.for_env
            actions.append(for_env)
        self._port.answer(waiting.steps, actions)
        for track in waiting.tracks:
            longest = self.longest_chunk if track.kept else _UNKEPT_CHUNK
            if longest is not None and track.has_rows and len(track.episode) >= longest:
                self.backlog.seal(track)

    def _open(self, record: Record) -> Track:
        track = self._tracks[record] = self._track_class(record, record.index, self._runner.env, self._runner.config)
        self._on_created(track)
        return track

    def _finish(self, track: Track) -> None:
        self._on_end(track, prev_episode_chunks=track.earlier_chunks)
        self.backlog.seal(track)
        if track.scored and track.length:
            self.scores.append(track.score())
        self._retire(track)

    def _retire(self, track: Track) -> None:
        del self._tracks[track.record]
        track.earlier_chunks = []

    def _timestep(self) -> int:
        """All runners' steps so far, for exploration schedules: the last count that was synced, and ours since."""
        runner = self._runner
        if runner.num_env_steps_sampled_lifetime != self._lifetime_seen:
            self._lifetime_seen, self._steps_since = runner.num_env_steps_sampled_lifetime, 0
        return int(self._lifetime_seen + self._steps_since * (runner.config.num_env_runners or 1))

    def _random_action(self, agent_id: AgentId) -> Any:
        space = self._port.schema.action.space_of(agent_id)
        seeded = self._random_spaces.get(id(space))
        if seeded is None:
            seeded = self._random_spaces[id(space)] = copy.deepcopy(space)
            seeded.seed(int(self._random.integers(2**31)))
        return seeded.sample()
