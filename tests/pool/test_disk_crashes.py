"""A real `Pool` without sockets, on a disk that fails, loses power and is damaged. A seed replays a failure."""

import ctypes
import errno
import resource
import time
from random import Random

import numpy as np
import pytest

from kvcluster import Config
from kvcluster._arena.checksum import hash_parts
from kvcluster._core.records import ENTRY
from kvcluster._core.run import Run
from kvcluster._pool.disk.directory import TieredDirectory
from kvcluster._pool.disk.table import RECORD, read_records, write_records
from kvcluster._pool.disk.tier import DiskTier
from kvcluster._pool.memory.adoption import own_arena
from kvcluster._pool.memory.directory import rows_of
from kvcluster._pool.pool import Pool
from kvcluster._protocol import codec
from kvcluster._protocol import messages as m
from tests.harness import blocks_for

MEMORY_BYTES, DISK_BYTES, SECTOR_BYTES, UID = 8192, 32768, 512, 7


class PowerCut(Exception):
    pass


class FakeFile:
    def __init__(self, disk):
        self.content, self.durable, self._disk = bytearray(), b"", disk

    def size(self):
        return len(self.content)

    def room_bytes(self):
        return 1 << 30

    def resize(self, num_bytes):
        self.content = self.content[:num_bytes].ljust(num_bytes, b"\0")

    def read(self, stretches):
        for address, length, offset in stretches.tolist():
            data = bytes(self.content[offset : offset + length])
            ctypes.memmove(address, data, len(data))

    def write(self, stretches):
        for address, length, offset in stretches.tolist():
            self._disk.step()
            self.resize(max(self.size(), offset + length))
            self.content[offset : offset + length] = ctypes.string_at(address, length)

    def sync(self):
        self._disk.step()
        self.durable = bytes(self.content)

    def lose_power(self, random):
        """Each sector is as it was written, or as it was last flushed."""
        durable = self.durable.ljust(self.size(), b"\0")
        for start in range(0, self.size(), SECTOR_BYTES):
            if random.random() < 0.5:
                stop = min(self.size(), start + SECTOR_BYTES)
                self.content[start:stop] = durable[start:stop]
        self.durable = bytes(self.content)


class FakeDisk:
    def __init__(self, random):
        self.pool_id, self.state = f"{random.getrandbits(64):016x}", b""
        self.data, self.table = FakeFile(self), FakeFile(self)
        self.error_rate = self.crash_rate = 0.0
        self._random = random

    def step(self):
        if self._random.random() < self.crash_rate:
            raise PowerCut
        if self._random.random() < self.error_rate:
            raise OSError(errno.EIO, "injected")

    def load_state(self):
        return self.state

    def save_state(self, state):
        self.step()
        self.state = state

    def extend_state(self, data):
        self.step()
        self.state += data
        self.step()


class FakeChannel:
    backlog_bytes = 0

    def __init__(self):
        self.messages, self.data = [], b""

    def send(self, message):
        self.messages.append(codec.decoder.decode(codec.encoder.encode(message)))

    def send_with_bytes(self, message, spans, done):
        self.send(message)
        self.data = b"".join(ctypes.string_at(address, length) for address, length in spans.tolist())
        done()


