"""Publishers, sinks and subscribers that are stuck, dead or badly configured."""

import socket

import numpy as np
import pytest

from kvcluster import KVClusterError
from kvcluster._core.settings.config import load_config
from tests.events.support import Collecting, PublishedCluster, Stuck, fetch, put, take_until, total
from tests.harness import LocalCluster, wait_until

SINKS = "tests.events.support:"
# 512 KiB a query, so that a few of them fill any queue.
MANY_KEYS = np.arange(1 << 16)


def test_a_stuck_or_failing_sink_holds_up_nothing_else():
    sinks = {SINKS + "Stuck": {"label": "stuck"}, SINKS + "Failing": {}, SINKS + "Collecting": {"label": "good"}}
    with PublishedCluster(event_sinks=sinks) as cluster:
        cache = cluster.cache()
        for key in range(50):
            cache.match([key])
        [warning] = wait_until(lambda: cluster.status().warnings)
        assert warning == f"the event sink {SINKS}Failing failed: SystemExit('the broker\\nis down')"
        wait_until(lambda: cluster.sink_status(SINKS + "Failing").num_failed == 51)
        assert cluster.sink_status(SINKS + "Stuck").num_queued == 51
        cluster.wait_for_metric(51, "sink_events_total", sink=SINKS + "Failing", outcome="failed")
        cache.match([50])
    good, stuck = Collecting.by_label["good"], Stuck.by_label["stuck"]
    assert [event.keys.tolist() for event in good.events[1:]] == [[key] for key in range(51)]
    assert good.is_stopped and not stuck.is_stopped
    stuck.release.set()


def test_events_wait_for_a_publisher_and_then_are_dropped_and_counted():
    with PublishedCluster() as cluster:
        cache = cluster.cache()
        with cluster.stub.subscribe() as subscription:
            cluster.publisher.stop()
            wait_until(lambda: cluster.status().publisher is None)
            put(cache, [0])
            assert [cache.match(MANY_KEYS) for _ in range(100)] == [1] * 100
            events = cluster.status().events
            assert events.num_dropped > 0 and events.num_queued + events.num_dropped == 102
            cluster.start_publisher()
            # The subscriber cannot know what it has missed.
            gap = take_until(subscription, lambda event: event.component == "subscriber")[-1]
            assert (gap.type, gap.num_events) == ("EventsDropped", 0)
            cache.match([123])
            take_until(subscription, lambda event: event.keys is not None and event.keys.tolist() == [123])
        cluster.wait_for_metric(events.num_dropped, "events_total", outcome="dropped")
        cluster.wait_for_metric(events.num_queued + 1, "events_total", outcome="published")
        # Counts do not depend on events.
        cluster.wait_for_metric(101, "queries_total")


def test_a_subscriber_that_does_not_read_is_told_what_it_missed():
    with PublishedCluster() as cluster:
        cache = cluster.cache()
        with cluster.stub.subscribe() as subscription:
            for _ in range(4):
                for _ in range(20):
                    cache.match(MANY_KEYS, is_repeat=True)
                assert cluster.publisher.drain(60)
            *queries, gap = take_until(subscription, lambda event: event.type == "EventsDropped")
        assert gap.component == "publisher" and len(queries) + gap.num_events == 80


def test_totals_and_subscribers_carry_on_through_a_failover():
    with PublishedCluster(num_managers=2) as cluster, cluster.stub.subscribe() as subscription:
        cache = cluster.cache()
        cache.match([1])
        cluster.wait_for_metric(1, "queries_total")
        old = f"manager-{cluster.crash_leader()}"
        change = take_until(subscription, lambda event: event.type == "LeaderChanged" and event.epoch > 1)[-1]
        leader = cluster.status().leader
        assert (change.leader, change.epoch) == (leader.name, leader.epoch)
        cache.match([1])
        cluster.wait_for_metric(2, "queries_total")
        cluster.wait_for_metric(1, "leader", manager=leader.name)
        text = cluster.scrape()
        assert (total(text, "leader"), total(text, "manager_up", manager=old), total(text, "epoch")) == (
            1,
            0,
            leader.epoch,
        )


def test_a_port_in_use_is_reported_and_taken_once_free():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with listener, PublishedCluster(metrics_port=port) as cluster:
        status = cluster.status()
        [warning] = status.warnings
        assert f"port {port}: Address already in use" in warning and status.publisher.metrics_url in warning
        assert "kvcluster_epoch" in fetch(status.publisher.metrics_url)
        listener.close()
        wait_until(lambda: not cluster.status().warnings)
        cluster.wait_for_metric(1, "epoch")


def test_port_0_serves_no_metrics():
    with PublishedCluster(metrics_port=0) as cluster:
        assert cluster.status().publisher.metrics_url is None


def test_subscribing_without_a_publisher_says_so():
    with LocalCluster() as cluster, pytest.raises(KVClusterError, match="publisher is not running"):
        cluster.connect(timeout_s=1).subscribe()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"event_sinks": {"no_such_module:Sink": {}}}, "cannot import the event sink no_such_module:Sink"),
        ({"event_sinks": {"json:JSONDecoder": {}}}, "must be a subclass of kvcluster.events.Sink"),
        ({"event_sinks": {"kvcluster.events:Sink": {}}}, "that defines send"),
        ({"event_sinks": {SINKS + "Collecting": {"lable": 1}}}, "unexpected keyword argument 'lable'"),
        ({"events_path": __file__}, "cannot make the events_path"),
    ],
)
def test_a_bad_setting_names_its_cause(settings, message):
    with pytest.raises(KVClusterError, match=message):
        PublishedCluster(**settings)


def test_a_sinks_name_must_have_a_class():
    with pytest.raises(ValueError, match=r"write a sink as module:Class, got 'my\.Sink'"):
        load_config(event_sinks={"my.Sink": {}})
