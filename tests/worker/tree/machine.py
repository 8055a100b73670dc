"""The core, with imitated memory whose blocks hold the key of their content, and a check of every invariant."""

from collections import Counter

from kvcluster.worker._tree.core import TreeCore
from kvcluster.worker._tree.nodes import CPU, GPU, NO_BLOCK, SWAP2CPU, SWAP2GPU
from kvcluster.worker._tree.tiers import Tiers


def keys_of(letters):
    """A letter is a block, and its key is the prefix that it ends."""
    return [letters[: end + 1] for end in range(len(letters))]


class Machine:
    def __init__(self, num_device_blocks, num_host_blocks, policy="write_back", threshold=2):
        self.tiers = Tiers(num_device_blocks, num_host_blocks, policy, threshold)
        self.core = TreeCore(self.tiers)
        self.policy = policy
        self.device, self.host = [None] * num_device_blocks, [None] * num_host_blocks

    def nodes(self):
        found, stack = [], list(self.tiers.root.children.values())
        while stack:
            found.append(stack.pop())
            stack += found[-1].children.values()
        return found

    def node(self, letters):
        return self.tiers.walk(keys_of(letters))[len(letters) - 1]

    def picture(self):
        """Such as `A:g0 B:c1`, by each node's last letter."""
        return " ".join(
            sorted(
                f"{node.key[-1]}:c{node.host_block}" if node.status is CPU else f"{node.key[-1]}:g{node.device_block}"
                for node in self.nodes()
            )
        )

    def free(self):
        device, host = sorted(self.tiers.free_device.ids), sorted(self.tiers.free_host.ids)
        return " ".join([f"g{block}" for block in device] + [f"c{block}" for block in host])

    def start_copies(self):
        return self.tiers.take_copies(SWAP2CPU, 1000) + self.tiers.take_copies(SWAP2GPU, 1000)

    def memories(self, copy):
        return (self.device, self.host) if copy.direction is SWAP2GPU else (self.host, self.device)

    def end(self, copy, has_succeeded=True):
        """The source is read at the last moment, when it is the most likely to have been reused."""
        target, source = self.memories(copy)
        target[copy.target] = source[copy.source] if has_succeeded else "torn"
        self.core.finish([copy.transfer_id], has_succeeded)
        self.check()

    def end_all(self):
        while self.start_copies() or self.tiers.running:
            self.end(next(iter(self.tiers.running.values())))

    def admit(self, letters, num_private=0):
        claim = self.core.admit(keys_of(letters), len(letters) + num_private)
        self.check()
        return claim

    def compute(self, claim, letters):
        new_keys = keys_of(letters)[len(claim.path) :]
        for position, block in enumerate(claim.private):
            self.device[block] = new_keys[position] if position < len(new_keys) else "private"
        self.core.insert(claim, new_keys)
        self.check()

    def serve(self, letters, num_private=0):
        """A whole request. Returns its GPU and CPU hits, in blocks."""
        claim = self.admit(letters, num_private)
        if not claim.is_ready:
            self.end_all()
        hits = len(claim.path) - len(claim.host_depths), len(claim.host_depths)
        self.compute(claim, letters)
        self.core.release(claim)
        self.check()
        return hits

    def check(self):
        nodes, tiers, claims = self.nodes(), self.tiers, list(self.core.claims.values())
        copies = [*tiers.running.values(), *tiers.queued[SWAP2CPU].values(), *tiers.queued[SWAP2GPU].values()]
        on_device = [node.device_block for node in nodes if node.device_block != NO_BLOCK] + tiers.free_device.ids
        on_device += [block for claim in claims for block in (*claim.private, *claim.duplicates.values())]
        on_host = [node.host_block for node in nodes if node.host_block != NO_BLOCK] + tiers.free_host.ids
        for copy in copies:
            (on_device if copy.direction is SWAP2GPU else on_host).append(copy.target)
        assert sorted(on_device) == list(range(len(self.device)))
        assert sorted(on_host) == list(range(len(self.host)))

        references = Counter(node for claim in claims for node in claim.path)
        assert references.keys() <= set(nodes)
        for node in nodes:
            self._check_node(node, references[node], copies)
        loose = [node for node in nodes if not node.ref_count and not node.pin_count]
        assert tiers.idle == {node for node in loose if node.status in (GPU, SWAP2CPU)}
        assert tiers.leaving == {node for node in loose if node.status is SWAP2CPU}
        for claim in claims:
            if claim.is_ready:
                assert len(claim.block_ids()) == claim.num_blocks
                assert [self.device[block] for block in claim.block_ids()[: len(claim.path)]] == [
                    node.key for node in claim.path
                ]

    def _check_node(self, node, num_references, copies):
        children = node.children.values()
        assert node.status in (GPU, SWAP2CPU, SWAP2GPU, CPU)
        assert node.depth == node.parent.depth + 1 == len(node.key)
        assert node.ref_count == num_references >= sum(child.ref_count for child in children)
        assert node.pin_count >= sum(child.pin_count for child in children)
        assert node.status is GPU or not node.pin_count
        assert node.status is not GPU or node.parent.status is GPU
        assert node.num_gpu_children == sum(child.status is GPU for child in children)
        assert node.copy is None or node.copy in copies
        assert node.device_block == NO_BLOCK or self.device[node.device_block] == node.key
        assert node.host_block == NO_BLOCK or self.host[node.host_block] == node.key
        if node.status in (GPU, SWAP2CPU):
            assert node.device_block != NO_BLOCK
            assert node.host_block == NO_BLOCK or self.policy != "write_back"
        else:
            assert node.host_block != NO_BLOCK
        if node.status is CPU:
            assert node.device_block == NO_BLOCK and node.copy is None
        if node.status in (SWAP2CPU, SWAP2GPU) and node.copy is None:
            assert node.ref_count and node.parent.status is not GPU
