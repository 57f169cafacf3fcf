"""The rig's end of a connection: a sampler that passes an env's steps to a server."""

from .api import PolicyClient, connect

__all__ = ["PolicyClient", "connect"]
