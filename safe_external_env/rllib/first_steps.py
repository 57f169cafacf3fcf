"""Tells the trainer of a remote driver that cannot start, which RLlib would restart for ever without a word.

A runner that has failed sleeps and exits, and its successor knows nothing. So the news is kept in the cluster's store,
under the actor's id, which a restart keeps.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable

from ..errors import DeviceClaimedError, DriverStoppedError
from . import versions
from .store import Store

_STEPPED = b"stepped"


class FirstStepWatch:
    """For one sampler.

    Attributes:
        failure: The error of a driver that has stopped before it gave a step.
    """

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self._has_stepped = False

    def stepped(self) -> None:
        if not self._has_stepped:
            self._has_stepped, self.failure = True, None
            _tell(_STEPPED)

    def failed(self, error: BaseException) -> None:
        if isinstance(error, (DriverStoppedError, DeviceClaimedError)) and not self._has_stepped:
            self.failure = error
            _tell(pickle.dumps(error))


def has_any_stepped(actor_ids: Iterable[str]) -> bool:
    """In the trainer. If the driver of every one of these runners has failed before a step, this raises its error."""
    try:
        news = [Store().get(_key(actor_id)) for actor_id in actor_ids]
    except Exception:  # The head is slow. The trainer asks again.
        return False
    if _STEPPED in news:
        return True
    if news and all(news):
        raise pickle.loads(news[0])
    return False


def _tell(news: bytes) -> None:
    if not versions.HAS_CHOICE_OF_STACK:  # There is no Ray, or one that restarts nothing by default.
        return
    import ray

    from .exit import ray_private

    with contextlib.suppress(Exception):  # Then the runner is restarted, as RLlib would have it.
        if ray_private.is_worker() and not ray_private.is_forked():
            store, key = Store(), _key(str(ray.get_runtime_context().get_actor_id()))
            if store.get(key) != _STEPPED:
                store.add(key, news)


def _key(actor_id: str) -> bytes:
    return f"first-step/{actor_id}".encode()
