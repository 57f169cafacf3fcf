"""Each promise of the library, tested in every place where a driver can run. ``places`` says how to add a test."""

import pytest

pytest.register_assert_rewrite("tests.conformance.places", "testkit.conformance")
