"""``train``: its arguments, and the server for ``listen``. The rest is in ``rllib/training/``."""

from __future__ import annotations

import os
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from .errors import UnsupportedError
from .remote import tokens
from .remote.server import MultiAgentPolicyServer, PolicyServer
from .rllib import versions
from .saves.folder import Folder
from .values import arguments


def train(
    config: Any,
    folder: str | os.PathLike[str],
    *,
    steps: int | None = None,
    demonstrations: Any = None,
    listen: str | None = None,
    drivers: int = 1,
    save_every: float | None = 300.0,
    keep: int = 5,
) -> dict[str, Any]:
    """Train, save in ``folder``, and resume from there when called again. Returns the last iteration's result.

    At Ctrl-C, SIGTERM or SIGHUP it stops the drivers, saves, and then lets the signal have its usual effect. So Ctrl-C
    raises ``KeyboardInterrupt``, and the script does not go on to whatever would move the rig next. A handler of your
    own is called only then. A second Ctrl-C skips the save. The earlier saves stay whole.

    A save's score counts only the episodes that ended, and not those that were aborted or reaped. ``latest.onnx`` and
    ``best.onnx`` need the extra ``onnx``, and a policy that ``export_policy`` takes.

    Args:
        config: An algorithm's config, on RLlib's new API stack. It is not changed.
        folder: New, empty, or written by ``train``. Its saves hold pickles, so it must be one that you trust.
        steps: End once the run has so many env steps, those before a resume included. None trains until a signal.
        demonstrations: What ``warm_start`` takes. It is used only while the folder has no save.
        listen: ``"HOST:PORT"``. The env is not run here; rigs ``connect`` to a server that has its spaces. The tokens
            are read from ``SAFE_EXTERNAL_ENV_TOKEN`` and ``SAFE_EXTERNAL_ENV_OPERATOR_TOKEN``. For other settings,
            such as ``ssl=False``, leave this out, and give the config a ``PolicyServer`` as its env.
        drivers: How many copies of the env run, each in a process of its own, whatever ``num_env_runners`` says.
        save_every: Seconds from one save to the next. None saves only at the end.
        keep: How many of the newest saves are kept, beside the best one.

    Raises:
        ValueError: The folder is not ours, has a newer format or another trainer, or was saved with other spaces or
            another model. Nothing in it has changed.
    """
    steps = arguments.limit(steps, "steps")
    save_every = arguments.seconds(save_every, "save_every")
    drivers, keep = _count(drivers, "drivers"), _count(keep, "keep")
    address = None if listen is None else _host_and_port(listen)
    if address and drivers != 1:
        raise ValueError("With listen, no driver runs here, and any number of rigs may connect. Leave drivers out.")
    if not isinstance(folder, (str, os.PathLike)) or not os.fspath(folder):
        raise TypeError(f'train needs a folder to save in, such as "arm/", but got {folder!r}.')
    if not versions.HAS_RUNNER:
        remedy = "Upgrade Ray" if versions.RAY else "Run it on the trainer, where RLlib is installed"
        raise UnsupportedError("train needs Ray {}.{} or later. {}.".format(*versions.OLDEST_FOR_RUNNER, remedy))
    from .rllib.training import configs
    from .rllib.training.run import Plan, run

    configs.check(config)
    plan, opened = Plan(steps, demonstrations, save_every, keep), Folder(folder)
    with opened.held_for_training():  # First, so that a second trainer builds no env, which might open the device.
        if address is None:
            return run(configs.with_drivers(config, drivers), config, opened, plan)
        plan = plan._replace(address=listen, rigs_of=PolicyServer._connected_rigs)
        return run(configs.with_server(config, partial(_server, *address)), config, opened, plan)


def _server(host: str, port: int, *, multi_agent: bool, possible_agents: list[Any] | None, **spaces: Any) -> Any:
    """The tokens are read here, so that they are in no config, which RLlib writes to its checkpoints."""
    token, operator_token = tokens.read(tokens.CLIENT), tokens.read(tokens.OPERATOR)
    server_class = MultiAgentPolicyServer if multi_agent else PolicyServer
    server = server_class(**spaces, host=host, port=port, token=token, operator_token=operator_token, realtime=True)
    if possible_agents:
        server.__dict__["possible_agents"] = possible_agents
    return server


def _host_and_port(listen: object) -> tuple[str, int]:
    remedy = f'listen must be "HOST:PORT", such as "0.0.0.0:9900" for rigs on other machines, but it is {listen!r}.'
    if not isinstance(listen, str):
        raise TypeError(remedy)
    try:
        parts = urlsplit("//" + listen.strip().removeprefix("ws://").rstrip("/"))  # As it is typed for the rig.
        if parts.hostname and parts.port and not (parts.path or parts.username or parts.query):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(remedy)


def _count(value: Any, name: str) -> int:
    try:
        if count := arguments.limit(value, name):
            return count
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} must be a whole number from 1 up, but it is {value!r}.")
