"""Every step of an env, written to MCAP files and read back.

Writing: ``recorder`` checks the argument; ``listener`` copies each call of the driver into ``events``; the thread in
``writer`` gathers those in a ``batch``, and appends that to an ``output`` file.
Reading: ``files`` reads one file; ``index`` finds the episodes; ``cursor`` collects the messages of one; ``assembly``
joins them. Both use ``layout`` and ``json_values``, which with docs/recording.md define the format.
"""

from .episodes import RecordedEpisode, RecordedSteps
from .reader import Recording, load_recording
from .recorder import Recorder, attach, prepare

__all__ = ["RecordedEpisode", "RecordedSteps", "Recorder", "Recording", "attach", "load_recording", "prepare"]
