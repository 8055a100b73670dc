"""A pool's copy of the cluster's state. To the pool it is bytes, which the leader replaces or adds to."""

from typing import NamedTuple

from kvcluster._pool.disk.files import Disk
from kvcluster._protocol.messages import SavedState, SaveState


class StateWrite(NamedTuple):
    pieces: list[bytes]
    is_extension: bool

    def run(self, disk: Disk) -> None:
        (disk.extend_state if self.is_extension else disk.save_state)(b"".join(self.pieces))


class SavedCopy:
    def __init__(self, on_disk: bytes) -> None:
        # The newest state that was given in full, which may not be durable yet, and its number if a leader gave it.
        self._pieces, self._number = [on_disk], 0
        self._budget_bytes: int | None = None
        # How many of the pieces are on disk, or being written.
        self._num_written = 1
        # The first pieces of a state that is to replace it.
        self._arriving: list[bytes] = []

    @property
    def is_unsaved(self) -> bool:
        return self._num_written < len(self._pieces)

    def describe(self) -> SavedState:
        """A leader of this run knows a state by its number. Only what was found on disk must be sent."""
        if self._number:
            return SavedState(number=self._number, budget_bytes=self._budget_bytes)
        return SavedState(data=self._pieces[0])

    def on_order(self, order: SaveState) -> None:
        if order.follows:
            if order.follows != self._number:
                raise ValueError(f"changes to state {order.follows} do not fit this pool's, which is {self._number}")
            self._pieces.append(order.data)
        else:
            self._arriving = [order.data] if order.is_first else [*self._arriving, order.data]
            if not order.number:
                return
            self._pieces, self._arriving, self._num_written = self._arriving, [], 0
        self._number, self._budget_bytes = order.number, order.budget_bytes

    def take_write(self) -> StateWrite | None:
        """What the next job must write, if anything."""
        num_written, self._num_written = self._num_written, len(self._pieces)
        return StateWrite(self._pieces[num_written:], num_written > 0) if num_written < len(self._pieces) else None

    def note_failure(self) -> None:
        self._num_written = 0
