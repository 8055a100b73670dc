"""The cluster's state in Ray's GCS, as numbered versions. Only one writer can add the next, which fences all others."""

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from kvcluster._core.errors import KVClusterError
from kvcluster._core.run import Store
from kvcluster._manager.consensus.state import State, decode_state, encode_state
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Reactor

_PREFIX = "state/"


class StateStore:
    """Holds the newest state that this manager has seen, and changes it.

    After each read, `on_read` gets the state known before, the state found, when the read began, and whether it
    followed a proposal.
    """

    def __init__(
        self, first: State, gcs: Store, reactor: Reactor, on_read: Callable[[State, State, float, bool], None]
    ) -> None:
        self.state = first
        self.is_proposing = False
        self._gcs, self._reactor, self._on_read = gcs, reactor, on_read

    def observe(self, state: State, read_at_s: float, was_proposal: bool = False) -> None:
        """Take in a state that was the newest at some time since `read_at_s`."""
        previous = self.state
        if state.number > previous.number:
            self.state = state
        self._on_read(previous, state, read_at_s, was_proposal)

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
        known, proposed, started_s = self.state, replace(edited, number=self.state.number + 1), self._reactor.now_s()
        outcome: list[bool | OSError] = []

        def done(newest: State) -> None:
            self.is_proposing = False
            outcome.append(newest == proposed)
            self.observe(newest, started_s, was_proposal=True)

        def failed(error: OSError) -> None:
            self.is_proposing = False
            outcome.append(error)

        self.is_proposing = True
        self._reactor.offload(lambda: _append(self._gcs, known, proposed), done, failed)
        return outcome


def is_empty(gcs: Store) -> bool:
    """Whether no manager has been elected yet in this run. Blocks."""
    return not _numbers(gcs)


def read_newer(gcs: Store, known: State) -> State:
    """The newest state: `known`, unless the GCS has a later one. Blocks."""
    while True:
        numbers = _numbers(gcs)
        if max(numbers, default=0) <= known.number:
            return known
        # It is gone only if there is a newer one by now.
        if (data := gcs.get(_key(max(numbers)))) is not None:
            return decode_state(data)


def _append(gcs: Store, known: State, proposed: State) -> State:
    """Try to make `proposed` follow `known`, and return the newest state, which shows whether that worked. Blocks.

    A successful put proves nothing, because its number may have been used and deleted long ago.
    """
    gcs.put_if_absent(_key(proposed.number), encode_state(proposed))
    newest = read_newer(gcs, known)
    with contextlib.suppress(OSError):
        for number in _numbers(gcs):
            if number < newest.number:
                gcs.delete(_key(number))
    return newest


def _key(number: int) -> str:
    return f"{_PREFIX}{number}"


def _numbers(gcs: Store) -> list[int]:
    return [int(key.removeprefix(_PREFIX)) for key in gcs.keys(_PREFIX)]
