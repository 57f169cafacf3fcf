import pytest

from safe_external_env import UnsupportedError, warm_start
from testkit.samplers import HAS_RAY, HAS_RUNNER


@pytest.mark.skipif(HAS_RUNNER, reason="this Ray is served")
def test_an_old_ray_or_none_is_refused_with_the_remedy():
    remedy = "Upgrade Ray" if HAS_RAY else "Run it on the trainer"
    pytest.raises(UnsupportedError, warm_start, object(), "runs/").match(f"Ray 2.53 or later. {remedy}")
