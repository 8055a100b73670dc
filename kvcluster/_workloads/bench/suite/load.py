"""Look-ups from many client processes at once, while another writes and the cache evicts."""

import gc
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
import psutil

from kvcluster import QueryType, Stub
from kvcluster._core.types import Int64Array
from kvcluster._workloads.bench.helper import answer, helper
from kvcluster._workloads.bench.rig import Rig
from kvcluster._workloads.bench.rows import RATE_OF_CALLS, Figure, Row, Unavailable, compared
from kvcluster._workloads.bench.stores import (
    CHAIN_BLOCKS,
    INDEX_BLOCK_BYTES,
    OpenLookups,
    PreparedLookup,
    Store,
    chain,
    kvcluster_store,
    warm_blocks,
)
from kvcluster._workloads.bench.timing import require, timed

_OURS, _MOONCAKE, _REDIS = "kvcluster", "Mooncake `batch_is_exist`", "Redis `EXISTS`"
_GROUP = "bench-load"
_CHAINS_PER_CLIENT = 256
_BURST_S = 1.0
_WARM_UP_S = 0.2
_START_DELAY_S = 0.05
_PUTS_PER_S = 100
# The writer's quota. It is full from the start, so each put evicts as much as it stores.
_WRITER_CHAINS = 256
_FIRST_WRITTEN_CHAIN = 1 << 36
_COST_CALLS = 8000


@dataclass
class _Contender:
    open_lookups: OpenLookups
    writer: Store
    new_chains: Iterator[Int64Array] = field(default_factory=lambda: map(chain, itertools.count(_FIRST_WRITTEN_CHAIN)))

    def put(self) -> None:
        self.writer.put(next(self.new_chains), _BLOCKS)


_BLOCKS = warm_blocks(INDEX_BLOCK_BYTES)


def measure_load(rig: Rig) -> Iterator[Row]:
    rig.need_private_cluster()
    base, sizes = rig.base, rig.sizes
    base.cluster.set_group(_GROUP, quota_bytes=_WRITER_CHAINS * _BLOCKS.nbytes)
    with ExitStack() as stack:
        writer = stack.enter_context(kvcluster_store(base.cluster, INDEX_BLOCK_BYTES, group=_GROUP))
        ours = _Contender(partial(_open_lookups, base.stub, base.store.instance_id), writer)
        for _ in range(_WRITER_CHAINS):
            ours.put()
        contenders, skipped = {_OURS: ours}, {}
        mooncake = rig.mooncake if isinstance(rig.mooncake, Unavailable) else rig.mooncake[0]
        for name, peer in ((_MOONCAKE, mooncake), (_REDIS, rig.redis)):
            if isinstance(peer, Unavailable):
                skipped[name] = peer
            else:
                contenders[name] = _Contender(peer.open_lookups, peer)

        rig.announce(f"Starting {max(sizes.client_counts)} clients of each store")
        clients = {
            name: [
                stack.enter_context(helper(_look_up, each.open_lookups, sizes.num_blocks, seed, forked=True))
                for seed in range(max(sizes.client_counts))
            ]
            for name, each in contenders.items()
        }
        for pipe in itertools.chain(*clients.values()):
            answer(pipe)
        for count in sizes.client_counts:
            rig.announce(f"Timing look-ups from {count} clients")
            rates, tails = _take_turns(rig, contenders, {name: pipes[:count] for name, pipes in clients.items()})
            whose = f"{count} client{'s' * (count > 1)}, beside writes and eviction"
            for work, figures in ((f"Look-ups of 64 keys, {whose}", rates), (f"Their p99 latency, {whose}", tails)):
                for name in (_MOONCAKE, _REDIS):
                    yield compared(work, figures[_OURS], figures.get(name) or skipped[name])
        yield from _leader_costs(rig, ours, clients[_OURS])


