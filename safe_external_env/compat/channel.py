"""The earlier name of ``keywords``, until the server uses the ``DriverPort``."""

from ..keywords import call

__all__ = ["call"]
