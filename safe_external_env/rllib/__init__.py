"""Everything that imports Ray, or knows how one version of it differs from another.

Importing this imports RLlib, if it is installed, and puts the ``wraps`` in place.
"""

from . import versions

if versions.RAY:
    from . import wraps
    from .exit import job_exit  # noqa: F401  The script needs its part of this, though it may build no env.

    wraps.install()