def _take_turns(
    rig: Rig, contenders: dict[str, _Contender], clients: dict[str, list[Connection]]
) -> tuple[dict[str, Figure], dict[str, Figure]]:
    """Each store's calls per second, and their 99th percentile."""
    names, burst_s = list(contenders), _BURST_S / rig.sizes.thinning
    num_rounds = max(1, rig.sizes.num_rounds // 3)
    bursts: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for number in range(num_rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            with _writing(contenders[name]):
                bursts[name].append(_burst(clients[name], burst_s))
    rates, tails = {}, {}
    for name, each in bursts.items():
        durations_s = np.concatenate(each)
        count = len(durations_s)
        rates[name] = Figure(name=name, value=count / (num_rounds * burst_s), unit=RATE_OF_CALLS, num_samples=count)
        tails[name] = Figure(name=name, value=np.quantile(durations_s, 0.99) * 1e6, unit="us", num_samples=count)
    return rates, tails


def _burst(clients: list[Connection], burst_s: float, warm_up_s: float = _WARM_UP_S) -> np.ndarray:
    """The durations of the calls that began within the burst. All processes share the monotonic clock."""
    start_s = time.monotonic() + _START_DELAY_S
    for pipe in clients:
        pipe.send((start_s, start_s + warm_up_s, start_s + warm_up_s + burst_s))
    return np.concatenate([answer(pipe) for pipe in clients])


@contextmanager
def _writing(contender: _Contender) -> Iterator[None]:
    is_over = threading.Event()

    def write() -> None:
        due_s = time.monotonic()
        while not is_over.wait(due_s - time.monotonic()):
            contender.put()
            due_s += 1 / _PUTS_PER_S

    with ThreadPoolExecutor(1, "writer") as executor:
        writing = executor.submit(write)
        try:
            yield
        finally:
            is_over.set()
        writing.result()


def _leader_costs(rig: Rig, ours: _Contender, clients: list[Connection]) -> Iterator[Row]:
    """What bounds one leader. Many clients keep it from polling, which would count as work."""
    leader = psutil.Process(rig.base.wait_until_whole().leader.pid)

    def cost(work: str, make_calls: Callable[[], int]) -> Row:
        before_s = sum(leader.cpu_times()[:2])
        num_calls = make_calls()
        used_s = sum(leader.cpu_times()[:2]) - before_s
        figure = Figure(value=used_s / num_calls * 1e6, unit="us", num_samples=num_calls)
        return Row(work=f"Leader's CPU time per {work}", measured=figure)

    def put_many() -> int:
        num_calls = _COST_CALLS // rig.sizes.thinning**2
        for _ in range(num_calls):
            ours.put()
        return num_calls

    burst_s = 2 * _BURST_S / rig.sizes.thinning
    yield cost(f"look-up of 64 keys, {len(clients)} clients", lambda: len(_burst(clients, burst_s, warm_up_s=0)))
    yield cost("`put` of 64 blocks that evicts 64, polling included", put_many)


def _open_lookups(stub: Stub, instance_id: str) -> Callable[[Int64Array], PreparedLookup]:
    def prepare(keys: Int64Array) -> PreparedLookup:
        return lambda: stub.get_cache_location_len("", instance_id, QueryType.QT_PREFIX_MATCH, keys, None, 0)[1]

    return prepare


def _look_up(pipe: Connection, open_lookups: OpenLookups, num_blocks: int, seed: int) -> None:
    """Each call follows the last at once. Their arguments are made beforehand, since clients share the cores."""
    rng, prepare = random.Random(seed), open_lookups()
    calls = itertools.cycle(
        [prepare(chain(rng.randrange(num_blocks // CHAIN_BLOCKS))) for _ in range(_CHAINS_PER_CLIENT)]
    )
    next(calls)()
    gc.disable()
    pipe.send("ready")
    while True:
        start_s, count_from_s, stop_s = pipe.recv()
        time.sleep(max(0, start_s - time.monotonic()))
        durations_s = []
        while (now_s := time.monotonic()) < stop_s:
            duration_s, num_hits = timed(next(calls))
            require(num_hits == CHAIN_BLOCKS, "a look-up under load")
            if now_s >= count_from_s:
                durations_s.append(duration_s)
        pipe.send(np.array(durations_s))
