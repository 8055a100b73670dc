import pytest

from kvcluster._net.polling import Polling


class Core:
    """A fake clock, on which each offer of the core takes `pause_s`."""

    def __init__(self):
        self.now_s, self.pause_s = 1.0, 0.0
        self._polling = Polling(lambda: self.now_s, self._pause)

    def _pause(self):
        self.now_s += self.pause_s

    def num_polled(self, num_waits, pause_s=1e-6, reply_s=30e-6):
        self.pause_s, count = pause_s, 0
        for _ in range(num_waits):
            started_s = self.now_s
            self._polling.poll(lambda _, due_s=started_s + reply_s: ["reply"] * (self.now_s >= due_s))
            count += self.now_s > started_s
        return count


@pytest.mark.parametrize("in_vain", [{"pause_s": 3e-3}, {"pause_s": 40e-6}, {"reply_s": 1e-3}])
def test_polling_all_but_stops_on_a_busy_core_or_for_slow_replies_and_resumes_when_it_pays(in_vain):
    core = Core()
    assert core.num_polled(2000, **in_vain) < 20
    assert core.num_polled(2000) >= 1700


def test_a_rare_long_pause_does_not_stop_polling():
    core = Core()
    for _ in range(50):
        assert core.num_polled(1, pause_s=3e-3) + core.num_polled(20) == 21
