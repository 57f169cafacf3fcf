"""Runs an env against a plain function or a policy file, with no trainer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Callable

from .. import arguments
from ..core.capabilities import Capabilities
from ..core.records import ByAgent, Step
from ..core.reports import EpisodeStats
from ..parts import port_of
from ..port import Port
from ..values.converters import clip, refusal
from ..values.schema import Field

if TYPE_CHECKING:
    from ..policies import LoadedPolicy


def play(env: Any, policy: Callable[[Any], Any], *, episodes: int | None = None) -> EpisodeStats:
    """Run the env's ``run()`` in its thread, answer it from ``policy`` in this one, and close the env by every route.

    Args:
        policy: A function from an observation to an action (for several agents, from dict to dict), or what
            ``load_policy`` returns.
        episodes: Return when so many have closed. None plays until ``run()`` returns.

    Raises:
        InvalidStepError: The policy gave NaN or a malformed action, which the driver did not get.
        InvalidPolicyError: The loaded policy has other spaces than the env. ``run()`` was not started.
        Exception: Whatever ``run()`` or the policy raised.
    """
    port = port_of(env)
    capabilities = Capabilities("play()", episodes=arguments.limit(episodes, "episodes"))
    if not callable(policy):
        raise TypeError(f"policy must be a function of an observation, but it is {policy!r}. Use load_policy(path).")

    def serve() -> None:
        from ..policies import LoadedPolicy  # Not with the package: most users never play.

        decide = _Loaded(port, policy) if isinstance(policy, LoadedPolicy) else _Function(port, policy)
        port.attach(capabilities)
        port.begin()
        while True:
            for step in port.take():
                if step.needs_answer:
                    port.answer([step], [decide(step)])

    return port.run_to_end(serve)


def _observations(step: Step) -> dict[Any, Any]:
    return {agent_id: turn.observation for agent_id, turn in step.turns.items() if not turn.done}


class _Loaded:
    def __init__(self, port: Port, policy: LoadedPolicy) -> None:
        policy.check(port.schema)
        self._policy = policy

    def __call__(self, step: Step) -> ByAgent:
        # For a logged action too, so that recurrent state stays in step.
        if step.episode.memory is None:
            step.episode.memory = {}
        return self._policy.act(_observations(step), step.episode.memory)


class _Function:
    """A hand-written policy knows nothing of the env's bounds, so its Box actions are clipped to them."""

    def __init__(self, port: Port, policy: Callable[[Any], Any]) -> None:
        self._port = port
        self._policy = policy

    def __call__(self, step: Step) -> ByAgent:
        schema, observations = self._port.schema, _observations(step)
        if step.actions is not None or step.episode.report is not None:
            return {}
        actions = self._policy(schema.for_driver(observations))
        if not schema.multi_agent:
            actions = dict.fromkeys(observations, actions)
        elif not isinstance(actions, Mapping) or not observations.keys() <= actions.keys():
            expected = f"a dict with the agents {list(observations)}"
            raise refusal("action from the policy", expected, actions, "Return an action for each that is observed.")
        return {agent_id: self._clipped(schema.policy_action, agent_id, actions[agent_id]) for agent_id in observations}

    def _clipped(self, field: Field, agent_id: Any, action: Any) -> Any:
        action, space = field.converter(agent_id)(action), field.space_of(agent_id)
        if space is None or space.contains(action):
            return action
        self._port.notices.once("clipped", f"The policy's action {action!r} is outside {space}, and is clipped.")
        return clip(action, space)
