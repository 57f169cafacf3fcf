"""In the script: asks its remote envs to close before it ends. ``job_exit`` has the whole picture."""

from __future__ import annotations

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Iterator

from ...core.notices import logger
from ...process import shutdown
from ..store import Store
from . import lifelines, ray_private, store_keys

if os.name == "posix":
    from . import sigterm_watcher

_PATIENCE = 5.0  # How long the script waits for its envs.
_LOOK_EVERY = 0.05
_NO_SIGNALS = "At SIGHUP, or a SIGTERM to the process group, a remote env's hook may not run."


def install() -> None:
    # Ray's own handler was registered earlier, so it runs later, and Ray is still there for this one.
    atexit.register(_at_exit)
    with ray_private.or_warn(_NO_SIGNALS):
        ray_private.after_init_hooks().append(_after_ray_init)
    _after_ray_init()  # It may have come before this import.


@contextlib.contextmanager
def outliving_ray() -> Iterator[None]:
    """Within the block, a SIGTERM that also reaches the script's own Ray does not make Ray exit the script."""
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            with ray_private.or_warn("At a SIGTERM to the process group, the last save may be missing."):
                stack.enter_context(sigterm_watcher.delaying_sigterm(ray_private.worker().node.get_session_dir_path()))
        yield


class _RayRun:
    """What the script's process gains from one ``ray.init()`` to its ``ray.shutdown()``."""

    def __init__(self) -> None:
        self._watcher: sigterm_watcher.Watcher | None = None

    def begin(self) -> None:
        shutdown.add_signal_callback(self._on_signal)
        with ray_private.or_warn("At a SIGTERM to the process group, a remote env's hook may not run."):
            self._start_watcher()
        with ray_private.or_warn("After ray.shutdown(), an idle process and the handler for SIGHUP stay."):
            weakref.finalize(ray_private.dropped_at_shutdown(), self.end).atexit = False

    def end(self) -> None:
        if ray_private.is_forked():
            return
        shutdown.remove_signal_callback(self._on_signal)
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.dismiss()

    def _on_signal(self) -> None:
        _close_remote_envs()

    def _start_watcher(self) -> None:
        node = ray_private.worker().node
        # The two that kill runners. They are listed only if this script started them.
        started = [entry.process for name in ("gcs_server", "raylet") for entry in node.all_processes.get(name, ())]
        if started and os.name == "posix":
            try:
                self._watcher = sigterm_watcher.Watcher(node.get_session_dir_path(), started)
            except OSError as error:
                logger.warning(
                    "Cannot watch for a SIGTERM to Ray (%s). At one, a remote env's hook may not run.", error
                )


_current = _RayRun()


def _after_ray_init() -> None:
    global _current
    with ray_private.or_warn(_NO_SIGNALS):
        if ray_private.is_script():
            _current.end()
            _current = _RayRun()
            _current.begin()


def _at_exit() -> None:
    try:
        _close_remote_envs()
    finally:
        _current.end()


def _close_remote_envs() -> None:
    with ray_private.or_warn("When the script ends, a remote env's hook may not run."):
        if ray_private.is_forked() or not ray_private.is_script():
            return
        store, head, node = Store(), ray_private.head_address(), ray_private.worker().node
        # A Ray that this script started ends with it, so the envs of other jobs and of detached actors end too.
        prefix = store_keys.live_prefix(None if node.head else ray_private.job_id())
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline and not lifelines.refuses(head):
            with contextlib.suppress(Exception):  # The head is slow. Try again.
                live = [key for key in store.keys(prefix) if not _was_killed(key)]
                if not live:
                    return
                for key in live:
                    store.add(store_keys.stop_key(key))
            time.sleep(_LOOK_EVERY)
        if node.head and os.name == "posix":
            # If the head has died, as after a SIGHUP to the group, the envs are closing unasked. A runner exits once
            # its raylet's process id is gone, and a dead raylet keeps its id only while we, its parent, are alive.
            # So to exit now would end the runner in the middle of its hooks.
            sigterm_watcher.wait_for_envs(node.get_session_dir_path(), deadline)


def _was_killed(live_key: bytes) -> bool:
    """A runner that was killed has left its key behind, and must not be waited for."""
    address = store_keys.address_in(live_key)
    return address is not None and lifelines.refuses(address)
