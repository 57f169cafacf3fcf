"""RLlib's two env runners, with their stepping loop replaced by one that answers the driver's calls."""

from __future__ import annotations

import contextlib
import logging
import math
from collections import Counter
from typing import Any

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import metrics as keys

from ...core.episode_state import EpisodeState
from ...errors import DriverStoppedError, UnsupportedError
from ...values.spaces import zero_based
from .. import callers, rollback, versions
from ..export.sources import PolicySource
from ..first_steps import FirstStepWatch
from ..pixels import scale_frames
from . import filter_states, interruption, settings
from .builders import EpisodeBuilder, MultiAgentBuilder, SingleAgentBuilder, to_numpy
from .callbacks import EpisodeCallback
from .collectors import Collector, RealtimeCollector
from .connector_policy import ConnectorPolicy
from .declared_spaces import prepare_pipeline
from .flattening import warn_of_flattened_images
from .metrics import KEY, AgentNames, EpisodeScore, MetricsReporter
from .offline_output import OfflineWriter
from .processor import SampleRequest, StepProcessor
from .replies import SHARE_OF_TIMEOUT, TimelyReplies, no_metrics
from .served_env import ServedEnv, create
from .shared_values import SharedValue
from .snapshots import SnapshotPublisher

REPLAY_BACKLOG = 10_000
MAX_FRUITLESS_RESTARTS = 10
_IMPALA_TAKES_AN_EMPTY_BATCH = versions.RAY >= (2, 61)

logger = logging.getLogger("safe_external_env")


