"""The records of an MCAP file, which may be cut short, damaged, rewritten by another tool or still being written.

MCAP's own readers need the index at a file's end, or else unpack every chunk, and they stop at the first damage.
"""

from __future__ import annotations

import io
import mmap
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, NamedTuple

from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.records import Chunk, Footer, Message, Statistics, SummaryOffset
from mcap.stream_reader import breakup_chunk
from mcap.writer import MCAP0_MAGIC

_RECORD_START = struct.Struct("<BQ")  # The opcode, and the length of the rest.
_CHUNK_START = struct.Struct("<9xQQ12xI")  # The first and last times, and the length of the compression's name.
_INDEX_START = struct.Struct("<9xHI")  # The channel, and the length of the entries.
_MESSAGE_START = struct.Struct("<9xH4xQ")  # The channel and the time.
_INDEX_ENTRY_SIZE = 16
_FOOTER_SIZE = _RECORD_START.size + 20 + len(MCAP0_MAGIC)
_HEAD_SIZE = 64  # Enough of a record to check its length.
_ZSTD, _ZSTD_OFFSET = b"\x04\0\0\0zstd", _CHUNK_START.size - 4  # Every chunk that we write has this name there.
_OPCODES = frozenset(Opcode)
_LARGEST_RUN = 2**20  # Bytes of messages outside chunks that make one block.


class Place(NamedTuple):
    """Where a record is, and its first bytes. ``opcode`` is None for a stretch that is no record."""

    opcode: int | None
    start: int
    end: int
    head: bytes = b""


@dataclass
class Block:
    """Messages that are read together: a chunk, or a run of messages in a file without chunks.

    Attributes:
        opcode: That of a chunk or of a message. None if the bytes cannot be read.
        times: Of its earliest and latest messages, in nanoseconds since 1970.
        channels: How many messages it has on each. Empty if only unpacking it would tell.
    """

    opcode: int | None
    start: int
    end: int
    times: tuple[int, int] | None = None
    channels: dict[int, int] = field(default_factory=dict)


class Contents(NamedTuple):
    """How many messages a file has, and the times of the earliest and the latest."""

    messages: int
    first: int
    last: int


def records(stream: IO[bytes], position: int = 0) -> Iterator[Place]:
    """Those of the data section. After damage to a record's type or length, it goes on at the next chunk."""
    size = stream.seek(0, os.SEEK_END)
    position = max(position, len(MCAP0_MAGIC))
    while position < size:
        place = _record_at(stream, position)
        if not _is_sound(place, size):
            place = Place(None, position, _next_chunk(stream, position, size))
        yield place
        if place.opcode == Opcode.DATA_END:
            return
        position = place.end


def blocks(stream: IO[bytes], position: int = 0) -> Iterator[Block]:
    """Each chunk is followed by an index for each of its channels, unless the file was written without them."""
    block = None
    for place in records(stream, position):
        if block is not None and not _extend(block, place):
            if place.opcode is None:
                block.channels = {}  # The damage may be to another of its indexes.
            yield block
            block = None
        if block is None and place.opcode in (Opcode.CHUNK, Opcode.MESSAGE, None):
            block = Block(place.opcode, place.start, place.end)
            if place.opcode == Opcode.CHUNK:
                block.times = _CHUNK_START.unpack_from(place.head)[:2]
            elif place.opcode == Opcode.MESSAGE:
                _extend(block, place)
    if block is not None:
        block.channels = {}  # The file may have been cut between two indexes.
        yield block


def unpack(stream: IO[bytes], block: Block) -> list[Message]:
    """Damage shows as an error of zstd, of struct or of MCAP."""
    if block.opcode == Opcode.CHUNK:
        chunk = Chunk.read(content(stream, Place(block.opcode, block.start, block.end)))
    elif block.opcode == Opcode.MESSAGE:
        stream.seek(block.start)
        data = stream.read(block.end - block.start)
        chunk = Chunk("", data, 0, 0, uncompressed_crc=0, uncompressed_size=len(data))
    else:
        raise ValueError("it is no MCAP record")
    return [record for record in breakup_chunk(chunk, validate_crc=True) if isinstance(record, Message)]


