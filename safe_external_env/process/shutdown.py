"""Closes the envs that are still live when the process ends. Nothing is installed before it is needed."""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import threading
import time
from typing import Callable, Protocol

from ..core.lifecycle import Lifecycle
from ..core.spares import spares

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ECHO = 3.0  # `timeout`, systemd and a closed terminal each send two signals. One that comes later is meant.


class Closable(Protocol):
    keeper: threading.Thread
    lifecycle: Lifecycle

    def stop_episodes(self) -> None: ...

    def close_env(self) -> None: ...


_lock = threading.RLock()
_live: dict[Closable, None] = {}
_farewells: dict[Callable[[], None], None] = {}
_installed = False
_signalled_at: float | None = None


def watch(env: Closable) -> None:
    global _installed
    with _lock:
        _live[env] = None
        if not _installed:
            _installed = True
            _install()
        spares.hire()
    _take_signals()
    if _signalled_at is not None:  # The program went on to its next env, which would die with its motor on.
        env.stop_episodes()


def forget(env: Closable) -> None:
    with _lock:
        _live.pop(env, None)
        if not _live:
            spares.dismiss()
    if not _live and not _farewells:
        _give_back_signals()


def before_fatal_signal(farewell: Callable[[], None]) -> None:
    """Have ``farewell`` called before a SIGTERM or SIGHUP that nobody else handles ends the process."""
    _farewells[farewell] = None
    _take_signals()


def _install() -> None:
    atexit.register(_close, everything=True)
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

    _in_background(close_afterwards, "exit", daemon=True)  # Failing that, atexit remains.
    return True


def _on_signal(number: int, frame: object) -> None:
    """Close the envs, then die as the default action would have."""
    global _signalled_at

    def close_and_die() -> None:
        try:
            for env in list(_live):
                env.stop_episodes()
            for farewell in list(_farewells):
                farewell()
            _close(everything=True)
        finally:
            _die(number)

    if signal.getsignal(number) is not _on_signal:
        return  # The user's own handler is calling the one that it replaced, which was the default.
    if _signalled_at is None:
        _signalled_at = time.monotonic()
        # On a thread, since the interrupted code may hold a lock that a hook needs.
        if not _in_background(close_and_die, "signal", daemon=False):
            close_and_die()
    elif time.monotonic() > _signalled_at + _ECHO:
        _die(number)


def _die(number: int) -> None:
    # What signal.signal(number, SIG_DFL) does, which only the main thread may call; and that one may be stuck.
    ctypes.pythonapi.PyOS_setsig(number, None)
    os.kill(os.getpid(), number)


def _in_background(job: Callable[[], None], role: str, *, daemon: bool) -> bool:
    try:
        threading.Thread(target=job, name=f"safe_external_env-{role}", daemon=daemon).start()
    except (RuntimeError, MemoryError) as refusal:
        return spares.lend(job, refusal)
    return True


def _take_signals() -> None:
    _replace_handlers(signal.SIG_DFL, _on_signal)


def _give_back_signals() -> None:
    if _signalled_at is None:
        _replace_handlers(_on_signal, signal.SIG_DFL)


def _replace_handlers(old: signal._HANDLER, new: signal._HANDLER) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


def _disown() -> None:
    """In a forked child: the devices belong to the parent."""
    global _lock, _signalled_at
    _lock, _signalled_at = threading.RLock(), None
    for env in _live:
        env.lifecycle.disown()
    _live.clear()
    _farewells.clear()
    _give_back_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
