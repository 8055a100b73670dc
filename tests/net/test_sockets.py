"""Who gets in, and what gets a quick refusal."""

import contextlib
import pickle
import resource
import socket
import threading
from concurrent.futures import Future
from unittest import mock

import numpy as np
import pytest

from kvcluster import ClientErrorCode, Stub
from kvcluster._core.limits import MAX_FRAME_BYTES
from kvcluster._net.connection import SocketNetwork, submit
from kvcluster._net.reactor import SocketReactor
from kvcluster._net.sockets import split_address
from kvcluster._protocol import handshake
from kvcluster._protocol import messages as m
from kvcluster._protocol.frames import LENGTH, encode_frame
from kvcluster._protocol.handshake import HandshakeRefused
from tests.harness import LocalCluster, blocks_for, wait_until
from tests.net.support import Answering, ask, dial, read_to_end, serving, shake_hands, soon


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as shared:
        yield shared


@pytest.fixture(params=["manager", "pool"])
def address(request, cluster):
    return cluster.addresses[0] if request.param == "manager" else cluster.pools[0].address


@pytest.fixture
def sock(address):
    with socket.create_connection(split_address(address), 20) as connected:
        yield connected


@pytest.mark.parametrize("secret", ["", "wrong", "é🙂"])
def test_a_wrong_secret_is_refused_without_waiting_for_the_deadline(cluster, address, secret):
    with pytest.raises(HandshakeRefused, match="wrong secret"):
        dial(address, secret)
    stub = Stub(cluster.addresses, secret, timeout_s=86400)
    assert stub.get_instance_info("", "name") == (ClientErrorCode.ER_INVALID_GRPCSTATUS, None)
    assert "wrong secret" in stub.last_error
    assert stub.add_connection(cluster.addresses[0], 20_000) is ClientErrorCode.ER_CONNECT_FAIL


@pytest.mark.parametrize("proof", ["zeros", "the server's own", "an earlier connection's"])
def test_a_request_behind_a_false_proof_is_not_served(cluster, address, sock, proof):
    hello = handshake.new_hello(cluster.run.secret)
    with socket.create_connection(split_address(address), 20) as earlier:
        earlier.sendall(hello)
        recorded = handshake.proof_for(hello, earlier.recv(4096), cluster.run.secret)
    sock.sendall(hello)
    challenge = sock.recv(4096)
    assert cluster.run.secret.encode() not in hello + challenge + recorded
    false = {"zeros": bytes(32), "the server's own": challenge[-32:]}.get(proof, recorded)
    sock.sendall(false + encode_frame(m.Adopt(epoch=1)))
    assert read_to_end(sock) == b""


def test_a_stranger_is_sent_nothing(sock):
    sock.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n")
    assert read_to_end(sock) == b""


@pytest.mark.parametrize(("versions", "is_welcome"), [((1, 9), True), ((8, 9), False), ((1, 1), False)])
def test_a_version_is_agreed_or_the_mismatch_is_named(cluster, sock, versions, is_welcome):
    hello = handshake.HELLO.pack(b"kvcl", *versions, bytes(16), bytes(16))
    sock.sendall(hello)
    with contextlib.nullcontext() if is_welcome else pytest.raises(HandshakeRefused, match="protocol version 2"):
        assert handshake.proof_for(hello, sock.recv(4096), cluster.run.secret)


def test_a_cache_of_an_older_version_misses_and_says_why(cluster, monkeypatch, caplog):
    blocks = blocks_for([1], 4096)
    assert cluster.cache("older").put([1], blocks).num_stored == 1
    monkeypatch.setattr(handshake, "new_hello", lambda _: handshake.HELLO.pack(b"kvcl", 1, 1, bytes(16), bytes(16)))
    cache = cluster.cache("older", stub=cluster.connect(timeout_s=600))
    assert (cache.match([1]), cache.get([1], blocks), cache.put([1], blocks).num_failed) == (0, 0, 1)
    assert "the server speaks protocol version 2" in caplog.text


def test_an_oversized_frame_is_refused_on_its_length_alone(cluster, sock):
    shake_hands(sock, cluster.run.secret)
    sock.sendall(LENGTH.pack(MAX_FRAME_BYTES + 1))
    assert b"over the limit" in read_to_end(sock)


def test_a_pickle_is_not_loaded(cluster, sock, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "loaded"), "w")

    shake_hands(sock, cluster.run.secret)
    sock.sendall(LENGTH.pack(len(body := pickle.dumps(Marker()))) + body)
    assert b"malformed" in read_to_end(sock)
    assert list(tmp_path.iterdir()) == []


