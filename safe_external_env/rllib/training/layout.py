"""The spaces and the model that a save was made with. RLlib would load weights that no longer fit, and say nothing."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES

from ...errors import UnsupportedError
from ...values.space_codec import space_to_json
from ..export.connectors import added_by_user
from .state import on_learners

_FILE = "layout.json"
# Parts of the names in a model's config that do not change what its weights mean.
_MAY_CHANGE = ("epsilon", "double_q", "initializer", "max_seq_len")

Layout = dict[str, dict[str, Any]]  # By the name of a part: its "value" to compare, and its "text" to show.


def layout_of(algorithm: Any) -> Layout:
    """What a user changes comes first, and what follows from that last."""
    observations, actions = algorithm.spaces.get(INPUT_ENV_SINGLE_SPACES) or algorithm.spaces[INPUT_ENV_SPACES]
    models, weights = on_learners(algorithm, _model_configs), algorithm.learner_group.get_weights()
    rllibs_class = next(cls for cls in type(algorithm).__mro__ if cls.__module__.startswith("ray.rllib."))
    layout = {
        "the algorithm": _part(rllibs_class.__name__),
        "the observation space": _space(observations),
        "the action space": _space(actions),
        "normalize_actions": _part(algorithm.config.normalize_actions),
        "the list of modules": _part(sorted(weights)),
        "the list of env-to-module connectors": _part(
            [type(connector).__name__ for connector in added_by_user(algorithm.env_runner._env_to_module)]
        ),
    }
    for module_id, model in models.items():
        for key, value in {**dataclasses.asdict(DefaultModelConfig()), **model}.items():
            if not any(part in key for part in _MAY_CHANGE):
                layout[f"{key} in the model_config of {module_id}"] = _part(value)
    for module_id, own in weights.items():
        layout[f"the number of tensors in {module_id}"] = _part(len(own))
        for name, tensor in own.items():
            layout[f"the shape of {name} in {module_id}"] = _part(np.shape(tensor))
        layout[f"the list of tensors in {module_id}"] = _part(sorted(own))
    return layout


def write(layout: Layout, save: Path) -> None:
    (save / _FILE).write_text(json.dumps(layout))


def refuse_changes(layout: Layout, save: Path) -> None:
    saved = json.loads((save / _FILE).read_bytes())
    for name, part in layout.items():
        if name in saved and saved[name]["value"] != part["value"]:  # A later Ray may add keys to a model's config.
            raise ValueError(
                f"Cannot resume from {save}: {name} was {saved[name]['text']}, and is now {part['text']}. "
                "Change it back, or train in a new folder."
            )


def _model_configs(learner: Any) -> dict[str, Any]:
    return {module_id: dict(module.unwrapped().model_config or {}) for module_id, module in learner.module.items()}


def _part(value: Any) -> dict[str, Any]:
    text = json.dumps(value, default=_stable_form, skipkeys=True)
    return {"value": text, "text": text}


def _stable_form(value: Any) -> Any:
    """Not ``repr``, which often holds an address that differs in each process."""
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else getattr(value, "__name__", "an object")


def _space(space: Any) -> dict[str, Any]:
    try:
        return {**_part(space_to_json(space)), "text": repr(space)}
    except UnsupportedError:  # Text, for example. Then the shapes of the weights have to tell.
        return _part(type(space).__name__)
