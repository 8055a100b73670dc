"""Seeds, names and fixed ports, without Ray. The resolver is a table."""

import socket
import threading

import pytest

import kvcluster
from kvcluster import ClientErrorCode, KVClusterError
from tests.events.support import PublishedCluster
from tests.faults.client import NUM_BLOCKS, get, open_cache, put
from tests.harness import LocalCluster, wait_until

OK = ClientErrorCode.ER_OK


@pytest.fixture
def records(monkeypatch):
    """Each name's hosts, or an event for which its look-up waits."""
    table, real = {}, socket.getaddrinfo

    def getaddrinfo(host, port, *arguments, **options):
        if not host.endswith(".test"):
            return real(host, port, *arguments, **options)
        if isinstance(table.get(host), threading.Event):
            table[host].wait()
        if not isinstance(table.get(host), list):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (record, 0)) for record in table[host]]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return table


def connect(cluster, address, secret=None, timeout_s=20):
    return kvcluster.connect(address=address, secret=secret or cluster.run.secret, timeout_s=timeout_s)


def port_of(service):
    return int(service.address.rpartition(":")[2])


def test_a_pool_or_the_publisher_names_the_managers_to_admins_and_groups():
    with PublishedCluster(groups={"chat": {}}) as cluster:
        for seed in (cluster.pools[0], cluster.publisher):
            assert connect(cluster, seed.address).get_cluster_info()[0] == OK
            stub = connect(cluster, seed.address, cluster.admin.group_secret("chat"))
            assert not put(open_cache(stub, group="chat", timeout_s=20), 1).num_failed
        stranger = connect(cluster, cluster.pools[0].address, "wrong")
        assert stranger.get_cluster_info()[0] != OK and "wrong secret" in stranger.last_error


def test_a_client_follows_its_name_to_a_new_run(records):
    with LocalCluster() as first:
        port, secret = port_of(first.pools[0]), first.run.secret
        stub = connect(first, f"cache.test:{port}", timeout_s=0.5)
        wait_until(lambda: stub.get_cluster_info()[0] != OK and "cannot resolve cache.test" in stub.last_error)
        records["cache.test"] = ["127.0.0.3", "127.0.0.1", "127.0.0.2"]
        cache = open_cache(stub)
        wait_until(lambda: not put(cache, 1).num_failed)
    assert get(cache, 1) == 0
    with LocalCluster(secret=secret, pool_port=port):
        wait_until(lambda: not put(cache, 2).num_failed)
        assert [get(cache, prefix) for prefix in (1, 2)] == [0, NUM_BLOCKS]


def test_a_resolver_that_hangs_holds_up_no_call_and_no_other_seed(records):
    records["slow.test"] = released = threading.Event()
    try:
        with LocalCluster() as cluster:
            stub = connect(cluster, "slow.test:1", timeout_s=0.1)
            for _ in range(3):
                assert stub.get_cluster_info()[0] != OK and "slow.test" in stub.last_error
                assert stub.add_connection("slow.test:2", 10) != OK and "resolving slow.test" in stub.last_error
            assert [thread.name for thread in threading.enumerate()].count("kvcluster-resolve") == 1
            assert connect(cluster, f"slow.test:1,{cluster.addresses[0]}").get_cluster_info()[0] == OK
    finally:
        released.set()


@pytest.mark.parametrize("setting", ["pool_port", "manager_port"])
def test_a_fixed_port_is_used_or_named_if_it_is_taken(setting):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(KVClusterError, match=rf"127.0.0.1:{port} \({setting}\): Address already in use"):
            LocalCluster(**{setting: port})
    with LocalCluster(**{setting: port}) as cluster:
        assert port_of((cluster.pools if setting == "pool_port" else cluster.managers)[0]) == port