def test_a_message_for_another_role_is_refused(cluster, address):
    with dial(address, cluster.run.secret) as connection:
        assert "Change" in ask(connection, m.Change(epoch=1, freed=b"", granted=b"")).text


def test_a_client_does_not_keep_trying_an_oversized_request(cluster, monkeypatch):
    monkeypatch.setattr("kvcluster._net.connection.MAX_FRAME_BYTES", 1000)
    stub = cluster.connect(timeout_s=86400)
    code = stub.finish_write_cache("", "name", "x" * 1000, 0)
    assert code is ClientErrorCode.ER_SERVICE_INVALID_ARGUMENT
    assert "over the limit" in stub.last_error


@pytest.mark.parametrize(("max_connections", "max_files"), [(2, 65536), (4096, 4)])
def test_past_the_connection_limit_comes_a_refusal_until_one_closes(monkeypatch, max_connections, max_files):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (max_files, max_files))

    def can_connect():
        with contextlib.suppress(OSError), dial(address) as connection:
            return ask(connection, m.Done(epoch=3)) == m.Done(epoch=3)

    with serving(lambda request: request, max_connections=max_connections) as address, dial(address) as kept:
        with dial(address), pytest.raises(HandshakeRefused, match="limit of connections"):
            dial(address)
        wait_until(can_connect)
        assert ask(kept, m.Done(epoch=1)) == m.Done(epoch=1)


def test_a_peer_that_never_proves_itself_is_dropped(monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT_S", 0.0)
    with serving(lambda request: request) as address, socket.create_connection(split_address(address), 20) as silent:
        assert read_to_end(silent) == b""


def test_pipelined_frames_of_any_size_keep_their_order():
    requests = [
        m.SaveState(epoch=1, number=size, data=bytes([size % 251]) * size)
        for size in (0, 16_360, 16_384, 3, 9 << 20, 1, 1 << 20, 2)
    ]
    with serving(lambda request: request) as address, dial(address) as connection:
        for request in requests:
            connection.send(request, soon())
        assert [connection.receive(soon()) for _ in requests] == requests


def test_not_even_an_interruption_returns_while_a_helper_still_runs():
    has_begun, may_end, ended = threading.Event(), threading.Event(), []
    wait = Future.exception

    def first():
        has_begun.wait()
        raise KeyboardInterrupt

    def second():
        has_begun.set()
        ended.append(may_end.wait())

    def interrupt_once(future):
        patch.side_effect = lambda future: (may_end.set(), wait(future))
        raise KeyboardInterrupt

    try:
        with mock.patch.object(Future, "exception", autospec=True, side_effect=interrupt_once) as patch:
            with pytest.raises(KeyboardInterrupt):
                SocketNetwork().run_together([first, second])
            assert ended == [True]
    finally:
        may_end.set()


def test_a_job_whose_submission_is_interrupted_never_runs_later():
    executor, job = mock.Mock(**{"submit.side_effect": KeyboardInterrupt}), mock.Mock()
    with pytest.raises(KeyboardInterrupt):
        submit(executor, job)
    (queued,) = executor.submit.call_args.args
    queued()
    job.assert_not_called()


def test_a_connection_that_floods_takes_turns_with_the_others(monkeypatch):
    monkeypatch.setattr("kvcluster._net.channel._TURN_S", 1e-4)
    handled, has_begun, may_go_on = [], threading.Event(), threading.Event()

    def answer(request):
        has_begun.set()
        may_go_on.wait()
        handled.append(request.epoch)
        return request

    with serving(answer) as address, dial(address) as other, socket.create_connection(split_address(address)) as flood:
        shake_hands(flood, "secret")
        flood.sendall(b"".join(encode_frame(m.Done(epoch=number)) for number in range(2000)))
        has_begun.wait()
        other.send(m.Done(epoch=-1), soon())
        may_go_on.set()
        wait_until(lambda: len(handled) == 2001)
    assert handled.index(-1) < 1000
    assert [number for number in handled if number >= 0] == list(range(2000))


def test_a_channel_may_close_as_its_stream_ends():
    class Streaming(Answering):
        def on_message(self, channel, message):
            channel.send_with_bytes(m.Done(), np.zeros((0, 2), np.int64), channel.close)

    reactor = SocketReactor("127.0.0.1", "secret")
    reactor.start(Streaming(None))
    try:
        for _ in range(2):
            with dial(reactor.address) as connection:
                assert type(ask(connection, m.Heartbeat())) is m.Done
                with pytest.raises(ConnectionError):
                    connection.receive(soon())
    finally:
        reactor.stop()
