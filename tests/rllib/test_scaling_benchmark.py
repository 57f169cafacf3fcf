"""The scaling benchmark reaches into the env, so a change there can break it."""

import pytest

from benchmarks import scaling
from safe_external_env.core.step_queue import MAX_UNREAD_STEPS

pytest.importorskip("ray")  # one_batch uses the BaseEnv.


@pytest.mark.parametrize(
    ("work", "size"),
    [
        (scaling.open_and_close, 3),
        (scaling.reap, 3),
        (scaling.wait_in_line, 3),
        (scaling.close_on_blocked_threads, 3),
        (scaling.one_batch, 3),
        (scaling.log_with_no_sampler, 2 * MAX_UNREAD_STEPS),
    ],
)
def test_each_kind_of_work_finishes(work, size):
    assert work(size) == size
