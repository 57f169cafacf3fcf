"""A config may repeat the env's observation spaces in its policies' specs. Those must follow what the runner adds."""

from __future__ import annotations

import copy
from typing import Any

from ray.rllib.policy.policy import PolicySpec

from ...values.spaces import zero_based
from .flattening import flatten_if_needed


def prepare_pipeline(pipeline: Any, config: Any) -> dict[str, Any]:
    """Add our connectors to the env-to-module pipeline, and have the specs of ``config`` name the spaces that result.

    Returns:
        The attributes of ``config`` that have changed. The learner's config needs them too.
    """
    before, first = _by_agent(pipeline.input_observation_space, config), list(pipeline.connectors)
    originals = {"policies": config.policies, "_rl_module_spec": config._rl_module_spec}
    changed, specs = _copies_of_specs(config)
    repeating = []  # Each spec that has an agent's space, with that agent.
    for spec in specs:
        agents = [agent_id for agent_id, space in before.items() if space == zero_based(spec.observation_space)]
        if agents:
            repeating.append((spec, agents[0]))
            spec.observation_space = None  # Or it would be refused, as a space that the module will not get.
    vars(config).update(changed)
    flatten_if_needed(pipeline, config)
    added = [connector for connector in pipeline.connectors if connector not in first]
    if not (added and repeating):
        vars(config).update(originals)
        return {}
    after = _by_agent(added[-1].observation_space, config)
    for spec, agent_id in repeating:
        spec.observation_space = after[agent_id]
    return changed


def _by_agent(space: Any, config: Any) -> dict[Any, Any]:
    return dict(space.items()) if config.is_multi_agent else {None: space}


def _copies_of_specs(config: Any) -> tuple[dict[str, Any], list[Any]]:
    """Copies of the config's attributes that hold specs, and the specs in them."""
    policies, module_spec = config.policies, copy.deepcopy(config._rl_module_spec)
    specs: list[Any] = []
    if isinstance(policies, dict):
        policies = {
            name: copy.copy(spec) if isinstance(spec, PolicySpec) else PolicySpec(*spec)
            for name, spec in policies.items()
        }
        specs += policies.values()
    if module_spec is not None:
        specs += module_spec.rl_module_specs.values() if hasattr(module_spec, "rl_module_specs") else [module_spec]
    return {"policies": policies, "_rl_module_spec": module_spec}, specs
