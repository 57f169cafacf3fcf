"""Whether a snapshot explores as a module does.

A snapshot draws from the module's outputs for inference, or acts as DQN does. Comparing outputs cannot show that an
override does the same: it may differ once in fifty steps, or only later on. So only code that we know is accepted.
"""

from __future__ import annotations

from typing import Any

from ray.rllib.core.rl_module.torch import TorchRLModule

from ...errors import UnsupportedError
from ..export.forward import is_plain_dqn

_PUBLIC_FORWARDS = ("forward_exploration", "forward_inference")
_PRIVATE_FORWARDS = ("_forward_exploration", "_forward_inference")

# RLlib's classes whose ``_forward_exploration`` only calls ``_forward_inference``. Not every Ray has both.
_EXPLORE_AS_THEY_INFER = ("DefaultSACTorchRLModule", "DefaultTQCTorchRLModule")


def require_known_exploration(module: Any) -> None:
    if isinstance(module, TorchRLModule) and not _is_known(module):  # The exporter refuses any other kind of module.
        raise UnsupportedError(
            f"{type(module).__name__} explores in a way of its own, or may: it overrides the forward pass for "
            "exploration or for inference. If the two are the same, define only `_forward`"
        )


def _is_known(module: Any) -> bool:
    if any(name in vars(module) for name in _PUBLIC_FORWARDS + _PRIVATE_FORWARDS):
        return False
    if is_plain_dqn(module):
        return True
    if any(_overrides(module, name) for name in _PUBLIC_FORWARDS):
        return False
    if not any(_overrides(module, name) for name in _PRIVATE_FORWARDS):
        return True  # Both call ``_forward``.
    owner = next(cls for cls in type(module).__mro__ if "_forward_exploration" in vars(cls))
    return owner.__module__.startswith("ray.rllib.") and owner.__name__ in _EXPLORE_AS_THEY_INFER


def _overrides(module: Any, name: str) -> bool:
    return getattr(type(module), name) is not getattr(TorchRLModule, name)
