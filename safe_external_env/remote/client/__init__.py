"""The rig's end of the link: a sampler that passes an env's steps to a server."""

from .api import PolicyClient, connect

__all__ = ["PolicyClient", "connect"]
