"""Reaches the envs while their runners are inside ``sample()``.

A call to a remote runner would queue behind that, for as long as a batch takes or a pause lasts. So each runner has a
thread that looks for the trainer's requests in Ray's key-value store.
"""

from __future__ import annotations

import contextlib
import time
import uuid
from functools import partial
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

from ...core.threads import start_thread
from ...errors import EnvClosedError
from ...samplers.interface import PRIVATE_NAME, EnvHandle, handle_of
from ..choice import is_ours
from ..runner.shared_values import SharedValue
from .scores import have_totals_logged

_LOOK_EVERY = 0.05


class Drivers(RLlibCallback):
    """The envs of an algorithm. A thread may call ``stop`` or ``end_samples`` while another is in ``train()``."""

    def __init__(self, algorithm: Any) -> None:
        self.groups = [group for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group) if group]
        self.realtime = False
        self._name = algorithm.logdir
        self._local = [group.local_env_runner for group in self.groups if group.local_env_runner]
        self._remote: set[str] = set()
        for group in self.groups:
            self._prepare(group, None)
        algorithm.callbacks.append(self)  # Not through the config, which checkpoints hold.

    def on_env_runners_recreated(self, *, env_runner_group: Any, env_runner_indices: list[int], **_: Any) -> None:
        self._prepare(env_runner_group, env_runner_indices)

    def end_samples(self) -> None:
        """Have each ``sample()`` return what it has. The episodes go on."""
        for runner in self._local:
            _end_sample(runner)
        if self._remote:
            SharedValue(self._name, "end sample").put(uuid.uuid4().bytes)

    def stop(self, reason: str, patience: float) -> None:
        """Close every env for good, and wait for its hooks; for those on remote runners, up to ``patience`` seconds."""
        deadline = time.monotonic() + patience
        handles = [handle for runner in self._local for handle in _handles_of(runner)]
        for handle in handles:
            handle.supervisor.stop_episodes(EnvClosedError(reason))
        if self._remote:
            SharedValue(self._name, "stop").put(reason.encode())
        for handle in handles:
            handle.supervisor.close_env()
        for label in list(self._remote):
            while not SharedValue(self._name, f"stopped-{label}").get() and time.monotonic() < deadline:
                time.sleep(_LOOK_EVERY)

    def _prepare(self, group: Any, indices: list[int] | None) -> None:
        prepare = partial(_prepare_runner, self._name)
        for label, realtime in group.foreach_env_runner(
            prepare, local_env_runner=not indices, remote_worker_ids=indices
        ):
            self.realtime |= realtime
            if label:
                self._remote.add(label)


def _prepare_runner(name: str, runner: Any) -> tuple[str | None, bool]:
    """Returns a remote runner's label, and whether its env is realtime."""
    if not is_ours(runner) and hasattr(runner, "_log_episode_metrics"):
        have_totals_logged(runner)
    label = None
    if runner.worker_index:
        label = f"{'evaluation' if runner.config.in_evaluation else 'training'}-{runner.worker_index}"
        start_thread(_Follower(runner, name, label).follow, "trainer")
    return label, any(handle.realtime for handle in _handles_of(runner))


class _Follower:
    """In a remote runner's process."""

    def __init__(self, runner: Any, name: str, label: str) -> None:
        self._runner = runner
        self._stop = SharedValue(name, "stop")  # The reason.
        self._end_sample = SharedValue(name, "end sample")  # Each new value asks for it once.
        self._answer = SharedValue(name, f"stopped-{label}")
        self._stopping = False
        self._sample_as_usual, runner.sample = runner.sample, self._sample

    def follow(self) -> None:
        reason = request = b""
        while not reason:
            time.sleep(_LOOK_EVERY)
            with contextlib.suppress(Exception):  # Ray's head is slow. If it has gone, the env closes by itself.
                reason = self._stop.get()
                known, request = request, request if reason else self._end_sample.get()
                if request != known:
                    _end_sample(self._runner)
        self._stopping = True
        handles = _handles_of(self._runner)
        for handle in handles:
            handle.supervisor.stop_episodes(EnvClosedError(reason.decode()))
        for handle in handles:
            handle.supervisor.close_env()
        self._answer.put(b"yes")

    def _sample(self, *args: Any, **kwargs: Any) -> Any:
        """RLlib would take the closed env for a failure, print it, and sleep for a minute before it can be stopped."""
        try:
            return self._sample_as_usual(*args, **kwargs)
        except Exception:
            if self._stopping:
                return []
            raise


def _end_sample(runner: Any) -> None:
    if is_ours(runner):  # RLlib's own runner has to fill its batch.
        runner.end_sample()


def _handles_of(runner: Any) -> list[EnvHandle]:
    envs = [env.unwrapped for env in getattr(getattr(runner.env, "unwrapped", None), "envs", ())]
    return [handle_of(env) for env in envs if PRIVATE_NAME in vars(env)]
