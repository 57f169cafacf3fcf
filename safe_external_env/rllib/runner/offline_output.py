"""``config.offline_data(output=...)``: writes what is sampled, in the formats that RLlib's offline algorithms read."""

from __future__ import annotations

import importlib.util
import logging
import os
import uuid
from types import SimpleNamespace
from typing import Any

import msgpack  # type: ignore[import-untyped]
import numpy as np
import pyarrow  # type: ignore[import-untyped]
import pyarrow.fs  # type: ignore[import-untyped]
import pyarrow.parquet  # type: ignore[import-untyped]
import ray

logger = logging.getLogger("safe_external_env")


def rllibs_writer() -> Any:
    """RLlib's own runner for this job, or None on a Ray that has moved it."""
    try:
        from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
    except ImportError:
        return None
    return OfflineSingleAgentEnvRunner


def obstacle(config: Any) -> str | None:
    """Why an ``OfflineWriter`` cannot write what this config asks for, and the remedy."""
    if config.output_filesystem is not None or config.output_filesystem_kwargs:
        return (
            "output_filesystem is set. Drop it and output_filesystem_kwargs, and give `output` an address such as "
            "s3://bucket/folder or gs://bucket/folder"
        )
    if config.output_write_episodes and importlib.util.find_spec("msgpack_numpy") is None:
        return "RLlib's format for episodes needs: pip install msgpack-numpy"
    if not config.output_write_episodes and not hasattr(rllibs_writer(), "_map_episodes_to_data"):
        return (
            "this version of Ray has moved what writes a row for each step. Set "
            "config.offline_data(output_write_episodes=True), or upgrade safe_external_env"
        )
    return None


class OfflineWriter:
    """A row is a packed episode, or with ``output_write_episodes=False`` a step. Each is written once."""

    def __init__(self, config: Any, env_name: str, worker_index: int) -> None:
        if config.output_write_episodes:
            self._encode = importlib.import_module("msgpack_numpy").encode
        self._config = config
        self._rows: list[Any] = []
        self._written = 0
        root = os.fspath(config.output).removeprefix("local://")
        root = root if "://" in root else os.path.abspath(os.path.expanduser(root))
        self._folder = f"{root}/{env_name.lower()}/run-{worker_index:06}"
        self._files, self._path = pyarrow.fs.FileSystem.from_uri(self._folder)
        self._files.create_dir(self._path)  # A wrong path fails now, and not after the first real episodes.

    def add(self, episodes: list[Any]) -> None:
        """Takes episodes that are not yet in NumPy form. After a failed write, the next tries the rows again."""
        config = self._config
        if config.output_write_episodes:
            self._rows += map(self._pack, episodes)
        else:
            # It takes the place of RLlib's runner, whose method appends to ``_samples``.
            sink = SimpleNamespace(_samples=self._rows, output_compress_columns=config.output_compress_columns)
            rllibs_writer()._map_episodes_to_data(sink, episodes)
        while self._rows and len(self._rows) >= (config.output_max_rows_per_file or 0):
            self._write(config.output_max_rows_per_file or len(self._rows))

    def close(self) -> None:
        if self._rows and self._config.output_write_remaining_data:
            self._write(len(self._rows))
        elif self._rows:
            logger.warning(
                "%d recorded rows were not written, as they do not fill a file. To keep such rows, set "
                "config.offline_data(output_write_remaining_data=True).",
                len(self._rows),
            )
            self._rows.clear()

    def _write(self, count: int) -> None:
        config, rows = self._config, self._rows[:count]
        method, options = config.output_write_method, config.output_write_method_kwargs
        if config.output_write_episodes and method == "write_parquet" and not options:
            # Ray Data takes seconds over a write, and waits for a free CPU of the cluster.
            table = pyarrow.table({"item": pyarrow.array(rows, pyarrow.large_binary())})
            name = f"{self._written:06}-{uuid.uuid4().hex}.parquet"
            unfinished = f"{self._path}/.{name}"  # Readers pass over it, should this process die now.
            pyarrow.parquet.write_table(table, unfinished, filesystem=self._files)
            self._files.move(unfinished, f"{self._path}/{name}")
        else:
            getattr(ray.data.from_items(rows), method)(self._folder, **options)
        del self._rows[:count]
        self._written += 1

    def _pack(self, episode: Any) -> bytes:
        state = episode.get_state()
        state["infos"]["data"] = [_readable(info) for info in state["infos"]["data"]]
        state["custom_data"] = _readable(state["custom_data"])
        return msgpack.packb(state, default=self._encode)  # type: ignore[no-any-return]


def _readable(value: Any) -> Any:
    """One key that is not a string would make RLlib's reader refuse the whole file."""
    if isinstance(value, dict):
        return {str(key): _readable(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [_readable(part) for part in value]
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biuf":
        return value
    plain = value is None or isinstance(value, (str, bytes, float)) or (isinstance(value, int) and abs(value) < 2**63)
    return value if plain else repr(value)
