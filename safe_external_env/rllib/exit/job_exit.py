"""Closes the envs of remote runners when their script or their Ray ends without ``algo.stop()``.

Ray kills such runners outright, and a call to one would queue behind its ``sample()``. So a remote env holds
a lifeline to each process that it cannot outlive, and closes when one breaks. Where Ray is healthy it kills
within milliseconds, too soon for that; so a script that is exiting first asks its envs to close, through Ray's
key-value store, and waits. A Ray that gets the script's SIGTERM too is held back until they have closed.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import threading
import time
import uuid
from typing import TYPE_CHECKING, Any, Callable

import ray
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from ...core.notices import logger
from ...process import shutdown
from . import lifelines
from .lifelines import Address
from .owners import ownership

if os.name == "posix":
    from . import sigterm_watcher

if TYPE_CHECKING:
    from ...process.supervisor import Supervisor

_POLL = 0.25
_CALL = 2.0  # The limit on each call to the store, which never answers once Ray's head is gone.
_PATIENCE = 5.0
_NAMESPACE = b"safe_external_env"
_IMPORTED_IN = os.getpid()

_watchers: list[sigterm_watcher.Watcher] = []


def in_worker() -> bool:
    return bool(_mode() == ray.WORKER_MODE)


def follow(supervisor: Supervisor) -> None:
    """In a Ray worker, have the env closed when its script or its Ray goes."""
    if not in_worker():
        return
    node, listed = _worker().node, threading.Event()
    _spawn(_hold, supervisor, _head(), "Ray's head")
    _spawn(_hold, supervisor, (node.node_ip_address, node.node_manager_port), "Ray on this machine")
    if os.name == "posix":
        _spawn(_want_reprieve, supervisor, node.get_session_dir_path())
    if os.getpid() != _IMPORTED_IN or multiprocessing.parent_process():
        # Forked from a runner, as by Gymnasium's async vector env. Any call to Ray would hang here.
        _spawn(_watch_parent, supervisor, os.getppid())
        return
    _spawn(_listen, supervisor, listed)
    listed.wait(_PATIENCE)  # So that a script which exits after its first sample finds the env.


def _want_reprieve(supervisor: Supervisor, folder: str) -> None:
    try:
        with sigterm_watcher.wanted(folder):
            while not supervisor.released.wait(_POLL):
                if sigterm_watcher.has_begun(folder):
                    supervisor.close_env()
                    logger.warning("%s is closed, because Ray has been sent SIGTERM.", type(supervisor.env).__name__)
                    supervisor.released.wait(sigterm_watcher.LONGEST)  # Another thread may be closing it too.
                    return
    except OSError as error:
        logger.warning("Cannot lock %s (%s). At a SIGTERM to Ray, the hook may not run.", folder, error)


def _watch_parent(supervisor: Supervisor, parent: int) -> None:
    while not supervisor.stopped.wait(_POLL):
        if os.getppid() != parent:
            supervisor.close_env()


def _hold(supervisor: Supervisor, address: Address, peer: str) -> None:
    try:
        if lifelines.hold(address, until=supervisor.stopped):
            return
    except OSError as error:
        logger.warning("Cannot watch %s at %s:%s (%s). If it dies, the hook may not run.", peer, *address, error)
        return
    supervisor.close_env()
    logger.warning("%s is closed, because %s has gone.", type(supervisor.env).__name__, peer)


def _listen(supervisor: Supervisor, listed: threading.Event) -> None:
    """List the env in the store, and close it when the script asks."""
    store = internal_kv_get_gcs_client()
    try:
        own_address, owners, ends_with_script = ownership()
        for owner in owners:
            _spawn(_hold, supervisor, owner, "the process that owns its runner")
        host, port = own_address or ("", 0)
        entry = f"live/{_job() if ends_with_script else 'detached'}/{uuid.uuid4().hex}/{host}/{port}".encode()
        while not supervisor.stopped.is_set() and not listed.is_set():
            with contextlib.suppress(Exception):  # Slow is not gone, and gone is for the lifelines to say.
                store.internal_kv_put(entry, b"1", True, _NAMESPACE, _CALL)
                listed.set()
            supervisor.stopped.wait(_POLL)
    finally:
        listed.set()
    while not supervisor.stopped.is_set():
        with contextlib.suppress(Exception):
            if store.internal_kv_exists(b"stop/" + entry, _NAMESPACE, _CALL):
                supervisor.close_env()
        supervisor.stopped.wait(_POLL)
    supervisor.lifecycle.wait_for_hooks()
    with contextlib.suppress(Exception):
        for key in (entry, b"stop/" + entry):
            store.internal_kv_del(key, False, _NAMESPACE, _CALL)


@atexit.register  # After Ray's own handler, so it runs before that one.
def _dismiss_watchers() -> None:
    while _watchers and os.getpid() == _IMPORTED_IN:
        _watchers.pop().dismiss()


@atexit.register
def _announce() -> None:
    if os.getpid() != _IMPORTED_IN or _mode() != ray.SCRIPT_MODE:
        return
    store, head = internal_kv_get_gcs_client(), _head()
    # A Ray that this script started ends with it, detached actors and all.
    prefix = b"live/" if _worker().node.head else f"live/{_job()}/".encode()
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline and not lifelines.refuses(head):
        with contextlib.suppress(Exception):
            entries = [entry for entry in store.internal_kv_keys(prefix, _NAMESPACE, _CALL) if not _was_killed(entry)]
            if not entries:
                return
            for entry in entries:
                store.internal_kv_put(b"stop/" + entry, b"1", True, _NAMESPACE, _CALL)
        time.sleep(_POLL / 5)


def _prepare_script() -> None:
    if _mode() != ray.SCRIPT_MODE:
        return
    shutdown.add_signal_callback(_announce)
    _dismiss_watchers()
    node = _worker().node
    killers = [own.process for name in ("gcs_server", "raylet") for own in node.all_processes.get(name, ())]
    if killers and os.name == "posix":  # This script started them.
        try:
            _watchers.append(sigterm_watcher.Watcher(node.get_session_dir_path(), killers))
        except OSError as error:
            logger.warning("Cannot watch for a SIGTERM to Ray (%s). At one, a remote env's hook may not run.", error)


def _was_killed(entry: bytes) -> bool:
    host, port = entry.decode().split("/")[-2:]
    return bool(host) and lifelines.refuses((host, int(port)))


def _spawn(target: Callable[..., None], *arguments: object) -> None:
    # Not the env's own workers, which close() waits for: these may be in a call to a Ray that is gone.
    threading.Thread(target=target, args=arguments, name="safe_external_env-job", daemon=True).start()


def _head() -> Address:
    host, _, port = _worker().node.gcs_address.rpartition(":")
    return host.strip("[]"), int(port)


def _job() -> str:
    return str(_worker().current_job_id.hex())


def _mode() -> object:
    return _worker().mode if ray.is_initialized() else None


def _worker() -> Any:
    return ray._private.worker.global_worker


# The script may build no env of its own, so ray.init() is the one moment that it is sure to pass through.
ray._private.worker._post_init_hooks.append(_prepare_script)
_prepare_script()
