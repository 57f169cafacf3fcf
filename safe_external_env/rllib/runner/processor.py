"""Writes the driver's steps into RLlib's episodes, and chooses the actions of those that wait for one.

A step comes in one of two states. If it needs an answer, it goes through ``write_steps`` and then ``answer``. If a
snapshot has already decided it, in the driver's thread or on a client, it is only written, many at a time.
"""

from __future__ import annotations

import copy
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import tree
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from ...core.episode_state import ByAgent, EpisodeState, Step
from ...core.turns import SOLO, AgentId
from ..export.sources import PolicySource
from .backlog import Backlog
from .builders import ROW_BYTES, EpisodeBuilder, SingleAgentBuilder, SnapshotRows
from .callbacks import EpisodeCallback
from .connector_policy import ConnectorPolicy
from .evaluation import Evaluation
from .metrics import EpisodeScore
from .served_env import ServedEnv
from .snapshots import SnapshotPublisher

MAX_SCORES = 10_000
_UNTRAINED_CHUNK = 100  # An episode that is not trained on is cut and discarded after so many steps, or it would grow.


class SampleRequest(NamedTuple):
    """What one ``sample()`` asks for: so many steps, or else so many whole episodes."""

    steps: int | None
    episodes: int | None
    deadline: float | None
    explore: bool
    random_actions: bool
    evaluates: bool  # It comes from ``Algorithm.evaluate()``, to a runner that also trains.


class ObservedSteps(NamedTuple):
    """Steps that have passed through the env-to-module pipeline together, and lack only their actions."""

    steps: list[Step]
    builders: list[EpisodeBuilder]
    policy: ConnectorPolicy
    module_input: Any


class Host(Protocol):
    """What a processor needs of its runner. It asks each time, since RLlib and the user may change any of it."""

    num_env_steps_sampled_lifetime: int  # Of all runners, as the trainer last said.

    @property
    def weights_version(self) -> int: ...

    def episode_callback(self, name: str) -> EpisodeCallback: ...

    def new_builder(self, episode: EpisodeState) -> EpisodeBuilder: ...

    def new_policy(self, random: np.random.Generator) -> ConnectorPolicy: ...

    def policy_source(self) -> PolicySource: ...


