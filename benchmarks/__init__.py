"""Run each from the repository's root, as ``python -m benchmarks.NAME``. See docs/performance.md."""

from tests.support import loopback

loopback.apply()
