"""The keys by which remote envs and their script talk in Ray's store. Their values mean nothing.

An env adds ``live/JOB/UNIQUE/HOST/PORT`` while it is open. The script asks it to close by adding that key with
``stop/`` in front.
"""

from __future__ import annotations

import uuid

from .lifelines import Address

DETACHED = "detached"  # In place of the job, for an env that outlives its script.


def new_live_key(job: str, address: Address | None) -> bytes:
    host, port = address or ("", 0)
    return live_prefix(job) + f"{uuid.uuid4().hex}/{host}/{port}".encode()


def live_prefix(job: str | None) -> bytes:
    """Of one job's envs, or with None of all."""
    return b"live/" if job is None else f"live/{job}/".encode()


def stop_key(live_key: bytes) -> bytes:
    return b"stop/" + live_key


def address_in(live_key: bytes) -> Address | None:
    """Where the env's process listens, if that is known."""
    host, port = live_key.decode().split("/")[-2:]
    return (host, int(port)) if host else None
