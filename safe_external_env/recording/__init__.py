"""Every step of an env, written to MCAP files and read back.

Writing: ``recorder`` checks the argument; ``listener`` copies each call of the driver into ``events``; the thread in
``writer`` gathers those in a ``batch``, and appends that to an ``output_file``, which ``syncer`` has the disk store.
``pacing`` keeps that thread from delaying the driver.

Reading: an ``input_file`` is made of ``blocks``; ``index`` finds the episodes; ``step_reader`` collects the messages
of one; ``assembly`` joins them. Both use ``layout`` and ``json_values``, which define the format.
"""

from .episodes import RecordedEpisode, RecordedSteps
from .reader import Recording, load_recording
from .recorder import Recorder, attach, prepare

__all__ = ["RecordedEpisode", "RecordedSteps", "Recorder", "Recording", "attach", "load_recording", "prepare"]
