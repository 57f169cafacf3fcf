"""The benchmarks' schedule hides no late tick."""

import pytest

from testkit.schedule import Schedule


class Time:
    def __init__(self, oversleep):
        self.seconds, self.oversleep = 0.0, oversleep

    def now(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds + self.oversleep.pop(0)


def test_a_late_wake_up_counts_for_every_tick_that_it_covers_and_moves_no_later_one():
    time = Time(oversleep=[0.2, 2.5, 0.2, 0.2])
    schedule, served = Schedule(1, time.now, time.sleep), []
    for tick in schedule.ticks(6):
        time.seconds += 0.1
        schedule.acted()
        served.append(tick)
    assert served == [0, 3, 4, 5]
    assert list(schedule.delays) == pytest.approx([0.3, 2.6, 1.6, 0.6, 0.3, 0.3])
    assert schedule.late_share == pytest.approx(2 / 6)
    assert time.seconds == pytest.approx(6.3)
