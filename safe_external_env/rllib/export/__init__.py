"""From RLlib's module and connectors to a snapshot, and to a file."""

from __future__ import annotations

import errno
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from ...errors import UnsupportedError
from .. import versions


def export_policy(algorithm_or_checkpoint: Any, path: str | os.PathLike[str], *, module_id: str | None = None) -> None:
    """Write a trained policy to one file, for ``load_policy``.

    The file is checked against the real module and connectors before it takes the place of one at ``path``. That
    happens in one step, and keeps the old file's mode and any symbolic link to it. It needs Ray 2.53 or later, RLlib's
    new API stack, and the extra ``onnx``. The spaces may be Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple.

    Args:
        algorithm_or_checkpoint: An algorithm, the directory that it was saved to, or what ``algorithm.save()`` or Tune
            returned. A checkpoint needs no cluster, and its env is not built. It holds pickles, so you must trust it.
        module_id: Which module, where the algorithm has several.

    Raises:
        UnsupportedError: A part of the policy cannot be exported. The message names it. The usual causes are a
            connector of your own, a Python ``if`` on a tensor's value, noise in ``forward_inference``, and weights that
            hold NaN or infinity.
    """
    if not versions.HAS_RUNNER:
        raise UnsupportedError(
            "export_policy needs Ray {}.{} or later. Upgrade Ray.".format(*versions.OLDEST_FOR_RUNNER)
        )
    from ...policies import Snapshot
    from . import sources
    from .exporter import Exporter, missing_packages

    if missing_packages():
        raise ImportError(f"export_policy needs {missing_packages()}: pip install 'safe_external_env[onnx]'")
    target = Path(os.path.realpath(path))  # A symbolic link stays, and the file that it leads to is replaced.
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder to export into", str(target.parent))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "export_policy needs the name of a file, not of a folder", str(target))
    try:
        source = sources.find(algorithm_or_checkpoint, module_id)
        exporter = Exporter(source, training=False)
        data = exporter.snapshot(version=source.version).to_bytes()
        exporter.check(Snapshot.from_bytes(data))
    except UnsupportedError as error:
        raise UnsupportedError(f"The policy cannot be exported: {error}.") from error.__cause__
    _replace(target, data)


def _replace(path: Path, data: bytes) -> None:
    """Whatever fails, even the power, ``path`` holds all of the old file or all of the new."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # The user has not heard of the partial file.
    finally:
        partial.unlink(missing_ok=True)