class StepProcessor:
    """Not thread-safe: its callers hold the collector's lock.

    If the user's module, connector or callback raises, every open episode is aborted, so that the
    device is safe while RLlib deals with the error.

    Attributes:
        backlog: The steps for the next batch.
        scores: The episodes that have finished since the last report of metrics.
        longest_chunk: The steps after which an episode's chunk is cut, or None to cut only at the end of a batch.
        actions_by_path: How many steps the "snapshot" has decided, and how many the "connectors".
    """

    def __init__(
        self,
        host: Host,
        env: ServedEnv,
        config: AlgorithmConfig,
        snapshots: SnapshotPublisher,
        *,
        seed: int | None,
        max_bytes: int,
    ) -> None:
        self._host = host
        self._env = env
        self._handle = env.handle
        self._runners: int = config.num_env_runners or 1
        self._builders: dict[EpisodeState, EpisodeBuilder] = {}
        self._count_agent_steps = config.count_steps_by == "agent_steps"
        self._max_bytes = max_bytes
        self._random = np.random.default_rng(seed)
        self._seeded_spaces: dict[int, Any] = {}  # By the id() of the action space that each is a copy of.
        self._synced_steps = 0  # Of all runners, as the trainer last said.
        self._steps_since_sync = 0

        self._on_created = host.episode_callback("on_episode_created")
        self._on_start = host.episode_callback("on_episode_start")
        self._on_step = host.episode_callback("on_episode_step")
        self._on_end = host.episode_callback("on_episode_end")
        self.has_callbacks = bool(self._on_created or self._on_start or self._on_end)

        # As the latest ``sample()`` asked.
        self._explore: bool = config.explore
        self._random_actions = False
        self._whole_episodes = False
        self._explore_has_changed = False  # Only then can the module's columns change within an episode.

        self.snapshots = snapshots
        self.backlog = Backlog(config.episode_lookback_horizon, self._max_bytes, remember_chunks=bool(self._on_end))
        self.scores: deque[EpisodeScore] = deque(maxlen=MAX_SCORES)
        self.evaluation = Evaluation(self.backlog, self._builders.values(), self.scores, config.in_evaluation)
        self.longest_chunk: int | None = None
        self.actions_by_path: Counter[str] = Counter()

    # One call of ``sample()``

    def begin(self, request: SampleRequest) -> None:
        whole_episodes = request.episodes is not None
        explore_changes = request.explore != self._explore
        source = self._host.policy_source()
        self._policy = self._host.new_policy(self._random)
        if self._handle.realtime:
            self.write_decided()  # The next snapshot's filter must have seen these observations.
        self.snapshots.begin(source, request.steps, request.explore, request.random_actions)
        self.refresh_snapshot()
        if request.evaluates or explore_changes:
            self.write_decided()  # Steps that the previous snapshot decided must not count for this request.
        self._explore = request.explore
        self._random_actions = request.random_actions
        self._whole_episodes = whole_episodes
        if explore_changes:
            self._explore_has_changed = True
        if request.evaluates:
            self.evaluation.begin(whole_episodes)
        elif explore_changes and whole_episodes:
            self.evaluation.discard_steps_so_far(whole_episodes)
        elif not whole_episodes:
            self.evaluation.include_open_episodes()

    def pop_chunk(self, *, finished_only: bool) -> Any:
        """The backlog's oldest chunk, or None."""
        try:
            return self.backlog.pop(finished_only=finished_only)
        except BaseException:  # The backlog's counts may be half updated.
            self._discard_everything()
            raise

    def end(self, request: SampleRequest) -> None:
        if request.evaluates:
            self.evaluation.end(request.episodes)

    def refresh_snapshot(self) -> None:
        """The module or the connectors have a new state."""
        self.snapshots.refresh(self._host.weights_version, self._timestep())

    def truncate_all(self) -> None:
        """End each episode at the last step that was written, since the next may be lost."""
        for builder in list(self._builders.values()):
            self._truncate(builder)

    # Steps from the handle

    def write_decided(self, limit: int | None = None) -> None:
        """Take and write the oldest steps that need no answer."""
        if self.snapshots.reader:
            self.write_steps(self._handle.step_queue.take_decided(limit))

    def write_steps(self, steps: Sequence[Step]) -> list[ObservedSteps]:
        """Write steps into their episodes, and run the env-to-module connectors on them.

        Returns those that need an answer: at most one for each episode.
        """
        unanswered = []
        try:
            with self._handle.serving():
                for kind, alike in groupby(steps, _kind):
                    if kind == "undecided":
                        unanswered += self._write_undecided(alike)
                    else:
                        self._write_from_snapshot(alike, in_bulk=kind == "ordinary")
        except Exception:
            for step in steps:  # Their chunks may be half written, or half preprocessed.
                builder = self._builders.pop(step.episode, None)
                if builder:
                    self.backlog.discard_live_chunk(builder)
            raise
        except BaseException:  # Ctrl-C can come between any two lines, so no chunk or count can be trusted.
            self._discard_everything()
            raise
        return unanswered

    def answer(self, groups: Sequence[ObservedSteps]) -> None:
        with self._handle.serving():
            for group in groups:
                self._handle.answer(group.steps, self._decide(group), self._host.weights_version)
            try:  # After the answers, so that no driver waits for a cut.
                for group in groups:
                    for builder in group.builders:
                        self._cut_if_too_long(builder)
            except BaseException:  # The backlog's counts may be half updated.
                self._discard_everything()
                raise

    def _write_undecided(self, steps: Iterable[Step]) -> list[ObservedSteps]:
        ongoing: list[tuple[Step, EpisodeBuilder]] = []
        final: list[tuple[Step, EpisodeBuilder]] = []  # Last steps that bring an observation.
        finished: list[EpisodeBuilder] = []
        for step in steps:
            builder = self._builder_for(step)
            if builder is None:
                continue
            added = self._write(step, builder)
            if not step.last:
                ongoing.append((step, builder))
            else:
                finished.append(builder)
                if added:
                    final.append((step, builder))
        if final:
            self._observe(final)  # Connectors that rewrite observations must rewrite the last one too.
        groups = self._observe(ongoing)
        if self._on_start or self._on_step:
            for step, builder in final + ongoing:
                callback = self._on_start if step.first else self._on_step
                callback(builder)
        for builder in finished:
            self._finish(builder)
        return groups

    def _write_from_snapshot(self, steps: Iterable[Step], in_bulk: bool) -> None:
        by_episode: dict[EpisodeState, list[Step]] = defaultdict(list)
        for step in steps:
            by_episode[step.episode].append(step)
        assert self.snapshots.reader is not None
        rows = self.snapshots.reader.read([step for own in by_episode.values() for step in own])
        self.actions_by_path["snapshot"] += len(rows.steps)
        row = 0
        for own in by_episode.values():
            stop = row + len(own)
            while row < stop:
                written = self._write_many(rows, row, stop) if in_bulk else 0
                if written == 0:
                    self._write_one(rows, row)
                    written = 1
                row += written

    def _write_many(self, rows: SnapshotRows, start: int, stop: int) -> int:
        """Write rows of one episode from ``start`` on, and return how many. Zero, if the first needs ``_write_one``."""
        step = rows.steps[start]
        builder = self._builders.get(step.episode)
        if not (isinstance(builder, SingleAgentBuilder) and builder.can_write(step)):
            return 0
        if self._explore_has_changed and builder.changes_columns(step):
            return 0
        count = stop - start
        max_steps, max_bytes = self._chunk_limits(builder)  # Stop where one step at a time would have been cut.
        if max_steps is not None:
            count = min(count, max_steps - len(builder.episode))
        if max_bytes is not None:
            count = min(count, math.ceil((max_bytes - builder.nbytes) / (step.nbytes + ROW_BYTES)))
        count = max(count, 1)
        builder.extend(rows, start, start + count)
        self._count(builder, count, count)
        self._cut_if_too_long(builder)
        return count

    def _write_one(self, rows: SnapshotRows, row: int) -> None:
        step = rows.steps[row]
        builder = self._builder_for(step)
        if not isinstance(builder, SingleAgentBuilder):
            return
        self._write(step, builder)
        builder.set_decision(rows, row)
        if step.first:
            self._on_start(builder)
        if step.chooser == "driver" and step.actions:
            self._replace_action(builder, SOLO, step.actions[SOLO])
        self._cut_if_too_long(builder)

    # One episode

    def _builder_for(self, step: Step) -> EpisodeBuilder | None:
        """None if the step cannot be used, since an earlier one of its episode was lost."""
        episode = step.episode
        if step.first:
            builder = self._builders[episode] = self._host.new_builder(episode)
            builder.in_batch = self.evaluation.wants(episode)
            self._on_created(builder)
            return builder
        known = self._builders.get(episode)
        if known and known.can_write(step):
            return known
        if known:
            self._truncate(known)
        if not all(turn.padding for turn in step.turns.values()):
            self.evaluation.count_left_out(episode, 1)
        return None

    def _write(self, step: Step, builder: EpisodeBuilder) -> bool:
        """False if the step added nothing to its episode."""
        if step.applied:
            for agent_id, action in step.applied.items():
                if agent_id in builder.decisions:
                    self._replace_action(builder, agent_id, action)
        if self._explore_has_changed and builder.changes_columns(step):
            if builder.has_rows:
                self.backlog.cut(builder)
            builder.refit_columns(step)
        agent_steps = builder.write(step)
        if agent_steps is None:
            return False
        if not step.first:
            self._count(builder, 1, agent_steps)
        return True

    def _replace_action(self, builder: EpisodeBuilder, agent_id: AgentId, action: Any) -> None:
        builder.decisions[agent_id] = self._policy.with_action(builder.decisions[agent_id], builder, agent_id, action)

    def _count(self, builder: EpisodeBuilder, env_steps: int, agent_steps: int) -> None:
        self._steps_since_sync += env_steps
        steps = agent_steps if self._count_agent_steps else env_steps
        if builder.in_batch:
            self.backlog.add(builder, steps)
        else:
            self.evaluation.count_left_out(builder.state, steps)

    def _chunk_limits(self, builder: EpisodeBuilder) -> tuple[int | None, int | None]:
        """The steps and the bytes at which the builder's live chunk is cut. None is no limit."""
        max_steps = self.longest_chunk if builder.in_batch else _UNTRAINED_CHUNK
        if max_steps is not None:
            return max_steps, self._max_bytes // 4
        return None, self._max_bytes if self._whole_episodes else None

    def _cut_if_too_long(self, builder: EpisodeBuilder) -> None:
        if not builder.has_rows:
            return
        max_steps, max_bytes = self._chunk_limits(builder)
        too_large = max_bytes is not None and builder.nbytes >= max_bytes
        if max_steps is not None:
            if too_large or len(builder.episode) >= max_steps:
                self.backlog.cut(builder)
        elif too_large:
            episode = builder.state
            self._handle.notices.once(
                "endless episode",
                f"Episode {episode.episode_id!r}, started at {episode.started_at}, holds {builder.nbytes / 1e6:.0f} MB "
                f"after {len(builder.episode):,} steps, and RLlib waits for whole episodes. "
                "Such an episode is handed over in pieces that are marked as truncated. End episodes sooner, set "
                "batch_mode='truncate_episodes', or raise max_backlog_bytes in a subclass of the runner.",
            )
            self.backlog.cut(builder, truncate=True)

    def _finish(self, builder: EpisodeBuilder) -> None:
        self._on_end(builder, prev_episode_chunks=[chunk for chunk, _ in builder.earlier_chunks])
        self.backlog.cut(builder)
        self.evaluation.score(builder)
        del self._builders[builder.state]
        builder.earlier_chunks.clear()

    def _truncate(self, builder: EpisodeBuilder) -> None:
        del self._builders[builder.state]
        if builder.has_rows:
            self.backlog.cut(builder, truncate=True)

    def _discard_everything(self) -> None:
        self._builders.clear()
        self.backlog.discard_everything()

    # Choosing actions

    def _observe(self, written: list[tuple[Step, EpisodeBuilder]]) -> list[ObservedSteps]:
        """Pass the steps through the env-to-module pipeline. Episodes that do not explore form a group of their own."""
        by_explore: dict[bool, list[tuple[Step, EpisodeBuilder]]] = defaultdict(list)
        for step, builder in written:
            by_explore[bool(builder.state.explore)].append((step, builder))
        groups = []
        for explore, members in by_explore.items():
            steps = [step for step, _ in members]
            builders = [builder for _, builder in members]
            module_input = self._policy.observe(steps, builders, explore and self._explore)
            groups.append(ObservedSteps(steps, builders, self._policy, module_input))
        return groups

    def _decide(self, group: ObservedSteps) -> list[ByAgent]:
        """Note each step's decisions in its builder, and return its actions as the driver takes them."""
        policy = group.policy
        may_explore = group.builders[0].state.explore
        decided = policy.decide(group.module_input, group.builders, may_explore and self._explore, self._timestep())
        self.actions_by_path["connectors"] += len(decided)
        actions = []
        for step, builder, decisions in zip(group.steps, group.builders, decided):
            for_env = {}
            for agent_id, decision in decisions.items():
                decision.extras[WEIGHTS_SEQ_NO] = self._host.weights_version
                # The module runs for logged and random actions too, to carry its state and to fill the same columns.
                if step.actions is not None:
                    decision = policy.with_action(decision, builder, agent_id, step.actions[agent_id])
                elif self._random_actions and may_explore:
                    decision = policy.with_action(decision, builder, agent_id, self._random_action(agent_id))
                decisions[agent_id] = decision
                for_env[agent_id] = decision.for_env
            builder.decisions = decisions
            if self.snapshots.reader and Columns.STATE_OUT in decisions[SOLO].extras:
                # A snapshot may decide the episode's next step, and looks for the recurrent state here.
                builder.state.memory = tree.flatten(decisions[SOLO].extras[Columns.STATE_OUT])
            actions.append(self._env.to_driver(for_env))
        return actions

    def _timestep(self) -> int:
        """All runners' steps so far, for exploration schedules: the last count that was synced, and ours since."""
        if self._host.num_env_steps_sampled_lifetime != self._synced_steps:
            self._synced_steps = self._host.num_env_steps_sampled_lifetime
            self._steps_since_sync = 0
        return int(self._synced_steps + self._steps_since_sync * self._runners)

    def _random_action(self, agent_id: AgentId) -> Any:
        space = self._handle.schema.action.space_of(agent_id)
        seeded = self._seeded_spaces.get(id(space))
        if seeded is None:  # A copy, since the driver may draw from the env's own space.
            seeded = self._seeded_spaces[id(space)] = copy.deepcopy(space)
            seeded.seed(int(self._random.integers(2**31)))
        return seeded.sample()


def _kind(step: Step) -> Literal["undecided", "ordinary", "special"]:
    """Of the steps that a snapshot has decided, an ordinary one only adds a row with the policy's own action."""
    if step.decisions is None:
        return "undecided"
    if step.first or step.applied is not None or step.chooser != "policy":
        return "special"
    return "ordinary"
