"""Modules that a checkpoint of release 0.1.0 may name, and that have moved since.

It names whatever a script's own subclass refers to, and holds the code of our guards around that subclass's
``close`` and ``reset``. Those use ``EnvHandle.close``, ``caller_module``, ``own_method_refusal`` and ``API_PROBE``.
"""

import sys

from .. import core
from ..core import reports
from . import subclassing

for _path, _module in {"subclassing": subclassing, "lifecycle": core, "lifecycle.reports": reports}.items():
    sys.modules[f"safe_external_env.{_path}"] = _module
