"""Builds the user's env for a runner, and shows it to RLlib as the vector env that RLlib expects."""

from __future__ import annotations

from typing import Any

import gymnasium
from gymnasium.envs.registration import _find_spec, load_env_creator
from ray.tune import registry

from ...core.episode_state import ByAgent, Step
from ...core.turns import AgentId, Turn
from ...errors import UnsupportedError
from ...samplers.interface import PRIVATE_NAME, EnvHandle, handle_of
from ...values import spaces
from ...values.schema import Field
from .. import callers, versions


class _AtEveryIndex(list[Any]):
    """Callbacks say ``env.envs[env_index]``, and episodes that overlap have different indices in the one env."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index if isinstance(index, slice) else 0)


class ServedEnv:
    """``runner.env``, and the ``env`` of callbacks. Other attributes are those of the env, ``envs[0]``.

    Its spaces and values are as RLlib counts them, with each ``Discrete`` from 0.
    """

    num_envs = 1

    def __init__(self, env: Any, config: Any, multi_agent: bool) -> None:
        if PRIVATE_NAME not in getattr(env, "__dict__", ()):
            raise UnsupportedError(
                f"This runner serves a SafeExternalEnv, but the config's env is {env!r}. Have the creator "
                "return a subclass of it, with no wrapper around it; or drop env_runner_cls."
            )
        self.envs = _AtEveryIndex([env])
        self.handle: EnvHandle = handle_of(env)
        try:
            self._set_spaces(config, multi_agent)
        except BaseException:
            self.close()
            raise

    @property
    def unwrapped(self) -> ServedEnv:
        return self

    def close(self) -> None:
        self.handle.supervisor.close_env()

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any]:
        """As in Gymnasium's vector envs, and so are the next two."""
        found = getattr(self.envs[0], name)
        return (found(*args, **kwargs) if callable(found) else found,)

    def get_attr(self, name: str) -> tuple[Any]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        [value] = values if isinstance(values, (list, tuple)) else [values]
        setattr(self.envs[0], name, value)

    def spaces_of(self, agent_id: AgentId) -> tuple[Any, Any]:
        """One agent's observation space and action space."""
        own = (self._schema.observation.space_of(agent_id), self._schema.action.space_of(agent_id))
        return (spaces.zero_based(own[0]), spaces.zero_based(own[1])) if self._has_offset else own

    def turns_of(self, step: Step) -> dict[AgentId, Turn]:
        """The step's turns, with their observations as RLlib counts them."""
        if not self._has_offset:
            return step.turns
        space_of = self._schema.observation.space_of
        return {a: t._replace(observation=spaces.to_zero(t.observation, space_of(a))) for a, t in step.turns.items()}

    def from_driver(self, agent_id: AgentId, action: Any) -> Any:
        return spaces.to_zero(action, self._schema.action.space_of(agent_id)) if self._has_offset else action

    def to_driver(self, actions: ByAgent) -> ByAgent:
        if not self._has_offset:
            return actions
        return {a: spaces.from_zero(action, self._schema.action.space_of(a)) for a, action in actions.items()}

    def __getattr__(self, name: str) -> Any:
        if name == "envs":  # Not set yet. Looking it up below would recurse for ever.
            raise AttributeError(name)
        return getattr(self.envs[0], name)

    def _set_spaces(self, config: Any, multi_agent: bool) -> None:
        env = self.handle.env
        if self.handle.schema.multi_agent and not multi_agent:
            raise UnsupportedError(
                f"{type(env).__name__} has several agents, and the config has no policies for them. To train one that "
                "they share, add:\n"
                '    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")'
            )
        if multi_agent and not self.handle.schema.multi_agent:
            raise UnsupportedError(
                f"{type(env).__name__} has one agent, and the config is for several. Drop config.multi_agent(...), or "
                "derive the env from SafeExternalMultiAgentEnv."
            )
        for name in ("observation_space", "action_space"):
            space = getattr(env, name)
            space = getattr(config, name) if space is None else space
            if space is None:
                raise ValueError(f"The env's {name} is None. Pass one, or set config.environment({name}=...).")
            setattr(env, name, spaces.translate(space, versions.SPACES))
        schema = self._schema = self.handle.schema
        observation_space, action_space = env.observation_space, env.action_space
        self._has_offset = spaces.has_offset(observation_space) or spaces.has_offset(action_space)
        if multi_agent:
            # RLlib wants a space for each agent up front. Agents that share one need not be declared,
            # and then the modules' ids stand in for theirs.
            declared = schema.observation.table or schema.action.table or getattr(env, "possible_agents", None)
            self.agents_declared = bool(declared)
            agent_ids = list(declared or config.policies)
            observation_space = _by_agent(schema.observation, agent_ids)
            action_space = _by_agent(schema.action, agent_ids)
        self.observation_space = self.single_observation_space = spaces.zero_based(observation_space)
        self.action_space = self.single_action_space = spaces.zero_based(action_space)


def _by_agent(field: Field, agent_ids: list[Any]) -> Any:
    return gymnasium.spaces.Dict([(agent_id, field.space_of(agent_id)) for agent_id in agent_ids])


def create(descriptor: Any, context: Any) -> Any:
    """The env that a config's ``env`` stands for."""
    return callers.without_checkers(_create(descriptor, context))


def _create(descriptor: Any, context: Any) -> Any:
    if callable(descriptor):
        return descriptor(context)
    registered = getattr(registry, "_global_registry", None)  # Ray has no public way to look a name up.
    if registered is not None and isinstance(descriptor, str) and registered.contains(registry.ENV_CREATOR, descriptor):
        return registered.get(registry.ENV_CREATOR, descriptor)(context)
    spec = _gymnasium_spec(descriptor)
    if spec is not None:
        creator: Any = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        return creator(**{**spec.kwargs, **context})
    if registered is None:
        raise UnsupportedError(
            f"On this version of Ray, the runner cannot look up the name {descriptor!r}. Pass config.environment() the "
            "env's class, or upgrade safe_external_env."
        )
    raise ValueError(
        f"The config's env, {descriptor!r}, is not known. Pass config.environment() the env's class, or a "
        "name that was given to ray.tune.register_env."
    )


def _gymnasium_spec(descriptor: Any) -> Any:
    try:
        return _find_spec(str(descriptor))  # Unlike ``gymnasium.spec``, it knows "module:Id" and an id with no version.
    except gymnasium.error.Error:
        return None
