"""Runs an env against a plain function or a policy file, with no trainer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Callable, Optional

from ..core.capabilities import Capabilities
from ..core.episode_state import ByAgent, Step
from ..core.reports import EpisodeStats
from ..values import arguments
from ..values.converters import clip, refusal
from ..values.schema import Field
from .interface import EnvHandle, handle_of, record_to

if TYPE_CHECKING:
    from ..policies import LoadedPolicy


# Gives a step's actions, and the version of the weights that chose them.
Player = Callable[[Step], tuple[ByAgent, Optional[int]]]


def play(env: Any, policy: Callable[[Any], Any], *, episodes: int | None = None, record: Any = None) -> EpisodeStats:
    """Run the env's ``run()`` in its thread, answer it from ``policy`` in this one, and close the env by every route.

    Args:
        policy: A function from an observation to an action (for several agents, from dict to dict), or what
            ``load_policy`` returns. A function's action outside its Box is clipped, with a warning.
        episodes: Return when so many have closed, and start no further one. None plays until ``run()`` returns.
        record: A folder, or a ``Recorder``, in which to keep every step.

    Raises:
        InvalidStepError: The policy gave NaN or a malformed action, which the driver did not get.
        InvalidPolicyError: The loaded policy has other spaces than the env. ``run()`` was not started.
        EnvClosedError: The env has been played before.
        Exception: Whatever ``run()`` or the policy raised.
    """
    from ..policies import LoadedPolicy  # Not with the package: most users never play.

    handle = handle_of(env)
    episodes = arguments.limit(episodes, "episodes")
    if not callable(policy):
        raise TypeError(f"policy must be a function of an observation, but it is {policy!r}. Use load_policy(path).")
    handle.supervisor.refuse_if_closed()
    record_to(env, record)

    def serve() -> None:
        player = FilePlayer(handle, policy) if isinstance(policy, LoadedPolicy) else _FunctionPlayer(handle, policy)
        handle.attach(capabilities(episodes))
        handle.begin()
        while True:  # Until the env stops, which makes take() raise.
            for step in handle.take():
                answer(handle, player, step)

    return handle.run_to_end(serve)


def capabilities(episodes: int | None = None) -> Capabilities:
    """With no learner to mislead, there is nothing to refuse."""
    return Capabilities("play()", trains=False, episodes=episodes)


def answer(handle: EnvHandle, player: Player, step: Step) -> None:
    if step.needs_answer:
        actions, weights_version = player(step)
        handle.answer([step], [actions], weights_version)


class FilePlayer:
    """Plays a loaded policy. If the env is a server, its local clients get that policy too."""

    def __init__(self, handle: EnvHandle, policy: LoadedPolicy) -> None:
        self._handle = handle
        self.replace(policy)

    def replace(self, policy: LoadedPolicy) -> None:
        """Play new episodes with ``policy``. Any thread may call it. If the policy does not fit, nothing changes."""
        policy.check(self._handle.schema)
        self._policy = policy
        if not self._handle.schema.multi_agent and None in policy.snapshot.preprocessors:  # All that a client can run.
            self._handle.snapshots.publish(policy.snapshot, sampling=True)

    def __call__(self, step: Step) -> tuple[ByAgent, int | None]:
        if step.episode.memory is None:  # It keeps this policy, since another could not read its recurrent state.
            step.episode.memory = (self._policy, {})
        policy, state = step.episode.memory
        for agent_id, turn in step.turns.items():
            if turn.done:  # Or an endless episode would keep the state of every agent that it ever had.
                state.pop(agent_id, None)
        # The policy sees a step with a logged action too, or its recurrent state would miss that observation.
        return policy.act(_observations(step), state), policy.snapshot.version


class _FunctionPlayer:
    """A hand-written policy knows nothing of the env's bounds, so its Box actions are clipped to them."""

    def __init__(self, handle: EnvHandle, policy: Callable[[Any], Any]) -> None:
        self._handle = handle
        self._policy = policy

    def __call__(self, step: Step) -> tuple[ByAgent, int | None]:
        nobody_waits = step.actions is not None or step.episode.report is not None
        return {} if nobody_waits else self._actions(_observations(step)), None

    def _actions(self, observations: dict[Any, Any]) -> ByAgent:
        schema = self._handle.schema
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
        self._handle.notices.once("clipped", f"The policy's action {action!r} is outside {space}, and is clipped.")
        return clip(action, space)


def _observations(step: Step) -> dict[Any, Any]:
    return {agent_id: turn.observation for agent_id, turn in step.turns.items() if not turn.done}
