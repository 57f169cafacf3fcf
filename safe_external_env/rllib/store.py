"""Ray's key-value store, through which a script and its runners talk without waiting behind a ``sample()``."""

from __future__ import annotations

_NAMESPACE = b"safe_external_env"


class Store:
    """Ray has no public way in. The constructor raises if it has moved, and a call if the head is slow or gone.

    Args:
        timeout: For each call, in seconds. Without one, a call would never return once the head is gone.
    """

    def __init__(self, timeout: float = 2.0) -> None:
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        # Looked up now, so that a method which has moved is not taken for a head that is slow.
        client = internal_kv_get_gcs_client()
        self._put, self._get, self._exists = client.internal_kv_put, client.internal_kv_get, client.internal_kv_exists
        self._delete, self._keys = client.internal_kv_del, client.internal_kv_keys
        self._timeout = timeout

    def add(self, key: bytes, value: bytes = b"1") -> None:
        self._put(key, value, True, _NAMESPACE, self._timeout)

    def get(self, key: bytes) -> bytes:
        """Empty if there is no such key."""
        return self._get(key, _NAMESPACE, self._timeout) or b""

    def has(self, key: bytes) -> bool:
        return bool(self._exists(key, _NAMESPACE, self._timeout))

    def remove(self, key: bytes) -> None:
        self._delete(key, False, _NAMESPACE, self._timeout)

    def keys(self, prefix: bytes) -> list[bytes]:
        return list(self._keys(prefix, _NAMESPACE, self._timeout))
