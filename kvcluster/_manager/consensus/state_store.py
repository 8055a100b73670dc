"""The cluster's state in Ray's GCS, as numbered versions. Only one writer can add the next, which fences all others."""

import contextlib
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kvcluster._core.errors import KVClusterError
from kvcluster._core.run import Store
from kvcluster._manager.consensus import state_log
from kvcluster._manager.consensus.changes import encode_snapshot
from kvcluster._manager.consensus.state import State
from kvcluster._manager.consensus.state_log import Head
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._net.interfaces import Reactor

# Each read lists the records, so a snapshot lets them go once they are this many, or this large.
MAX_RECORDS = 256
_MAX_RECORDS_BYTES = 16 << 20
# This share of them stays, so that a standby that lags a little need not read the snapshot.
_KEPT_SHARE = 4


class StateStore:
    """Holds the newest state that this manager has seen, and changes it.

    After each read, `on_read` gets the state known before, the state found, when the read began, and whether it
    followed a proposal.
    """

    def __init__(
        self, first: State, gcs: Store, reactor: Reactor, on_read: Callable[[State, State, float, bool], None]
    ) -> None:
        self.state, self.head = first, Head(first)
        self.is_proposing = False
        self._gcs, self._reactor, self._on_read = gcs, reactor, on_read
        self._bytes_since_snapshot = 0

    def observe(self, head: Head, read_at_s: float, was_proposal: bool = False) -> None:
        """Take in a state that was the newest at some time since `read_at_s`."""
        previous = self.state
        if head.state.number > previous.number:
            self.state, self.head = head.state, head
        self._on_read(previous, head.state, read_at_s, was_proposal)

    def change(self, edit: Callable[[State], State]) -> Task[None]:
        """Apply `edit` to the state, durably. It may run more than once, and may raise to refuse the change.

        The state is written even if `edit` leaves it as it is, since only that shows that it is still the newest.
        """
        while True:
            if self.is_proposing:
                yield lambda: not self.is_proposing
            outcome = self.propose(edit(self.state))
            yield outcome.__len__
            if isinstance(outcome[0], OSError):
                raise KVClusterError(f"cannot record the change, because Ray's GCS is unreachable: {outcome[0]}")
            if outcome[0]:
                return

    def try_change(self, edit: Callable[[State], State]) -> Task[None]:
        """Like `change`, for background work that has nobody to report a failure to."""
        with contextlib.suppress(KVClusterError):
            yield from self.change(edit)

    def propose(self, edited: State) -> list[bool | OSError]:
        """Try once to make `edited` the next state. Returns a list that will get the outcome."""
        known, proposed, started_s = self.head, replace(edited, number=self.state.number + 1), self._reactor.now_s()
        outcome: list[bool | OSError] = []

        def done(result: tuple[Head, bool]) -> None:
            newest, is_proposed = result
            self.is_proposing = False
            outcome.append(is_proposed)
            if is_proposed and newest.recent:
                self._bytes_since_snapshot += len(newest.recent[-1])
            self.observe(newest, started_s, was_proposal=True)

        def failed(error: OSError) -> None:
            self.is_proposing = False
            outcome.append(error)

        self.is_proposing = True
        self._reactor.offload(partial(state_log.append, self._gcs, known, proposed), done, failed)
        return outcome

    def compact(self, tasks: Tasks) -> Task[None]:
        """The leader's periodic task: replace the old records by a snapshot, if that is due. No change waits for it."""
        head, num_bytes = self.head, self._bytes_since_snapshot
        if head.whole or (head.num_records <= MAX_RECORDS and num_bytes <= _MAX_RECORDS_BYTES):
            return
        pieces, number = (yield from encode_snapshot(head.state)), head.state.number
        first_kept = number - min(len(head.recent), MAX_RECORDS // _KEPT_SHARE)
        with contextlib.suppress(OSError):
            yield from tasks.offload(partial(state_log.write_snapshot, self._gcs, number, pieces, first_kept))
            self._bytes_since_snapshot -= num_bytes
            if self.head is head:
                self.head = head._replace(max_bytes=sum(map(len, pieces)), num_records=number - first_kept + 1)
