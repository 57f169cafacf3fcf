"""Every place where a sampler looks at the code that calls it, since that code says nothing in its arguments.

Each function relies on names inside Ray or Gymnasium, so each says why it is needed, and what happens once a name has
changed. The tests try each on every supported Ray that calls it. Most take the frame of the sampler's caller.

The only others that do so are in ``compat/``, where a user's subclass has its own ``reset``, ``step`` or ``close``.
"""

from __future__ import annotations

import inspect
from collections.abc import Generator, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import gymnasium

from . import versions

_ALGORITHM = "ray.rllib.algorithms.algorithm"
_SEED_PROBE = "ray.rllib.evaluation.rollout_worker"
_STOCK_RUNNER = "ray.rllib.env.single_agent_env_runner"


def is_gymnasium(caller: FrameType) -> bool:
    """``gymnasium.make`` sets ``env.spec``, which is the first sign that the env will be stepped through its face.

    If that is missed, an env that the face cannot serve is refused later, at the first ``reset()``.
    """
    return _module_of(caller).startswith("gymnasium.")


def is_probing_reset(caller: FrameType) -> bool:
    """The old API stack calls ``reset()`` while it builds a worker, to learn the env's API or to pass a seed.

    It never steps afterwards, so such a call must not take the driver's first observation. If one is missed, the
    driver waits for its first action, and nothing moves.
    """
    return _module_of(caller) in (versions.API_PROBE, _SEED_PROBE)


def action_counts_from_zero(env: Any, caller: FrameType) -> bool:
    """Whether ``step()`` has an action from a policy of RLlib's, which gives 0 to n-1 whatever the space's ``start``.

    Every other trainer gives members of the space, and so does RLlib when it samples random actions. The value cannot
    tell the two apart. Nor can RLlib be shown another space than the driver's, since both read the one attribute.
    This is asked only for an action space with a ``start``.

    Raises:
        UnsupportedError: RLlib's runner does not say whether the action is random. A guess could be the wrong command.
    """
    for frame in _outwards_from(caller):
        owner = frame.f_locals.get("self")
        if isinstance(owner, gymnasium.Wrapper):
            if owner.action_space != env.action_space:
                return False  # The wrapper translates.
        elif not _module_of(frame).startswith(("gymnasium.", "multiprocessing.")):
            break
    if not _module_of(frame).startswith("ray.rllib."):
        # A vector env's own process has no frame of the trainer's, unless it was forked. But RLlib names its envs.
        return str(getattr(env.spec, "id", "")).startswith("rllib-")
    sample = _find(frame, _STOCK_RUNNER, "sample")
    if sample is None:  # The old API stack, which has no random actions; or a vector env's forked process.
        return True
    if "random_actions" not in sample.f_locals:
        raise versions.needs_runner(
            f"On this version of Ray, the env cannot tell whether an action for {env.action_space} is counted from 0 "
            "or from its `start`. Use a space with no `start`"
        )
    return not sample.f_locals["random_actions"]


def is_within_evaluate(caller: FrameType) -> bool:
    """With no evaluation runners, ``Algorithm.evaluate()`` calls the training runner's ``sample()``, as training does.

    An evaluation counts the episodes with ``training_enabled=False`` too. If one is missed, it leaves them out. They
    never reach a batch for training.
    """
    return _find(caller, _ALGORITHM, "evaluate") is not None


def is_within_restore(caller: FrameType) -> bool:
    """``Algorithm.restore_from_path()`` gives a runner a checkpoint's weights in the same call as stale ones come in.

    It tells the runner nothing else when only the learner is restored. If one is missed, the weights are ignored with
    a warning, and the next update brings them.
    """
    return _find(caller, _ALGORITHM, "restore_from_path") is not None


def sampling_generator(caller: FrameType) -> Generator[Any, Any, Any] | None:
    """The generator in which the old API stack calls ``poll()``. It ends at an error, and does not tell the env.

    If it is not found although ``is_old_stack_sampler``, the user is warned to set a timeout.
    """
    frame = _find(caller, "ray.rllib.evaluation.sampler", "get_data")
    if frame is None:
        return None
    generator = getattr(frame.f_locals.get("self"), "_env_runner", None)
    return generator if inspect.isgenerator(generator) else None


def is_old_stack_sampler(caller: FrameType) -> bool:
    return _module_of(caller).startswith("ray.rllib.evaluation.")


def names_read_by(cls: type, methods: Iterable[str], *, follow_calls: bool = False) -> set[str]:
    """The attribute names in these methods' bytecode; with ``follow_calls``, also in those of ``cls`` that they call.

    Our runners replace some of RLlib's methods. A later Ray may read a new setting in one of them, which ours would
    then ignore in silence, and Ray keeps no list of who reads what. Any attribute counts, not only a config's, so a
    mistake refuses a setting that would have worked. The error says how to let it through.
    """
    names: set[str] = set()
    pending = list(methods)
    while pending:
        method = inspect.getattr_static(cls, pending.pop(), None)
        if inspect.isfunction(method):
            new = set(_names_in(inspect.unwrap(method).__code__)) - names
            names |= new
            if follow_calls:
                pending += new - {"sample"}  # That is a space's method. The runner's own is not replaced.
    return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # A nested function, lambda or comprehension.
            yield from _names_in(constant)


def _find(caller: FrameType, module: str, function: str) -> FrameType | None:
    """The innermost call of that function that is under way."""
    for frame in _outwards_from(caller):
        if frame.f_code.co_name == function and _module_of(frame) == module:
            return frame
    return None


def _outwards_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
