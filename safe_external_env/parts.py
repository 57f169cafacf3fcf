"""All that the library keeps for one env, under one private name, so that a subclass may use every other."""

from __future__ import annotations

from typing import Any, Callable

from .core.lifecycle import Lifecycle
from .driver_port import DriverPort
from .overrides import StartRequests
from .port import Port
from .process.supervisor import Supervisor
from .values.schema import Schema

PRIVATE_NAME = "_safe_external_env"


class Parts:
    """The lifecycle holds the episodes, the supervisor the thread of ``run()``, and the port is for samplers."""

    def __init__(
        self, env: Any, lifecycle: Lifecycle, schema_class: type[Schema], *, realtime: bool, exclusive: str | None
    ) -> None:
        self.env = env
        self.lifecycle = lifecycle
        self.start_requests = StartRequests(env, lifecycle)
        self.supervisor = Supervisor(env, lifecycle, exclusive, realtime=realtime)
        schema = schema_class(env.observation_space, env.action_space, lifecycle.notices)
        self.port = Port(lifecycle, self.supervisor, schema, realtime)

    def close(self, own_close: Callable[..., Any] | None = None, /, *args: Any, **kwargs: Any) -> Any:
        """Code in checkpoints of release 0.1.0 calls this, so it keeps its name and place."""
        return self.supervisor.close(own_close, *args, **kwargs)


def port_of(env: object) -> Port:
    return _parts_of(env).port


def driver_port_of(env: object) -> DriverPort:
    parts = _parts_of(env)
    return DriverPort(parts.lifecycle, parts.port, parts.start_requests)


def record_to(env: object, record: Any) -> None:
    """Act on a ``record=`` argument."""
    if record is not None:
        from . import recording  # Only now, so that whoever does not record pays nothing.

        recording.attach(port_of(env), record)


def _parts_of(env: object) -> Parts:
    parts = getattr(env, "__dict__", {}).get(PRIVATE_NAME)
    if not isinstance(parts, Parts):
        raise TypeError(f"Expected a SafeExternalEnv, but got {env!r}. Pass an instance of your subclass, unwrapped.")
    return parts
