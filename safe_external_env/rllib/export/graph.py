"""Traces a forward pass into ONNX once, and fills the graph with any later weights."""

from __future__ import annotations

import contextlib
import copy
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .forward import BranchError, FlatForward

_TRACING = threading.Lock()  # A trace changes PyTorch's global state.
# PyTorch blames some of its warnings on the standard modules that it is called through.
_NOISY_MODULES = r"(torch|onnx|onnx_ir|onnxscript|contextlib|copyreg)(\.|$)"


class TracedGraph:
    """An ONNX model less its weights, which have their names in the module."""

    def __init__(
        self, forward: FlatForward, inputs: Sequence[Any], names: Sequence[str], outputs: Sequence[str]
    ) -> None:
        """With one row in ``inputs``, the graph takes one row. With more, it takes any number."""
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

        forward = copy.deepcopy(forward).cpu().eval()
        for part in forward.modules():
            if type(part) is torch.nn.LSTM and not (part.bidirectional or part.proj_size):
                part.__class__ = _UnrolledLSTM
        with _TRACING, _quiet(), torch.random.fork_rng(devices=[]):
            program = torch.onnx.export(
                _capture(forward, tuple(leaf.cpu() for leaf in inputs)),
                input_names=names,
                output_names=outputs,
                dynamo=True,
                optimize=False,  # It would fold weights into constants. ONNX Runtime does that for itself.
                verbose=False,
            )
        RemoveUnusedNodesPass()(program.model)
        ClearMetadataAndDocStringPass()(program.model)  # They hold paths and lines of source.
        self._model = program.model_proto
        own = _tensors_by_name(forward)
        for tensor in self._model.graph.initializer:
            if tensor.name in own:
                tensor.ClearField("raw_data")
        self._names = [tensor.name for tensor in self._model.graph.initializer if tensor.name in own]

    def weights(self, forward: FlatForward) -> list[bytes]:
        own = _tensors_by_name(forward)
        return [own[name].numpy(force=True).tobytes() for name in self._names]

    def fill(self, weights: Sequence[bytes]) -> bytes:
        model, by_name = copy.deepcopy(self._model), dict(zip(self._names, weights))
        for tensor in model.graph.initializer:
            if tensor.name in by_name:
                tensor.raw_data = by_name[tensor.name]
        return model.SerializeToString()  # type: ignore[no-any-return]


def _capture(forward: FlatForward, inputs: tuple[Any, ...]) -> Any:
    """The forward pass as a graph, by the two ways that refuse a Python ``if`` on a tensor.

    Given a module, ``torch.onnx.export`` would go on to ways that keep only the branch that the samples took. Which of
    those it tries depends on the version of PyTorch and on environment variables.
    """
    any_rows = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
    shapes = (any_rows,) if len(inputs[0]) > 1 else None
    try:
        return torch.export.export(forward, inputs, dynamic_shapes=shapes, strict=False)
    except BranchError:
        raise
    except Exception:
        with contextlib.suppress(Exception):  # The first error is the plainer.
            return torch.export.export(forward, inputs, dynamic_shapes=shapes, strict=True)
        raise


def _tensors_by_name(forward: FlatForward) -> dict[str, Any]:
    return dict([*forward.named_parameters(remove_duplicate=False), *forward.named_buffers(remove_duplicate=False)])


class _UnrolledLSTM(torch.nn.LSTM):
    """For one step, ONNX Runtime multiplies matrices in a third of the time that its LSTM operator takes."""

    def forward(self, inputs: Any, hx: Any = None) -> Any:
        time_axis = 1 if self.batch_first else 0
        if hx is None or not isinstance(inputs, torch.Tensor) or inputs.dim() != 3 or inputs.shape[time_axis] != 1:
            return super().forward(inputs, hx)
        value, hidden, cells = inputs.squeeze(time_axis), [], []
        for layer in range(self.num_layers):
            gates = self._linear(value, f"ih_l{layer}") + self._linear(hx[0][layer], f"hh_l{layer}")
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
            cells.append(forget_gate.sigmoid() * hx[1][layer] + input_gate.sigmoid() * candidate.tanh())
            value = output_gate.sigmoid() * cells[-1].tanh()
            hidden.append(value)
        return value.unsqueeze(time_axis), (torch.stack(hidden), torch.stack(cells))

    def _linear(self, value: Any, name: str) -> Any:
        return torch.nn.functional.linear(value, getattr(self, f"weight_{name}"), getattr(self, f"bias_{name}", None))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the exporter's talk of its own affairs, and nothing else: other threads may be reporting on a rig."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch.export", "torch._dynamo", "torch.fx")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=_NOISY_MODULES)
            yield
    finally:
        for logger, level in zip(loggers, levels):
            logger.setLevel(level)
