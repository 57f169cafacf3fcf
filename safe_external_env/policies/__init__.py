"""Policies as plain data, which need only NumPy, Gymnasium and ONNX Runtime."""

import os

from .decider import SnapshotDecider
from .loaded import LoadedPolicy, load_policy
from .snapshot import Snapshot, SnapshotDecision

__all__ = ["LoadedPolicy", "Snapshot", "SnapshotDecider", "SnapshotDecision", "load_policy"]

# ONNX Runtime's official builds send telemetry unless this is set when they load. Whatever runs or exports a policy
# imports this package first, so this also covers an exporter that loads ONNX Runtime for its own ends.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
