"""The compiled step, and look-ups in slices. Both must do just what Python does with a whole look-up."""

import socket
from random import Random
from unittest import mock

import msgspec
import numpy as np
import pytest

from kvcluster import ClientErrorCode, Config, GroupConfig, QueryType, Stub
from kvcluster._client.instances import define_instance
from kvcluster._core.group_secrets import ADMIN_CLAIM, claim_of
from kvcluster._core.records import ROW
from kvcluster._manager.consensus.lease import LEASE_S
from kvcluster._manager.serving import lookups
from kvcluster._manager.step import frames
from kvcluster._metrics.definitions import REQUEST_SECONDS
from kvcluster._metrics.tally import decode_changes
from kvcluster._net.sockets import split_address
from kvcluster._protocol import messages as m
from kvcluster._protocol.admin_messages import RotateSecret
from kvcluster._protocol.frames import LENGTH, FrameParser, ProtocolError, decode_body, encode_frame
from kvcluster._protocol.telemetry import decode_batch
from kvcluster._publisher.published import Published
from tests.harness import MODEL, LocalCluster, blocks_for
from tests.manager.rig import Client, Rig, over_the_wire
from tests.net.support import ask, dial, shake_hands

SPECS = {"a": 64, "b": 64, "c": 64}
CLAIMS = {group: claim_of("", group, 0) for group in ("default", "other")}


class Leader(Rig):
    """Two pools and two groups. Each group has an instance of its own name, with the keys below 40 but for a few."""

    def __init__(self, uses_step=True):
        super().__init__(Config(num_managers=1, groups={"other": GroupConfig()}, max_blocks=400), [1 << 14] * 2)
        self.uses_step, self.num_stepped, self.publisher, self.uids = uses_step, 0, Client(), {}
        for group in CLAIMS:
            definition = define_instance(group, group, 4, SPECS, MODEL, None, QueryType.QT_PREFIX_MATCH)
            self.uids[group] = self.ask(m.Register(definition=definition)).uid
            self.write(group, [key for key in range(40) if key not in (17, 30, 33)])

    def write(self, instance, keys):
        write_id, about = f"{instance} {keys[0]}", {"uid": self.uids[instance], "keys": m.blob(np.array(keys))}
        self.ask(m.StartWrite(**about, write_id=write_id, timeout_s=9, node_id=str(keys[0] % 2)))
        call_id = hash((self.uids[instance], keys[0]))
        assert type(self.ask(m.FinishWrite(instance_id=instance, write_id=write_id, call_id=call_id))) is m.Done

    def query(self, keys=range(5), instance="default", **fields):
        return m.Query(uid=self.uids[instance], keys=m.blob(np.array(keys, np.int64)), **fields)

    def step(self, frame, claim=ADMIN_CLAIM):
        step = self.manager.open_step()
        return client.replies.popleft() if step and step.answer(client := Client(), frame, claim) else None

    def look_up(self, query, claim=ADMIN_CLAIM):
        if self.uses_step and (reply := self.step(encode_frame(query), claim)):
            self.num_stepped += 1
            return reply
        if claim == ADMIN_CLAIM:
            self.manager.on_message(client := Client(), over_the_wire(query))
        else:
            self.manager.on_group_message(client := Client(), claim, over_the_wire(query))
        while not client.replies:
            self.manager.work()
        return client.replies.popleft()

    def telemetry(self):
        """All events as JSON, the counters, and how many queries were timed."""
        records, counts, num_timed = [], {}, 0
        self.manager.on_message(self.publisher, m.PollTelemetry(number=0, status_json=""))
        for _ in range(3):
            self.advance(0.01)
            while self.publisher.replies:
                batch = decode_batch(self.publisher.replies.popleft().batch)
                records += batch.records
                for changes in (decode_changes(data) for _, data in batch.changes):
                    counts |= {tuple(key): counts.get(tuple(key), 0) + amount for *key, amount in changes.counts}
                    num_timed += sum(sum(each[2]) for each in changes.timings if each[:2] == (REQUEST_SECONDS, "query"))
                self.manager.on_message(self.publisher, m.Done())
                self.settle()
        return [event.to_json() for event in Published(records, 0)], counts, num_timed


def random_query(random, leader, query_types=(2,) * 9 + (0, 1, 3, 9)):
    def seldom(usual, *others):
        return random.choice(usual) if random.random() < 0.95 else random.choice(others)

    first = random.choice([0, 0, 10, 18])
    keys = seldom([range(first, first + random.randrange(30))], [3] * 40, [2, 1, 99, 1], [-1, 1 << 62])
    return leader.query(
        keys,
        random.choice(list(CLAIMS)),
        epoch=seldom([0, 1], 2, -1),
        trace_id=seldom(["", "trace", "t" * 256], "é", "t" * 257),
        num_tokens=seldom([0, 200, 1 << 40], -1, (1 << 64) - 1),
        query_type=random.choice(query_types),
        mask=seldom([0, 0, b"", 3, 20, 1 << 62], -1, b"\0\1\1", b"\0" * 17 + b"\1"),
        window=random.choice([1, 3, 11, 17]),
        needs_every_spec=random.random() < 0.5,
        specs=seldom([None, None, [0, 1, 2], [2, 0], [1], []], [1, 1], [3], [-1], [1 << 40]),
        pools_version=seldom([leader.manager.term.pools.version], 0),
        node_id=seldom(["", "0", "1"], "nowhere", "é"),
        is_repeat=random.random() < 0.2,
        num_matched=seldom([None, None, 0, 5, 30], -1),
        num_loaded=seldom([None, None, 0, 2, 1 << 50], -1),
    )


