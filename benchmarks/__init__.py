"""Run each from the repository's root, as ``python -m benchmarks.NAME``. See docs/performance.md."""

from testkit import loopback

loopback.apply()
