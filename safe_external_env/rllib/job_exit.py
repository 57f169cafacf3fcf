"""Closes the envs of remote runners when the script ends without ``algo.stop()``.

Ray then kills the runners outright, and a call to one would queue behind its ``sample()``. So each
remote env leaves its name in Ray's key-value store and watches a flag there, and the exiting script
raises the flag and waits for the names to go.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
import time
import uuid

import ray
from ray.experimental import internal_kv as store

from ..process.supervisor import Supervisor

_POLL = 0.25
_PATIENCE = 5.0
_NAMESPACE = b"safe_external_env"
_IMPORTED_IN = os.getpid()


def follow(supervisor: Supervisor) -> None:
    """In a Ray worker, have the env closed when the job's script exits."""
    if _mode() != ray.WORKER_MODE:
        return
    name, flag = _key(f"live/{uuid.uuid4().hex}"), _key("exiting")

    def watch() -> None:
        with contextlib.suppress(Exception):  # The cluster is gone, and the process will follow.
            while not supervisor.stopped.wait(_POLL):
                if store._internal_kv_get(flag, namespace=_NAMESPACE):
                    supervisor.close_env()
            supervisor.lifecycle.wait_for_hooks()
            store._internal_kv_del(name, namespace=_NAMESPACE)

    store._internal_kv_put(name, b"1", namespace=_NAMESPACE)
    supervisor.lifecycle.workers.spawn(watch, "job")


@atexit.register  # After Ray's own handler, so it runs before that one.
def _announce() -> None:
    if os.getpid() != _IMPORTED_IN or _mode() != ray.SCRIPT_MODE or not _live_envs():
        return
    # With no algorithm in this process, the runners are ending already, or are meant to outlive the script.
    algorithm = getattr(sys.modules.get("ray.rllib.algorithms.algorithm"), "Algorithm", ())
    if any(issubclass(type(thing), algorithm) for thing in gc.get_objects()):
        store._internal_kv_put(_key("exiting"), b"1", namespace=_NAMESPACE)
    deadline = time.monotonic() + _PATIENCE
    while _live_envs() and time.monotonic() < deadline:
        time.sleep(_POLL / 5)


def _live_envs() -> bool:
    return bool(store._internal_kv_list(_key("live/"), namespace=_NAMESPACE))


def _key(name: str) -> bytes:
    return f"{ray._private.worker.global_worker.current_job_id.hex()}/{name}".encode()


def _mode() -> object:
    return ray._private.worker.global_worker.mode if ray.is_initialized() else None
