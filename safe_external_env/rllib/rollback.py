"""Gives restored weights a new, higher version, so that versions only rise.

RLlib numbers the weights by the learner's updates, and a restore sets that number back. A runner could then not tell
restored weights from rejected ones that arrive late: APPO and IMPALA keep copies in the learner's queue, in replies
that are in flight, and on a state server. Once versions only rise, a runner takes the highest and is always right.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Callable

import ray

# Keys of RLlib's states. Their constants are missing from the old Rays on which this module is imported too.
_WEIGHTS, _VERSION = "rl_module", "weights_seq_no"
_CONNECTORS = ("env_to_module_connector", "module_to_env_connector")

# The learners' version during a restore. A learner loads only weights with a higher version than its own. 0 would not
# do, since a runner takes weights of version 0 whatever it has, and RLlib syncs the runners in mid-restore.
_RESTORING = -1
_POLL_SECONDS = 0.005

# By learner group, each algorithm that serves an env of ours. One that is being restored is absent.
_watched: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def watch(algorithm: Any) -> None:
    """Have ``restoring`` act on this algorithm from now on."""
    _watched[algorithm.learner_group] = weakref.ref(algorithm)


@contextlib.contextmanager
def restoring(learner_group: Any) -> Iterator[None]:
    """Goes around whatever replaces a learner group's weights. For None, or within another such block, it is idle."""
    reference = None if learner_group is None else _watched.pop(learner_group, None)
    algorithm = reference and reference()
    if algorithm is None:
        yield
        return
    try:
        finish_updates(algorithm)
        version, steps = weights_version(algorithm), _steps_sampled(algorithm)
        try:
            _on_learners(algorithm, lambda learner: setattr(learner, "_weights_seq_no", _RESTORING))
            yield
        finally:  # A restore that fails may have changed the weights too.
            _raise_on_learners(algorithm, version + 1)
        if _steps_sampled(algorithm) < steps:
            _on_learners(algorithm, _forget_last_target_update)
        _send_to_runners(algorithm)
    finally:
        watch(algorithm)


def raise_version(algorithm: Any, at_least: int) -> None:
    """Give the learners' present weights a version of ``at_least`` or more, and send them to every runner."""
    finish_updates(algorithm)
    _raise_on_learners(algorithm, at_least)
    _send_to_runners(algorithm)


def weights_version(algorithm: Any) -> int:
    """The learners'. A runner's may be older."""
    return int(max(_on_learners(algorithm, lambda learner: learner._weights_seq_no)))


def finish_updates(algorithm: Any) -> None:
    """Wait until the weights stand still. APPO and IMPALA update them in a thread, after ``train()`` has returned."""
    _on_learners(algorithm, _wait_for_learner_thread)


def without_stale_weights(state: dict[str, Any], version: int) -> dict[str, Any]:
    """What a runner with weights of ``version`` should take of ``state``. It may wait for the cluster.

    RLlib's runner leaves stale weights out too, but takes their number, and so would load the next stale ones.
    """
    offered = state.get(_VERSION, 0)
    if offered != 0 and offered <= version:  # With 0, RLlib asks that they be taken whatever the runner has.
        return {key: part for key, part in state.items() if key not in (_WEIGHTS, _VERSION)}
    if isinstance(state.get(_WEIGHTS), ray.ObjectRef):  # RLlib would fetch them while actions wait.
        return {**state, _WEIGHTS: ray.get(state[_WEIGHTS])}
    return dict(state)


def _on_learners(algorithm: Any, function: Callable[[Any], Any]) -> list[Any]:
    """A remote learner runs it after any update that is in flight."""
    return [result.get() for result in algorithm.learner_group.foreach_learner(function)]


def _raise_on_learners(algorithm: Any, at_least: int) -> None:
    version = max(weights_version(algorithm), at_least)
    _on_learners(algorithm, lambda learner: setattr(learner, "_weights_seq_no", version))


def _steps_sampled(algorithm: Any) -> float:
    return float(algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0))


def _forget_last_target_update(learner: Any) -> None:
    """Or the target networks would stand still until the step count had caught up with it."""
    for name in ("last_update_ts_by_mid", "_last_update_ts_by_mid"):  # DQN's and SAC's; APPO's.
        getattr(learner, name, {}).clear()


def _send_to_runners(algorithm: Any) -> None:
    """RLlib's own syncing does not wait, and skips a runner that has yet to answer the last one."""
    learner = algorithm.learner_group.get_state(f"learner/{_WEIGHTS}", inference_only=True)["learner"]
    state = {key: learner[key] for key in (_WEIGHTS, _VERSION)}
    if algorithm.env_runner is not None:
        connectors = algorithm.env_runner.get_state(_CONNECTORS)
    else:
        connectors = {name: getattr(algorithm, name).get_state() for name in _CONNECTORS}
    state |= {name: connectors[name] for name in _CONNECTORS}  # Restored weights need the restored filters.
    for group in (algorithm.env_runner_group, algorithm.eval_env_runner_group):
        if group is not None:
            # A runner may wait for a paused rig. After the timeout, the call still runs before any later one.
            timeout = algorithm.config.sample_timeout_s or None
            group.foreach_env_runner(lambda runner: runner.set_state(state), timeout_seconds=timeout)


class _NoBatch:
    """An entry of the learner thread's queue. That is a batch on some Rays, and a pair on others."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self, {}))

    def env_steps(self) -> int:
        return 0


def _wait_for_learner_thread(learner: Any) -> None:
    """Nothing tells when the thread is idle. But once it takes an entry that came last, it has finished all others."""
    thread = getattr(learner, "_learner_thread", None)
    if thread is None:
        return
    queue, update = thread._in_queue, thread._update_method
    last, taken = _NoBatch(), threading.Semaphore(0)

    def update_unless_last(*, training_data: Any, **options: Any) -> None:
        if training_data.batch is last:
            taken.release()
        else:
            update(training_data=training_data, **options)

    # APPO's queue gives out its entries in random order, and each of them several times.
    while thread.is_alive() and (learner._gpu_loader_in_queue.qsize() or _length(queue)):
        time.sleep(_POLL_SECONDS)
    if not thread.is_alive():
        return
    thread._update_method = update_unless_last
    next(getattr(queue, name) for name in ("put", "add", "append") if hasattr(queue, name))(last)
    for _ in range(getattr(queue, "iterations_per_batch", 1)):
        while thread.is_alive() and not taken.acquire(timeout=_POLL_SECONDS):
            pass
    thread._update_method = update  # Not after Ctrl-C, since the entry may still be in the queue.


def _length(queue: Any) -> int:
    return int(queue.qsize() if hasattr(queue, "qsize") else len(queue))
