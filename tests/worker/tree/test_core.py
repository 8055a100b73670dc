import pytest

from kvcluster.worker._tree import CacheStatus, OutOfBlocksError
from kvcluster.worker._tree.nodes import CPU, GPU, NO_BLOCK, SWAP2CPU, SWAP2GPU, Node
from kvcluster.worker._tree.orders import Candidates
from tests.worker.tree.machine import Machine, keys_of


def on_host(letters, num_device_blocks=4, num_host_blocks=4):
    machine = Machine(num_device_blocks, num_host_blocks)
    machine.serve(letters)
    machine.core.evict(len(letters))
    machine.end_all()
    return machine


def test_status_numbers():
    assert {status.name: status.value for status in CacheStatus} == {
        "GPU": 0,
        "SWAP2CPU": 1,
        "SWAP2GPU": 2,
        "CPU": 3,
        "GPU2STORAGE": 4,
        "STORAGE2GPU": 5,
        "CTRL": -1,
    }


def test_worked_example():
    machine = Machine(5, 3)
    assert machine.serve("ABC") == (0, 0)
    assert machine.picture() == "A:g0 B:g1 C:g2"
    assert machine.serve("AD", num_private=1) == (1, 0)
    assert (machine.picture(), machine.free()) == ("A:g0 B:g1 C:g2 D:g3", "g4 c0 c1 c2")
    machine.core.evict(3)
    copies = machine.start_copies()
    assert [(copy.node.key[-1], copy.target) for copy in copies] == [("C", 0), ("B", 1), ("D", 2)]
    assert {copy.node.status for copy in copies} == {SWAP2CPU} and machine.free() == "g4"
    assert machine.serve("AB") == (2, 0)
    assert machine.node("AB").status is GPU and len(machine.tiers.running) == 3
    machine.end_all()
    assert (machine.picture(), machine.free()) == ("A:g0 B:g1 C:c0 D:c2", "g2 g3 g4 c1")
    assert machine.serve("EF") == (0, 0)
    assert machine.picture() == "A:g0 B:g1 C:c0 D:c2 E:g2 F:g3"
    assert machine.serve("ABC") == (2, 1)
    assert (machine.picture(), machine.free()) == ("A:g0 B:g1 C:g4 D:c2 E:g2 F:g3", "c0 c1")
    assert machine.serve("GH") == (0, 0)
    assert machine.picture() == "A:g0 B:g1 C:g4 D:c2 E:c1 F:c0 G:g2 H:g3"
    assert machine.serve("IJ") == (0, 0)
    assert machine.picture() == "A:g0 B:c0 C:c2 E:c1 G:g2 H:g3 I:g1 J:g4"


def test_eviction_order_is_oldest_then_deepest_then_lowest_id():
    order = Candidates()
    nodes = [
        Node(id, 0, depth, last_used=time) for id, (time, depth) in enumerate([(5, 1), (5, 3), (2, 1), (5, 2), (5, 2)])
    ]
    for _ in range(500):
        for is_listed in (False, True):
            for node in reversed(nodes):
                order.set_listed(node, is_listed)
    assert len(order._heap) < 100
    assert [node.id for node in iter(order.pop, None)] == [2, 1, 3, 4, 0]


def test_a_block_evicted_matched_and_evicted_again_follows_its_second_copy():
    machine = Machine(2, 2)
    machine.serve("A")
    machine.core.evict(1)
    (first,) = machine.start_copies()
    machine.serve("A")
    machine.core.evict(1)
    (second,) = machine.start_copies()
    machine.end(first)
    assert machine.node("A").status is SWAP2CPU and machine.free() == "g1 c0"
    machine.end(second)
    assert machine.picture() == "A:c1"


def test_two_requests_share_one_swap_in_and_a_child_waits_for_its_parent():
    machine = on_host("AB")
    first, second = machine.admit("AB"), machine.admit("AB")
    parent, child = machine.start_copies()
    assert first.host_depths == second.host_depths == [1, 2]
    machine.end(child)
    assert machine.node("AB").status is SWAP2GPU and not first.is_ready
    machine.end(parent)
    assert first.is_ready and second.is_ready and first.block_ids() == second.block_ids()


def test_a_block_still_leaving_is_a_gpu_hit_under_a_parent_that_has_left():
    machine = Machine(3, 3)
    machine.serve("AB")
    machine.core.evict(2)
    _, parent = machine.start_copies()
    machine.end(parent)
    claim = machine.admit("AB")
    (swap_in,) = machine.start_copies()
    machine.end(swap_in)
    assert claim.is_ready and claim.host_depths == [1] and claim.block_ids()[1] == 1


