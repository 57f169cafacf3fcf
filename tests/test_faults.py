import pytest

from .support import samplers
from .support.faults import inject

CASES = [
    (sampler, on_limit)
    for sampler in ("play", "face", "base_env", "runner")
    for on_limit in (["wait"] if sampler == "face" else ["raise", "wait", "evict"])
    if sampler in ("play", *samplers.ALL)
]


@pytest.mark.parametrize(("sampler", "on_limit"), CASES)
def test_the_promises_hold_under_a_mix_of_faults(sampler, on_limit):
    faults, outcomes = inject(sampler, episodes=500, seed=1, on_limit=on_limit, rate=0.03)
    assert len(faults) >= 10
    assert outcomes["ended"] and outcomes["actions"]
    assert bool(outcomes["fallbacks"]) == (sampler in ("play", "runner"))
