"""Results go to TensorBoard through Ray's own logger, so they have the names that Tune gives them."""

from __future__ import annotations

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

from ray.tune.logger import TBXLoggerCallback
from ray.tune.result import TIMESTEPS_TOTAL
from tensorboardX import SummaryWriter
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

logger = logging.getLogger("safe_external_env")


class TensorBoard:
    """To Ray's logger, this is the trial. Charts have the run's env steps on their x axis."""

    evaluated_params = None

    def __init__(self, folder: Path) -> None:
        self.local_path = str(folder)
        self._logger = TBXLoggerCallback()
        self._logger._summary_writer_cls = _DirectWriter
        self._failing = False

    def init_local_path(self) -> None:
        pass

    def log(self, result: dict[str, Any], steps: int) -> None:
        try:
            self._logger.log_trial_result(0, self, {**result, TIMESTEPS_TOTAL: steps})
            self._failing = False
        except OSError as error:
            self.close()  # TensorBoard reads a file only up to a half-written record, so the next result begins one.
            if not self._failing:
                logger.warning("Cannot write TensorBoard's file in %s: %s. Training goes on.", self.local_path, error)
            self._failing = True

    def close(self) -> None:
        self._logger.log_trial_end(self)


class _DirectWriter(SummaryWriter):
    """Writes in the caller's thread. tensorboardX's own thread dies on a full disk, and the caller then blocks."""

    def __init__(self, folder: str, **_: Any) -> None:
        super().__init__(folder, write_to_disk=False)
        self._events = EventsWriter(f"{folder}/events")

    def _get_file_writer(self) -> _DirectWriter:
        return self

    def add_summary(self, summary: Any, step: int, walltime: None = None) -> None:
        self._events.write_event(Event(summary=summary, step=step, wall_time=time.time()))

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._events.close()
