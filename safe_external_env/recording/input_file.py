"""One file of a recording: its header, and its messages about episodes and steps.

Messages are told apart by how they begin. A tool that rewrites a file may number its channels anew, or add its own.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import io
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from mcap.opcode import Opcode
from mcap.records import Message, Metadata
from mcap.writer import MCAP0_MAGIC

from ..core.notices import logger
from . import blocks, json_values
from .blocks import Block, Contents
from .layout import HEADER_NAME, VERSION, Layout

_ABOUT_AN_EPISODE = re.compile(rb'\{"episode":\d+,"id":')
_ABOUT_A_STEP = re.compile(rb'\{"episode":(\d+),"step":')


class StepBlock(NamedTuple):
    """The timestamp and the JSON of each message about a step, by its episode's key. None if the block is damaged."""

    start: int
    end: int
    steps: dict[int, list[tuple[int, bytes]]] | None


class Timeline:
    """Which part of a file has the messages of a given time, in whatever order a tool has put them."""

    def __init__(self, found: list[Block]) -> None:
        timed = [(block.start, *block.times) for block in found if block.times is not None]
        self._starts = [start for start, _, _ in timed]
        self._latest_so_far = list(itertools.accumulate((last for _, _, last in timed), max))
        self._earliest_to_come = list(itertools.accumulate((first for _, first, _ in reversed(timed)), min))[::-1]

    def first_block(self, timestamp: int) -> int:
        """No block before this position has a message of that time or later."""
        return self._starts[min(bisect.bisect_left(self._latest_so_far, timestamp), len(self._starts) - 1)]

    def last_block(self, timestamp: int) -> int:
        """No block after this position has a message of that time or earlier."""
        return self._starts[max(bisect.bisect_right(self._earliest_to_come, timestamp) - 1, 0)]


@dataclass(eq=False)
class InputFile:
    """It holds no handle, so the file may be deleted at any time. It is then empty.

    Attributes:
        part: Its number among the files of its ``writer``.
        follows: The ``part`` of the file that was written before it. None in a file of release 0.3.0.
        began: The time of its first event, in nanoseconds since 1970.
    """

    path: Path
    writer: str
    part: int
    follows: int | None
    began: int
    layout: Layout

    def episode_messages(self) -> tuple[list[tuple[int, dict[str, Any]]], Timeline]:
        """Each message about an episode, with the position of its block. Blocks of steps alone stay packed."""
        found, channel = [], None
        with self._open() as stream:
            all_blocks = list(blocks.blocks(stream))
            for block in all_blocks:
                if channel is not None and block.channels and channel not in block.channels:
                    continue
                for message in self._unpack(stream, block) or ():
                    if _ABOUT_AN_EPISODE.match(message.data):
                        channel = message.channel_id
                        found.append((block.start, json.loads(message.data)))
        return found, Timeline(all_blocks)

    def step_block(self, position: int) -> StepBlock | None:
        """The first block at or after ``position``, if there is one."""
        with self._open() as stream:
            block = next(blocks.blocks(stream, position), None)
            if block is None:
                return None
            messages = self._unpack(stream, block)
        if messages is None:
            return StepBlock(block.start, block.end, None)
        steps: dict[int, list[tuple[int, bytes]]] = {}
        for message in messages:
            if match := _ABOUT_A_STEP.match(message.data):
                steps.setdefault(int(match[1]), []).append((message.log_time, message.data))
        return StepBlock(block.start, block.end, steps)

    def contents(self) -> Contents:
        """Its ``first`` is before ``began`` if the machine's clock was set back."""
        with self._open() as stream:
            contents = blocks.contents_in_summary(stream)
            if contents is None:
                found = list(blocks.blocks(stream))
                times = [self.began, *(time for block in found for time in block.times or ())]
                contents = Contents(sum(sum(block.channels.values()) for block in found), min(times), max(times))
        return contents

    def _open(self) -> IO[bytes]:
        try:
            return self.path.open("rb")
        except FileNotFoundError:  # Its recorder has a bound, and has deleted it.
            return io.BytesIO()

    def _unpack(self, stream: IO[bytes], block: Block) -> list[Message] | None:
        try:
            return blocks.unpack(stream, block)
        except Exception as error:
            cut_short = block.opcode is None and block.end >= stream.seek(0, io.SEEK_END)
            if not cut_short:  # That is how a file looks while it is written, and after a kill.
                logger.warning("Skipping a damaged part of %r at byte %d: %r", str(self.path), block.start, error)
            return None


def open_file(path: Path) -> InputFile | None:
    """None if the file ends before its header does, and so holds nothing.

    Raises:
        ValueError: It is not a recording, or one of a later version.
    """
    with path.open("rb") as stream:
        magic = stream.read(len(MCAP0_MAGIC))
        if not MCAP0_MAGIC.startswith(magic.rstrip(b"\0")):  # A power cut can leave zeros in place of data.
            raise _unreadable(path, "it is not an MCAP file")
        headers, has_data = _headers(stream)
    if not has_data:
        return None
    if not headers:
        raise _unreadable(path, "it is an MCAP file that another program wrote, or its header is gone")
    if len(headers) > 1:  # The episodes' keys would clash.
        raise _unreadable(path, "it was merged from several files, which can only be read side by side")
    (header,) = headers
    if header.get("version", str(VERSION)) != str(VERSION):
        raise ValueError(
            f"{str(path)!r} is a recording of version {header['version']!r}, and this release reads version "
            f"{VERSION}. Upgrade safe_external_env."
        )
    try:
        part, follows = int(header["part"]), int(header["follows"]) if "follows" in header else None
        return InputFile(path, header["writer"], part, follows, int(header["began"]), _layout(header["spaces"]))
    except Exception as error:
        raise _unreadable(path, f"its header is damaged ({error!r})") from None


def _headers(stream: IO[bytes]) -> tuple[list[dict[str, str]], bool]:
    """Our metadata, which another tool may have moved to the end; and whether the file goes on to its data."""
    headers, has_data = [], False
    for place in blocks.records(stream):
        if place.opcode == Opcode.METADATA:
            with contextlib.suppress(Exception):  # If it is damaged, the file has no header.
                metadata = Metadata.read(blocks.content(stream, place))
                if metadata.name == HEADER_NAME:
                    headers.append(metadata.metadata)
        has_data = has_data or place.opcode in (Opcode.CHUNK, Opcode.MESSAGE, Opcode.DATA_END)
        if headers and has_data:
            break
    return headers, has_data


@functools.lru_cache(maxsize=8)
def _layout(spaces: str) -> Layout:
    return Layout(json_values.restore(json.loads(spaces)))


def _unreadable(path: Path, cause: str) -> ValueError:
    return ValueError(f"Cannot read {str(path)!r} as a recording: {cause}. Move it out of the recording.")
