"""The server's welcome describes its env. The client's env is checked against that, or built from it."""

from __future__ import annotations

from typing import Any

from ...env import SafeExternalEnv
from ...errors import LinkError, UnsupportedError
from ...multi_agent_env import SafeExternalMultiAgentEnv
from ...samplers.interface import EnvHandle
from ...values import space_codec
from ..wire import Message


def build_env(welcome: Message, max_aborts: int | None) -> SafeExternalEnv:
    """One with no ``run()``, for a ``PolicyClient``."""
    kind = SafeExternalMultiAgentEnv if welcome["multi_agent"] else SafeExternalEnv
    actions, observations = _space(welcome, "action_space"), _space(welcome, "observation_space")
    return kind(actions, observations, idle_timeout=welcome["idle_timeout"], max_aborts=max_aborts)


def check_env(handle: EnvHandle, welcome: Message) -> None:
    """Raise if the server cannot serve this env."""
    schema = handle.schema
    if schema.multi_agent and not welcome["multi_agent"]:
        raise LinkError(
            "The env has several agents, but the server does not. Give the trainer a MultiAgentPolicyServer."
        )
    if welcome["multi_agent"] and not schema.multi_agent:
        raise LinkError("The env has one agent, but the server does not. Give the trainer a PolicyServer.")
    for name, space in (("observation_space", schema.observation.space), ("action_space", schema.action.space)):
        if not space_codec.same(space_codec.describe(space), welcome[name]):
            raise LinkError(
                f"The env's {name} is {space}, but the server's is {_space(welcome, name)}. Give both the same."
            )
    if handle.realtime and not welcome["realtime"]:
        raise UnsupportedError(
            "The env has realtime=True, but the server makes its clients wait for the learner. Give the "
            "PolicyServer realtime=True too."
        )


def _space(welcome: Message, name: str) -> Any:
    return None if welcome[name] is None else space_codec.build(welcome[name])
