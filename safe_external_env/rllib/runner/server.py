"""One round of serving: write the steps that are waiting into episodes, and answer them together."""

from __future__ import annotations

import copy
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from ...core.records import ByAgent, Record, Step
from ...core.turns import SOLO, AgentId
from ...port import Port
from .backlog import Backlog
from .callbacks import EpisodeCallback
from .evaluation import Evaluation
from .metrics import Score
from .policy import Policy
from .snapshots import Snapshots
from .tracks import ROW_BYTES, MultiAgentTrack, Rows, SingleAgentTrack, Track

MAX_SCORES = 10_000
_UNKEPT_CHUNK = 100  # An episode that is not trained on is let go in chunks of this many steps.


class Order(NamedTuple):
    """What one ``sample()`` asks for: so many steps, or else so many whole episodes."""

    steps: int | None
    episodes: int | None
    deadline: float | None
    explore: bool
    random_actions: bool
    evaluates: bool  # It comes from ``Algorithm.evaluate()``, to a runner that also trains.


class Waiting(NamedTuple):
    """Steps that have passed through the env-to-module pipeline together, and lack only their actions."""

    steps: list[Step]
    tracks: list[Track]
    policy: Policy
    observed: Any


class Server:
    """Not thread-safe: its callers hold the runner's lock.

    If the user's module, connector or callback raises, every open episode is aborted, so that the
    device is safe while RLlib deals with the error.
    """

    def __init__(self, runner: Any, snapshots: Snapshots) -> None:
        config = runner.config
        self.snapshots = snapshots
        self._runner = runner
        self._port: Port = runner.env.port
        self._track_class = MultiAgentTrack if self._port.schema.multi_agent else SingleAgentTrack
        self._count_agent_steps = config.count_steps_by == "agent_steps"
        self._max_bytes: int = runner.max_backlog_bytes
        self._random = np.random.default_rng(runner._seed)
        self._random_spaces: dict[int, Any] = {}
        self._on_created, self._on_start, self._on_step, self._on_end = (
            EpisodeCallback(runner, f"on_episode_{event}") for event in ("created", "start", "step", "end")
        )
        self.has_callbacks = bool(self._on_created or self._on_start or self._on_end)
        self._tracks: dict[Record, Track] = {}
        self._lifetime_seen, self._steps_since = 0, 0
        self._explore: bool = config.explore
        self._explore_changed = self._random_actions = self._whole_episodes = False
        self.backlog = Backlog(config.episode_lookback_horizon, self._max_bytes, remember_chunks=bool(self._on_end))
        self.scores: deque[Score] = deque(maxlen=MAX_SCORES)
        self.evaluation = Evaluation(self.backlog, self._tracks.values(), self.scores, config.in_evaluation)
        self.longest_chunk: int | None = None
        self.served: Counter[str] = Counter()  # Steps, by the path that decided them.

    # One call of ``sample()``

    def begin(self, order: Order) -> None:
        runner, whole = self._runner, order.episodes is not None
        switched = order.explore != self._explore
        self._policy = Policy(runner, self._random)
        if self._port.realtime:
            self.catch_up()  # For the filter of the next snapshot.
        self.snapshots.begin(order.steps, order.explore, order.random_actions, self._timestep())
        if order.evaluates or switched:
            self.catch_up()  # What was decided before must not count as played from here on.
        self._explore, self._random_actions, self._whole_episodes = order.explore, order.random_actions, whole
        self._explore_changed |= switched
        if order.evaluates:
            self.evaluation.begin(whole)
        elif switched and whole:
            self.evaluation.start_afresh(whole)
        elif not whole:
            self.evaluation.readmit()

    def hand_over(self, *, finished_only: bool) -> Any:
        try:
            return self.backlog.pop(finished_only=finished_only)
        except BaseException:
            self._forget_all()
            raise

    def end(self, order: Order) -> None:
        if order.evaluates:
            self.evaluation.end(order.episodes)

    def refresh(self) -> None:
        """The module or the connectors have a new state."""
        if self._port.realtime:
            self.snapshots.refresh(self._timestep())

    def cut_short(self) -> None:
        """End each episode at the last step that was written, since the next may be lost."""
        for track in list(self._tracks.values()):
            self._cut_short(track)

    # One round

    def catch_up(self, limit: int | None = None) -> None:
        """Write the steps that drivers have decided for themselves."""
        if self.snapshots.reader:
            self.absorb(self._port.take_settled(limit))

    def absorb(self, steps: Sequence[Step]) -> list[Waiting]:
        """Write steps, and pass those that no snapshot decided, at most one an episode, through the connectors."""
        try:
            groups = []
            for kind, run in groupby(steps, _kind):
                if kind is None:
                    groups += self._absorb(list(run))
                else:
                    self._absorb_decided(run, kind == "plain")
            return groups
        except Exception as error:
            self._port.abort(None, error)
            for step in steps:  # Their chunks may be half written, or half preprocessed.
                track = self._tracks.pop(step.episode, None)
                if track:
                    self.backlog.forget(track)
            raise
        except BaseException as error:
            self._forget_all()
            self._port.abort(None, error)
            raise

    def answer(self, groups: Sequence[Waiting]) -> None:
        try:
            for waiting in groups:
                self._port.answer(waiting.steps, self._decide(waiting))
        except BaseException as error:
            self._port.abort(None, error)
            raise
        try:
            for waiting in groups:
                for track in waiting.tracks:
                    self._bound(track)
        except BaseException as error:
            self._forget_all()
            self._port.abort(None, error)
            raise

    def _absorb(self, steps: Sequence[Step]) -> list[Waiting]:
        live: list[tuple[Step, Track]] = []
        last: list[tuple[Step, Track]] = []
        done: list[Track] = []
        for step in steps:
            track = self._track_for(step)
            if track is None:
                continue
            added = self._write(step, track)
            if not step.last:
                live.append((step, track))
            else:
                done.append(track)
                if added:
                    last.append((step, track))
        if last:
            self._observe(last)  # Connectors that rewrite observations must rewrite the last one too.
        groups = self._observe(live)
        if self._on_start or self._on_step:
            for step, track in (*last, *live):
                (self._on_start if step.first else self._on_step)(track)
        for track in done:
            self._finish(track)
        return groups

    def _absorb_decided(self, steps: Iterable[Step], plain: bool) -> None:
        by_episode: dict[Record, list[Step]] = defaultdict(list)
        for step in steps:
            by_episode[step.episode].append(step)
        assert self.snapshots.reader is not None
        rows, stop = self.snapshots.reader.read(list(chain.from_iterable(by_episode.values()))), 0
        self.served["snapshot"] += len(rows.steps)
        for own in by_episode.values():
            row, stop = stop, stop + len(own)
            while row < stop:
                row += (plain and self._write_many(rows, row, stop)) or self._write_one(rows, row)

    def _write_many(self, rows: Rows, start: int, stop: int) -> int:
        """How many it wrote, from the start. Zero, if the first needs the care of ``_write_one``."""
        step = rows.steps[start]
        track = self._tracks.get(step.episode)
        if not (isinstance(track, SingleAgentTrack) and track.follows(step)):
            return 0
        if self._explore_changed and track.changes_columns(step):
            return 0
        count, longest = stop - start, self.longest_chunk if track.kept else _UNKEPT_CHUNK
        if longest is not None or self._whole_episodes:  # Up to where ``_bound`` would cut.
            room = self._max_bytes // (1 if longest is None else 4) - track.nbytes
            count = min(count, math.ceil(room / (step.nbytes + ROW_BYTES)))
            count = max(count if longest is None else min(count, longest - len(track.episode)), 1)
        track.extend(rows, start, start + count)
        self._count(track, count, count)
        self._bound(track)
        return count

    def _write_one(self, rows: Rows, row: int) -> int:
        step = rows.steps[row]
        track = self._track_for(step)
        if isinstance(track, SingleAgentTrack):
            self._write(step, track)
            track.adopt(rows, row)
            if step.first:
                self._on_start(track)
            if step.chooser == "driver" and step.actions:
                track.decisions[SOLO] = self._policy.overrule(track.decisions[SOLO], track, SOLO, step.actions[SOLO])
            self._bound(track)
        return 1

    # Writing

    def _track_for(self, step: Step) -> Track | None:
        record = step.episode
        if step.first:
            track = self._tracks[record] = self._track_class(record, self._runner)
            track.kept = self.evaluation.keeps(record)
            self._on_created(track)
            return track
        known = self._tracks.get(record)
        if known and known.follows(step):
            return known
        if known:
            self._cut_short(known)
        if not all(turn.padding for turn in step.turns.values()):
            self.evaluation.passed_over(record, 1)
        return None

    def _write(self, step: Step, track: Track) -> bool:
        """False if the step added nothing to its episode."""
        if step.applied:
            for agent_id, action in step.applied.items():
                if agent_id in track.decisions:
                    track.decisions[agent_id] = self._policy.overrule(
                        track.decisions[agent_id], track, agent_id, action
                    )
        if self._explore_changed and track.changes_columns(step):
            if track.has_rows:
                self.backlog.seal(track)
            track.refit_columns(step)
        rows = track.write(step)
        if rows is not None and not step.first:
            self._count(track, 1, rows)
        return rows is not None

    def _count(self, track: Track, env_steps: int, agent_steps: int) -> None:
        self._steps_since += env_steps
        steps = agent_steps if self._count_agent_steps else env_steps
        self.backlog.add(track, steps) if track.kept else self.evaluation.passed_over(track.record, steps)

    def _bound(self, track: Track) -> None:
        if not track.has_rows:
            return
        longest = self.longest_chunk if track.kept else _UNKEPT_CHUNK
        if longest is not None:
            if len(track.episode) >= longest or track.nbytes >= self._max_bytes // 4:
                self.backlog.seal(track)
        elif self._whole_episodes and track.nbytes >= self._max_bytes:
            self._port.notices.once(
                "endless episode",
                f"Episode {track.record.episode_id!r}, started at {track.record.started_at}, holds "
                f"{track.nbytes / 1e6:.0f} MB after {len(track.episode):,} steps, and RLlib waits for whole episodes. "
                "Such an episode is handed over in pieces that are marked as truncated. End episodes sooner, set "
                "batch_mode='truncate_episodes', or raise max_backlog_bytes in a subclass of the runner.",
            )
            self.backlog.seal(track, truncate=True)

    def _finish(self, track: Track) -> None:
        self._on_end(track, prev_episode_chunks=[chunk for chunk, _ in track.earlier_chunks])
        self.backlog.seal(track)
        self.evaluation.score(track)
        del self._tracks[track.record]
        track.earlier_chunks.clear()

    def _cut_short(self, track: Track) -> None:
        del self._tracks[track.record]
        if track.has_rows:
            self.backlog.seal(track, truncate=True)

    def _forget_all(self) -> None:
        self._tracks.clear()
        self.backlog.forget_all()

    # Deciding

    def _observe(self, written: list[tuple[Step, Track]]) -> list[Waiting]:
        """Episodes that do not explore need a forward pass of their own."""
        groups: dict[bool, tuple[list[Step], list[Track]]] = {}
        for step, track in written:
            steps, tracks = groups.setdefault(bool(track.record.explore), ([], []))
            steps.append(step)
            tracks.append(track)
        policy = self._policy
        return [
            Waiting(steps, tracks, policy, policy.observe(steps, tracks, explore and self._explore))
            for explore, (steps, tracks) in groups.items()
        ]

    def _decide(self, waiting: Waiting) -> list[ByAgent]:
        """Note each step's decisions in its track, and return its actions as the driver takes them."""
        runner, policy, may_explore = self._runner, waiting.policy, waiting.tracks[0].record.explore
        decided = policy.decide(waiting.observed, waiting.tracks, may_explore and self._explore, self._timestep())
        self.served["connectors"] += len(decided)
        actions = []
        for step, track, decisions in zip(waiting.steps, waiting.tracks, decided):
            for_env = {}
            for agent_id, decision in decisions.items():
                decision.extras[WEIGHTS_SEQ_NO] = runner._weights_seq_no
                # The module runs even so, to carry its recurrent state and to fill the same columns.
                if step.actions is not None:
                    decision = policy.overrule(decision, track, agent_id, step.actions[agent_id])
                elif self._random_actions and may_explore:
                    decision = policy.overrule(decision, track, agent_id, self._random_action(agent_id))
                decisions[agent_id] = decision
                for_env[agent_id] = decision.for_env
            track.decisions = decisions
            if self.snapshots.reader and Columns.STATE_OUT in decisions[SOLO].extras:  # For the episode's next step.
                track.record.memory = tree.flatten(decisions[SOLO].extras[Columns.STATE_OUT])
            actions.append(runner.env.to_driver(for_env))
        return actions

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


def _kind(step: Step) -> str | None:
    """None if no snapshot decided it. A plain one only adds a row of the policy's own."""
    if step.decisions is None:
        return None
    return "plain" if step.number and step.applied is None and step.chooser == "policy" else "special"
