"""RLlib's action distributions in NumPy. Every array has a row for each action, in the type that RLlib stores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import structure

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# RLlib's bounds on a squashed action, whose inverse would be infinite at 1, and on the logarithm of its deviation.
_LARGEST_SQUASHED = np.float32(1 - 1e-6)
_MIN_LOG_STD, _MAX_LOG_STD = np.float32(-5), np.float32(2)


class Categorical:
    def __init__(self, space: Any) -> None:
        self.width = int(space.n)

    def sample(self, logits: Any, random: np.random.Generator) -> Any:
        return self.best(logits + random.gumbel(size=logits.shape))  # The Gumbel-max trick.

    def best(self, logits: Any) -> Any:
        return logits.argmax(1).astype(np.int32)

    def logp(self, logits: Any, actions: Any) -> Any:
        return logits[np.arange(len(logits)), actions] - np.logaddexp.reduce(logits, axis=1)


class MultiCategorical:
    def __init__(self, space: Any) -> None:
        self.width = int(space.nvec.sum())
        self._parts = _slices(space.nvec.tolist())

    def sample(self, logits: Any, random: np.random.Generator) -> Any:
        return self.best(logits + random.gumbel(size=logits.shape))

    def best(self, logits: Any) -> Any:
        return np.array([logits[:, part].argmax(1) for part in self._parts], np.int32).T.copy()

    def logp(self, logits: Any, actions: Any) -> Any:
        rows = np.arange(len(logits))
        return sum(
            logits[rows, part.start + chosen] - np.logaddexp.reduce(logits[:, part], axis=1)
            for part, chosen in zip(self._parts, actions.T)
        )


class Gaussian:
    """The inputs are the means, then the logarithms of the standard deviations."""

    def __init__(self, space: Any) -> None:
        self._size = math.prod(space.shape)
        self.width = 2 * self._size

    def sample(self, inputs: Any, random: np.random.Generator) -> Any:
        noise = random.standard_normal((len(inputs), self._size), np.float32)
        return inputs[:, : self._size] + np.exp(self._log_std(inputs)) * noise

    def best(self, inputs: Any) -> Any:
        means = inputs[:, : self._size].copy()
        refuse_infinite(means)
        return means

    def logp(self, inputs: Any, actions: Any) -> Any:
        log_std = self._log_std(inputs)
        distance = (actions - inputs[:, : self._size]) / np.exp(log_std)
        return (-0.5 * distance**2 - log_std - _HALF_LOG_TWO_PI).sum(axis=1)

    def _log_std(self, inputs: Any) -> Any:
        return inputs[:, self._size :]


class SquashedGaussian(Gaussian):
    """SAC's. RLlib leaves the tanh out of the best action, which is then one that training never tried."""

    def best(self, inputs: Any) -> Any:
        return np.tanh(super().best(inputs))

    def sample(self, inputs: Any, random: np.random.Generator) -> Any:
        return np.tanh(super().sample(inputs, random))

    def logp(self, inputs: Any, actions: Any) -> Any:
        unsquashed = np.arctanh(np.clip(actions, -_LARGEST_SQUASHED, _LARGEST_SQUASHED))
        # The logarithm of tanh's slope, in a form that stays exact far from zero.
        log_slope = 2 * (math.log(2) - unsquashed - np.logaddexp(0, -2 * unsquashed))
        return super().logp(inputs, unsquashed) - log_slope.sum(axis=1)

    def _log_std(self, inputs: Any) -> Any:
        return np.minimum(np.maximum(inputs[:, self._size :], _MIN_LOG_STD), _MAX_LOG_STD)


_KINDS: dict[str, Any] = {
    "categorical": Categorical,
    "multi_categorical": MultiCategorical,
    "gaussian": Gaussian,
    "squashed_gaussian": SquashedGaussian,
}


class ActionDistribution:
    """A distribution for each leaf of the action space, over consecutive columns of the inputs."""

    def __init__(self, kinds: Sequence[str], space: Any) -> None:
        leaves = structure.leaves(space)
        if len(kinds) != len(leaves):
            raise ValueError(f"{len(kinds)} distributions do not fit {space}")
        self.kinds = list(kinds)
        self.squashed = "squashed_gaussian" in kinds
        # Near the edges, RLlib's log-probability of a squashed action differs from one version to the next.
        self.has_rllibs_logp = not self.squashed
        parts = [_KINDS[name](leaf) for name, leaf in zip(kinds, leaves)]
        self.width = sum(part.width for part in parts)
        self._parts = list(zip(parts, _slices([part.width for part in parts])))

    def sample(self, inputs: Any, random: np.random.Generator) -> list[Any]:
        return [part.sample(inputs[:, columns], random) for part, columns in self._parts]

    def best(self, inputs: Any) -> list[Any]:
        return [part.best(inputs[:, columns]) for part, columns in self._parts]

    def logp(self, inputs: Any, actions: Sequence[Any]) -> Any:
        terms = [part.logp(inputs[:, columns], leaf) for (part, columns), leaf in zip(self._parts, actions)]
        return np.asarray(sum(terms), np.float32)


def epsilon_greedy(q_values: Any, epsilon: float, random: np.random.Generator) -> Any:
    """DQN's exploration. As in RLlib, a value of zero or minus infinity marks an action that is not to be tried."""
    actions = q_values.argmax(1).astype(np.int32)
    for row in range(len(actions)):
        if random.random() < epsilon:
            allowed = [action for action, q in enumerate(q_values[row].tolist()) if q not in (0, -math.inf)]
            if allowed:
                actions[row] = allowed[int(random.random() * len(allowed))]
    return actions


def refuse_nan(output: Any) -> None:
    if np.count_nonzero(np.isnan(output)):  # For a few numbers, any() takes three times as long.
        raise ValueError("The module's output holds NaN, so it has no action. Training has diverged.")


def refuse_infinite(actions: Any) -> None:
    """Scaling would clip such an action to a bound, which is the full-scale command."""
    if not np.isfinite(actions).all():
        raise ValueError("The module's action is NaN or infinite. Training has diverged.")


def _slices(widths: Sequence[int]) -> list[slice]:
    ends = np.cumsum(widths).tolist()
    return [slice(end - width, end) for width, end in zip(widths, ends)]