def content(stream: IO[bytes], place: Place) -> ReadDataStream:
    start = stream.seek(place.start + _RECORD_START.size)
    return ReadDataStream(io.BytesIO(stream.read(place.end - start)))


def contents_in_summary(stream: IO[bytes]) -> Contents | None:
    """None if the file was not finished, or its summary is damaged."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - _FOOTER_SIZE))
    if size < 2 * _FOOTER_SIZE or not stream.read().endswith(MCAP0_MAGIC):
        return None
    try:
        position = Footer.read(content(stream, _record_at(stream, size - _FOOTER_SIZE))).summary_offset_start
        while (place := _record_at(stream, position)).opcode == Opcode.SUMMARY_OFFSET:
            group = SummaryOffset.read(content(stream, place))
            if group.group_opcode == Opcode.STATISTICS:
                found = Statistics.read(content(stream, _record_at(stream, group.group_start)))
                return Contents(found.message_count, found.message_start_time, found.message_end_time)
            position = place.end
    except Exception:
        pass  # The blocks tell the same, more slowly.
    return None


def _record_at(stream: IO[bytes], position: int) -> Place:
    stream.seek(position)
    head = stream.read(_HEAD_SIZE).ljust(_HEAD_SIZE, b"\0")
    opcode, length = _RECORD_START.unpack_from(head)
    return Place(opcode, position, position + _RECORD_START.size + length, head)


def _is_sound(place: Place, size: int) -> bool:
    """No checksum covers a record's type and length. But in those that we write, the fields give the length too."""
    length = place.end - place.start
    if place.opcode not in _OPCODES or place.end > size:
        return False
    if place.opcode == Opcode.CHUNK:
        data_at = _CHUNK_START.size + _CHUNK_START.unpack_from(place.head)[2] + 8
        return bool(length == data_at + int.from_bytes(place.head[data_at - 8 : data_at], "little"))
    if place.opcode == Opcode.MESSAGE_INDEX:
        return bool(length == _INDEX_START.size + _INDEX_START.unpack_from(place.head)[1])
    if place.opcode in (Opcode.HEADER, Opcode.METADATA):  # Two fields, each after its length.
        second_at = _RECORD_START.size + 4 + _length_at(place, _RECORD_START.size)
        if second_at + 4 <= _HEAD_SIZE:
            return length == second_at + 4 + _length_at(place, second_at)
    if place.opcode == Opcode.DATA_END:
        return length == _RECORD_START.size + 4
    return not place.head.startswith(_ZSTD, _ZSTD_OFFSET, length)


def _length_at(place: Place, offset: int) -> int:
    return int.from_bytes(place.head[offset : offset + 4], "little")


def _next_chunk(stream: IO[bytes], position: int, size: int) -> int:
    """The position of the first sound chunk after ``position``; or ``size``."""
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while (found := data.find(_ZSTD, position + _ZSTD_OFFSET + 1, size)) >= 0:
            position = found - _ZSTD_OFFSET
            place = _record_at(stream, position)
            if place.opcode == Opcode.CHUNK and _is_sound(place, size):
                return position
    return size


def _extend(block: Block, place: Place) -> bool:
    """Add the record to the block, if it belongs to it."""
    if (block.opcode, place.opcode) == (Opcode.CHUNK, Opcode.MESSAGE_INDEX):
        channel, length = _INDEX_START.unpack_from(place.head)
        if length:
            block.channels[channel] = length // _INDEX_ENTRY_SIZE
        return True
    if block.opcode == place.opcode == Opcode.MESSAGE and place.start - block.start < _LARGEST_RUN:
        channel, time = _MESSAGE_START.unpack_from(place.head)
        first, last = block.times or (time, time)
        block.end, block.times = place.end, (min(first, time), max(last, time))
        block.channels[channel] = block.channels.get(channel, 0) + 1
        return True
    return False
