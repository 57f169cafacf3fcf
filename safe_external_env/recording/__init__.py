"""Every step of an env, written to MCAP files and read back."""

from .episodes import RecordedEpisode, RecordedSteps

__all__ = ["RecordedEpisode", "RecordedSteps"]
