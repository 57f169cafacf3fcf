"""Examples as tensors, cut into the sequences that a module is trained on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from .conversion import Examples

_STEPS_PER_BATCH = 256
_FEWEST_SEQUENCES = 8


class Minibatch(NamedTuple):
    """``inputs`` is what the module takes. The rest has a row for each step that is not padding."""

    inputs: dict[str, Any]
    is_step: Any  # Picks those rows from the module's outputs.
    actions: Any
    returns: Any
    imitated: Any


class Sequences:
    """For a module without memory each sequence is one step, and there is no axis of time."""

    def __init__(self, module: Any, examples: Sequence[Examples]) -> None:
        self._module = module
        self._recurrent = module.is_stateful()
        length = module.model_config["max_seq_len"] if self._recurrent else 1
        self.batch_size = max(_FEWEST_SEQUENCES, _STEPS_PER_BATCH // length)

        def joined(*arrays: Any) -> Any:
            rows = np.concatenate([_padded(array, length) for array in arrays])
            return rows.reshape(-1, length, *rows.shape[1:]) if self._recurrent else rows

        self._examples = convert_to_torch_tensor(tree.map_structure(joined, *examples))
        self._is_step = torch.from_numpy(joined(*(np.ones(len(own.returns), bool) for own in examples)))
        # For each sequence, how many of its episode came before it.
        self._places = torch.cat([torch.arange(-(-len(own.returns) // length)) for own in examples])
        self._states = None
        if self._recurrent:
            initial = convert_to_torch_tensor(module.get_initial_state())
            self._states = tree.map_structure(lambda leaf: leaf.expand(len(self), *leaf.shape).clone(), initial)

    def __len__(self) -> int:
        return len(self._places)

    def draw(self) -> Minibatch:
        return self._take(torch.randint(len(self), (self.batch_size,)))

    def __iter__(self) -> Iterator[Minibatch]:
        return map(self._take, torch.arange(len(self)).split(self.batch_size))

    def refresh_states(self) -> None:
        """Start each sequence from what the module, with its present weights, remembers of the one before."""
        if not self._recurrent:
            return
        with torch.no_grad():
            for place in range(1, int(self._places.max()) + 1):
                for indices in torch.nonzero(self._places == place)[:, 0].split(self.batch_size):
                    after = self._module.forward_train(self._take(indices - 1).inputs)[Columns.STATE_OUT]
                    for stored, new in zip(tree.flatten(self._states), tree.flatten(after)):
                        stored[indices] = new

    def _take(self, indices: Any) -> Minibatch:
        columns, returns, imitated = tree.map_structure(lambda leaf: leaf[indices], self._examples)
        is_step = self._is_step[indices]
        actions = tree.map_structure(lambda leaf: leaf[is_step], columns[Columns.ACTIONS])
        if self._recurrent:
            columns[Columns.STATE_IN] = tree.map_structure(lambda leaf: leaf[indices], self._states)
        return Minibatch(columns, is_step, actions, returns[is_step], imitated[is_step].bool())


def _padded(array: Any, length: int) -> Any:
    """With zeros at the end, up to a multiple of ``length`` rows."""
    return np.pad(array, [(0, -len(array) % length), *[(0, 0)] * (array.ndim - 1)])
