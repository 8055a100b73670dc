"""The copies of the state that disk tiers keep. A pool is sent a large state once, and from then on its changes."""

from typing import NamedTuple

from kvcluster._manager.consensus.changes import as_journal_records, encode_snapshot
from kvcluster._manager.consensus.state_log import in_chunks
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Channel
from kvcluster._protocol.messages import SavedState, SaveState

_CHUNK_BYTES = 256 << 10
# A journal is replaced once its changes outweigh both its snapshot and this.
MIN_BUDGET_BYTES = 256 << 10


class StateCopy:
    """What one connection's pool has been sent. The pool retries until it has saved that."""

    def __init__(self, channel: Channel, saved: SavedState) -> None:
        self.channel, self.number, self.budget_bytes = channel, saved.number, saved.budget_bytes
        self.is_closed = self.is_being_replaced = False


class _Snapshot(NamedTuple):
    number: int
    pieces: list[bytes]


class StateCopies:
    def __init__(self, store: StateStore) -> None:
        self._store, self._epoch = store, store.state.epoch
        # All copies that are being replaced share one snapshot.
        self._snapshot: _Snapshot | None = None
        self._is_encoding = False

    def update(self, copy: StateCopy) -> Task[int]:
        """Send the newest state, without a yield unless that takes a snapshot. Returns the last message's size."""
        num_bytes = 0
        while not copy.is_closed:
            head = self._store.head
            if copy.number == head.state.number:
                break
            if head.whole:
                return self._send(copy, head.whole, is_first=True, budget_bytes=None)
            if copy.budget_bytes is not None and (changes := head.changes_since(copy.number)) is not None:
                data = as_journal_records(changes)
                return self._send(copy, data, follows=copy.number, budget_bytes=copy.budget_bytes - len(data))
            num_bytes = yield from self._replace(copy)
        return num_bytes

    def compact(self, copies: list[StateCopy]) -> Task[None]:
        """A periodic task: replace the journals that have grown long. They go on taking changes meanwhile."""
        for copy in copies:
            if copy.budget_bytes is not None and copy.budget_bytes < 0:
                yield from self._replace(copy)
                yield None
        self._snapshot = None

    def _replace(self, copy: StateCopy) -> Task[int]:
        if copy.is_being_replaced:
            yield lambda: not copy.is_being_replaced
            return 0
        copy.is_being_replaced = True
        number, pieces = yield from self._recent_snapshot()
        *leading, last = in_chunks(pieces, _CHUNK_BYTES)
        for index, chunk in enumerate(leading):
            # A whole state that has been sent meanwhile has taken the place of these pieces.
            if copy.is_closed or self._store.head.changes_since(number) is None:
                break
            copy.channel.send(SaveState(epoch=self._epoch, data=b"".join(chunk), is_first=not index))
            yield lambda: not copy.channel.backlog_bytes or copy.is_closed
        copy.is_being_replaced = False
        # With the changes since the snapshot, the pool's state never steps back.
        if (changes := self._store.head.changes_since(number)) is None:
            return 0
        data, budget_bytes = (
            b"".join([*last, as_journal_records(changes)]),
            max(MIN_BUDGET_BYTES, sum(map(len, pieces))),
        )
        return self._send(copy, data, budget_bytes, is_first=not leading)

    def _recent_snapshot(self) -> Task[_Snapshot]:
        while self._is_encoding:
            yield lambda: not self._is_encoding
        if self._snapshot is None or self._store.head.changes_since(self._snapshot.number) is None:
            state, self._is_encoding = self._store.state, True
            self._snapshot = _Snapshot(state.number, (yield from encode_snapshot(state)))
            self._is_encoding = False
        return self._snapshot

    def _send(
        self, copy: StateCopy, data: bytes, budget_bytes: int | None, is_first: bool = False, follows: int = 0
    ) -> int:
        copy.number, copy.budget_bytes = self._store.state.number, budget_bytes
        order = SaveState(
            epoch=self._epoch,
            data=data,
            is_first=is_first,
            follows=follows,
            number=copy.number,
            budget_bytes=budget_bytes,
        )
        copy.channel.send(order)
        return len(data)
