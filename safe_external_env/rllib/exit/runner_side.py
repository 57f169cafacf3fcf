"""In a Ray worker: closes an env when its script or its Ray ends. ``job_exit`` has the whole picture."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
from functools import partial
from typing import Callable

from ...core.notices import logger
from ...core.threads import start_thread
from ...errors import EnvClosedError
from ...process.supervisor import Supervisor
from ..store import Store
from . import lifelines, ray_private, store_keys
from .lifelines import Address

if os.name == "posix":
    from . import sigterm_watcher

_LOOK_EVERY = 0.25
_PATIENCE = 5.0  # How long the env's start waits for its key to be in the store.


def in_worker() -> bool:
    with ray_private.or_warn("When the script or its Ray ends, a remote env's hook may not run."):
        return ray_private.is_worker()
    return False


def follow(supervisor: Supervisor) -> None:
    """In a Ray worker, have the env closed when its script or its Ray goes."""
    if not in_worker():
        return
    with ray_private.or_warn("If Ray dies, this env's hook may not run."):
        node = ray_private.worker().node
        _start(_close_with_peer, supervisor, ray_private.head_address(), "Ray's head")
        _start(_close_with_peer, supervisor, (node.node_ip_address, node.node_manager_port), "Ray on this machine")
    if os.name == "posix":
        with ray_private.or_warn("At a SIGTERM to the process group, this env's hook may not run."):
            _start(_close_at_sigterm_to_ray, supervisor, ray_private.worker().node.get_session_dir_path())
    if ray_private.is_forked() or multiprocessing.parent_process():  # As in Gymnasium's async vector env.
        _start(_close_with_parent, supervisor, os.getppid())
        return
    listed = threading.Event()
    _start(_close_when_the_script_asks, supervisor, listed)
    listed.wait(_PATIENCE)  # So that a script which exits after its first sample finds the env.


def _start(function: Callable[..., None], *arguments: object) -> None:
    # Not among the threads that close() waits for: these may be in a call to a Ray that is gone.
    start_thread(partial(function, *arguments), "job")


def _close_at_sigterm_to_ray(supervisor: Supervisor, folder: str) -> None:
    try:
        with sigterm_watcher.delaying_sigterm(folder):
            while not supervisor.released.wait(_LOOK_EVERY):
                if sigterm_watcher.sigterm_came(folder):
                    _close(supervisor, "Ray has been sent SIGTERM")
                    supervisor.released.wait(sigterm_watcher.LONGEST_DELAY)  # Another thread may be closing it too.
                    return
    except OSError as error:
        logger.warning("Cannot lock %s (%s). At a SIGTERM to Ray, the hook may not run.", folder, error)


def _close_with_parent(supervisor: Supervisor, parent: int) -> None:
    while not supervisor.stopped.wait(_LOOK_EVERY):
        if os.getppid() != parent:
            _close(supervisor, "its parent process has gone")


def _close_with_peer(supervisor: Supervisor, address: Address, peer: str) -> None:
    try:
        peer_lives = lifelines.hold(address, until=supervisor.stopped)
    except OSError as error:
        logger.warning("Cannot watch %s at %s:%s (%s). If it dies, the hook may not run.", peer, *address, error)
        return
    if not peer_lives:
        _close(supervisor, f"{peer} has gone")


def _close_when_the_script_asks(supervisor: Supervisor, listed: threading.Event) -> None:
    """Sets ``listed`` once the env's key is in the store, or never will be."""
    with ray_private.or_warn("When the script ends, this env's hook may not run."):
        try:
            store, key = Store(), _watch_owners(supervisor)
            while not supervisor.stopped.is_set() and not listed.is_set():
                with contextlib.suppress(Exception):  # The head is slow. If it is gone, its lifeline says so.
                    store.add(key)
                    listed.set()
                supervisor.stopped.wait(_LOOK_EVERY)
        finally:
            listed.set()
        while not supervisor.stopped.is_set():
            with contextlib.suppress(Exception):
                if store.has(store_keys.stop_key(key)):
                    supervisor.stop_episodes(EnvClosedError("The script has ended."))
                    supervisor.close_env()
            supervisor.stopped.wait(_LOOK_EVERY)
        supervisor.lifecycle.wait_for_hooks()
        with contextlib.suppress(Exception):
            store.remove(key)
            store.remove(store_keys.stop_key(key))


def _watch_owners(supervisor: Supervisor) -> bytes:
    """Hold a lifeline to each process whose end would make Ray kill this one. Returns the env's key for the store."""
    job, address = ray_private.job_id(), None
    with ray_private.or_warn("If the script dies, this env's hook may not run."):
        from .owners import ownership

        found = ownership()
        address = found.own_address
        if not found.ends_with_script:
            job = store_keys.DETACHED
        for owner in found.owners:
            _start(_close_with_peer, supervisor, owner, "the process that owns its runner")
    return store_keys.new_live_key(job, address)


def _close(supervisor: Supervisor, reason: str) -> None:
    supervisor.stop_episodes(EnvClosedError(f"The env was closed, because {reason}."))
    supervisor.close_env()
    logger.warning("%s is closed, because %s.", type(supervisor.env).__name__, reason)
