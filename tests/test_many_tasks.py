import threading

from safe_external_env import play
from safe_external_env.core.threads import RESERVE_SIZE
from testkit import samplers
from testkit.crowds import Crowd, serve_a_crowd


def test_five_thousand_episodes_under_play_take_no_thread_of_their_own():
    env, before = Crowd(5_000, steps=1), threading.active_count()
    assert play(env, lambda observation: 0).ended == env.hooks == 5_000
    assert env.most_threads - before <= 3 + RESERVE_SIZE


@samplers.needs_runner
def test_tasks_share_forward_passes():
    threads, passes = serve_a_crowd(500)
    assert threads <= 4 + RESERVE_SIZE
    assert len(passes) <= 100
