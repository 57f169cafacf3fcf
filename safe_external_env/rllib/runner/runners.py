"""RLlib's two env runners, with their stepping loop replaced by a server of the driver's calls."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any

import gymnasium
import ray
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import metrics as keys

from ...errors import UnsupportedError
from .collectors import Collector, Order, RealtimeCollector
from .metrics import Reporter
from .served_env import ServedEnv
from .server import Server

REPLAY_BACKLOG = 10_000
_SHARE_OF_TIMEOUT = 0.75  # The rest is for packing and sending the batch, and for calls queued before it.


class _ExternalRunner:
    """What the two runners share. It goes in front of RLlib's class, whose other methods remain."""

    #: With ``realtime=True``, the most steps kept for the next batch. None is this runner's share of a
    #: train batch, or ``REPLAY_BACKLOG`` for an algorithm with a replay buffer.
    max_backlog_steps: int | None = None

    _multi_agent: bool
    _collector: Collector | None = None
    _reporter: Reporter | None = None

    # Set by RLlib's class.
    config: Any
    env: Any
    metrics: Any
    module: Any
    worker_index: int | None
    _callbacks: list[Any]
    _seed: int | None

    def __init__(self, config: Any, **kwargs: Any) -> None:
        if not config.enable_env_runner_and_connector_v2:
            raise UnsupportedError(
                f"{type(self).__name__} is for RLlib's new API stack. On the old one, drop env_runner_cls."
            )
        if config.is_multi_agent and not self._multi_agent:
            raise UnsupportedError(
                "The config is multi-agent. Use config.env_runners(env_runner_cls=ExternalMultiAgentEnvRunner)."
            )
        self._recreated = kwargs.get("recreated_worker", False)
        try:
            super().__init__(config=config, **kwargs)  # type: ignore[call-arg]
        except BaseException:
            self.stop()  # The env may have opened its device.
            raise

    def make_env(self) -> None:
        self.stop()
        context = EnvContext(
            self.config.env_config,
            worker_index=self.worker_index or 0,
            num_workers=self.config.num_env_runners,
            recreated_worker=self._recreated,
        )
        self.env = ServedEnv(self.config, context, self._multi_agent)
        self.num_envs = 1
        self._collector = None
        self._reporter = Reporter(self.env.port, self.config.num_env_runners or 1)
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

    def apply(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Where no restart is wanted, raise to the trainer. RLlib would exit, and report only a dead actor."""
        if self.config.restart_failed_env_runners or self.config.ignore_env_runner_failures:
            return super().apply(func, *args, **kwargs)  # type: ignore[misc]
        return func(self, *args, **kwargs)

    def get_metrics(self) -> Any:
        collector = self._collector
        with self._between_steps():
            scores = list(collector.server.scores) if collector else []
            if collector:
                collector.server.scores.clear()
        for score in scores:
            with self._between_steps():
                self._log_episode_metrics(*score)  # type: ignore[attr-defined]
            if collector:
                collector.give_way()
        if self._reporter:
            self._reporter.log(self.metrics, collector.server.backlog.dropped if collector else 0)
        with self._between_steps():
            return self.metrics.reduce()

    def get_state(self, *args: Any, **kwargs: Any) -> Any:
        with self._between_steps():
            return super().get_state(*args, **kwargs)  # type: ignore[misc]

    def set_state(self, state: dict[str, Any]) -> None:
        if isinstance(state.get(COMPONENT_RL_MODULE), ray.ObjectRef):  # Fetched while actions still flow.
            state = {**state, COMPONENT_RL_MODULE: ray.get(state[COMPONENT_RL_MODULE])}
        config = self.config
        with self._between_steps():
            super().set_state(state)  # type: ignore[misc]
            by_episodes = config.in_evaluation and config.evaluation_duration_unit == "episodes"
            if self._collector and by_episodes and COMPONENT_RL_MODULE in state:
                self._collector.server.disregard_past()

    def stop(self) -> None:
        if getattr(self, "env", None) is not None:
            self.env.close()
        if self._collector:
            self._collector.release()

    def _sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool,
        random_actions: bool = False,
        force_reset: bool = False,  # Only the driver can reset.
    ) -> list[Any]:
        collector = self._collector = self._collector or self._make_collector()
        chunks = collector.collect(Order(num_timesteps, num_episodes, self._deadline(), explore, random_actions))
        if self.config.episodes_to_numpy:
            for chunk in chunks:
                chunk.to_numpy()
                collector.give_way()
        steps = sum(map(len, chunks))
        self._log_env_steps(metric=self._metrics_num_env_steps_sampled, num_steps=steps)  # type: ignore[attr-defined]
        self._log_sampled(chunks, steps, sum(chunk.is_done for chunk in chunks))
        return chunks

    def _log_sampled(self, chunks: list[Any], steps: int, episodes: int) -> None:
        self._increase_sampled_metrics(steps, episodes)  # type: ignore[attr-defined]

    def _between_steps(self) -> contextlib.AbstractContextManager[None]:
        return self._collector.between_steps() if self._collector else contextlib.nullcontext()

    def _make_collector(self) -> Collector:
        if self.module is None:
            raise UnsupportedError(f"{type(self).__name__} needs an RLModule. Use an algorithm's own config.")
        for module in self.module.values() if self._multi_agent else [self.module]:
            if hasattr(module, "eval"):  # Or each forward pass would switch to it and back.
                module.eval()
        port = self.env.port
        if not port.realtime:
            return Collector(Server(self), port)
        limit = self.max_backlog_steps
        if limit is None:
            share = self.config.total_train_batch_size // (self.config.num_env_runners or 1)
            limit = REPLAY_BACKLOG if getattr(self.config, "replay_buffer_config", None) else share
        return RealtimeCollector(Server(self), port, limit)

    def _deadline(self) -> float | None:
        """When to return what there is, since RLlib throws away a batch that comes after its timeout."""
        config = self.config
        if config.in_evaluation and not self.worker_index:
            return None  # Local evaluation calls sample() only once, and has no timeout.
        timeout = config.evaluation_sample_timeout_s if config.in_evaluation else config.sample_timeout_s
        return self.env.port.clock.now() + _SHARE_OF_TIMEOUT * timeout if timeout else None


class ExternalEnvRunner(_ExternalRunner, SingleAgentEnvRunner):
    """Serves a ``SafeExternalEnv``. Choose it with ``config.env_runners(env_runner_cls=ExternalEnvRunner)``."""

    _multi_agent = False


class ExternalMultiAgentEnvRunner(_ExternalRunner, MultiAgentEnvRunner):
    """Serves a ``SafeExternalMultiAgentEnv``, under a config with ``multi_agent(policies=...)``."""

    _multi_agent = True

    def _log_sampled(self, chunks: list[Any], steps: int, episodes: int) -> None:
        counts: Counter[tuple[str, ...]] = Counter()
        counts[keys.NUM_ENV_STEPS_SAMPLED,] = steps
        counts[keys.NUM_EPISODES,] = episodes
        for chunk in chunks:
            for agent_id, agent in chunk.agent_episodes.items():
                counts[keys.NUM_AGENT_STEPS_SAMPLED, str(agent_id)] += len(agent)
                counts[keys.NUM_MODULE_STEPS_SAMPLED, agent.module_id] += len(agent)
        if not chunks:  # RLlib's sampling loop reads this key without looking.
            counts[keys.NUM_AGENT_STEPS_SAMPLED, str(next(iter(self.env.observation_space)))] = 0
        for (name, *rest), count in counts.items():
            self.metrics.log_value((name, *rest), count, reduce="sum")
            rate = {"with_throughput": True} if name == keys.NUM_ENV_STEPS_SAMPLED else {}
            self.metrics.log_value((f"{name}_lifetime", *rest), count, reduce="lifetime_sum", **rate)
