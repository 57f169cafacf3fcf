"""After Ctrl-C in ``train()``, a real-time env starts nothing until the next. Its runner would go on serving."""

from __future__ import annotations

import contextlib

from ...core.threads import start_thread
from ...samplers.interface import EnvHandle
from .shared_values import SharedValue

_SOURCE = "interrupted"
_LOOK_EVERY = 0.1
_PATIENCE = 2.0  # Ray may be dying of the same signal.

_interrupted_algorithms: set[str] = set()


def interrupt(handle: EnvHandle, error: BaseException) -> None:
    if handle.realtime:
        handle.lifecycle.hold_starts(True, _SOURCE)  # First, or the driver would answer the abort with a new episode.
        handle.abort(None, error)


def go_on(handle: EnvHandle) -> None:
    handle.lifecycle.hold_starts(False, _SOURCE)


def tell_remote_runners(algorithm: str, interrupted: bool) -> None:
    """Through Ray's store, since a call to a runner would wait behind its ``sample()``, while the rigs moved."""
    if interrupted:
        _interrupted_algorithms.add(algorithm)
        _flag(algorithm).put(b"yes")
    elif algorithm in _interrupted_algorithms:  # Not in every iteration, where a slow head would end the training.
        _flag(algorithm).put(b"")
        _interrupted_algorithms.discard(algorithm)


def follow(handle: EnvHandle, algorithm: str) -> None:
    """In a remote runner: act on ``tell_remote_runners`` until the env stops."""
    flag = _flag(algorithm)

    def watch() -> None:
        known = b""
        while not handle.supervisor.stopped.wait(_LOOK_EVERY):
            latest = known
            with contextlib.suppress(Exception):  # The head is slow. If it is gone, the env is being closed.
                latest = flag.get()
            if latest and not known:
                interrupt(handle, KeyboardInterrupt())
            elif known and not latest:
                go_on(handle)
            known = latest

    start_thread(watch, "interruption")  # Not among the threads that close() waits for, since Ray may not answer.


def _flag(algorithm: str) -> SharedValue:
    return SharedValue(algorithm, _SOURCE, timeout=_PATIENCE)
