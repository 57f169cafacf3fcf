"""Every change that this package makes to a class of Ray's. RLlib has no hook for any of them.

Each wrap calls RLlib's own method, and leaves an algorithm that has no env of ours as it was. If a later Ray has moved
a method, there is one warning, and only what that wrap gives is lost.
"""

from __future__ import annotations

import functools
import importlib
import logging
from typing import Any, Callable, NamedTuple

from . import callers, choice, oversight, rollback, versions

Method = Callable[..., Any]

_MARK = "_wrapped_by_safe_external_env"
_ALGORITHM = "ray.rllib.algorithms.algorithm.Algorithm"
_GROUP = "ray.rllib.env.env_runner_group.EnvRunnerGroup"
_LEARNERS = "ray.rllib.core.learner.learner_group.LearnerGroup"

logger = logging.getLogger("safe_external_env")


def _make_worker(original: Method, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Here RLlib builds each runner. Unless the config names a class, an env of ours gets our runner."""
    stock = group.env_runner_cls
    if not choice.is_open(group):
        return original(group, *args, **kwargs)
    group.env_runner_cls = choice.stand_in_for(stock, group, is_local=kwargs["worker_index"] == 0)
    try:
        return original(group, *args, **kwargs)
    finally:
        group.env_runner_cls = stock


def _add_workers(original: Method, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """RLlib only logs why its remote runners could not be built, and then fails with an ``IndexError``."""
    result = original(group, *args, **kwargs)
    oversight.raise_if_all_were_refused(group)
    return result


def _set_up_group(original: Method, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The learner is built next, from the same config. Its modules need the spaces that our runners' have."""
    result = original(group, *args, **kwargs)
    oversight.adopt_changes_to_config(group)
    return result


def _setup(original: Method, algorithm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only once the runners are built is it known whose env they hold, and how many copies of it."""
    result = original(algorithm, *args, **kwargs)
    oversight.begin(algorithm)
    return result


def _train(original: Method, algorithm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A runner does not see a Ctrl-C that comes during an update, or in another process."""
    with oversight.stopping_at_ctrl_c(algorithm):
        return original(algorithm, *args, **kwargs)


def _step(original: Method, algorithm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One iteration, which would return with no step if no driver can start. Tune may bypass a wrap of ``train``."""
    result = original(algorithm, *args, **kwargs)
    oversight.raise_if_no_driver_can_start(algorithm)
    return result


def _restore_env_runners(original: Method, algorithm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Here RLlib would restart a driver that cannot start, for ever. SAC's ``train()`` would not even return."""
    oversight.raise_if_no_driver_can_start(algorithm)
    return original(algorithm, *args, **kwargs)


def _evaluate(original: Method, algorithm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With no evaluation runners, this calls the training runner's ``sample()`` just as training does."""
    with callers.telling(callers.EVALUATING, True):
        return original(algorithm, *args, **kwargs)


def _restore_algorithm(original: Method, algorithm: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A restore sets the weights' version back, so that rejected weights which arrive late would look newer."""
    with rollback.restoring(algorithm.learner_group):
        return original(algorithm, *args, **kwargs)


def _restore_learners(original: Method, learners: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The same, for whoever goes to the learners directly. The runners would ignore their updates for long after."""
    with rollback.restoring(learners):
        return original(learners, *args, **kwargs)


def _set_algorithms_state(original: Method, algorithm: Any, /, state: Any) -> Any:
    """A restore from memory, if it holds weights."""
    with rollback.restoring(algorithm.learner_group if _holds_weights(state.get("learner_group", {})) else None):
        return original(algorithm, state)


def _set_learners_state(original: Method, learners: Any, /, state: Any) -> Any:
    """Also ``set_weights``, which would give other weights the version that the runners have already."""
    with rollback.restoring(learners if _holds_weights(state) else None):
        return original(learners, state)


def _holds_weights(learners_state: Any) -> bool:
    return "rl_module" in learners_state.get("learner", {})


class _Wrap(NamedTuple):
    method: str  # By its full name.
    around: Method
    since: tuple[int, int]  # The oldest Ray that needs it.
    loss: str  # What the user is told if the method has moved.


_RUNNER = versions.OLDEST_FOR_RUNNER
_WRAPS = (
    _Wrap(f"{_GROUP}._make_worker", _make_worker, _RUNNER, "RLlib's runner serves, unless env_runner_cls names ours"),
    _Wrap(f"{_GROUP}.add_workers", _add_workers, _RUNNER, "a remote runner's refusal is only logged"),
    _Wrap(f"{_GROUP}._setup", _set_up_group, _RUNNER, "a policy's spec must leave out its observation space"),
    _Wrap(f"{_ALGORITHM}.setup", _setup, (2, 10), "RLlib's runners may discard a batch after sample_timeout_s"),
    _Wrap(f"{_ALGORITHM}.train", _train, _RUNNER, "real-time rigs may start episodes after Ctrl-C"),
    _Wrap(f"{_ALGORITHM}.step", _step, (2, 38), "train() may return with no step"),
    _Wrap(f"{_ALGORITHM}.restore_env_runners", _restore_env_runners, (2, 45), "a driver may be restarted for ever"),
    _Wrap(f"{_ALGORITHM}.evaluate", _evaluate, _RUNNER, "evaluation may leave out episodes that are not trained on"),
    _Wrap(f"{_ALGORITHM}.restore_from_path", _restore_algorithm, _RUNNER, "rigs may get restored weights late"),
    _Wrap(f"{_ALGORITHM}.set_state", _set_algorithms_state, _RUNNER, "a rollback may hold up the target networks"),
    _Wrap(f"{_LEARNERS}.restore_from_path", _restore_learners, _RUNNER, "only whole algorithms can be rolled back"),
    _Wrap(f"{_LEARNERS}.set_state", _set_learners_state, _RUNNER, "rigs get weights that are set an update late"),
)


def install() -> None:
    """It may be called again."""
    for wrap in _WRAPS:
        if wrap.since <= versions.RAY:
            _install(wrap)


def _install(wrap: _Wrap) -> None:
    module, class_name, name = wrap.method.rsplit(".", 2)
    try:
        cls = getattr(importlib.import_module(module), class_name)
        original = getattr(cls, name)
    except (ImportError, AttributeError):
        logger.warning("This version of Ray has no %s, so %s. Upgrade safe_external_env.", wrap.method, wrap.loss)
        return
    if hasattr(original, _MARK):
        return

    @functools.wraps(original)
    def wrapped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrap.around(original, self, *args, **kwargs)

    setattr(wrapped, _MARK, True)
    setattr(cls, name, wrapped)
