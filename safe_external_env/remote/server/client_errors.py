"""The env's errors, worded for one client: with the ids that it chose, and with none of another client's."""

from __future__ import annotations

from ... import errors
from ...core.capabilities import Feature
from ...core.reports import Outcome
from ...errors import (
    EpisodeClosedError,
    InvalidStepError,
    SafeExternalEnvError,
    TooManyEpisodesError,
    UnsupportedError,
)
from ...samplers.interface import STOPS
from .remote_driver import RemoteDriver

_ID_START = "client-"
_LONGEST_MESSAGE = 2000


def is_clients_doing(error: Exception) -> bool:
    """False for a fault of the server, such as a bug in an override.

    The server's own stop is never sent as an error. If an override lets another env's stop through, that is a
    fault too: the client would take it for its own env's, and end.
    """
    return isinstance(error, (SafeExternalEnvError, TypeError, ValueError, OverflowError)) and not isinstance(
        error, STOPS
    )


class ClientErrors:
    """For one connection. In the env, its episodes' ids begin with its number, so it can name no other's."""

    def __init__(self, connection_number: int, driver: RemoteDriver) -> None:
        self._prefix = f"{_ID_START}{connection_number}/"
        self._driver = driver

    def id_in_env(self, name: str) -> str:
        return self._prefix + name

    def error(self, error: Exception, name: str, open_episodes: int) -> SafeExternalEnvError:
        """A new error for a request about the episode ``name``. The old one's traceback keeps the request alive."""
        if not is_clients_doing(error):
            return SafeExternalEnvError(f"The server raised {type(error).__name__}. Its log has the traceback.")
        limit = self._driver.max_concurrent
        if isinstance(error, TooManyEpisodesError) and not error.paused and limit is not None:
            return TooManyEpisodesError(
                f"Too many concurrent episodes: the server has max_concurrent={limit} for all its clients, and this "
                f"one holds {open_episodes}. End each episode; or give the server a higher max_concurrent, or "
                "on_limit='wait'."
            )
        if isinstance(error, EpisodeClosedError) and error.outcome is not None:
            reason = self.reason(error.outcome, error.reason, name)
            return EpisodeClosedError(
                f"Episode {name!r} has already completed: it was {error.outcome} {reason}. Start a new episode, with "
                "a new id."
            )
        if isinstance(error, EpisodeClosedError) and error.episode_id is not None:
            return EpisodeClosedError(
                f"Episode {name!r} not found: this connection did not start it, or it closed long ago. An episode "
                "belongs to the connection that started it, and no other client can step it."
            )
        if isinstance(error, UnsupportedError) and error.feature is Feature.CONCURRENT_EPISODES:
            return UnsupportedError(self._driver.refusal(error.feature))
        worded = _public_class(error)(self._without_other_ids(str(error), name))
        if isinstance(error, TooManyEpisodesError) and isinstance(worded, TooManyEpisodesError):
            worded.paused = error.paused
        return worded

    def reason(self, outcome: Outcome, reason: str, name: str) -> str:
        """The end of the sentence "It was aborted ..."."""
        if outcome is Outcome.EVICTED:
            return "to make room for another episode"
        return self._without_other_ids(reason, name).rstrip(".")

    def _without_other_ids(self, text: str, name: str) -> str:
        """For text that has no data to word it from. An error of the user's policy may quote any episode's id."""
        text = text[:_LONGEST_MESSAGE].replace(self._prefix, "")
        own_name = repr(name)  # The client may have chosen one that looks like an id in the env.
        other_id_at = text.replace(own_name, " " * len(own_name)).find(_ID_START)
        return text if other_id_at < 0 else text[:other_id_at] + "<another client's episode>..."


def _public_class(error: Exception) -> type[SafeExternalEnvError]:
    """A client knows only the library's own classes, by name."""
    for cls in type(error).__mro__:
        if issubclass(cls, SafeExternalEnvError) and cls in vars(errors).values():
            return cls
    return InvalidStepError
