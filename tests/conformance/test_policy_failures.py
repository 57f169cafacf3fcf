"""A policy that has diverged moves no motor, and its trainer raises."""

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import SafeExternalEnvError
from testkit.clock import Call
from testkit.envs import obs

from .driving import report_of
from .places import CLIENT_REMOTE, CONNECT_LOCAL, PATIENCE, PLACES, RUNNER, SNAPSHOT, everywhere

TORQUE = spaces.Box(0, 9, (1,))
LOCAL_SNAPSHOT = CONNECT_LOCAL.behind(SNAPSHOT)


@everywhere(among=[*PLACES, CLIENT_REMOTE.behind(RUNNER), LOCAL_SNAPSHOT], slow=[SNAPSHOT, LOCAL_SNAPSHOT])
def test_nan_never_reaches_the_driver_and_the_hook_runs(place):
    def drive():
        with site.driver.episode("a") as episode:
            actions.append(episode.get_action(obs(0)))
            site.trainer.diverge()
            while True:
                actions.append(episode.get_action(obs(0)))
                episode.log_returns(1)

    actions = []
    # Leaving the site raises the trainer's error in place of any other, so the assertions come after it.
    with pytest.raises(ValueError, match=r"(?i)nan|finite"), place.open(actions=TORQUE) as site:
        driving = Call(drive)
        driving.join(PATIENCE)
        stopped_by_itself = not driving.blocked
        site.env.serving.join(PATIENCE)
    assert stopped_by_itself
    pytest.raises((SafeExternalEnvError, ValueError), driving.result)
    assert report_of(site.driver, "a").outcome == "aborted"
    assert actions and np.isfinite(actions).all()
