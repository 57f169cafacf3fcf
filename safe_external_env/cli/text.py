"""Text for a terminal. Names and reasons come from other people's programs, and must not act on it."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence

from ..core.notices import printable


def plain(text: object) -> str:
    """One line, with escape codes and line breaks spelled out."""
    return printable(str(text))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Columns that are aligned on the left. Every cell goes through ``plain``."""
    lines = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines)]
    padded = ([cell + " " * (width - _width(cell)) for cell, width in zip(line, widths)] for line in lines)
    return "\n".join("  ".join(line).rstrip() for line in padded)


def _width(text: str) -> int:
    """In a terminal, a Chinese character takes two columns, and a combining accent none."""
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    combining = sum(unicodedata.combining(char) > 0 for char in text)
    return len(text) + wide - combining
