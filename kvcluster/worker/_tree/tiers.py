"""The nodes, their blocks on the device and the host, and the copies between them. It moves no bytes."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import count

from kvcluster.worker._tree.nodes import (
    CPU,
    GPU,
    NO_BLOCK,
    SWAP2CPU,
    SWAP2GPU,
    TRANSITIONS,
    CacheStatus,
    Copy,
    Node,
    WritePolicy,
)
from kvcluster.worker._tree.orders import Candidates, FreeBlocks


class Tiers:
    """Copies come out of `take_copies`, and their ends go into `finish`, in any order."""

    def __init__(self, num_device_blocks: int, num_host_blocks: int, policy: WritePolicy, threshold: int) -> None:
        self.free_device, self.free_host = FreeBlocks(num_device_blocks), FreeBlocks(num_host_blocks)
        self._is_write_back = policy == "write_back"
        self._threshold = 1 if policy == "write_through" else threshold
        self._node_ids, self._transfer_ids = count(1), count(1)
        self.root = Node(0, 0)
        self.root.parent = self.root
        self.queued: dict[CacheStatus, OrderedDict[int, Copy]] = {SWAP2CPU: OrderedDict(), SWAP2GPU: OrderedDict()}
        self.running: dict[int, Copy] = {}
        # Nodes with a device block that nobody holds. Eviction can free all of them, and has begun on `leaving`.
        self.idle: set[Node] = set()
        self.leaving: set[Node] = set()
        # Host nodes that a request has matched, and that have no device block yet.
        self.wanted: set[Node] = set()
        # The requests that have lost the end of their path. The caller empties it.
        self.cut_request_ids: set[int] = set()
        self._device_order, self._host_order = Candidates(), Candidates()

    def walk(self, keys: Sequence[int]) -> list[Node]:
        path, node = [], self.root
        for key in keys:
            if (child := node.children.get(key)) is None:
                break
            path.append(node := child)
        return path

    def hold(self, path: Sequence[Node], request_id: int, now: int) -> None:
        """Take references, from the root down. That cancels any eviction in progress."""
        self.idle.difference_update(path)
        for node in path:
            node.request_ids.add(request_id)
            node.last_used = now
            # A long prompt is mostly inner device nodes, which are in no other list.
            if node.status is GPU and node.num_gpu_children:
                continue
            if node.status is SWAP2CPU:
                self._disown_copy(node)
                self._arrive(node)
            self._refile(node)

    def let_go(self, path: Sequence[Node], request_id: int) -> None:
        for node in path:
            node.request_ids.remove(request_id)
        for node in path:
            if node.request_ids or node.parent is node:
                continue
            if node.status is GPU and node.num_gpu_children and not node.pin_count:
                self.idle.add(node)
            elif node.status is SWAP2GPU or node.status is SWAP2CPU:
                # It was on its way for a request that has given up. Unheld, it could outlast its parent's block.
                self._remove(node)
            else:
                self._refile(node)
        if not self._is_write_back:
            for node in path:
                self._back_up(node)

    def change_pins(self, path: Sequence[Node], change: int) -> None:
        for node in path:
            node.pin_count += change
            self._refile(node)

    def insert(self, parent: Node, key: int, block: int, request_id: int, now: int) -> Node:
        """The `GPU` node for a computed block, now held. It has another block if this one is a duplicate."""
        if (node := parent.children.get(key)) is None:
            node = parent.children[key] = Node(next(self._node_ids), key, parent.depth + 1, block)
            node.parent = parent
            parent.num_gpu_children += 1
        self.hold([node], request_id, now)
        if node.status is not GPU:
            self._disown_copy(node)
            self._free_host_block(node)
            node.device_block = block
            self._arrive(node)
        return node

    def swap_in(self, node: Node) -> None:
        self._start_copy(node, SWAP2GPU, node.host_block, self.free_device.take())
        self._move(node, SWAP2GPU)

    def evict_until(self, num_free: int) -> None:
        """Evict until that many device blocks are free or being copied out, or nothing is left to evict."""
        while len(self.free_device) + len(self.leaving) < num_free and (node := self._device_order.pop()):
            if node.host_block != NO_BLOCK:
                self._free_device_block(node)
                self._move(node, CPU)
            elif self._is_write_back and self._make_host_room():
                self._start_copy(node, SWAP2CPU, node.device_block, self.free_host.take())
                self._move(node, SWAP2CPU)
            else:
                self._remove(node)

    def take_copies(self, direction: CacheStatus, max_copies: int) -> list[Copy]:
        queue = self.queued[direction]
        copies = [queue.popitem(last=False)[1] for _ in range(min(max_copies, len(queue)))]
        self.running.update((copy.transfer_id, copy) for copy in copies)
        return copies

    def finish(self, transfer_id: int, has_succeeded: bool) -> None:
        copy = self.running.pop(transfer_id)
        node = copy.node
        if node.copy is not copy or not has_succeeded:
            self._free_target(copy)
            self.write_off(copy)
            return
        node.copy = None
        if copy.direction is SWAP2GPU:
            node.device_block = copy.target
            self._arrive(node)
            return
        node.host_block = copy.target
        if node.status is SWAP2CPU:
            self._free_device_block(node)
            self._move(node, CPU)

    def write_off(self, copy: Copy) -> None:
        """Treat a copy as failed. If it is still running, it keeps its target, which it may yet write to."""
        if copy.node.copy is copy:
            self._disown_copy(copy.node)
            if copy.node.status is not GPU:
                self._remove(copy.node)

    def _arrive(self, first: Node) -> None:
        """A node's data is on the device. If its parent is there, it and the descendants that waited become `GPU`."""
        arrived = [first] if first.parent.status is GPU else []
        while arrived:
            node = arrived.pop()
            if self._is_write_back:
                self._free_host_block(node)
            self._move(node, GPU)
            arrived += [child for child in node.children.values() if _waits_for_parent(child)]

    def _back_up(self, node: Node) -> None:
        is_due = node.status is GPU and not node.request_ids and node.hit_count >= self._threshold
        if is_due and node.host_block == NO_BLOCK and node.copy is None and self._make_host_room():
            self._start_copy(node, SWAP2CPU, node.device_block, self.free_host.take())

    def _make_host_room(self) -> bool:
        if not self.free_host and (node := self._host_order.pop()):
            self._remove(node)
        return bool(self.free_host)

    def _remove(self, top: Node) -> None:
        parent = top.parent
        del parent.children[top.key]
        parent.num_gpu_children -= top.status is GPU
        subtree = [top]
        while subtree:
            node = subtree.pop()
            subtree += node.children.values()
            node.children.clear()
            node.parent = node
            self.cut_request_ids |= node.request_ids
            self._disown_copy(node)
            self._free_device_block(node)
            self._free_host_block(node)
            self._refile(node)
        self._refile(parent)

    def _move(self, node: Node, status: CacheStatus) -> None:
        assert (node.status, status) in TRANSITIONS, f"{node.status.name} to {status.name}"
        node.parent.num_gpu_children += (status is GPU) - (node.status is GPU)
        node.status = status
        self._refile(node)
        self._refile(node.parent)

    def _refile(self, node: Node) -> None:
        """Bring every list up to date with a node's fields."""
        is_listed = node.parent is not node
        is_loose = is_listed and not node.is_held
        _set_member(self.idle, node, is_loose and node.device_block != NO_BLOCK)
        _set_member(self.leaving, node, is_loose and node.status is SWAP2CPU)
        _set_member(self.wanted, node, is_listed and not is_loose and node.status is CPU)
        self._device_order.set_listed(node, is_loose and node.status is GPU and not node.num_gpu_children)
        self._host_order.set_listed(node, is_loose and node.status is CPU and not node.children)

    def _start_copy(self, node: Node, direction: CacheStatus, source: int, target: int) -> None:
        node.copy = Copy(next(self._transfer_ids), direction, source, target, node)
        self.queued[direction][node.copy.transfer_id] = node.copy

    def _disown_copy(self, node: Node) -> None:
        copy, node.copy = node.copy, None
        if copy is not None and copy.transfer_id in self.queued[copy.direction]:
            del self.queued[copy.direction][copy.transfer_id]
            self._free_target(copy)

    def _free_target(self, copy: Copy) -> None:
        (self.free_device if copy.direction is SWAP2GPU else self.free_host).give_back(copy.target)

    def _free_device_block(self, node: Node) -> None:
        if node.device_block != NO_BLOCK:
            self.free_device.give_back(node.device_block)
            node.device_block = NO_BLOCK

    def _free_host_block(self, node: Node) -> None:
        if node.host_block != NO_BLOCK:
            self.free_host.give_back(node.host_block)
            node.host_block = NO_BLOCK


def _waits_for_parent(node: Node) -> bool:
    return node.copy is None and (node.status is SWAP2GPU or node.status is SWAP2CPU)


def _set_member(nodes: set[Node], node: Node, is_member: bool) -> None:
    if is_member:
        nodes.add(node)
    else:
        nodes.discard(node)
