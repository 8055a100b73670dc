"""A client's bytes can reach a pool before the leader's grant does."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from kvcluster import Config
from kvcluster._core.records import ENTRY, GENERATION_EPOCH_SHIFT, ROW
from kvcluster._core.run import Run
from kvcluster._net.interfaces import TICK_S
from kvcluster._pool.memory.adoption import own_arena
from kvcluster._pool.memory.directory import Directory
from kvcluster._pool.pool import Pool
from kvcluster._protocol import messages as m
from tests.manager.rig import Client, over_the_wire


@pytest.mark.parametrize("number_in_term", [0, 1])
@pytest.mark.parametrize(
    ("pauses_s", "is_stored"),
    [([], True), ([TICK_S] * 15, True), ([TICK_S] * 25, False), ([5.0], True), ([5.0] + [TICK_S] * 25, False)],
)
def test_a_writer_waits_a_second_for_its_grant_not_counting_the_pools_own_stalls(
    tmp_path, number_in_term, pauses_s, is_stored
):
    clock = SimpleNamespace(time_s=0.0)
    arena = own_arena(Run("run", Config(shm_path=str(tmp_path)), ""), "node", 4096)
    pool = Pool(Directory(arena), Mock(now_s=lambda: clock.time_s), announce=Mock())
    leader, writer = Client(), Client()
    pool.on_message(leader, m.Adopt(epoch=1))
    row, entry = np.zeros(1, ROW), np.zeros(1, ENTRY)
    for record in (row, entry):
        record["generation"], record["num_bytes"] = (1 << GENERATION_EPOCH_SHIFT) + number_in_term, 64

    pool.on_message(
        writer, over_the_wire(m.Put(epoch=1, rows=row.tobytes(), checksums=bytes(8), data=bytes(64), store=True))
    )
    for pause_s in pauses_s:
        clock.time_s += pause_s
        pool.on_tick()
    pool.on_message(leader, over_the_wire(m.Change(epoch=1, freed=b"", granted=entry.tobytes())))

    assert [list(reply.rows) for reply in writer.replies] == [[is_stored]]
