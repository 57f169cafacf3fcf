import pytest

from testkit import motor
from testkit.faults import CASES, inject

SLOW = [("snapshot", "raise"), ("snapshot", "evict")]


@pytest.mark.parametrize(
    ("sampler", "on_limit"), [pytest.param(*case, marks=[pytest.mark.slow] if case in SLOW else []) for case in CASES]
)
def test_the_promises_hold_under_a_mix_of_faults(sampler, on_limit):
    faults, outcomes = inject(sampler, episodes=500, seed=1, on_limit=on_limit, rate=0.03)
    assert len(faults) >= 10
    assert outcomes["ended"] and outcomes["actions"]
    assert bool(outcomes["fallbacks"]) == (sampler in ("play", "runner", "snapshot"))


@pytest.mark.parametrize("second_call", [True, False])
def test_a_faulty_motor_is_left_on_only_if_it_ignores_the_second_call_of_stop(second_call):
    events = motor.strike(episodes=240, second_call=second_call)
    assert all(events[event] for event in (*motor.FAULTS, motor.OVERTOOK))
    assert (events[motor.LEFT_ON] == 0, events[motor.STOPPED_UNAWARES]) == (second_call, 0)
