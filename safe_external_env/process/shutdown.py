"""Closes the envs and clients that are still open when the process ends. Nothing is installed before it is needed."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Callable, Protocol

from ..core.notices import logger
from ..core.threads import reserve, start_thread
from ..errors import EnvClosedError
from .signals import FatalSignals
from .suspension import Suspension

DRAIN_AT_EXIT = 1.0  # How long, after the hooks, the clients may take to send their last steps.


class WatchedEnv(Protocol):
    """An env's ``Supervisor``."""

    owner_thread: threading.Thread | None

    def interrupted(self) -> bool: ...

    def stop_episodes(self, cause: BaseException | None = None) -> None: ...

    def abort_for_suspension(self) -> None: ...

    def wait_until_devices_stop(self) -> None: ...

    def end_suspension(self) -> None: ...

    def close_env(self) -> None: ...

    def disown(self) -> None: ...


class WatchedClient(Protocol):
    """The client's end of a connection."""

    def hang_up(self, patience: float) -> None:
        """Close the env if it is open, send its last steps for up to ``patience`` seconds, and disconnect.

        Any thread may call this, several at once, and again afterwards.
        """

    def disown(self) -> None:
        """In a forked child: the connection is the parent's, and every call must raise. It may take no lock."""


_lock = threading.RLock()
# These dicts are ordered sets.
_envs: dict[WatchedEnv, None] = {}  # Those that have started run() or an episode, until they are closed.
_clients: dict[WatchedClient, None] = {}
_signal_callbacks: dict[Callable[[], None], None] = {}
_built: weakref.WeakSet[WatchedEnv] = weakref.WeakSet()
_suspending = threading.Event()  # From Ctrl-Z until the process goes on.
_one_suspension = threading.Lock()  # Without it, the end of one could let starts through during the next.
_exit_handlers_installed = False
_warned_of_signals = False


def close_all() -> None:
    """Close every env and ``PolicyClient`` of this process, as their own ``close()`` does.

    It is for a notebook whose cell has run twice, where nobody holds the first algorithm any more. Envs on RLlib's
    remote runners live in other processes, and stay open.
    """
    with _lock:
        envs = list({**_envs, **dict.fromkeys(_built)})
    if any(env.interrupted() for env in envs):
        # A signal handler has called this in the middle of a call to that env, which must finish first.
        start_thread(lambda: _close(envs, list(_clients), None), "close", daemon=False)
    else:
        _close(envs, list(_clients), None)


def register(env: WatchedEnv) -> None:
    """Let ``close_all`` find an env that may never start. This neither keeps it alive nor installs anything."""
    with _lock:
        _built.add(env)


def watch(env: WatchedEnv) -> None:
    """Have the env closed when the process ends, until ``forget``."""
    with _lock:
        _envs[env] = None
    _install()
    if _signals.received:  # The program went on to its next env, which would die with its motor on.
        env.stop_episodes(_signal_error(_signals.received))
    if _suspending.is_set():  # Likewise, it would be suspended with its motor on.
        env.abort_for_suspension()
        if not _suspending.is_set():
            env.end_suspension()


def forget(env: WatchedEnv) -> None:
    with _lock:
        _envs.pop(env, None)
        _built.discard(env)
        _uninstall_if_unused()


def watch_client(client: WatchedClient) -> None:
    """Have the client hang up when the process ends, after every env's hooks, until ``forget_client``.

    Call it in the thread that builds the client. That is usually the main one, which alone can take the signals.
    """
    with _lock:
        _clients[client] = None
    _install()


def forget_client(client: WatchedClient) -> None:
    with _lock:
        _clients.pop(client, None)
        _uninstall_if_unused()


def add_signal_callback(callback: Callable[[], None]) -> None:
    """Have ``callback`` called before a signal that nobody else handles ends the process."""
    with _lock:
        _signal_callbacks[callback] = None
        _signals.take()


def remove_signal_callback(callback: Callable[[], None]) -> None:
    with _lock:
        _signal_callbacks.pop(callback, None)
        _uninstall_if_unused()


def _install() -> None:
    global _exit_handlers_installed, _warned_of_signals
    with _lock:
        if not _exit_handlers_installed:
            _exit_handlers_installed = True
            _install_exit_handlers()
        reserve.fill()
        _suspension.take()
        unhandled = _signals.take()
        if not unhandled or _warned_of_signals:
            return
        _warned_of_signals = True
    logger.warning(
        "%s will end this process without running on_episode_closed, because Python lets only the main thread "
        "handle a signal. Start the env, or build the PolicyClient, on the main thread; or set a handler there that "
        "calls close_all(). (This warning is shown once.)",
        " or ".join(unhandled),
    )


