import os
import socket

import pytest

from kvcluster._net.polling import Balance, Polling, is_peer_on_this_core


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


def test_a_sender_on_the_same_core_is_noticed():
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("needs two cores")
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as sender:
        receiver = listener.accept()[0]
        try:
            os.sched_setaffinity(0, cores[:1])
            sender.sendall(b"x")
            assert receiver.recv(1) == b"x"
            assert is_peer_on_this_core(receiver)
            os.sched_setaffinity(0, cores[1:2])
            assert not is_peer_on_this_core(receiver)
        finally:
            os.sched_setaffinity(0, cores)
            receiver.close()
