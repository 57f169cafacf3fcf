"""Policies as plain data, which need only NumPy, Gymnasium and ONNX Runtime."""

from .decider import Decider
from .loaded import LoadedPolicy, load_policy
from .snapshot import Decision, Snapshot

__all__ = ["Decider", "Decision", "LoadedPolicy", "Snapshot", "load_policy"]
