"""Closes the envs that are still live when the process ends. Nothing is installed before the first."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
from typing import Protocol


class Closable(Protocol):
    keeper: threading.Thread

    def stop_episodes(self) -> None: ...

    def close_env(self) -> None: ...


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
    envs = [env for env in list(_live) if everything or not _left_to_its_keeper(env)]
    for env in envs:  # Every motor first; the waiting comes after.
        env.stop_episodes()
    for env in envs:
        env.close_env()


def _left_to_its_keeper(env: Closable) -> bool:
    """If a thread that outlives the main thread trains on ``env``, close it only when that one ends."""
    keeper = env.keeper
    if keeper is threading.main_thread() or keeper.daemon or not keeper.is_alive():
        return False

    def close_afterwards() -> None:
        keeper.join()
        env.close_env()

    with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread by now; atexit remains.
        threading.Thread(target=close_afterwards, name="safe_external_env-exit", daemon=True).start()
    return True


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
    # On a thread, since the interrupted code may hold a lock that a hook needs.
    threading.Thread(target=close_and_die, name="safe_external_env-sigterm", daemon=False).start()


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
