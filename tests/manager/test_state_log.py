"""The state's changes, snapshots and fencing in the GCS, against the states themselves."""

from random import Random

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from kvcluster._core.announcements import Announcement
from kvcluster._core.definition import InstanceDefinition
from kvcluster._manager.consensus import changes, state_log
from kvcluster._manager.consensus.changes import as_journal_records, at_once, decode_saved, encode_change
from kvcluster._manager.consensus.state import (
    Group,
    Instance,
    Member,
    Pin,
    Removal,
    Restoration,
    State,
    decode_state,
    encode_state,
)
from kvcluster._manager.consensus.state_log import Head, append, read_newer, write_snapshot
from kvcluster._manager.consensus.tracked import changed_keys, updated
from tests.harness import DictStore

FIRST = State(run_id="run", groups={"default": Group()})


def edited(state, random):
    """The next state, with a change to one field of each kind in turn."""
    name, uid = str(random.randrange(12)), random.randrange(1 << 62)
    instance = Instance(uid, InstanceDefinition(name, "default", 1, (("kv", 64),), {"model_name": "m"}, (), 0))
    edits = [
        lambda: replace(state, instances=updated(state.instances, {name: instance})),
        lambda: replace(state, instances={**state.instances, name: instance}),
        lambda: state.without_instance(name),
        lambda: replace(state, pins=updated(state.pins, {name: Pin(uid, random.randbytes(16), 1.5)}, ["0", "1"])),
        lambda: state.with_missed(Removal(uid, 1, random.randbytes(8), pools=frozenset({name, "0"}))),
        lambda: state.with_applied(state.missed_removals[::2], {name, "0"}),
        lambda: replace(state, members=state.members | {name: Member(name)}),
        lambda: replace(state, epoch=state.epoch + 1, leader=Announcement(name, "", "", uid)),
        lambda: replace(state, restoration=random.choice([None, Restoration(name, 1, frozenset(name), uid % 2 == 0)])),
        lambda: replace(state, files=replace(state.files, kept_uids=state.files.kept_uids ^ {int(name)})),
    ]
    return replace(random.choice(edits)(), number=state.number + 1, leader_token=uid)


def compact(gcs, head, num_kept):
    pieces = at_once(changes.encode_snapshot(head.state))
    write_snapshot(gcs, head.state.number, pieces, head.state.number - num_kept)


def test_changed_keys_are_the_same_however_two_dicts_are_related():
    random, versions = Random(0), [{}]
    for _ in range(300):
        old = versions[-1] if random.random() < 0.97 else dict(random.choice(versions))
        versions.append(updated(old, {str(random.randrange(9)): random.randrange(3)}, [str(random.randrange(9))]))
        for other in (*versions[-3:], random.choice(versions)):
            new = versions[-1]
            assert sorted(changed_keys(other, new)) == [key for key in "012345678" if other.get(key) != new.get(key)]


def test_a_journal_gives_the_last_state_and_is_refused_if_it_is_cut_short():
    random, state = Random(0), FIRST
    for step in range(300):
        if not step % 60:
            snapshot = journal = b"".join(at_once(changes.encode_snapshot(state)))
        old, state = state, edited(state, random)
        journal += as_journal_records([encode_change(old, state)])
        assert at_once(decode_saved(journal)) == state
    for length in range(len(snapshot)):
        with pytest.raises(ValueError, match="damaged"):
            at_once(decode_saved(snapshot[:length]))
    # This is how 0.1.0 reads a saved state. It must not take the snapshot without the changes.
    with pytest.raises(ValueError, match="damaged"):
        decode_state(journal)


def test_only_what_version_1_cannot_say_has_version_2_and_later_versions_are_refused():
    holding = replace(FIRST, restoration=Restoration("earlier", 1, frozenset(), is_holding_back=True))
    records = encode_state(FIRST), encode_state(holding), encode_change(FIRST, holding)
    assert [msgpack.decode(record)["version"] for record in records] == [1, 2, 2]
    plain, held, change = map(changes.decode_record, records)
    assert plain == FIRST and held == holding == changes.apply_change(FIRST, change)
    for record in records:
        with pytest.raises(ValueError, match="format version 3; this release reads up to 2"):
            changes.decode_record(msgpack.encode(msgpack.decode(record) | {"version": 3}))
    journal = b"".join(at_once(changes.encode_snapshot(FIRST)))
    with pytest.raises(ValueError, match="format version 3; this release reads up to 2"):
        at_once(decode_saved(journal.replace(b"kvcstate\2", b"kvcstate\3")))


@pytest.mark.parametrize("max_whole_bytes", [0, 2000, 1 << 20])
def test_managers_that_lag_by_any_distance_change_nothing_and_read_the_truth(monkeypatch, max_whole_bytes):
    monkeypatch.setattr(changes, "MAX_WHOLE_BYTES", max_whole_bytes)
    monkeypatch.setattr(state_log, "_CHUNK_BYTES", 500)
    random, gcs, truth = Random(max_whole_bytes), DictStore(), [FIRST]
    heads, num_puts_of_deleted_numbers = [Head(FIRST)] * 4, 0
    for _ in range(1500):
        manager = min(random.choices(range(4), k=3))
        known, action = heads[manager], random.random()
        if action < 0.8:
            proposed = edited(known.state, random)
            is_current = known.state.number == len(truth) - 1
            num_puts_of_deleted_numbers += not is_current and gcs.get(f"state/{proposed.number}") is None
            heads[manager], is_taken = append(gcs, known, proposed)
            truth += [proposed] * is_current
            assert is_taken == (proposed == truth[-1])
        elif action < 0.9:
            heads[manager] = read_newer(gcs, known)
        else:
            compact(gcs, known, num_kept=random.randrange(3))
            continue
        head = heads[manager]
        assert head.state == truth[-1]
        state = truth[-1 - len(head.recent)]
        for record in head.changes_since(state.number):
            state = changes.apply_change(state, changes.decode_record(record))
        assert state == truth[-1]
    assert num_puts_of_deleted_numbers > 10
    assert read_newer(gcs, Head(FIRST)).state == truth[-1]


def test_a_snapshot_that_lacks_a_chunk_is_passed_over(monkeypatch):
    monkeypatch.setattr(changes, "MAX_WHOLE_BYTES", 0)
    monkeypatch.setattr(state_log, "_CHUNK_BYTES", 1)
    random, gcs, head = Random(0), DictStore(), Head(FIRST)
    for step in range(40):
        head, _ = append(gcs, head, edited(head.state, random))
        if step == 20:
            compact(gcs, head, num_kept=0)
    gcs.put(f"snapshot/{head.state.number}/2/0", b"".join(at_once(changes.encode_snapshot(FIRST))))
    assert read_newer(gcs, Head(FIRST)).state == head.state
