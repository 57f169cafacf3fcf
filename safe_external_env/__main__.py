"""``python -m safe_external_env`` is the command ``safe-external-env``."""

import sys

from .cli import main

sys.exit(main())
