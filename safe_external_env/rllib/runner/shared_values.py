"""Values that an algorithm's local runner leaves for its other runners, to which it has no handle."""

from __future__ import annotations

import functools
import logging
from typing import Any

import ray

_NAMESPACE = b"safe_external_env"

logger = logging.getLogger("safe_external_env")


class SharedValue:
    """Bytes in the cluster's key-value store. Without a cluster or a store, nothing is kept.

    Args:
        algorithm: What tells this algorithm from others of the job, which is its folder for logs.
    """

    def __init__(self, algorithm: str, name: str) -> None:
        self._algorithm = algorithm
        self._name = name

    def get(self) -> bytes:
        """Empty if nothing was put."""
        if not can_share():
            return b""
        return _store()._internal_kv_get(self._key(), namespace=_NAMESPACE) or b""

    def put(self, value: bytes) -> None:
        if can_share():
            _store()._internal_kv_put(self._key(), value, namespace=_NAMESPACE)

    def _key(self) -> bytes:
        return f"{self._name}/{ray.get_runtime_context().get_job_id()}/{self._algorithm}".encode()


def can_share() -> bool:
    return ray.is_initialized() and _store() is not None


@functools.cache
def _store() -> Any:
    """Ray has no public way in to the store."""
    try:
        from ray.experimental import internal_kv
        from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put  # noqa: F401
    except ImportError as error:
        logger.warning(
            "This version of Ray has moved its key-value store (%s). So the weights of a restored checkpoint may reach "
            "a remote runner only with the next update. Upgrade safe_external_env.",
            error,
        )
        return None
    return internal_kv
