"""A network at one version of its weights, run by ONNX Runtime."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np


class Network:
    """Thread-safe. Its inputs are the observation's leaves and then the state's, and its outputs end in the state's."""

    def __init__(self, model: bytes) -> None:
        try:
            onnxruntime = importlib.import_module("onnxruntime")
        except ImportError as error:
            raise ImportError("Running a policy needs ONNX Runtime: pip install onnxruntime") from error

        options = onnxruntime.SessionOptions()
        # The caller's thread does the work. A pool would spin on the cores of the driver and the learner.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # Errors are raised anyway.
        self.model = model
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        inputs = self._session.get_inputs()
        self._inputs = [(own.name, _dtype(own.type)) for own in inputs]
        self._takes_batches = not isinstance(inputs[0].shape[0], int)  # Some modules can be traced only for one row.
        self.outputs: list[str] = [own.name for own in self._session.get_outputs()]

    def __call__(self, rows: Sequence[Sequence[Any]]) -> list[Any]:
        """From each row's inputs, a batch for each output."""
        if len(rows) == 1:  # The usual case, which needs no copy.
            inputs = {name: np.asarray(value, dtype)[None] for (name, dtype), value in zip(self._inputs, rows[0])}
        elif self._takes_batches:
            inputs = {name: np.array(values, dtype) for (name, dtype), values in zip(self._inputs, zip(*rows))}
        else:
            outputs_by_row = [self([row]) for row in rows]
            return [np.concatenate(parts) for parts in zip(*outputs_by_row)]
        return self._session.run(self.outputs, inputs)  # type: ignore[no-any-return]


def _dtype(onnx_type: str) -> Any:
    """From such as ``tensor(int64)``. The names are NumPy's, except that ONNX's float has 32 bits."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    return np.dtype("float32" if name == "float" else name)
