"""The ``record=`` argument: where to record, checked before the driver starts."""

from __future__ import annotations

import numbers
import os
import uuid
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from .extra import require
from .quota import Quota

if TYPE_CHECKING:
    from .listener import RecordedEnv


class Recorder:
    """Where to record, and how much to keep. Pass it as ``record=``. It can be pickled, and shared by several envs.

    A folder that cannot be written raises ``OSError`` before ``run()`` starts. If the disk later is full, slow or gone,
    the driver goes on, and ``episode_stats().unrecorded_steps`` counts what is lost.

    Args:
        folder: It is made if need be. Other recorders, and other runs, may write to it too.
        max_bytes: The most that this recorder's files may take; beyond it, its oldest are deleted. Files that
            other recorders or earlier runs wrote are neither counted nor deleted. None deletes nothing. A copy in
            another process, as on each of RLlib's runners, has the whole bound to itself.
    """

    def __init__(self, folder: str | os.PathLike[str], *, max_bytes: int | None = None) -> None:
        if not isinstance(folder, (str, os.PathLike)):
            raise TypeError(f"record must be a folder, such as 'runs/', or a Recorder, but it is {folder!r}.")
        if not os.fspath(folder):
            raise ValueError("record must be a folder, such as 'runs/', but it is ''. Pass None to record nothing.")
        require("mcap", "Recording")
        # Absolute, since Tune changes the working directory of each trial.
        self.folder = Path(os.path.expanduser(folder)).resolve()
        self.max_bytes = _bound(max_bytes)
        self._quota = Quota(self.max_bytes)

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "max_bytes": self.max_bytes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.folder, self.max_bytes = Path(state["folder"]), state["max_bytes"]
        self._quota = Quota(self.max_bytes)

    def __repr__(self) -> str:
        return f"Recorder({str(self.folder)!r}, max_bytes={self.max_bytes})"


RecordTo = Union[str, "os.PathLike[str]", Recorder]

_folders: weakref.WeakKeyDictionary[RecordedEnv, set[Path]] = weakref.WeakKeyDictionary()  # That each env records to.


def prepare(record: RecordTo) -> Recorder:
    """The recorder that ``record`` stands for. Raises if it cannot record. It makes the folder, and leaves no file."""
    recorder = record if isinstance(record, Recorder) else Recorder(record)
    require("mcap", "Recording")  # A recorder may have been pickled on another machine.
    try:
        recorder.folder.mkdir(parents=True, exist_ok=True)
        # Not with tempfile, which on Windows tries billions of names in a folder that it may not write to.
        probe = recorder.folder / f".{uuid.uuid4().hex}"
        probe.touch()
        probe.unlink()
    except OSError as error:
        cause = "it is a file" if recorder.folder.is_file() else error.strerror
        message = f"Cannot record to {str(recorder.folder)!r}: {cause}. Pass a folder that this process can write to."
        raise OSError(error.errno, message) from None
    return recorder


def attach(handle: RecordedEnv, record: RecordTo) -> None:
    """Record the env's episodes from now on. There is no file and no thread until the first one starts."""
    recorder = prepare(record)
    from .listener import StepListener

    folders = _folders.setdefault(handle, set())
    if recorder.folder not in folders:
        folders.add(recorder.folder)
        handle.lifecycle.listen(StepListener(handle, recorder.folder, recorder._quota))


def _bound(max_bytes: Any) -> int | None:
    if max_bytes is None or max_bytes == float("inf"):
        return None
    remedy = f"max_bytes must be a number of bytes, such as 10e9, or None for no bound, but it is {max_bytes!r}."
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, numbers.Real):
        raise TypeError(remedy)
    if not float(max_bytes) >= 1:
        raise ValueError(remedy)
    return int(float(max_bytes))
