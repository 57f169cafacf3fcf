"""Values that an algorithm's local runner leaves for its other runners, to which it has no handle."""

from __future__ import annotations

import functools
import logging

import ray

from ..store import Store

logger = logging.getLogger("safe_external_env")


class SharedValue:
    """Bytes in the cluster's key-value store. Without a cluster or a store, nothing is kept.

    Args:
        algorithm: What tells this algorithm from others of the job, which is its folder for logs.
        timeout: The seconds after which a call raises.
    """

    def __init__(self, algorithm: str, name: str, timeout: float = 60.0) -> None:
        self._algorithm = algorithm
        self._name = name
        self._timeout = timeout

    def get(self) -> bytes:
        """Empty if nothing was put."""
        return Store(self._timeout).get(self._key()) if can_share() else b""

    def put(self, value: bytes) -> None:
        if can_share():
            Store(self._timeout).add(self._key(), value)

    def _key(self) -> bytes:
        return f"{self._name}/{ray.get_runtime_context().get_job_id()}/{self._algorithm}".encode()


def can_share() -> bool:
    return ray.is_initialized() and _has_store()


@functools.cache
def _has_store() -> bool:
    try:
        Store()
    except (ImportError, AttributeError) as error:
        logger.warning(
            "This version of Ray has moved its key-value store (%s). So a remote runner learns of Ctrl-C or of stop() "
            "late or not at all. Upgrade safe_external_env.",
            error,
        )
        return False
    return True
