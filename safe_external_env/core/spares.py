"""The old name of ``threads.RESERVE_SIZE``, until the tests have moved."""

from .threads import RESERVE_SIZE

COUNT = RESERVE_SIZE