def test_the_step_reads_the_fields_that_its_requests_have():
    assert tuple(frames.QUERY_FIELDS) == m.Query.__struct_fields__
    assert tuple(frames.START_FIELDS) == m.StartPut.__struct_fields__
    assert tuple(frames.FINISH_FIELDS) == m.FinishPut.__struct_fields__


@pytest.mark.parametrize("seed", range(3))
def test_the_step_answers_counts_records_and_ages_blocks_as_python_does(seed):
    random, leaders = Random(seed), [Leader(), Leader(uses_step=False)]
    for number in range(1500):
        query, claim = random_query(random, leaders[0]), random.choice([ADMIN_CLAIM, *CLAIMS.values(), b"?" * 16])
        assert leaders[0].look_up(query, claim) == leaders[1].look_up(query, claim), query
        if number > 900 and number % 50 == 0:
            for leader in leaders:
                leader.write("default", list(range(number, number + 8)))
    events, counts, num_timed = leaders[0].telemetry()
    assert (events, counts, num_timed) == leaders[1].telemetry()
    assert num_timed > leaders[0].num_stepped > 300 and any("Reclaim" in event for event in events)


def test_the_step_takes_a_damaged_frame_only_if_python_would_answer_the_same():
    random, leader, num_taken = Random(0), Leader(), 0
    for name in CLAIMS:
        leader.look_up(leader.query(instance=name))
    for _ in range(10_000):
        body = bytearray(encode_frame(random_query(random, leader))[LENGTH.size :])
        at = random.choice([random.randrange(30), len(body) - random.randrange(30)])
        splice = random.choice([b"", random.randbytes(1), bytes([random.randrange(0xC0, 0xE0)]) + b"\xff" * 4])
        body[at : at + random.choice([0, 1, 1, 9999])] = splice
        frame = LENGTH.pack(len(body) + random.choice([0] * 20 + [-1, 1, 1 << 24]) & 0xFFFFFFFF) + body
        if reply := leader.step(frame):
            num_taken += 1
            assert LENGTH.unpack_from(frame)[0] == len(body)
            assert reply == leader.ask(decode_body(body))
    assert num_taken > 100
    with pytest.raises(ProtocolError):
        decode_body((frame := encode_frame(leader.query(trace_id="abc")).replace(b"abc", b"a\xffc"))[LENGTH.size :])
    assert leader.step(frame) is None


@pytest.mark.parametrize("change", ["lease", "epoch", "rotation", "removal", "term"])
def test_the_step_stops_answering_when_python_must(change):
    leader = Leader()
    for pool in leader.pools:
        pool.close = lambda: None
    if change == "epoch":
        leader.manager._election.learn_of_epoch(2)
        for _ in range(100):
            leader.advance(0.05)
    query = leader.query(instance="other", epoch=leader.manager.term.epoch)
    reply = leader.look_up(query, CLAIMS["other"])
    assert type(reply) is m.Count and leader.step(encode_frame(query), CLAIMS["other"]) == reply
    if change == "lease":
        step = leader.manager.open_step()
        leader.time_s += LEASE_S
        assert not step.answer(Client(), encode_frame(query), ADMIN_CLAIM)
    elif change == "epoch":
        query.epoch -= 1
    elif change == "rotation":
        leader.ask(RotateSecret(name="other", version=1))
        leader.look_up(query)
    elif change == "removal":
        leader.ask(m.RemoveInstance(instance_id="other", call_id=1))
    else:
        leader.manager._election.learn_of_epoch(5)
    assert type(leader.look_up(query, CLAIMS["other"])) in (m.Failure, m.LeaderInfo)


@pytest.fixture
def small_slices(monkeypatch):
    def cut(num_keys):
        monkeypatch.setattr(lookups, "SLICE_KEYS", num_keys)
        monkeypatch.setattr(lookups, "SLICE_PARTS", 2 * num_keys + 1)

    return cut


def test_a_look_up_in_slices_finds_what_a_whole_one_does(small_slices):
    random, leader = Random(0), Leader(uses_step=False)
    for _ in range(600):
        query, replies = msgspec.structs.replace(random_query(random, leader, (1, 2, 3)), node_id=""), []
        for num_keys in (1000, random.randint(1, 9)):
            small_slices(num_keys)
            replies.append(leader.look_up(query))
        assert replies[0] == replies[1], query


def begin(leader, query):
    leader.manager.on_message(client := Client(), over_the_wire(query))
    assert not client.replies
    return client


