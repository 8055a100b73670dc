import threading

from kvcluster._publisher import feed as _feed
from kvcluster._publisher.feed import Feed
from kvcluster.events import Sink
from tests.events.support import Collecting, Stuck, event
from tests.harness import wait_until


def counts(feed):
    return {name.removeprefix("num_"): value for name, value in feed.status() if value and name != "name"}


def test_each_event_has_one_outcome():
    class Picky(Sink):
        event_types = ("RemoveCache",)

        def send(self, event):
            return [None, True, False][event.id]

    feed = Feed("picky", Picky)
    feed.offer([event(0), event(1), event(2), event(3), event(4, "TrimCache")], 0)
    feed.end()
    feed.join(60)
    assert counts(feed) == {"delivered": 2, "refused": 1, "failed": 1, "skipped": 1}
    assert "IndexError" in feed.problem


def test_a_full_queue_drops_new_events_and_tells_the_sink():
    for limit in ({"max_events": 3}, {"max_bytes": 30}):
        sink = Stuck()
        feed = Feed("stuck", lambda sink=sink: sink, **limit)
        for number in range(5):
            feed.offer([event(number)], 10)
        feed.offer([event(5, "EventsDropped", num_events=100)], 10)
        assert counts(feed) == {"queued": 3, "dropped": 3}
        sink.release.set()
        wait_until(lambda sink=sink: len(sink.events) == 4)
        feed.offer([event(6)], 10)
        feed.end()
        feed.join(60)
        assert [(each.id, each.num_events) for each in sink.events] == [
            (0, None),
            (1, None),
            (2, None),
            (5, 102),
            (6, None),
        ]
        assert counts(feed) == {"delivered": 4, "dropped": 3} and sink.is_stopped


def test_stopping_does_not_wait_for_a_constructor_that_hangs():
    release = threading.Event()
    feed = Feed("hung", lambda: release.wait() and Collecting())
    feed.offer([event(0)], 0)
    feed.end()
    feed.join(0.01)
    assert counts(feed) == {"dropped": 1}
    release.set()


def test_a_sink_that_cannot_be_made_is_tried_again(monkeypatch):
    monkeypatch.setattr(_feed, "_RETRY_AFTER_S", 0.01)
    sinks = []
    feed = Feed("late", sinks.pop)
    feed.offer([event(0)], 0)
    wait_until(lambda: feed.problem)
    sinks.append(Collecting())
    wait_until(lambda: counts(feed) == {"delivered": 1})
    assert not feed.problem
    feed.end()