class _ExternalRunner:
    """What the two runners share. It goes in front of RLlib's class, whose other methods remain."""

    # For subclasses to set. The docstring of ``ExternalEnvRunner`` describes them.
    max_backlog_steps: int | None = None
    max_backlog_bytes = 128_000_000
    use_snapshots = True

    serves_external_env = True
    #: Attributes of its config that the runner has replaced, and that the learner's must have too.
    changes_to_config: dict[str, Any]

    _multi_agent: bool
    _collector: Collector | None = None
    _reporter: MetricsReporter | None = None
    _snapshots: SnapshotPublisher | None = None
    _offline_writer: OfflineWriter | None = None
    _replies: TimelyReplies | None = None
    # Set by the local runner, which RLlib stops first. Its call to stop a remote one would queue behind ``sample()``.
    _stopping: SharedValue | None = None
    _evaluates = False  # The present ``sample()`` is for ``Algorithm.evaluate()``.
    _metrics_in_doubt = False  # The last reply may have reached nobody.
    _fruitless_restarts = 0  # In a row, with no step between them.

    # Set by RLlib's class.
    config: Any
    env: Any
    metrics: Any
    module: Any
    num_env_steps_sampled_lifetime: int
    spaces: Any
    worker_index: int | None
    _callbacks: list[Any]
    _env_to_module: Any
    _module_to_env: Any
    _seed: int | None
    _weights_seq_no: int

    def __init__(self, config: Any, *, built_env: Any = None, **kwargs: Any) -> None:
        """``built_env`` is what the config's creator has returned, if it was called already."""
        obstacle = self.obstacle(config)
        if obstacle:
            raise UnsupportedError(f"{type(self).__name__} cannot serve, because {obstacle}.")
        self._built_env = built_env
        self._first_step = FirstStepWatch()
        self._algorithm: str | None = kwargs.get("log_dir")  # As for ``SharedValue``.
        self._recreated = kwargs.get("recreated_worker", False)
        self.agent_names = AgentNames()
        # RLlib does not ask a remote runner for spaces that the config has.
        config_has_spaces = config.observation_space is not None and config.action_space is not None
        self._spaces_from_config = config_has_spaces and not kwargs.get("spaces")
        if self._spaces_from_config:
            pair = (zero_based(config.observation_space), zero_based(config.action_space))
            kwargs["spaces"] = {INPUT_ENV_SPACES: pair, INPUT_ENV_SINGLE_SPACES: pair}
        try:
            super().__init__(config=config, **kwargs)  # type: ignore[call-arg]
            if config.output and self.env is not None:
                self._offline_writer = OfflineWriter(
                    self.config, type(self.env.envs[0]).__name__, self.worker_index or 0
                )
            if self.env is not None and self.module is not None:
                self._snapshots = self._make_publisher()  # The export takes seconds, so not within sample_timeout_s.
            if config.num_env_runners or self.worker_index:
                self._prepare_for_remote_calls(kwargs.get("log_dir"))
        except BaseException:
            self.stop()  # The env may have opened its device.
            raise

    @classmethod
    def obstacle(cls, config: Any) -> str | None:
        """Why this runner cannot serve under that config, if it cannot."""
        stock = MultiAgentEnvRunner if cls._multi_agent else SingleAgentEnvRunner
        return settings.obstacle(config, stock, cls._multi_agent)

    def make_env(self) -> None:
        self._close_env()
        if self._reporter:
            self._log_pending()
        context = EnvContext(
            self.config.env_config,
            worker_index=self.worker_index or 0,
            num_workers=self.config.num_env_runners,
            remote=self.config.remote_worker_envs,
            recreated_worker=self._recreated,
        )
        env, self._built_env = self._built_env, None
        self.env = ServedEnv(create(self.config.env, context) if env is None else env, self.config, self._multi_agent)
        self.num_envs = 1
        self._collector = self._snapshots = None
        self._reporter = MetricsReporter(self.env.handle, self.config.num_env_runners or 1)
        if self.env.handle.realtime and self.worker_index and self._algorithm:
            interruption.follow(self.env.handle, self._algorithm)
        if self._multi_agent and self.env.agents_declared:
            self.agent_names.named.update(self.env.observation_space)
        gymnasium.Env.reset(self.env.envs[0], seed=self._seed)  # Only seeds ``np_random``.
        make_callback(
            "on_environment_created",
            callbacks_objects=self._callbacks,
            callbacks_functions=self.config.callbacks_on_environment_created,
            kwargs={
                "env_runner": self,
                "metrics_logger": self.metrics,
                "env": self.env,
                "env_context": context,
            },
        )

    def make_module(self) -> None:
        pipeline = self._env_to_module
        self.changes_to_config = prepare_pipeline(pipeline, self.config) | scale_frames(pipeline, self.config)
        first_index = 0 if self.config.create_local_env_runner or not self.config.num_env_runners else 1
        if (self.worker_index or 0) == first_index and not self.config.in_evaluation:  # Once for an algorithm.
            warn_of_flattened_images(pipeline, self.config)
        if self.env is None and self._spaces_from_config:
            observations, actions = pipeline.observation_space, pipeline.action_space
            if self._multi_agent:
                self.spaces.update({module_id: (own, actions[module_id]) for module_id, own in observations.items()})
            else:
                self.spaces[DEFAULT_MODULE_ID] = (observations, actions)
        super().make_module()  # type: ignore[misc]

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """At an error, RLlib's waits a minute and exits, so that the trainer learns only of a dead actor.

        So raise to the trainer where no restart is wanted, and where the driver cannot start. ``ping`` may follow.
        """
        try:
            return func(self, *args, **kwargs)
        except Exception as error:
            restarts = self.config.restart_failed_env_runners or self.config.ignore_env_runner_failures
            if not restarts or error is self._first_step.failure:
                raise
            return self._restart(error)

    def ping(self) -> Any:
        """RLlib asks this of a runner that has failed, once the trainer has decided to go on."""
        failure = self._first_step.failure
        return super().ping() if failure is None else self._restart(failure)  # type: ignore[misc]

    def _restart(self, error: Exception) -> Any:
        def fail(runner: object) -> None:
            raise error

        return super().apply(fail)  # type: ignore[misc]

    def end_sample(self) -> None:
        """From any thread: have the present ``sample()``, or else the next, return what it has."""
        if self._collector:
            self._collector.end_early()

    def sample(self, *, num_timesteps: int | None = None, num_episodes: int | None = None, **options: Any) -> Any:
        """As RLlib's. Whatever it raises, the open episodes are aborted first, and it may be called again."""
        had_gradients = torch.is_grad_enabled()
        try:
            if self._collector:
                self._collector.processor.backlog.begin_batch()
            if self.env is not None and (self.config.in_evaluation or not self.worker_index):
                interruption.go_on(self.env.handle)  # A remote training runner's call may be older than the Ctrl-C.
            trains_locally = self.worker_index == 0 and not self.config.in_evaluation
            self._evaluates = trains_locally and callers.EVALUATING.get()
            if num_timesteps is None and num_episodes is None and self.worker_index:
                return self._sample_for_trainer(options)
            return super().sample(num_timesteps=num_timesteps, num_episodes=num_episodes, **options)  # type: ignore[misc]
        except BaseException as error:
            # Ctrl-C at the edge of a `no_grad` block leaves them off, and PPO then learns nothing, with no error.
            torch.set_grad_enabled(had_gradients)
            if self.env is not None:
                if isinstance(error, KeyboardInterrupt):
                    interruption.interrupt(self.env.handle, error)
                self.env.handle.abort(None, error)
            if self._collector:
                self._collector.recover(error)
            self._first_step.failed(error)
            raise

    def get_metrics(self) -> Any:
        if self._metrics_in_doubt:  # Keep them for the reply that carries the kept batch.
            self._metrics_in_doubt = False
            return no_metrics()
        evaluation = self._collector.processor.evaluation if self._collector else None
        if evaluation and evaluation.result is not None:
            # This report goes into the evaluation's results. The env's counts wait for the training's.
            scores, evaluation.result = evaluation.result, None
            self._log_scores(scores)
        else:
            self._log_pending()
        with self._between_steps():
            return self.metrics.reduce()

    def get_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._between_steps():
            state = super().get_state(*args, **kwargs)  # type: ignore[misc]
        if self.worker_index != 0 and COMPONENT_ENV_TO_MODULE_CONNECTOR in state:  # The local runner's is not merged.
            connectors = state[COMPONENT_ENV_TO_MODULE_CONNECTOR]
            state[COMPONENT_ENV_TO_MODULE_CONNECTOR] = filter_states.for_merging(self._env_to_module, connectors)
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        offers_weights = COMPONENT_RL_MODULE in state
        state = rollback.without_stale_weights(state, self._weights_seq_no)
        if COMPONENT_ENV_TO_MODULE_CONNECTOR in state:
            connectors = state[COMPONENT_ENV_TO_MODULE_CONNECTOR]
            state[COMPONENT_ENV_TO_MODULE_CONNECTOR] = filter_states.with_nothing_new(self._env_to_module, connectors)
        with self._between_steps():
            super().set_state(state)  # type: ignore[misc]
            if self._collector is None:
                return
            processor, handle = self._collector.processor, self.env.handle
            if (
                handle.realtime or handle.snapshots.subscribed
            ):  # Otherwise no action is chosen before the next sample().
                processor.refresh_snapshot()
            if self.config.in_evaluation and offers_weights:
                processor.write_decided()
                processor.evaluation.begin(self.config.evaluation_duration_unit == "episodes")

    def stop(self) -> None:
        self._close_env()
        if self._offline_writer:
            self._offline_writer.close()
        if self._stopping and self.worker_index == 0:
            self._stopping.put(b"yes")

    def _close_env(self) -> None:
        if getattr(self, "env", None) is not None:
            self.env.close()

    # A trainer in another process

    def _prepare_for_remote_calls(self, algorithm: str | None) -> None:
        config = self.config
        if config.in_evaluation:
            return
        if not isinstance(config, IMPALAConfig):  # Which, like APPO, waits for a batch however long it takes.
            if self.worker_index and config.sample_timeout_s:
                self._replies = TimelyReplies(self.env.handle.clock, config.sample_timeout_s)
        elif algorithm and not _IMPALA_TAKES_AN_EMPTY_BATCH:
            self._stopping = SharedValue(algorithm, "stopping")
            if self.worker_index == 0:
                self._stopping.put(b"")  # A trial of Tune's that is resumed has the same folder.

    def _sample_for_trainer(self, options: dict[str, Any]) -> list[Any]:
        sample, replies = super().sample, self._replies  # type: ignore[misc]
        if replies is None:
            chunks: list[Any] = sample(**options)
            while not chunks and self._stopping and not self._stopping.get():
                chunks = sample(**options)
            return chunks
        ready = replies.reply_without_sampling()
        chunks = replies.reply_with(sample(**options)) if ready is None else ready
        self._metrics_in_doubt = replies.in_doubt
        return chunks

    def _deadline(self) -> float | None:
        """When to return what there is, since RLlib throws away a batch that comes after its timeout."""
        config = self.config
        if self.worker_index == 0 or (config.in_evaluation and not self.worker_index):
            return None  # An algorithm calls its local runner with no timeout, and to evaluate only once.
        timeout = config.evaluation_sample_timeout_s if config.in_evaluation else config.sample_timeout_s
        return self.env.handle.clock.now() + SHARE_OF_TIMEOUT * timeout if timeout else None

    # Sampling

    def _sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool,
        random_actions: bool = False,
        force_reset: bool = False,  # Only the driver can reset.
    ) -> list[Any]:
        request = SampleRequest(num_timesteps, num_episodes, self._deadline(), explore, random_actions, self._evaluates)
        collector, chunks = self._collect(request)
        if self._offline_writer:
            self._offline_writer.add(chunks)
        if self.config.episodes_to_numpy:
            for chunk in chunks:
                to_numpy(chunk)
                collector.let_actions_through()
        steps = sum(map(len, chunks))
        if steps:
            self._fruitless_restarts = 0
            self._first_step.stepped()
            self._count_for_prometheus(steps)
        self._log_sampled(chunks, steps, sum(chunk.is_done for chunk in chunks))
        return chunks

    def _collect(self, request: SampleRequest) -> tuple[Collector, list[Any]]:
        while True:
            collector = self._collector = self._collector or self._make_collector()
            try:
                return collector, collector.collect(request)
            except DriverStoppedError as error:
                wanted = self.config.restart_failed_sub_environments and error.__cause__ is not None
                if not wanted or self._fruitless_restarts >= MAX_FRUITLESS_RESTARTS:
                    raise
                logger.warning(
                    "run() raised %r. With restart_failed_sub_environments, the env is built anew.", error.__cause__
                )
            self._fruitless_restarts += 1
            self.make_env()

    def _between_steps(self) -> contextlib.AbstractContextManager[Any]:
        return self._collector.between_steps() if self._collector else contextlib.nullcontext()

    def _make_publisher(self) -> SnapshotPublisher:
        return SnapshotPublisher(
            self.env.handle,
            self.policy_source(),
            seed=self._seed,
            runners=self.config.num_env_runners or 1,
            wanted=self.use_snapshots,
            has_step_callback=bool(self.episode_callback("on_episode_step")),
        )

    def _make_collector(self) -> Collector:
        self._shared_data: dict[str, Any] = {}  # The connectors'.
        if self.module is None:
            raise UnsupportedError(f"{type(self).__name__} needs an RLModule. Use an algorithm's own config.")
        modules = self.module.values() if self._multi_agent else [self.module]
        for module in modules:
            if hasattr(module, "eval"):  # Or each forward pass would switch to it and back.
                module.eval()
        handle = self.env.handle
        snapshots = self._snapshots or self._make_publisher()
        processor = StepProcessor(
            self, self.env, self.config, snapshots, seed=self._seed, max_bytes=self.max_backlog_bytes
        )
        if not handle.realtime:
            return Collector(processor, handle)
        limit = self.max_backlog_steps
        if limit is None:
            share = self.config.total_train_batch_size // (self.config.num_env_runners or 1)
            limit = REPLAY_BACKLOG if getattr(self.config, "replay_buffer_config", None) else share
        return RealtimeCollector(processor, handle, limit)

    # The processor's ``Host``

    @property
    def weights_version(self) -> int:
        return int(self._weights_seq_no)

    def episode_callback(self, name: str) -> EpisodeCallback:
        def arguments() -> dict[str, Any]:
            return {"env_runner": self, "metrics_logger": self.metrics, "env": self.env, "rl_module": self.module}

        return EpisodeCallback(name, self.config, self._callbacks, arguments)

    def new_builder(self, episode: EpisodeState) -> EpisodeBuilder:
        if self._multi_agent:
            return MultiAgentBuilder(episode, self.env, self.config.policy_mapping_fn, self.agent_names)
        return SingleAgentBuilder(episode, self.env)

    def new_policy(self, random: np.random.Generator) -> ConnectorPolicy:
        return ConnectorPolicy(self.policy_source(), self.env, self._shared_data, self.metrics, random)

    def policy_source(self) -> PolicySource:
        """Asked anew for each batch, since the user may replace the module or a pipeline."""
        return PolicySource(self.module, self._env_to_module, self._module_to_env)

    # Metrics

    def _log_sampled(self, chunks: list[Any], steps: int, episodes: int) -> None:
        self._increase_sampled_metrics(steps, episodes)  # type: ignore[attr-defined]

    def _count_for_prometheus(self, steps: int) -> None:
        try:
            log, counter = self._log_env_steps, self._metrics_num_env_steps_sampled  # type: ignore[attr-defined]
        except AttributeError as error:
            self.env.handle.notices.once("prometheus", f"Ray's own counter of sampled steps stays at zero: {error}.")
        else:
            log(metric=counter, num_steps=steps)

    def _log_pending(self) -> None:
        processor = self._collector.processor if self._collector else None
        if processor:
            with self._between_steps():
                scores = list(processor.scores)
                processor.scores.clear()
            self._log_scores(scores)
        if self._reporter is None:
            return
        if processor is None:
            self._reporter.log(self.metrics, dropped_steps=0, actions_by_path={})
            return
        self._reporter.log(self.metrics, processor.backlog.dropped, processor.actions_by_path)
        if processor.snapshots.reason:
            self.metrics.log_value((KEY, "no_snapshot", processor.snapshots.reason), 1, reduce="max")

    def _log_scores(self, scores: list[EpisodeScore]) -> None:
        config = self.config
        window = max(1, math.ceil(config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)))
        for score in scores:
            with self._between_steps():
                if score.ended:
                    score.add_to_totals(self.metrics)
                if score.kind == "policy":
                    totals, by_agent = score.totals, score.totals.by_agent or ()
                    self._log_episode_metrics(totals.length, totals.total_return, totals.seconds, *by_agent)  # type: ignore[attr-defined]
                else:
                    score.log_under_own_key(self.metrics, window)
            if self._collector:
                self._collector.let_actions_through()


