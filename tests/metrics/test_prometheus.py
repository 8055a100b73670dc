"""A real Prometheus, with the configuration that kvcluster ships, beside a cluster on Ray."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import psutil
import pytest
import ray

import kvcluster
from kvcluster._ray.private_ray.local import LocalRay
from kvcluster._workloads.fleet.chat import generate_chats
from kvcluster._workloads.replay.options import ReplayOptions
from kvcluster._workloads.replay.run import Replay
from tests.events.support import fetch, take_until
from tests.harness import free_port
from tests.ray.support import BLOCK_BYTES, blocks, is_running, open_cache, shm_folder, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Debian's prometheus")]


class Prometheus:
    def __init__(self, folder, port):
        self.folder, self.port, self.started_s = folder, port, time.time()

    def query(self, expression):
        """The values now, with Grafana's variables set as for all of this server's life."""
        window = f"{int(time.time() - self.started_s) + 1}s"
        variables = {"$__rate_interval": window, "$__range": window, "$cluster": "default"}
        for name, value in (variables | {"$instance_id": ".*", "$node_id": ".*"}).items():
            expression = expression.replace(name, value)
        url = f"http://127.0.0.1:{self.port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        values = [float(series["value"][1]) for series in json.loads(fetch(url))["data"]["result"]]
        return [value for value in values if value == value]

    def is_scraping(self):
        with contextlib.suppress(OSError):
            return self.query("kvcluster_capacity_bytes")

    def panels(self):
        dashboards = [json.loads(path.read_text()) for path in (self.folder / "grafana" / "dashboards").iterdir()]
        return {(dashboard["uid"], panel["title"]): panel for dashboard in dashboards for panel in dashboard["panels"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("monitoring")


@pytest.fixture(scope="module")
def cluster(folder):
    settings = {
        "memory_bytes": "4MiB",
        "metrics_port": free_port(),
        "events_path": str(folder / "events"),
        "event_sinks": {"tests.events.support:FileSink": {"path": str(folder / "epochs")}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        with LocalRay(), shm_folder() as shm, kvcluster.start(shm_path=str(shm), **settings) as cluster:
            yield cluster


@pytest.fixture(scope="module")
def prometheus(cluster, folder):
    subprocess.run([sys.executable, "-m", "kvcluster", "dashboards", folder], check=True)
    config = folder / "prometheus" / "prometheus.yml"
    text = config.read_text().replace(f":{kvcluster.Config().metrics_port}", f":{cluster.config.metrics_port}")
    config.write_text(text.replace("scrape_interval: 5s", "scrape_interval: 1s"))
    server = Prometheus(folder, free_port())
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'tsdb'}"]
    with subprocess.Popen(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{server.port}"]) as process:
        try:
            wait_for(server.is_scraping)
            yield server
        finally:
            process.kill()


def test_every_panel_has_data_through_a_replay_and_a_failover(cluster, prometheus):
    requests, first, killed = generate_chats(3000, seed=0), cluster.status(), []

    class Watched(Replay):
        def _drive(self, load, requests):
            # Prometheus can only see the increase of a counter that it has seen before.
            wait_for(lambda: prometheus.query("kvcluster_queries_total"))
            return super()._drive(load, requests)

    def kill_the_leader_midway(_text, fraction):
        if not killed and fraction > 0.4:
            # A killed leader takes the counts that it has not sent yet with it, which are few.
            killed.append(os.kill(first.leader.pid, signal.SIGKILL))

    report = Watched(ReplayOptions(cluster="default"), cluster, None, kill_the_leader_midway).run(requests)
    assert report.elections >= 1 and report.wrong_blocks == 0 and report.hit_rate > 0.05

    panels = prometheus.panels()
    [hit_rate] = panels["kvcluster-overview", "Hit rate"]["targets"]
    wait_for(lambda: prometheus.query("kvcluster_queries_total") == [pytest.approx(len(requests), rel=0.15)])
    wait_for(lambda: prometheus.query(hit_rate["expr"]) == [pytest.approx(report.hit_rate, abs=0.01)])
    wait_for(lambda: prometheus.query("kvcluster_live_hit_ratio"))
    wait_for(lambda: prometheus.query("sum(kvcluster_manager_up)") == [2])
    assert prometheus.query("kvcluster_epoch") == [cluster.status().leader.epoch]
    # The replay has removed its instance, and that instance's gauges go with it.
    open_cache(kvcluster.connect(), "resident").put([1], blocks(1))
    wait_for(lambda: prometheus.query("kvcluster_instance_used_bytes") == [BLOCK_BYTES])
    queries = [(name, target["expr"]) for name, panel in panels.items() for target in panel["targets"]]
    assert len(panels) > 40 and [name for name, query in queries if not prometheus.query(query)] == []


def test_a_stopped_publisher_delays_nothing_and_a_killed_one_returns_at_its_address(cluster, prometheus):
    stub, pid = kvcluster.connect(), ray.get(cluster.publisher.ready.remote())
    cache = open_cache(stub, "later")
    assert cluster.status().publisher.pid == pid
    wait_for(lambda: all(os.getpriority(os.PRIO_PROCESS, thread.id) > 0 for thread in psutil.Process(pid).threads()))
    with stub.subscribe() as subscription:
        os.kill(pid, signal.SIGSTOP)
        try:
            # 125 MiB of keys are far more than the leader's queue and the socket's buffers hold together.
            for _ in range(1000):
                cache.match(range(1 << 14))
            assert cache.counters.num_faults == 0 and cluster.status().events.num_dropped > 0
        finally:
            os.kill(pid, signal.SIGKILL)
        take_until(subscription, lambda event: event.component == "subscriber")
    assert wait_for(lambda: cluster.status().publisher).pid != pid
    wait_for(lambda: prometheus.query('kvcluster_events_total{outcome="dropped"} > 0'))

    ray.kill(cluster.publisher)
    wait_for(lambda: prometheus.query('kvcluster_events_total{outcome="dropped"} == 0'))


def test_down_delivers_the_last_events_and_stops_the_sinks(cluster, folder):
    status = wait_for(lambda: (status := cluster.status()).publisher and status)
    open_cache(kvcluster.connect(), "last").match([42])
    cluster.down()
    last_line = max((folder / "events").iterdir()).read_text().splitlines()[-1]
    assert (json.loads(last_line)["source"], json.loads(last_line)["keys"]) == ("last", [42])
    lines = (folder / "epochs").read_text().split()
    assert (lines[0], lines[-1]) == ("1", "stopped")
    wait_for(lambda: not is_running(status.publisher.pid))


def test_a_sink_that_cannot_be_imported_stops_the_start(cluster):
    with pytest.raises(kvcluster.KVClusterError, match=r"publisher .* cannot import the event sink missing:Sink"):
        kvcluster.start(name="bad", memory_bytes="1MiB", num_managers=1, event_sinks={"missing:Sink": {}})
