"""Scatters recorded actions, so that a policy that is fitted to them still explores.

Fitted to a controller's own actions, a policy would become certain of them, and training would have nothing to compare
them with. Fitting to scattered actions works through any distribution's log-probability, however it is parametrised.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import tree

from ...policies import structure
from ...values.spaces import kind

SPREAD = 0.1  # A continuous action's standard deviation, as a share of its range.
CHANCE_OF_RANDOM = 0.1  # How often a discrete action is drawn from all of them.
_UNBOUNDED_RANGE = 4  # An action without bounds is taken to range over so many standard deviations of the recording.
_SQUASHED_LIMIT = 0.99  # SAC's tanh reaches 1 only at infinity.


class Scatter:
    """Actions are batches of tensors on the policy's scale, nested as the space is.

    Attributes:
        ranges: For each leaf of the action space, its width on the policy's scale, or None if it is discrete.
    """

    def __init__(self, space: Any, recorded: Any, scaling_mode: str, squashed: bool) -> None:
        self._spaces = structure.leaves(space)
        self._squashed = squashed
        self.ranges = [_range(*pair, scaling_mode) for pair in zip(self._spaces, tree.flatten(recorded))]

    def targets(self, actions: Any) -> list[tuple[float, Any]]:
        """Weighted actions to fit. Two that lie one deviation to either side give a Gaussian just that deviation."""
        signs = [torch.randint(2, leaf.shape) * 2 - 1 for leaf in tree.flatten(actions)]
        opposite = [-sign for sign in signs]
        targets = [(0.5, self._moved(actions, opposite, False)), (0.5, self._moved(actions, signs, False))]
        if any(width is None for width in self.ranges):
            targets[1] = (0.5 - CHANCE_OF_RANDOM, targets[1][1])
            targets.append((CHANCE_OF_RANDOM, self._moved(actions, signs, True)))
        return targets

    def far_from(self, actions: Any) -> Any:
        """Other actions, of the kind that a critic must learn to rank below these."""
        deviations = [2 * torch.randn(leaf.shape) for leaf in tree.flatten(actions)]
        return self._moved(actions, deviations, True, keep_mean=False)

    def _moved(self, actions: Any, deviations: list[Any], at_random: bool, keep_mean: bool = True) -> Any:
        moved = []
        for leaf, space, width, deviation in zip(tree.flatten(actions), self._spaces, self.ranges, deviations):
            if width is not None and self._squashed and keep_mean:
                # The Gaussian is fitted before the tanh, so the targets must be symmetric there. Otherwise the best
                # action would lie up to 6% of the range nearer to a bound than the recorded one.
                spread = (_unsquashed(leaf + SPREAD * width) - _unsquashed(leaf - SPREAD * width)) / 2
                leaf = torch.tanh(_unsquashed(leaf) + deviation * spread)
            elif width is not None:
                leaf = leaf + deviation * SPREAD * width
                if self._squashed:
                    leaf = leaf.clamp(-_SQUASHED_LIMIT, _SQUASHED_LIMIT)
            elif at_random:
                categories = torch.as_tensor(structure.categories(space))
                leaf = (torch.rand(leaf.shape) * categories).to(leaf.dtype)
            moved.append(leaf)
        return tree.unflatten_as(actions, moved)


def _unsquashed(actions: Any) -> Any:
    return actions.clamp(-_SQUASHED_LIMIT, _SQUASHED_LIMIT).atanh()


def _range(space: Any, recorded: Any, scaling_mode: str) -> Any:
    if kind(space) != "Box":
        return None
    if space.is_bounded() and scaling_mode == "unsquash" and space.dtype.kind == "f":
        return torch.tensor(2.0)
    width = space.high.astype(np.float64).ravel() - space.low.ravel()
    width = np.where(np.isfinite(width), width, _UNBOUNDED_RANGE * np.std(recorded, axis=0))
    return torch.as_tensor(np.where(width > 0, width, 2.0), dtype=torch.float32)
