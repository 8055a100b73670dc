"""The manager's queue, against a publisher that reads, stalls and dies at random."""

from random import Random
from types import SimpleNamespace

import pytest

from kvcluster._manager.telemetry.outbox import Outbox
from kvcluster._protocol import messages as m
from kvcluster._protocol.telemetry import Elected, Gap, decode_batch

MAX_BYTES = 1 << 19


class Channel:
    def __init__(self):
        self.backlog_bytes, self.unread = 0, []

    def send(self, message):
        self.unread.append(decode_batch(message.batch))

    def close(self):
        self.unread.clear()


def counts(outbox):
    status = SimpleNamespace(warnings=[])
    outbox.describe(status)
    return status.events


@pytest.mark.parametrize("seed", range(20))
def test_every_event_is_published_in_order_or_counted_in_a_gap(seed):
    random, outbox = Random(seed), Outbox(SimpleNamespace(now_s=lambda: 0.0, wall_s=lambda: 0.0), MAX_BYTES)
    channel, received, num_added = Channel(), [], 0

    def read():
        while channel.unread:
            received.extend(channel.unread.pop(0).records)
            outbox.on_message(channel, m.Done())

    for _ in range(300):
        step = random.choices(["add", "tick", "work", "read", "stall", "die", "tap"], [6, 4, 8, 2, 1, 1, 3])[0]
        if step == "add":
            for _ in range(random.choice([1, 10, 400])):
                outbox.add(Elected(0.0, num_added, ""), random.choice([0, 0, 4000]))
                num_added += 1
        elif step == "tick":
            outbox.on_tick(1, True)
        elif step == "work":
            num_unread = len(channel.unread)
            assert outbox.work() == (len(channel.unread) > num_unread)
            assert not channel.backlog_bytes or len(channel.unread) == num_unread
        elif step == "read":
            read()
        elif step == "stall":
            channel.backlog_bytes ^= 1
        elif step == "die":
            outbox.on_close(channel)
            channel = Channel()
        else:
            outbox.on_message(channel, m.PollTelemetry(number=0, status_json=""))
        events = counts(outbox)
        assert events.num_queued + events.num_published + events.num_dropped == num_added
        assert events.num_queued <= MAX_BYTES // 512 + 256 * (1 + len(channel.unread))

    channel.backlog_bytes = 0
    outbox.on_message(channel, m.PollTelemetry(number=0, status_json=""))
    for _ in range(4):
        outbox.on_tick(1, True)
        read()
        while outbox.work():
            read()
    numbers = [record.epoch for record in received if isinstance(record, Elected)]
    num_in_gaps = sum(record.num_events for record in received if isinstance(record, Gap))
    assert numbers == sorted(set(numbers)) and len(numbers) + num_in_gaps == num_added
    assert counts(outbox).model_dump() == {"num_queued": 0, "num_published": len(numbers), "num_dropped": num_in_gaps}


def test_clients_counts_do_not_hold_back_the_leaders_own():
    outbox, channel = Outbox(SimpleNamespace(now_s=lambda: 0.0)), Channel()
    assert not outbox.wants_counts
    outbox.on_message(channel, m.PollTelemetry(number=0, status_json=""))
    outbox.forward("model", b"client")
    assert outbox.wants_counts
    outbox.add_counts(b"own")
    outbox.on_tick(1, True)
    assert outbox.work()
    assert channel.unread[0].changes == [("model", b"client"), ("", b"own")]


def test_an_ended_term_sends_its_last_counts_but_no_gauges_or_claims():
    outbox, channel = Outbox(SimpleNamespace(now_s=lambda: 0.0)), Channel()
    outbox.on_message(channel, m.PollTelemetry(number=0, status_json=""))
    outbox.set_claims([b"claim"])
    outbox.on_tick(1, True, [(0, "", "", 1)])
    outbox.add_counts(b"last")
    outbox.on_term_change()
    outbox.on_tick(2, False)
    assert outbox.work()
    (batch,) = channel.unread
    assert (batch.changes, batch.gauges, batch.claims) == ([("", b"last")], [], None)
