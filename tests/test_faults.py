import importlib.util

import pytest

from testkit import samplers
from testkit.faults import inject

ANY = ["raise", "wait", "evict"]
LIMITS = {"play": ANY, "face": ["wait"], "base_env": ANY, "runner": ["raise", "evict"], "snapshot": ANY}
CAN_EXPORT = samplers.HAS_RUNNER and all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript")))
AVAILABLE = ["play", *samplers.ALL, *(["snapshot"] if CAN_EXPORT else [])]
SLOW = [("snapshot", "raise"), ("snapshot", "evict")]
CASES = [(sampler, on_limit) for sampler in AVAILABLE for on_limit in LIMITS.get(sampler, [])]


@pytest.mark.parametrize(
    ("sampler", "on_limit"), [pytest.param(*case, marks=[pytest.mark.slow] if case in SLOW else []) for case in CASES]
)
def test_the_promises_hold_under_a_mix_of_faults(sampler, on_limit):
    faults, outcomes = inject(sampler, episodes=500, seed=1, on_limit=on_limit, rate=0.03)
    assert len(faults) >= 10
    assert outcomes["ended"] and outcomes["actions"]
    assert bool(outcomes["fallbacks"]) == (sampler in ("play", "runner", "snapshot"))
