"""A follower of a pool's feed, against the directory that changes meanwhile."""

import random
from collections import deque
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from kvcluster._core.records import CHANGE, ENTRY, FREE, STORED
from kvcluster._pool import feed
from kvcluster._pool.memory import changes
from kvcluster._protocol import messages as m
from kvcluster._protocol.feed_messages import Fetch, Follow
from tests.pool.test_directory import Driver


class Follower:
    def __init__(self):
        self.parts, self.is_whole, self.is_closed = {}, False, False

    def send(self, message):
        if type(message) is m.Entries:
            for slot, generation in np.frombuffer(message.freed, CHANGE)[["slot", "generation"]].tolist():
                assert self.parts.pop(slot, generation) == generation
            for slot, generation in np.frombuffer(message.entries, ENTRY)[["slot", "generation"]].tolist():
                assert slot not in self.parts
                self.parts[slot] = generation
            self.is_whole = message.is_last

    def close(self):
        self.is_closed = True


def new_feeds(driver):
    jobs, clock = deque(), iter(range(1 << 30))
    reactor = SimpleNamespace(now_s=lambda: next(clock), offload=lambda job, done, _: jobs.append(lambda: done(job())))
    return feed.Feeds(driver.directory, reactor), jobs


@pytest.mark.parametrize("seed", range(6))
def test_a_follower_gets_each_part_once_or_is_cut_off(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(feed, "_CHUNK_ENTRIES", 7)
    monkeypatch.setattr(changes, "MAX_RING_CHANGES", 24)
    monkeypatch.setattr(changes, "_MIN_GRANTS_TO_PRUNE", 8)
    rng, driver, outcomes = random.Random(seed), Driver(tmp_path, 1 << 16), set()
    feeds, jobs = new_feeds(driver)
    for _ in range(40):
        follower, fetch_chance, unfinished = Follower(), rng.choice([0.02, 0.5]), []
        feeds.follow(follower, Follow(pool_id=driver.arena.pool_id))
        for _ in range(rng.randrange(120)):
            if rng.random() < len(driver.rows) / 100:
                driver.free(rng.choice(list(driver.rows)))
            elif rng.random() < 0.9:
                driver.store(driver.grant(10))
            else:
                unfinished.append(driver.grant(10))
            if jobs and rng.random() < 0.1:
                jobs.popleft()()
            if rng.random() < fetch_chance:
                feeds.fetch(follower, Fetch())
        driver.directory.fail_open_writes()
        entries = driver.arena.entries
        assert set(entries["state"].tolist()) <= {FREE, STORED}
        for generation in driver.rows.keys() & unfinished:
            driver.free(generation)
        assert feeds.end_changes(follower) or follower.is_closed
        while jobs:
            jobs.popleft()()
        while not (follower.is_whole or follower.is_closed):
            feeds.fetch(follower, Fetch())
        assert follower.is_closed or follower.parts == {row["slot"][0]: each for each, row in driver.rows.items()}
        outcomes.add(follower.is_closed)
    assert outcomes == {True, False}


def test_the_oldest_of_too_many_followers_is_cut_off_and_another_pools_is_refused(tmp_path):
    driver, followers = Driver(tmp_path, 4096), [Mock() for _ in range(feed._MAX_FEEDS + 1)]
    feeds, _ = new_feeds(driver)
    for follower in followers:
        feeds.follow(follower, Follow(pool_id=driver.arena.pool_id))
    assert [follower for follower in followers if follower.close.called] == followers[:1]
    with pytest.raises(ValueError, match="this is not pool 'other'"):
        feeds.follow(Mock(), Follow(pool_id="other"))
