"""Finds the processes whose end would make Ray kill this worker. All of it reads private parts of Ray."""

from __future__ import annotations

from typing import Any, NamedTuple

import ray
from ray._private import state
from ray.core.generated.gcs_pb2 import ActorTableData

from . import ray_private
from .lifelines import Address


class Ownership(NamedTuple):
    own_address: Address | None  # Known only for an actor.
    owners: list[Address]  # Of this actor, then of its owner, and so on.
    ends_with_script: bool


def ownership() -> Ownership:
    """Asks Ray's head, which has no timeout for this: call it on a thread that can be left behind."""
    worker = ray_private.worker()
    actor = None if worker.actor_id.is_nil() else state.actors(worker.actor_id.hex())
    own_address = _address(actor["Address"]) if actor else None
    owners: list[Address] = []
    actors = None
    while actor and not actor["IsDetached"]:
        owners.append(_address(actor["OwnerAddress"]))
        if _owned_by_script(actor):
            return Ownership(own_address, owners, ends_with_script=True)
        actors = actors or _live_actors()
        actor = next((other for other in actors if _address(other["Address"]) == owners[-1]), None)
    if actor:
        return Ownership(own_address, owners, ends_with_script=False)
    # The chain of owners ends at a task. Ray does not tell who started that, and it may have been a detached actor.
    job = ray_private.job_id()
    detached = any(other["IsDetached"] and other["JobID"] == job for other in actors or _live_actors())
    return Ownership(own_address, owners, ends_with_script=not detached)


def _owned_by_script(actor: dict[str, Any]) -> bool:
    # The owner's worker id is only in the raw record. A script's is its job's id, padded with ones.
    tables = getattr(state.state, "global_state_accessor", None) or state.state._connect_and_get_accessor()
    record = ActorTableData.FromString(tables.get_actor_info(ray.ActorID(bytes.fromhex(actor["ActorID"]))))
    return bool(record.owner_address.worker_id == record.job_id.ljust(len(record.owner_address.worker_id), b"\xff"))


def _live_actors() -> list[dict[str, Any]]:
    return [actor for actor in state.actors().values() if actor["State"] != "DEAD"]


def _address(entry: dict[str, Any]) -> Address:
    return entry["IPAddress"], entry["Port"]
