"""The earlier name of ``LoopWaker``, until the client uses that."""

from .loop_waker import LoopWaker


class Doorbell(LoopWaker):
    ring = LoopWaker.wake
