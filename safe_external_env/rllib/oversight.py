"""What the trainer's process does for an algorithm whose runners hold an env of ours. The ``wraps`` call it."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import ray

from ..errors import SafeExternalEnvError
from . import callers, choice, first_steps, rollback, versions

_PATIENCE = 5.0  # Seconds for a runner that could not be built to say why.

logger = logging.getLogger("safe_external_env")


class _Holding(NamedTuple):
    """What one runner says of the envs of ours that it holds."""

    copies: int
    is_remote: bool
    realtime: bool
    runner_is_ours: bool
    reason: str | None  # Why it is not, if there was a choice.


#: The algorithms that have a runner of ours, and whether a remote one serves a real-time env.
_has_remote_realtime: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
#: Those whose remote drivers have not yet given a step, and the ids of their actors.
_awaiting_a_step: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def raise_if_all_were_refused(group: Any) -> None:
    if group.num_healthy_remote_workers():
        return
    for actor in group._worker_manager.actors().values():
        try:
            ray.get(actor.ping.remote(), timeout=_PATIENCE)
        except ray.exceptions.RayError as error:
            # Of an actor whose constructor has raised, the argument is a RayTaskError.
            cause = getattr(error.args[0], "cause", None) if error.args else None
            if isinstance(cause, SafeExternalEnvError):
                raise cause from None


def adopt_changes_to_config(group: Any) -> None:
    for changes in group.foreach_env_runner(_changes_to_config):
        vars(group._remote_config).update(changes)  # This is the algorithm's own config, which is frozen.


def _changes_to_config(runner: Any) -> dict[str, Any]:
    return runner.changes_to_config if choice.is_ours(runner) else {}


def begin(algorithm: Any) -> None:
    """Say how the env is served, and see to it that no batch is discarded."""
    config, group = algorithm.config, _group(algorithm, "env_runner_group", "workers")
    training = _holdings(group)
    evaluation = _holdings(_group(algorithm, "eval_env_runner_group", "evaluation_workers"))
    everyone = training + evaluation
    for reason in sorted({holding.reason for holding in everyone if holding.reason}):
        logger.warning("RLlib's own runner serves this env, one episode at a time, because %s.", reason)
    _warn_of_copies(sum(holding.copies for holding in training), sum(holding.copies for holding in evaluation))
    if any(holding.runner_is_ours for holding in everyone):
        _has_remote_realtime[algorithm] = any(holding.is_remote and holding.realtime for holding in everyone)
    if any(holding.runner_is_ours or holding.reason for holding in everyone) and algorithm.learner_group is not None:
        rollback.watch(algorithm)
    # An older Ray restarts no runner by default, and may keep its actors under another name.
    if versions.HAS_CHOICE_OF_STACK and any(holding.is_remote for holding in training):
        _awaiting_a_step[algorithm] = [actor._actor_id.hex() for actor in group._worker_manager.actors().values()]
    can_be_late = any(holding.is_remote and not holding.runner_is_ours for holding in training)
    if can_be_late and getattr(config, "sample_timeout_s", None):
        # RLlib's runners cannot return a batch early, and a late one is discarded: for a slow device, every one.
        logger.info("sample_timeout_s is turned off, so that each batch is trained on however long the driver takes.")
        vars(config)["sample_timeout_s"] = None  # The config is frozen.


@contextlib.contextmanager
def stopping_at_ctrl_c(algorithm: Any) -> Iterator[None]:
    """After Ctrl-C in this block, real-time envs start nothing until the next such block."""
    if algorithm not in _has_remote_realtime:
        yield
        return
    from .runner import interruption

    local_runners = filter(choice.is_ours, (algorithm.env_runner, algorithm.eval_env_runner))
    handles = [runner.env.handle for runner in local_runners if runner.env is not None]
    try:
        for handle in handles:
            interruption.go_on(handle)
        if _has_remote_realtime[algorithm]:
            interruption.tell_remote_runners(algorithm.logdir, False)
        yield
    except KeyboardInterrupt as error:
        for handle in handles:
            interruption.interrupt(handle, error)
        if _has_remote_realtime[algorithm]:
            with contextlib.suppress(Exception):  # Ray is gone, so those envs are closing anyway.
                interruption.tell_remote_runners(algorithm.logdir, True)
        raise


def raise_if_no_driver_can_start(algorithm: Any) -> None:
    """Raise the driver's error if every remote runner has failed, and none has ever given a step."""
    actor_ids = _awaiting_a_step.get(algorithm)
    if actor_ids and first_steps.has_any_stepped(actor_ids):
        del _awaiting_a_step[algorithm]


def _warn_of_copies(training: int, evaluation: int) -> None:
    remedies = []
    if training > 1:
        remedies.append("set config.env_runners(num_env_runners=1, num_envs_per_env_runner=1)")
    if evaluation > 1 or (evaluation and training):
        remedies.append("drop config.evaluation(...), or give it another env")
    if remedies:
        logger.warning(
            "%d copies of the env's run() will run. If it drives one device, %s.",
            training + evaluation,
            " and ".join(remedies),
        )


def _group(algorithm: Any, *names: str) -> Any:
    """By the first of these names that this Ray has."""
    return next((vars(algorithm)[name] for name in names if name in vars(algorithm)), None)


def _holdings(group: Any) -> list[_Holding]:
    """Of the runners that will sample an env of ours."""
    if group is None:
        return []
    ask: Callable[..., list[_Holding | None]] = getattr(group, "foreach_env_runner", None) or group.foreach_worker
    holdings = [holding for holding in ask(_holding) if holding]
    return [holding for holding in holdings if holding.is_remote] or holdings


def _holding(runner: Any) -> _Holding | None:
    """The runner may be of any class, on any Ray."""
    is_remote, is_ours = bool(getattr(runner, "worker_index", 0)), choice.is_ours(runner)
    if is_ours:
        return None if runner.env is None else _Holding(1, is_remote, runner.env.handle.realtime, True, None)
    reason = choice.reasons.get(runner)
    # Wrappers and vector envs can hide an env. But a remote runner is alone in its process.
    if reason or (is_remote and callers.an_env_was_built.is_set()):
        return _Holding(getattr(runner.config, "num_envs_per_env_runner", 1), is_remote, False, False, reason)
    return None