def test_a_failed_swap_in_removes_the_subtree_and_shortens_every_match():
    machine = on_host("ABC", num_device_blocks=6)
    claims = [machine.admit("ABC"), machine.admit("AB")]
    a, b, c = machine.start_copies()
    machine.end(a)
    machine.end(b, has_succeeded=False)
    assert machine.picture() == "A:g0"
    assert [(claim.is_ready, len(claim.path)) for claim in claims] == [(True, 1), (True, 1)]
    assert c.target not in claims[0].private + claims[1].private


def test_a_request_gets_room_although_no_copy_ever_ends():
    machine = Machine(2, 2)
    machine.serve("AB")
    claim = machine.admit("CD")
    machine.start_copies()
    machine.core.stop_waiting(claim)
    assert claim.is_ready and machine.picture() == machine.free() == ""
    machine.compute(claim, "CD")
    machine.end_all()
    assert (machine.picture(), machine.free()) == ("C:g0 D:g1", "c0 c1")


def test_a_request_never_evicts_its_own_prefix():
    machine = Machine(3, 0)
    machine.serve("AB")
    machine.serve("X")
    assert machine.serve("ABC") == (2, 0)
    assert machine.picture() == "A:g0 B:g1 C:g2"


def test_a_duplicate_is_freed_on_release_and_a_host_node_adopts_the_new_block():
    machine = Machine(4, 2)
    first, second, third = machine.admit("A"), machine.admit("A"), machine.admit("A")
    machine.compute(first, "A")
    machine.compute(second, "A")
    assert (machine.node("A").ref_count, second.block_ids(), machine.free()) == (2, [1], "g3 c0 c1")
    machine.core.release(first)
    machine.core.release(second)
    machine.core.evict(1)
    machine.end_all()
    assert (machine.picture(), machine.free()) == ("A:c0", "g0 g1 g3 c1")
    machine.compute(third, "A")
    assert (machine.picture(), machine.free()) == ("A:g2", "g0 g1 g3 c0 c1")
    with pytest.raises(ValueError, match="released already"):
        machine.core.release(first)


def test_a_request_that_fails_after_its_admission_restores_the_counts():
    machine = on_host("A", num_device_blocks=1)
    before = machine.node("A").last_used
    machine.serve("X")
    claim = machine.admit("A")
    assert machine.node("A").hit_count == 2
    machine.core.abort(claim)
    machine.check()
    node = machine.node("A")
    assert (node.status, node.hit_count, node.ref_count, node.last_used) == (CPU, 1, 0, before)


def test_a_pin_keeps_a_prefix_and_counts_against_the_room():
    machine = Machine(3, 3)
    machine.serve("ABC")
    for _ in range(2):
        claim = machine.core.admit(keys_of("AB"), None)
        machine.core.pin(keys_of("AB"), claim)
        machine.core.release(claim)
    machine.core.unpin(keys_of("AB"))
    assert [node.key for node in machine.core.evict(3)] == ["ABC"]
    with pytest.raises(OutOfBlocksError, match=r"needs 2 more .* leave 1 of 3"):
        machine.admit("XY")
    with pytest.raises(ValueError, match="not pinned"):
        machine.core.unpin(keys_of("A"))
    machine.core.unpin(keys_of("AB"))
    assert machine.serve("XYZ") == (0, 0)


@pytest.mark.parametrize(
    ("policy", "num_uses", "is_backed_up"),
    [("write_through", 1, True), ("write_through_selective", 1, False), ("write_through_selective", 2, True)],
)
def test_write_through_policies(policy, num_uses, is_backed_up):
    machine = Machine(2, 2, policy)
    for _ in range(num_uses):
        machine.serve("A")
    machine.end_all()
    assert (machine.node("A").status, machine.node("A").host_block != NO_BLOCK) == (GPU, is_backed_up)
    machine.core.evict(1)
    assert not machine.start_copies()
    assert machine.picture() == ("A:c0" if is_backed_up else "")
    if is_backed_up:
        assert machine.serve("A") == (0, 1)
        assert machine.node("A").host_block == 0 and not machine.start_copies()


def test_a_backup_begins_once_unreferenced_and_counts_once_it_has_ended():
    machine = Machine(2, 2, "write_through")
    claim = machine.admit("A")
    machine.compute(claim, "A")
    assert not machine.start_copies()
    machine.core.release(claim)
    (backup,) = machine.start_copies()
    machine.core.evict(1)
    machine.end(backup)
    assert (machine.picture(), machine.free()) == ("", "g0 g1 c0 c1")
