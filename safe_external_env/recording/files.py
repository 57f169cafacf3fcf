"""One file of a recording, which may be cut short, damaged or still being written.

MCAP's own readers need the index at a file's end, or else unpack every chunk. This one steps from record to record.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.records import Chunk, Footer, Message, Metadata, Statistics, SummaryOffset
from mcap.stream_reader import breakup_chunk
from mcap.writer import MCAP0_MAGIC

from ..core.notices import logger
from .layout import EPISODES_CHANNEL, HEADER_NAME, VERSION

_RECORD_START = struct.Struct("<BQ")  # The opcode, and the length of the rest.
_CHUNK_TIMES = struct.Struct("<QQ")  # With which a chunk begins.
_FOOTER_SIZE = _RECORD_START.size + 20 + len(MCAP0_MAGIC)


class _Place(NamedTuple):
    """Where a record is: ``start`` is that of its opcode, and ``end`` that of the next record."""

    opcode: int
    start: int
    end: int


class InputFile(NamedTuple):
    """The facts in a file's header. It holds no handle, so the file may be deleted at any time; it is then empty.

    Attributes:
        part: Its number among the files of its ``writer``.
        began: The time of its first event, in nanoseconds since 1970.
        spaces: The description of the layout, as JSON.
    """

    path: Path
    size: int
    writer: str
    part: int
    began: int
    spaces: str

    def episode_messages(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each message on the episodes' channel, with the position of its chunk."""
        with self._open() as stream:
            for chunk in _chunks_with_episodes(stream):
                for message in self._unpack(stream, chunk):
                    if message.channel_id == EPISODES_CHANNEL:
                        yield chunk.start, json.loads(message.data)

    def next_chunk(self, position: int) -> tuple[list[Message], int] | None:
        """The steps in the first chunk at or after ``position``, and the position after it. None if there is none."""
        with self._open() as stream:
            for place in _records(stream, position):
                if place.opcode == Opcode.CHUNK:
                    return [m for m in self._unpack(stream, place) if m.channel_id != EPISODES_CHANNEL], place.end
        return None

    def ended(self) -> int:
        """The time of its last message."""
        with self._open() as stream:
            ended = _end_time_in_summary(stream)
            if ended is not None:
                return ended
            ended = self.began
            for place in _records(stream):
                if place.opcode == Opcode.CHUNK and place.end - place.start > _RECORD_START.size + _CHUNK_TIMES.size:
                    ended = max(ended, _CHUNK_TIMES.unpack(stream.read(_CHUNK_TIMES.size))[1])
            return ended

    def _open(self) -> IO[bytes]:
        try:
            return self.path.open("rb")
        except FileNotFoundError:  # Its recorder has a bound, and has deleted it.
            return io.BytesIO()

    def _unpack(self, stream: IO[bytes], place: _Place) -> list[Message]:
        content = _content(stream, place)
        try:
            records = breakup_chunk(Chunk.read(content), validate_crc=True)
        except Exception as error:  # Damage shows as an error of zstd, of struct or of MCAP.
            logger.warning("Skipping a damaged part of %r at byte %d: %r", str(self.path), place.start, error)
            return []
        return [record for record in records if isinstance(record, Message)]


def open_file(path: Path) -> InputFile | None:
    """None if the file ends before its header does, and so holds nothing.

    Raises:
        ValueError: It is not a recording, or one of a later version.
    """
    with path.open("rb") as stream:
        magic = stream.read(len(MCAP0_MAGIC))
        if not MCAP0_MAGIC.startswith(magic.rstrip(b"\0")):  # A power cut can leave zeros in place of data.
            raise _foreign(path, "it is not an MCAP file")
        place = next((place for place in _records(stream) if place.opcode != Opcode.HEADER), None)
        if place is None:
            return None
        metadata = None
        if place.opcode == Opcode.METADATA:
            stream.seek(place.end - 1)
            if stream.read(2) == b"\0\0":  # Ours ends in text, and no record begins with a zero.
                return None
            with contextlib.suppress(Exception):
                metadata = Metadata.read(_content(stream, place))
        if metadata is None or metadata.name != HEADER_NAME:
            raise _foreign(path, "it is an MCAP file that another program wrote")
        size = stream.seek(0, os.SEEK_END)
    header = metadata.metadata
    if header.get("version") != str(VERSION):
        raise ValueError(
            f"{str(path)!r} is a recording of version {header.get('version')!r}, and this release reads version "
            f"{VERSION}. Upgrade safe_external_env."
        )
    try:
        json.loads(header["spaces"])
        return InputFile(path, size, header["writer"], int(header["part"]), int(header["began"]), header["spaces"])
    except (KeyError, ValueError):
        raise _foreign(path, "its header is damaged") from None


def _foreign(path: Path, cause: str) -> ValueError:
    return ValueError(f"Cannot read {str(path)!r} as a recording: {cause}. Move it out of the recording.")


def _records(stream: IO[bytes], position: int = 0) -> Iterator[_Place]:
    """The records that are whole. At each, the stream stands at its content."""
    size = stream.seek(0, os.SEEK_END)
    position = max(position, len(MCAP0_MAGIC))
    while True:
        stream.seek(position)
        start = stream.read(_RECORD_START.size)
        if len(start) < _RECORD_START.size:
            return
        opcode, length = _RECORD_START.unpack(start)
        end = position + _RECORD_START.size + length
        if opcode == 0 or end > size:
            return
        yield _Place(opcode, position, end)
        position = end


def _content(stream: IO[bytes], place: _Place) -> ReadDataStream:
    start = stream.seek(place.start + _RECORD_START.size)
    return ReadDataStream(io.BytesIO(stream.read(place.end - start)))


def _chunks_with_episodes(stream: IO[bytes]) -> list[_Place]:
    """Each chunk is followed by an index for each of its channels. One whose index was cut off may hold anything."""
    chunks = []
    previous = None
    for place in _records(stream):
        if place.opcode == Opcode.CHUNK:
            chunks.append(place)
        elif place.opcode == Opcode.MESSAGE_INDEX and previous == Opcode.CHUNK:
            if int.from_bytes(stream.read(2), "little") != EPISODES_CHANNEL:
                chunks.pop()
        elif place.opcode == Opcode.DATA_END:
            break
        previous = place.opcode
    return chunks


def _end_time_in_summary(stream: IO[bytes]) -> int | None:
    """From the summary, which only a finished file has."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - _FOOTER_SIZE))
    if size < 2 * _FOOTER_SIZE or not stream.read().endswith(MCAP0_MAGIC):
        return None
    footer = Footer.read(_content(stream, _Place(Opcode.FOOTER, size - _FOOTER_SIZE, size)))
    for place in _records(stream, min(footer.summary_offset_start, size)):
        if place.opcode == Opcode.SUMMARY_OFFSET:
            group = SummaryOffset.read(_content(stream, place))
            if group.group_opcode == Opcode.STATISTICS:
                end = group.group_start + group.group_length
                statistics = Statistics.read(_content(stream, _Place(Opcode.STATISTICS, group.group_start, end)))
                return int(statistics.message_end_time)
    return None
