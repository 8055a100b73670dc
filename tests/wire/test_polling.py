from kvcluster._wire.polling import Balance, Polling


class Core:
    """A fake clock, on which each offer of the core takes `pause_s`."""

    def __init__(self, num_connections):
        self.now_s, self.pause_s, balance = 1.0, 0.0, Balance()
        self._pollings = [Polling(balance, lambda: self.now_s, self._pause) for _ in range(num_connections)]

    def _pause(self):
        self.now_s += self.pause_s

    def num_polled(self, num_waits, pause_s, gap_s=0.01):
        self.pause_s, count = pause_s, 0
        for wait in range(num_waits):
            polling = self._pollings[wait % len(self._pollings)]
            polling.begin()
            count += polling.pause()
            self.now_s += gap_s
        return count


def test_polling_all_but_stops_on_a_busy_core_however_rare_the_calls_and_resumes_on_a_free_one():
    core = Core(num_connections=8)
    assert core.num_polled(2000, pause_s=3e-3) < 30
    assert core.num_polled(2000, pause_s=1e-6) >= 1800


def test_a_rare_long_pause_does_not_stop_polling():
    core = Core(num_connections=1)
    for _ in range(50):
        assert core.num_polled(1, pause_s=3e-3, gap_s=0) + core.num_polled(200, pause_s=1e-6, gap_s=0) == 201
