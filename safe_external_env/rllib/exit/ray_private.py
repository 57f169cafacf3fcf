"""The private parts of Ray that this folder uses. A new Ray may move any, so callers wrap them in ``or_warn``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import ray

from ...core.notices import logger
from .lifelines import Address

_IMPORTED_IN = os.getpid()
_warned: set[str] = set()


@contextlib.contextmanager
def or_warn(consequence: str) -> Iterator[None]:
    """If the block fails, say once what is lost, and go on."""
    try:
        yield
    except Exception as error:
        if consequence not in _warned:
            _warned.add(consequence)
            logger.warning(
                "A private part of Ray %s is not as safe_external_env expects (%r). %s Call algo.stop() before the "
                "script ends, or drive the device from a process of its own, with connect().",
                ray.__version__,
                error,
                consequence,
            )


def is_forked() -> bool:
    """Any call to Ray would hang in a forked child."""
    return os.getpid() != _IMPORTED_IN


def is_script() -> bool:
    return bool(ray.is_initialized() and worker().mode == ray.SCRIPT_MODE)


def is_worker() -> bool:
    return bool(ray.is_initialized() and worker().mode == ray.WORKER_MODE)


def worker() -> Any:
    """Ray's object for this process, be it a script or a worker."""
    return ray._private.worker.global_worker


def after_init_hooks() -> Any:
    """The list of functions that each ``ray.init()`` calls at its end."""
    return ray._private.worker._post_init_hooks


def dropped_at_shutdown() -> object:
    """An object that ``ray.shutdown()`` lets go of. Ray has no hook for that, so a finalizer on this stands in."""
    return worker().function_actor_manager


def head_address() -> Address:
    host, _, port = worker().node.gcs_address.rpartition(":")
    return host.strip("[]"), int(port)


def job_id() -> str:
    return str(worker().current_job_id.hex())
