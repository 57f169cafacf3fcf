"""Closes the envs of remote runners when their script or their Ray ends without ``algo.stop()``.

Ray kills such runners outright, and a call to one would queue behind its ``sample()``. So there are three other ways:

- A remote env holds a lifeline, an idle connection, to each process that it cannot outlive, and closes when one breaks.
- Where Ray is healthy it kills within milliseconds, too soon for that. So a script that is exiting first asks its envs
  to close, through Ray's key-value store, and waits. It also waits if the Ray that it started has died already.
- A Ray that gets the script's SIGTERM too is suspended until they have closed, by ``sigterm_watcher``.

Importing this module sets up the script's part, since the script may build no env of its own. So the script must
import an env class, or both the package and RLlib, and must not be connected by ``ray://``. A restart of Ray's head
closes the envs too.

Ray may still kill a runner before its hook has run, in these cases:

- SIGTERM reaches a Ray that the script did not start, as with ``ray stop``. End the script first.
- The script is killed outright. Use SIGTERM, or run the driver with ``connect``.
- At a SIGTERM to the group, Ray runs before it is suspended. Signal the script alone, with ``timeout --foreground``,
  systemd's ``KillMode=mixed`` or Slurm's ``--signal=B:TERM@60``.
- A wrapper script exits while Ray is suspended, and the system then sends Ray SIGHUP. Have it ``exec python``.
"""

from .runner_side import follow, in_worker
from .script_side import install, outliving_ray

__all__ = ["follow", "in_worker", "outliving_ray"]

install()
