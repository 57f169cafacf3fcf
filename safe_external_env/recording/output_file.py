"""One MCAP file that is being written."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from mcap.writer import Writer

from . import json_values
from .batch import EncodedMessage
from .layout import HEADER_NAME, VERSION, Layout, episode_schema
from .pacing import Pacer
from .quota import Quota
from .syncer import Syncer

# The writer keeps a file's index in memory, and a reader looks through all of it to find one episode.
MOST_CHUNKS = 4000
MOST_EPISODES = 2000


class FileIdentity(NamedTuple):
    """What a file's header says of its place in the recording.

    Attributes:
        writer: What it shares with the other files of its writer, among which it is number ``part``.
        follows: The ``part`` of the file before it, or 0. By this a reader knows whether a file is gone.
        began: The timestamp of its first event.
    """

    writer: str
    part: int
    follows: int
    began: int


class _Buffer:
    """Stands for the file to MCAP's writer, so that a batch reaches the disk in one write, or not at all."""

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self.pieces: list[bytes] = []
        self._position = 0

    def write(self, data: bytes) -> None:
        self.pieces.append(data)
        self._position += len(data)
        self._pacer.pause_if_due()  # The only chance between compressing a chunk and writing its index.

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        pass


class OutputFile:
    """It is opened anew for each write. A handle would go on writing, with no error, to a file that was deleted."""

    def __init__(
        self, folder: Path, quota: Quota, syncer: Syncer, pacer: Pacer, layout: Layout, identity: FileIdentity
    ) -> None:
        when = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(identity.began // 10**9))
        self._path = folder / f"{when}_{identity.writer}_{identity.part:04}.mcap"
        self._quota = quota
        self._syncer = syncer
        self._pacer = pacer
        self._size = self._chunks = self._episodes = 0
        self._buffer = _Buffer(pacer)
        self._mcap = Writer(cast(IO[bytes], self._buffer), chunk_size=sys.maxsize)
        self._mcap.start()
        header = {
            "version": str(VERSION),
            **{name: str(value) for name, value in identity._asdict().items()},
            "spaces": json_values.dumps(json_values.store(layout.description)).decode(),
        }
        self._mcap.add_metadata(HEADER_NAME, header)
        # MCAP's writer numbers the channels in this order, as the layout does.
        self._add_channel("/episodes", episode_schema())
        for channel in layout.channels:
            self._add_channel(channel.topic, channel.schema())

    @property
    def full(self) -> bool:
        return self._size >= self._quota.file_size or self._chunks >= MOST_CHUNKS or self._episodes >= MOST_EPISODES

    def write(
        self, starts: Sequence[EncodedMessage], steps: Iterable[EncodedMessage], ends: Sequence[EncodedMessage]
    ) -> None:
        """Append a chunk for each. After an error, the file is as it was before, and can only be abandoned.

        So a reader lists episodes without unpacking their steps. And wherever the file is cut, no step is without
        its episode's start, and no episode has its end without all its steps.
        """
        for messages in (starts, steps, ends):
            for channel_id, timestamp, data in messages:
                self._mcap.add_message(channel_id, timestamp, data, timestamp)
                self._pacer.pause_if_due()
            if messages:
                self._pacer.wait_for_a_step()
                self._mcap.flush()  # type: ignore[no-untyped-call]
        self._chunks += 1 + bool(starts) + bool(ends)
        self._episodes += len(ends)
        self._pacer.wait_for_a_step()
        self._append()

    def finish(self) -> None:
        """Append MCAP's index. No step is lost if that fails."""
        with contextlib.suppress(OSError):
            self._mcap.finish()  # type: ignore[no-untyped-call]
            self._append()
        self.abandon()

    def abandon(self) -> None:
        self._quota.finished(self._path, self._size)

    def _add_channel(self, topic: str, schema: dict[str, Any]) -> None:
        name = "safe_external_env" + topic.replace("/", ".")
        self._mcap.register_channel(
            topic, "json", self._mcap.register_schema(name, "jsonschema", json_values.dumps(schema))
        )

    def _append(self) -> None:
        data, self._buffer.pieces = b"".join(self._buffer.pieces), []
        self._quota.make_room(self._path, self._size + len(data))
        if not self._size:
            # Not its parents too: if those have gone, a disk was unmounted, and this would fill the one beneath it.
            self._path.parent.mkdir(exist_ok=True)
        elif self._path.stat().st_size != self._size:
            raise OSError(errno.EIO, "another program has changed the file", str(self._path))
        try:
            write_at(self._path, self._size, data)
        except OSError:
            self._undo_append()
            raise
        self._syncer.add(self._path, new=not self._size)
        self._size += len(data)

    def _undo_append(self) -> None:
        with contextlib.suppress(OSError):
            if self._size:
                os.truncate(self._path, self._size)
            else:
                self._path.unlink()


def write_at(path: Path, position: int, data: bytes) -> None:
    with path.open("r+b" if position else "xb") as file:
        file.seek(position)
        file.write(data)
