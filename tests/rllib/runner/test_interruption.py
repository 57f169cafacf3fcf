"""How Ctrl-C reaches remote runners. ``test_oversight.py`` has the whole algorithm."""

import pytest

from testkit.samplers import needs_runner


@needs_runner
def test_a_slow_head_fails_only_an_iteration_that_has_a_ctrl_c_to_take_back(monkeypatch):
    from safe_external_env.rllib.runner import interruption, shared_values

    def put(shared_value, value):
        if head_is_slow:
            raise TimeoutError
        values.append(value)

    monkeypatch.setattr(shared_values.SharedValue, "put", put)
    values, head_is_slow = [], True
    interruption.tell_remote_runners("night", False)
    pytest.raises(TimeoutError, interruption.tell_remote_runners, "night", True)  # It may have arrived all the same.
    pytest.raises(TimeoutError, interruption.tell_remote_runners, "night", False)
    head_is_slow = False
    interruption.tell_remote_runners("night", False), interruption.tell_remote_runners("night", False)
    assert values == [b""]