class ExternalEnvRunner(_ExternalRunner, SingleAgentEnvRunner):
    """Serves a ``SafeExternalEnv``. RLlib gets it by itself, unless the config's ``env_runner_cls`` names another.

    Each row holds the action that the device got, on the policy's scale and with its own log-probability. A
    ``Discrete`` is counted from 0 there, whatever its ``start``. A batch may exceed its size by one forward pass. A
    remote runner returns what it has at three quarters of ``sample_timeout_s``, so a slow driver loses nothing; but
    before Ray 2.61, APPO and IMPALA cannot take an empty batch, and their runner waits for a step.

    An episode with ``training_enabled=False`` still reaches the callbacks. RLlib's evaluation counts every episode that
    the present weights have played. With no evaluation runner, it drops the training steps that wait on the local one.

    Under ``realtime=True``, SAC's and DQN's ``training_intensity`` counts updates for each sample, however many steps
    that holds. What follows dropped steps is a new RLlib episode. The runner calls ``gc.freeze()`` while it serves.

    A snapshot takes each runner a few seconds and about 160 MB to set up. The module's Python code then runs only to
    check new weights, and ``on_episode_start`` may come eight actions late. The module still serves calls from asyncio,
    and those whose ``timeout`` is under ten times the snapshot's usual time.

    These settings of RLlib's differ:
        num_envs_per_env_runner: It must be 1. Open more episodes, or add runners.
        gym_env_vectorize_mode, disable_env_checking: They have no effect, and nor has ``sample(force_reset=True)``.
        restart_failed_sub_environments: If ``run()`` raises, the env is built anew, up to ten times without a step.
        restart_failed_env_runners: With False, ``train()`` raises a remote driver's error. By default it does so only
            if no driver has ever given a step, and otherwise RLlib restarts the runner a minute later.
        output: Parquet files go under ``<env class>/run-<index>/``, in a folder or at an address such as
            ``s3://bucket/folder``. They hold observations after the connectors, so leave out a ``MeanStdFilter``.
            ``output_write_episodes=False``, or another ``output_write_method``, goes through Ray Data, which needs a
            free CPU and is much slower. To read episodes, ``BCConfig`` needs the spaces and ``input_read_episodes``.
        Connectors: A pass holds only the episodes that have a new step. In ``actions``, a new episode has None, or
            ``{}`` with several agents. ``shared_data`` lasts as long as the env.

    A subclass may set these attributes:
        max_backlog_steps: Under ``realtime=True``, the most steps that are kept for the next batch. None is this
            runner's share of a train batch, or 10,000 for an algorithm with a replay buffer.
        max_backlog_bytes: The same in bytes. It also bounds an episode's ``prev_episode_chunks``, and an episode under
            ``complete_episodes``, which then comes in truncated pieces.
        use_snapshots: False has the module and the connectors serve every action.

    The metrics are under ``result["env_runners"]["external_env"]``, and counts are totals over all runners:
        episodes_started, episodes_ended, episodes_aborted, episodes_reaped, episodes_evicted, starts_rejected,
        late_actions, steps_lost, steps_unrecorded: As in ``EpisodeStats``.
        steps_dropped: Steps that were meant for training and reached no batch, as when the backlog overflowed or
            ``sample()`` raised.
        episodes_open: The mean over the iteration. If it keeps rising, the driver forgets ``end_episode``.
        longest_idle_s: Of the idlest open episode, under the ``file:line`` that started it. For all open episodes, call
            ``runner.env.open_episodes()`` through ``foreach_env_runner``.
        leaked_at: Reaped and evicted episodes, by the ``file:line`` that started them, for the first 100 such lines.
        action_latency_p50_ms, action_latency_p99_ms, action_latency_max_ms: Since a runner's last report, or of its
            last 1,000 actions, those of local clients included. Percentiles are averaged over the reports.
        evaluation_episodes: Of those with ``training_enabled=False`` and ``explore=False``: ``count``,
            ``return_latest``, ``return_mean``, ``length_mean``, and with several agents ``module_returns_mean``. The
            returns are NaN in an iteration in which none has finished.
        driver_episodes: The same, of those with only logged actions and fallbacks. Neither of the two kinds counts in
            RLlib's ``episode_return_mean``.
        ended_totals: The sums from which ``train`` scores its saves.
        actions_from_snapshot, actions_from_connectors: How many steps each of the two has decided.
        no_snapshot: It has one of the keys below while no snapshot serves. The log says the same at INFO.

    The keys of ``no_snapshot``:
        no_extra: The extra ``onnx`` is not installed.
        not_exportable: A connector is your own; or the module cannot be traced, no longer agrees with its snapshot, or
            overrides a forward method for exploration or inference (define only ``_forward``).
        not_finite: The weights hold NaN or infinity.
        step_callback: ``on_episode_step`` must run before each action.
        several_agents: The env is multi-agent.
        one_step_batches: Each action waits for new weights anyway, as by default with SAC and DQN without ``realtime``.
        random_actions: RLlib has asked for them.
        turned_off: ``use_snapshots`` is False, or the variable ``SAFE_EXTERNAL_ENV_SNAPSHOTS`` is 0.
    """

    __module__ = "safe_external_env"  # As checkpoints name it.
    _multi_agent = False


