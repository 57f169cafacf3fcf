"""The trainer's end of a connection: an env whose episodes are driven by clients."""

from .env import MultiAgentPolicyServer, PolicyServer

__all__ = ["MultiAgentPolicyServer", "PolicyServer"]