def test_a_window_that_loses_a_block_between_slices_is_chosen_again(small_slices):
    small_slices(4)
    leader = Leader()
    client = begin(leader, leader.query(range(30), query_type=3, window=4, specs=[0]))
    leader.manager.term.index.drop_keys(leader.manager.term.index.catalog.named("default"), np.array([29]))
    leader.settle()
    assert np.frombuffer(client.replies.pop().rows, ROW)["key"].tolist() == [25, 26, 27, 28]


def test_no_row_names_a_pool_that_has_gone_between_slices(small_slices):
    small_slices(1)
    leader = Leader()
    leader.write("default", [101, 102])
    query = leader.query([101, 102, *[0] * 500], query_type=1, specs=[0])
    lost = leader.look_up(query).pools[np.frombuffer(leader.look_up(query).rows, ROW)["pool"][0]]
    client = begin(leader, query)
    leader.dial(lost.address).close = leader.dial(lost.address).send = lambda *_: None
    leader.manager.on_close(leader.dial(lost.address), False)
    leader.settle()
    reply = client.replies.pop()
    assert lost not in reply.pools
    assert set(np.frombuffer(reply.rows, ROW)["pool"].tolist()) == {pool.number for pool in reply.pools}


def test_a_look_up_ends_with_its_instance(small_slices):
    small_slices(1)
    leader = Leader()
    client = begin(leader, leader.query([0] * 500))
    leader.ask(m.RemoveInstance(instance_id="default", call_id=1))
    assert client.replies.pop().code == ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST


def test_a_large_report_of_bad_rows_lets_other_calls_in():
    leader = Leader()
    rows = np.frombuffer(leader.look_up(leader.query(range(5), specs=[0])).rows, ROW)
    client = begin(leader, m.ReportBad(uid=leader.uids["default"], rows=m.blob(rows[::-1].repeat(4096))))
    assert leader.look_up(leader.query(range(5))).count == 4
    leader.settle()
    assert type(client.replies.pop()) is m.Done and leader.look_up(leader.query(range(5))).count == 0


@pytest.mark.parametrize("is_team", [False, True])
def test_the_clients_usual_look_ups_reach_no_python(monkeypatch, is_team):
    # The counts that a client sends now and then may arrive with its next frame, and Python then gets both.
    monkeypatch.setattr("kvcluster._client.cache.meter.Meter.report", lambda _: None)
    with LocalCluster(2) as cluster:
        stub = Stub(cluster.addresses, cluster.admin.group_secret("default")) if is_team else cluster.stub
        cache, keys, answer = cluster.cache(stub=stub, node_id="node-1"), np.arange(8), lookups.Lookups.answer
        cache.put(keys, blocks := blocks_for(keys, 4096))
        with mock.patch.object(lookups.Lookups, "answer", autospec=True, side_effect=answer) as in_python:
            for _ in range(20):
                assert cache.match(keys, 2) == cache.find(keys, 2).num_blocks == cache.get(keys, blocks[2:], 2) == 6
                assert stub.get_cache_location_len("id", "instance", QueryType.QT_PREFIX_MATCH, keys)[1] == 8
                assert len(stub.get_cache_location("id", "instance", QueryType.QT_PREFIX_MATCH, keys)[1]) == 8
            assert in_python.call_count < 10
            in_python.reset_mock()
            stub.get_cache_location_len("é", "instance", QueryType.QT_PREFIX_MATCH, keys)
            assert in_python.call_count == 1


def test_frames_in_any_pieces_and_replies_that_must_wait_keep_their_order():
    with LocalCluster() as cluster, socket.socket() as sock:
        cluster.cache(specs=SPECS).put([1], {name: np.zeros((1, 64), np.uint8) for name in SPECS})
        with dial(cluster.addresses[0], cluster.run.secret) as other:
            uid, version = ask(other, m.Describe(instance_id="instance")).uid, ask(other, m.ListPools()).pools_version
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            sock.settimeout(60)
            sock.connect(split_address(cluster.addresses[0]))
            shake_hands(sock, cluster.run.secret)
            random, sizes = Random(0), [*range(3000, 3030), *range(1, 30)]
            for size in sizes:
                keys = m.blob(np.ones(size, np.int64))
                frame = encode_frame(m.Query(uid=uid, keys=keys, specs=[0, 1, 2], pools_version=version))
                cut = len(frame) if size > 1000 else random.randrange(len(frame))
                for piece in (frame[:cut], frame[cut:]):
                    sock.sendall(piece)
                    # By the time that this is answered, the leader has seen the piece.
                    assert ask(other, m.Query(uid=uid, keys=keys[:8])).count == 1
        parser, replies = FrameParser(), []
        while len(replies) < len(sizes):
            if (reply := parser.take() or parser.take(sock.recv(1 << 20))) is not None:
                replies.append(reply)
        assert [(reply.count, len(reply.rows) // ROW.itemsize) for reply in replies] == [(n, 3 * n) for n in sizes]