class ExternalMultiAgentEnvRunner(_ExternalRunner, MultiAgentEnvRunner):
    """Serves a ``SafeExternalMultiAgentEnv``, under a config with ``multi_agent(policies=...)``.

    Its settings and metrics are those of ``ExternalEnvRunner``. In RLlib's own metrics, undeclared agents after the
    first 100 are summed under ``other_agents``. On Ray 2.53, RLlib's multi-agent replay buffer joins chunks
    only if every agent acts at every step, and its prioritized buffer raises if it evicts an unfinished episode.
    """

    __module__ = "safe_external_env"  # As checkpoints name it.
    _multi_agent = True

    def _log_sampled(self, chunks: list[Any], steps: int, episodes: int) -> None:
        counts: Counter[tuple[str, ...]] = Counter()
        counts[(keys.NUM_ENV_STEPS_SAMPLED,)] = steps
        counts[(keys.NUM_EPISODES,)] = episodes
        for chunk in chunks:
            for agent_id, agent in chunk.agent_episodes.items():
                counts[keys.NUM_AGENT_STEPS_SAMPLED, self.agent_names.of(agent_id)] += len(agent)
                counts[keys.NUM_MODULE_STEPS_SAMPLED, agent.module_id] += len(agent)
        if not chunks:  # RLlib's sampling loop reads this key without looking.
            counts[keys.NUM_AGENT_STEPS_SAMPLED, str(next(iter(self.env.observation_space)))] = 0
        for (name, *rest), count in counts.items():
            self.metrics.log_value((name, *rest), count, reduce="sum")
            rate = {"with_throughput": True} if name == keys.NUM_ENV_STEPS_SAMPLED else {}
            self.metrics.log_value((f"{name}_lifetime", *rest), count, reduce="lifetime_sum", **rate)
