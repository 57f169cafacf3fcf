"""Closes the envs that are still live when the process ends. Nothing is installed before the first."""

from __future__ import annotations

import atexit
import os
import signal
import threading
from typing import Protocol


class Closable(Protocol):
    keeper: threading.Thread

    def halt(self) -> None: ...

    def shut(self) -> None: ...

    def interrupted(self) -> bool: ...


_lock = threading.RLock()
_live: dict[Closable, None] = {}
_installed = False


def watch(env: Closable) -> None:
    global _installed
    with _lock:
        _live[env] = None
        if not _installed:
            _installed = True
            _install()
    if _in_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def forget(env: Closable) -> None:
    with _lock:
        _live.pop(env, None)
    if not _live:
        _give_back_sigterm()


def _install() -> None:
    atexit.register(_close, everything=True)
    if hasattr(os, "register_at_fork"):  # The device belongs to the parent.
        os.register_at_fork(after_in_child=_disown)
    # Python joins its non-daemon threads and executors before atexit, and one of them may be blocked in
    # get_action. These callbacks run before that, last in first out, so the executors' must be in first.
    try:
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_close, everything=False)  # type: ignore[attr-defined]
    except RuntimeError:
        pass  # The main thread has finished already; atexit remains.


def _close(*, everything: bool) -> None:
    envs = [env for env in list(_live) if everything or not _still_in_use(env)]
    for env in envs:  # Every motor first; the waiting comes after.
        env.halt()
    for env in envs:
        env.shut()


def _still_in_use(env: Closable) -> bool:
    """Whether a thread that outlives the main thread is training on ``env``."""
    keeper = env.keeper

    return keeper is not threading.main_thread() and keeper.is_alive() and not keeper.daemon


def _on_sigterm(number: int, frame: object) -> None:
    """Close the envs, then die as the default action would have."""

    def close_and_die() -> None:
        try:
            _close(everything=True)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    if signal.getsignal(signal.SIGTERM) is not _on_sigterm:
        return  # The user's own handler is calling the one that it replaced, which was the default.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if any(env.interrupted() for env in list(_live)):
        threading.Thread(target=close_and_die, name="safe_external_env-sigterm", daemon=False).start()
    else:
        close_and_die()


def _disown() -> None:
    global _lock
    _lock = threading.RLock()
    _live.clear()
    _give_back_sigterm()


def _give_back_sigterm() -> None:
    if _in_main_thread() and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