class Rig:
    """Plays the reactor, the leader and the clients. Jobs run, and then report, at random later steps."""

    def __init__(self, seed, shm_path):
        self.random = Random(seed)
        self.disk = FakeDisk(self.random)
        self.config = Config(memory_bytes=MEMORY_BYTES, disk_path="x", disk_bytes=DISK_BYTES, shm_path=str(shm_path))
        self.clock_s, self.epoch, self.generation, self.arena = 0.0, 0, 0, None
        self.live, self.lost, self.removed, self.unconfirmed = {}, set(), set(), []
        self.states, self.num_confirmed_states = [b""], 1
        self.start(keep_memory=False)

    def now_s(self):
        return self.clock_s

    def offload(self, job, done, failed):
        def run():
            try:
                result = job()
                self.steps.append(lambda: done(result))
            except OSError as error:
                self.steps.append(lambda error=error: failed(error))

        self.steps.append(run)

    def start(self, keep_memory):
        """Returns the pool's entries by generation."""
        if self.arena is not None:
            self.arena.disown() if keep_memory else self.arena.delete()
        rates, self.disk.error_rate, self.disk.crash_rate = (self.disk.error_rate, self.disk.crash_rate), 0, 0
        self.arena = own_arena(Run("run", self.config, ""), "node", MEMORY_BYTES, self.disk.pool_id)
        self.directory = TieredDirectory(self.arena, self.disk, DISK_BYTES)
        self.disk.error_rate, self.disk.crash_rate = rates
        self.steps, self.leader, self.epoch = [], FakeChannel(), self.epoch + 1
        self.pool = Pool(self.directory, self, lambda: None, DiskTier)
        self.tell(m.Adopt(epoch=self.epoch))
        self.tell(m.Scan(epoch=self.epoch, discard=False))
        while self.steps:
            self.steps.pop()()
        self.saved_state = self.leader.messages[0].saved_state.data
        self.state_number = 0
        return {int(entry["generation"]): entry for entry in np.frombuffer(self.leader.messages[-1].entries, ENTRY)}

    def tell(self, message, channel=None):
        self.pool.on_message(channel or self.leader, codec.decoder.decode(codec.encoder.encode(message)))
        self.listen()

    def listen(self):
        for message in self.leader.messages[3:]:
            if isinstance(message, m.Lost):
                for generation in np.frombuffer(message.entries, ENTRY)["generation"].tolist():
                    self.live.pop(generation, None)
                    self.lost.add(generation)
            elif isinstance(message, m.Synced):
                self.removed.update(self.unconfirmed[: message.number >> 16])
                self.num_confirmed_states = max(self.num_confirmed_states, message.number & 0xFFFF)
        del self.leader.messages[3:]

    def step(self):
        if self.steps and self.random.random() < 0.9:
            self.steps.pop(self.random.randrange(len(self.steps)))()
        else:
            self.clock_s += 0.05
            self.pool.on_tick()
        self.listen()

    def ask(self, request):
        client = FakeChannel()
        self.tell(request, client)
        for _ in range(10_000):
            if client.messages:
                return client
            self.step()
        raise AssertionError("the pool never answered")

    def write(self):
        self.generation += 1
        entry = np.zeros(1, ENTRY)
        entry["key"] = entry["generation"] = self.generation
        entry["instance_uid"], entry["num_bytes"] = UID, self.random.choice([1, 64, 500, 1000, 2048])
        limit_bytes = self.directory.capacity_bytes - self.directory.slack_bytes
        while sum(-(-int(part["num_bytes"]) // 64) * 64 for part in [*self.live.values(), entry[0]]) > limit_bytes:
            self.remove()
        entry["slot"] = min(set(range(len(self.live) + 1)) - {int(part["slot"]) for part in self.live.values()})
        self.tell(m.Change(epoch=self.epoch, freed=b"", granted=entry.tobytes()))
        rows, data = rows_of(entry), blocks_for([self.generation], int(entry["num_bytes"][0]))
        checksums = hash_parts(rows, UID, np.array([[data.ctypes.data, data.nbytes]]))
        is_one_phase = self.random.random() < 0.5
        reply = self.ask(
            m.Put(
                epoch=self.epoch,
                rows=rows.tobytes(),
                checksums=checksums.tobytes(),
                data=data.tobytes(),
                store=is_one_phase,
            )
        )
        if reply.messages[0].rows == b"\0":
            assert self.disk.error_rate
            self.tell(m.Change(epoch=self.epoch, freed=rows.tobytes(), granted=b""))
            return
        if not is_one_phase:
            for _ in range(self.random.randrange(6)):
                self.step()
            self.tell(m.Commit(epoch=self.epoch, call_id=0, rows=rows.tobytes()))
        if self.generation not in self.lost:
            self.live[self.generation] = entry[0]

    def remove(self):
        if self.live:
            generation = self.random.choice(list(self.live))
            self.unconfirmed.append(generation)
            self.tell(
                m.Change(epoch=self.epoch, freed=rows_of(np.array([self.live.pop(generation)])).tobytes(), granted=b"")
            )

    def sync(self):
        has_state = self.random.random() < 0.3
        if has_state:
            data, follows = b"%d," % len(self.states), self.state_number * (self.random.random() < 0.7)
            self.states.append(self.states[-1] + data if follows else data)
            self.state_number = len(self.states)
            self.tell(m.SaveState(data=data, number=self.state_number, is_first=not follows, follows=follows))
        number = len(self.unconfirmed) << 16 | (len(self.states) if has_state else 0)
        self.tell(m.Sync(epoch=self.epoch, number=number))

    def read(self, parts):
        """Returns the generations that were read. Their bytes are checked."""
        rows, readable = rows_of(np.array(parts, ENTRY)), set()
        while len(rows):
            client = self.ask(m.Read(epoch=self.epoch, rows=rows.tobytes()))
            found = np.frombuffer(client.messages[0].found, np.bool_)
            present, rows = rows[: len(found)][found], rows[len(found) :]
            assert client.data == b"".join(blocks_for([row["key"]], int(row["num_bytes"])).tobytes() for row in present)
            readable.update(present["generation"].tolist())
        return readable

    def read_some(self):
        parts = self.random.sample(list(self.live.values()), min(len(self.live), 8))
        assert self.read(parts) >= {int(part["generation"]) for part in parts} & self.live.keys()

    def run(self, num_steps):
        actions = [self.write] * 4 + [self.step] * 4 + [self.remove, self.sync, self.read_some]
        for _ in range(num_steps):
            self.random.choice(actions)()

    def assert_nothing_leaks(self):
        self.disk.error_rate = self.disk.crash_rate = 0
        self.pool.on_close(self.leader, was_refused=False)
        self.leader = FakeChannel()
        self.tell(m.Adopt(epoch=self.epoch))
        self.tell(m.Scan(epoch=self.epoch, discard=True))
        while self.steps:
            self.step()
        assert (self.directory.free_bytes, self.directory.disk_space.used_bytes) == (MEMORY_BYTES, 0)
        assert [self.directory.residents.bytes_in(status) for status in (1, 2, 3)] == [0, 0, 0]


@pytest.mark.parametrize("seed", range(24))
def test_no_crash_brings_back_a_removed_part_and_a_kill_loses_none(tmp_path, seed):
    rig = Rig(seed, tmp_path)
    rig.disk.error_rate, rig.disk.crash_rate = seed % 3 * 0.02, 0.005
    for _ in range(6):
        with pytest.raises(PowerCut):
            rig.run(rig.random.randrange(300))
            raise PowerCut
        is_only_a_kill = rig.random.random() < 0.5
        if not is_only_a_kill:
            rig.disk.data.lose_power(rig.random)
            rig.disk.table.lose_power(rig.random)
        found = rig.start(keep_memory=is_only_a_kill)
        assert not found.keys() & rig.removed
        assert rig.saved_state in rig.states[rig.num_confirmed_states - 1 :]
        if is_only_a_kill:
            assert found.keys() >= rig.live.keys() and not found.keys() & set(rig.unconfirmed)
        finished = found.keys() & rig.live.keys()
        # Frees that a kill interrupted still count. Those that a power cut undid do not.
        rig.live, rig.unconfirmed = found, rig.unconfirmed if is_only_a_kill else []
        rates, rig.disk.crash_rate = rig.disk.crash_rate, 0
        assert rig.read(list(found.values())) >= finished
        rig.disk.crash_rate = rates
        if not rig.disk.error_rate:
            assert not rig.lost & finished
    rig.assert_nothing_leaks()


@pytest.mark.parametrize("seed", range(6))
def test_a_healthy_disk_loses_nothing_however_full_the_pool(tmp_path, seed):
    rig = Rig(seed, tmp_path)
    rig.run(1500)
    assert not rig.lost and rig.read(list(rig.live.values())) == rig.live.keys()
    rig.assert_nothing_leaks()


def damage_bytes(file, random):
    start, length = random.randrange(file.size() + 1), random.choice([1, 8, 128, 700])
    match random.randrange(5):
        case 0:
            file.resize(start)
        case 1:
            file.content[start : start + length] = random.randbytes(length)
        case 2:
            file.content[start : start + length] = bytes(length)
        case 3:
            source = random.randrange(file.size() + 1) // 128 * 128
            file.content[start // 128 * 128 : start // 128 * 128 + length] = file.content[source : source + length]
        case 4:
            file.content += random.randbytes(random.choice([1, 100_000]))


def forge_records(disk, random):
    """Nonsense with a right checksum, which gets past the first line of defence."""
    records, _ = read_records(disk, 1 << 20)
    for _ in range(min(len(records), 4)):
        fields = [records[name] for name in ("start", "offset", "length", "next")]
        fields += [records["entry"][name] for name in ("slot", "generation", "num_bytes", "state", "first_extent")]
        field = random.choice(fields)
        limits = np.iinfo(field.dtype)
        values = [
            0,
            1,
            64,
            limits.min,
            limits.max,
            random.choice(field.tolist()),
            random.choice(records["id"].tolist()),
        ]
        field[random.randrange(len(field))] = min(limits.max, random.choice(values))
    write_records(disk, records)


def test_fuzzed_files_give_right_bytes_or_a_miss_within_bounds_on_time_and_memory(tmp_path):
    rig = Rig(0, tmp_path)
    rig.run(600)
    rig.disk.error_rate = 0
    while rig.steps:
        rig.step()
    rig.pool.tier.save_all()
    table, data = bytes(rig.disk.table.content), bytes(rig.disk.data.content)
    saved = rig.start(keep_memory=False)
    assert len(saved) > 20 and len(read_records(rig.disk, 1 << 20)[0]) > len(saved), "some parts should be in pieces"
    start_s, start_kib = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for seed in range(300):
        random = rig.random = Random(seed)
        rig.disk.table.content, rig.disk.data.content = bytearray(table), bytearray(data)
        if seed % 2:
            forge_records(rig.disk, random)
        else:
            damage_bytes(random.choice([rig.disk.table, rig.disk.data]), random)
        records = np.frombuffer(table, RECORD)
        intact = {
            generation
            for generation in saved
            if seed % 2 == 0
            and all(
                rig.disk.table.content[128 * id_ : 128 * id_ + 128] == table[128 * id_ : 128 * id_ + 128]
                and rig.disk.data.content[start : start + length] == data[start : start + length]
                and rig.disk.data.size() >= -(-(start + length) // 64) * 64
                for id_, start, length in records[records["entry"]["generation"] == generation][
                    ["id", "start", "length"]
                ].tolist()
            )
        }
        rig.live = rig.start(keep_memory=False)
        assert rig.read(list(rig.live.values())) >= intact, f"seed {seed}"
        rig.assert_nothing_leaks()
    assert time.process_time() - start_s < 120
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start_kib < 256 << 10