def _uninstall_if_unused() -> None:
    if not _envs and not _clients:
        reserve.release()
        _suspension.give_back()
        if not _signal_callbacks:
            _signals.give_back()


def _install_exit_handlers() -> None:
    atexit.register(_at_exit)
    # Python joins its non-daemon threads and executors before atexit, and one of them may be blocked in
    # get_action. These callbacks run before that, last in first out, so the executors' must be in first.
    with contextlib.suppress(RuntimeError):  # The main thread has finished already; atexit remains.
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_when_main_thread_ends)  # type: ignore[attr-defined]


def _close(envs: Sequence[WatchedEnv], clients: Sequence[WatchedClient], cause: BaseException | None) -> None:
    for env in envs:  # Every motor first; the waiting comes after.
        env.stop_episodes(cause)
    for env in envs:
        env.close_env()
    deadline = time.monotonic() + DRAIN_AT_EXIT
    for client in clients:
        client.hang_up(max(deadline - time.monotonic(), 0.0))


def _when_main_thread_ends() -> None:
    """Close the envs that no other thread goes on using."""
    error, unused = _uncaught_error(), []
    for env in list(_envs):
        owner = env.owner_thread
        if owner is None:  # Any thread may use it, so it waits for atexit. But Ctrl-C or a crash must stop a motor.
            if error is not None:
                unused.append(env)
        elif owner is threading.main_thread() or owner.daemon or not owner.is_alive():
            unused.append(env)
        else:
            _close_after(owner, env)
    _close(unused, [], error)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        _stand_in_for_atexit()


def _stand_in_for_atexit() -> None:
    """A child of ``multiprocessing`` waits for its non-daemon threads, and then may exit without atexit."""

    def other_threads() -> list[threading.Thread]:
        ours = (threading.main_thread(), threading.current_thread())
        return [thread for thread in threading.enumerate() if not thread.daemon and thread not in ours]

    def close_after_them() -> None:
        while threads := other_threads():
            with contextlib.suppress(RuntimeError):  # It is only just starting.
                threads[0].join()
        _at_exit()

    if other_threads():
        with contextlib.suppress(RuntimeError):
            start_thread(close_after_them, "exit", daemon=False)
            return
    _at_exit()


def _close_after(thread: threading.Thread, env: WatchedEnv) -> None:
    def wait_and_close() -> None:
        thread.join()
        env.close_env()

    with contextlib.suppress(RuntimeError):  # No thread is left; atexit remains.
        start_thread(wait_and_close, "exit")


def _at_exit() -> None:
    _close(list(_envs), list(_clients), _uncaught_error())


def _uncaught_error() -> BaseException | None:
    """What ended the main thread. At a prompt, Python keeps the last error though the program went on."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _on_fatal_signal(name: str) -> None:
    cause = _signal_error(name)
    for env in list(_envs):
        env.stop_episodes(cause)
    try:
        for callback in list(_signal_callbacks):
            callback()
    finally:
        _close(list(_envs), list(_clients), cause)


@contextlib.contextmanager
def _devices_stopped() -> Iterator[None]:
    """No episode is open in this block, but the envs are, and their drivers can start again after it."""
    with _one_suspension:
        _suspending.set()
        try:
            envs = list(_envs)
            for env in envs:  # Every motor first; the waiting comes after.
                env.abort_for_suspension()
            for env in envs:
                env.wait_until_devices_stop()
            yield
        finally:
            _suspending.clear()
            for env in list(_envs):  # With those that have begun meanwhile.
                env.end_suspension()


def _signal_error(name: str) -> EnvClosedError:
    return EnvClosedError(f"The process got {name}.")


def _after_fork_in_child() -> None:
    """The devices and the connections belong to the parent."""
    global _lock, _suspending, _one_suspension
    _lock, _suspending, _one_suspension = threading.RLock(), threading.Event(), threading.Lock()
    envs, clients = list(_envs), list(_clients)
    for table in (_envs, _clients, _signal_callbacks, _built):
        table.clear()
    _signals.after_fork_in_child()
    for env in envs:
        env.disown()
    for client in clients:
        client.disown()


_suspension = Suspension(_devices_stopped)
_signals = FatalSignals(_on_fatal_signal, _suspension)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_signals.before_fork, after_in_parent=_signals.after_fork, after_in_child=_after_fork_in_child
    )
