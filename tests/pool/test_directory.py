"""The directory and its allocator, against a dict."""

import itertools
import random

import numpy as np
import pytest

from kvcluster import Config
from kvcluster._arena.lookup import find_parts
from kvcluster._core.records import ENTRY, GRANTED, ROW, STORED
from kvcluster._core.run import Run
from kvcluster._pool.memory.adoption import own_arena
from kvcluster._pool.memory.directory import STREAM_HOLDER, Directory
from tests.harness import blocks_for


def granules(num_bytes):
    return -(-num_bytes // 64)


class Driver:
    """Plays the leader and the writers. A part is known by its generation, which also seeds its bytes."""

    def __init__(self, folder, memory_bytes):
        self.arena = own_arena(Run("run", Config(shm_path=str(folder)), ""), "node", memory_bytes)
        self.directory, self.rows, self.used_bytes = Directory(self.arena), {}, 0
        self._generations, self._new_slots, self._free_slots = itertools.count(1), itertools.count(), []

    def grant(self, num_bytes):
        """Returns the generation, or None if the part was not taken."""
        generation, slot = (
            next(self._generations),
            self._free_slots.pop() if self._free_slots else next(self._new_slots),
        )
        entry, row = np.zeros(1, ENTRY), np.array([(0, generation, 0, slot, num_bytes, 0, 0)], ROW)
        entry["generation"], entry["slot"], entry["num_bytes"] = generation, slot, num_bytes
        self.directory.grant(entry)
        if not find_parts(self.arena, row, GRANTED).found[0]:
            self._free_slots.append(slot)
            return None
        self.rows[generation] = row
        self.used_bytes += 64 * granules(num_bytes)
        return generation

    def store(self, generation):
        row = self.rows[generation]
        data = blocks_for([generation], int(row["num_bytes"][0]))[0]
        assert self.directory.put(row, data, np.array([generation], np.uint64), store=True).all()

    def free(self, generation):
        row = self.rows.pop(generation)
        self.directory.free(row)
        self._free_slots.append(int(row["slot"][0]))
        self.used_bytes -= 64 * granules(int(row["num_bytes"][0]))

    def views(self, row, state):
        spans = find_parts(self.arena, row, state).spans
        return [self.arena.data[address - self.arena.data_address :][:length] for address, length in spans.tolist()]

    def assert_intact(self):
        for generation, row in self.rows.items():
            expected = blocks_for([generation], int(row["num_bytes"][0])).tobytes()
            assert b"".join(view.tobytes() for view in self.views(row, STORED)) == expected


@pytest.mark.parametrize("memory_bytes", [4096, 64 * 4096, 64 * 4097 + 5, 700_000])
def test_a_part_fits_whenever_the_bytes_are_free_and_no_two_overlap(tmp_path, memory_bytes):
    rng, driver, stale_writers = random.Random(memory_bytes), Driver(tmp_path, memory_bytes), []
    for step in range(1500):
        held_bytes = sum(64 * granules(int(hold.rows["num_bytes"][0])) for hold, _ in stale_writers)
        free_bytes = memory_bytes // 64 * 64 - driver.used_bytes - held_bytes
        assert (driver.directory.free_bytes, driver.directory.held_bytes) == (free_bytes, held_bytes)
        num_bytes = rng.choice([rng.randint(1, 200), rng.randint(1, memory_bytes // 20), max(1, free_bytes)])
        generation = driver.grant(num_bytes)
        assert (generation is not None) == (num_bytes <= free_bytes)
        if generation is None:
            for victim in rng.sample(list(driver.rows), min(len(driver.rows), rng.randint(1, 3))):
                driver.free(victim)
        elif rng.random() < 0.05:
            row = driver.rows[generation]
            stale_writers.append((driver.directory.hold(row, STREAM_HOLDER), driver.views(row, GRANTED)))
            driver.free(generation)
        else:
            driver.store(generation)
        if stale_writers and rng.random() < 0.1:
            hold, views = stale_writers.pop(0)
            for view in views:
                view[:] = 0xFF
            assert not driver.directory.let_go(hold, np.zeros(1, np.uint64), store=True).any()
        if step % 100 == 99:
            driver.assert_intact()
        if step % 300 == 299:
            driver.directory, stale_writers = Directory(driver.arena), []


@pytest.mark.parametrize("order", ["oldest first", "at random"])
def test_fragmentation_stays_bounded_under_long_mixed_churn(tmp_path, order):
    rng, driver, capacity_bytes = random.Random(0), Driver(tmp_path, 4 << 20), 4 << 20
    extents_per_part = []
    for step in range(20_000):
        num_bytes = rng.choice([192, 1000, 4096, 9000, 70_000])
        # The leader leaves free what the pool asks it to.
        while driver.used_bytes + num_bytes + 63 > capacity_bytes - driver.directory.slack_bytes:
            driver.free(next(iter(driver.rows)) if order == "oldest first" else rng.choice(list(driver.rows)))
        assert driver.grant(num_bytes)
        if step % 500 == 0:
            rows = np.concatenate(list(driver.rows.values()))
            extents_per_part.append(len(find_parts(driver.arena, rows, GRANTED).spans) / len(rows))
    assert max(extents_per_part) < (2 if order == "oldest first" else 10)
    assert np.mean(extents_per_part[-10:]) < 1.25 * np.mean(extents_per_part[10:20])
    for generation in list(driver.rows):
        driver.free(generation)
    assert len(driver.views(driver.rows[driver.grant(capacity_bytes)], GRANTED)) == 1


def test_a_part_has_one_writer_at_a_time_and_none_once_it_is_stored(tmp_path):
    driver = Driver(tmp_path, 4096)
    directory, row, checksum = driver.directory, driver.rows[driver.grant(10)], np.ones(1, np.uint64)
    hold = directory.hold(np.concatenate([row, row]), STREAM_HOLDER)
    assert hold.accepted.tolist() == [True, False]
    assert not directory.put(row, np.zeros(10, np.uint8), checksum, store=True).any()
    assert directory.let_go(hold, checksum, store=True).tolist() == [True, False]
    assert not directory.hold(row, STREAM_HOLDER).accepted.any()
