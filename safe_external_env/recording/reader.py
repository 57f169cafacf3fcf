"""A folder of files, read as episodes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..values import space_codec
from .assembly import Totals, add_up, assemble
from .episodes import RecordedEpisode
from .extra import require
from .index import Index, IndexEntry, WriterFiles, to_timestamp
from .step_reader import StepMessage, StepReader

if TYPE_CHECKING:
    from .input_file import InputFile


def load_recording(folder_or_file: str | os.PathLike[str]) -> Recording:
    """Open what ``record=`` wrote: a folder's ``.mcap`` files, or one of them. It reads only their headers.

    A file that is cut short, damaged or still being written gives all that is whole in it. Hidden files and subfolders
    are ignored, and of several copies of one file, only the fullest is read.

    Raises:
        FileNotFoundError: There is no such folder or file.
        ValueError: One of the files is not a recording, or is of a later version. The message names it.
    """
    return Recording(folder_or_file)


def open_index(path: Path) -> Index:
    require("mcap", "Reading a recording")
    if not path.exists():
        raise FileNotFoundError(f"There is no recording at {str(path)!r}. Pass the folder that record= was given.")
    return Index(_files(path))


class EpisodeReader:
    """Use one for many entries, oldest first, so that the blocks that they share are unpacked once."""

    def __init__(self) -> None:
        self._step_readers: dict[WriterFiles, StepReader] = {}

    def read(self, entry: IndexEntry, *, frames: bool = True) -> RecordedEpisode:
        """Without ``frames``, observations that are images or other large arrays come as zeros that take no memory."""
        with _naming_the_files(entry):
            return assemble(entry, self._messages(entry), frames)

    def totals(self, entry: IndexEntry) -> Totals:
        """It keeps none of the episode's steps in memory."""
        if entry.outcome is not None:
            return Totals(entry.facts["steps"], entry.facts["return"], entry.facts["late_actions"])
        with _naming_the_files(entry):
            return add_up(self._messages(entry))

    def _messages(self, entry: IndexEntry) -> Iterator[StepMessage | None]:
        if entry.writer_files not in self._step_readers:
            self._step_readers[entry.writer_files] = StepReader(entry.writer_files)
        return self._step_readers[entry.writer_files].messages(entry)


@contextlib.contextmanager
def _naming_the_files(entry: IndexEntry) -> Iterator[None]:
    """No checksum covers a header, so damage to its spaces shows only when the steps do not fit them."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        files = entry.writer_files.files[entry.start.file : entry.end.file + 1]
        named = ", ".join(repr(str(file.path)) for file in files)
        raise ValueError(
            f"Cannot read episode {entry.id!r} in {named}, which is damaged ({error!r}). Move it out of the recording."
        ) from error


def _files(path: Path) -> Iterator[InputFile]:
    from .input_file import open_file

    paths = [path]
    if path.is_dir():
        # macOS puts a hidden ._x.mcap beside each file that it copies to another system's disk.
        paths = [p for p in sorted(path.iterdir()) if p.suffix.lower() == ".mcap" and not p.name.startswith(".")]
    for each in paths:
        with contextlib.suppress(FileNotFoundError):  # Its recorder has a bound, and has just deleted it.
            file = None if each.is_dir() else open_file(each)
            if file is not None:
                yield file


class Recording:
    """What ``load_recording`` returns. Iterate it, as often as you like, for its episodes, oldest first.

    Each is read from the disk when its turn comes, so a recording may be far larger than memory.
    """

    def __init__(self, folder_or_file: str | os.PathLike[str]) -> None:
        if not isinstance(folder_or_file, (str, os.PathLike)):
            raise TypeError(f"Expected the folder or file of a recording, but got {folder_or_file!r}. Pass its path.")
        self._path = Path(os.path.expanduser(folder_or_file)).absolute()
        self._index = open_index(self._path)

    def __iter__(self) -> Iterator[RecordedEpisode]:
        return map(EpisodeReader().read, self._index.entries())

    def at(self, moment: datetime, *, rig: str | None = None) -> RecordedEpisode:
        """The episode that was open at ``moment``; of several, the one that began last.

        Args:
            moment: Without a time zone, it is in this machine's.
            rig: Look only at the episodes of this rig.

        Raises:
            LookupError: None was open then.
        """
        if not isinstance(moment, datetime):
            raise TypeError(f"Expected a datetime, but got {moment!r}. Pass one, such as datetime(2026, 3, 1, 3, 12).")
        first = to_timestamp(moment)
        # A datetime has no nanoseconds, so it stands for a whole microsecond.
        entries = self._index.entries_between(first, first + 999)
        entries = [entry for entry in entries if rig is None or entry.rig == rig]
        if not entries:
            whose = "" if rig is None else f" of the rig {rig!r}"
            raise LookupError(f"No episode{whose} was open at {moment.isoformat(' ')}. {self._index.describe_extent()}")
        return EpisodeReader().read(entries[-1])

    @property
    def observation_space(self) -> Any:
        """None if the recording is empty. Raises ``ValueError`` if envs with different spaces wrote to it."""
        return self._space("observation_space")

    @property
    def action_space(self) -> Any:
        """As ``observation_space``."""
        return self._space("action_space")

    def __repr__(self) -> str:
        return f"<Recording {str(self._path)!r}: {sum(len(writer.files) for writer in self._index.writers)} files>"

    def _space(self, name: str) -> Any:
        if not self._index.writers:
            return None
        first, *others = self._index.writers
        for other in others:
            if not space_codec.same(first.layout.description[name], other.layout.description[name]):
                raise ValueError(
                    f"{first.files[0].path.name!r} and {other.files[0].path.name!r} in {str(self._path)!r} differ in "
                    f"their {name}. Use each episode's own, or record each env to a folder of its own."
                )
        return getattr(first.layout, name)
