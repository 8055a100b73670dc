"""Handing leadership to a standby.

The leader waits until the standby is warm, invites it to campaign, and serves until it has won. So clients hardly
wait, and nothing is lost if the standby fails instead.
"""

from collections.abc import Callable

from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._manager.consensus.election import INVITATION_S, Election, Peer
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._protocol.admin_messages import HandOver

MAX_STAY_OUT_S = 3600.0
# A new leader fails the open writes, so they get this long to finish first.
_WRITE_TIMEOUT_S = 0.25
# A standby that has only just started, or whose term has only just ended, has yet to answer in this epoch.
_STANDBY_TIMEOUT_S = 1.0
# A standby that is still not warm after this time takes over all the same. It reads a part in well under a microsecond.
_WARMING_TIMEOUT_S = 2.0
_WARMING_TIMEOUT_PER_PART_S = 5e-6


class Handover:
    def __init__(
        self,
        election: Election,
        tasks: Tasks,
        count_open_writes: Callable[[], int],
        count_parts: Callable[[], int],
        is_warm: Callable[[str], bool],
    ) -> None:
        self.holds_back_writes = False
        self._election, self._tasks, self._count_open_writes = election, tasks, count_open_writes
        self._count_parts, self._is_warm = count_parts, is_warm

    def hand_over(self, request: HandOver) -> Task[None]:
        election = self._election
        if not 0 <= request.stay_out_s <= MAX_STAY_OUT_S:
            raise invalid_argument(f"stay_out_s must be from 0 to {MAX_STAY_OUT_S:g}, got {request.stay_out_s}")
        if election.me.name != request.leader or election.me.name == request.successor:
            return
        yield from self._tasks.wait_until(lambda: self._standbys(request), _STANDBY_TIMEOUT_S)
        if self._standbys(request):
            yield from self._tasks.wait_until(
                lambda: any(self._is_warm(peer.announcement.name) for peer in self._standbys(request)[:1]),
                _WARMING_TIMEOUT_S + _WARMING_TIMEOUT_PER_PART_S * self._count_parts(),
            )
        while self.holds_back_writes:
            yield lambda: not self.holds_back_writes
        if not (standbys := self._standbys(request)):
            wanted = f"{request.successor!r:.80} is not a standby that" if request.successor else "no standby"
            raise KVClusterError(f"{wanted} can take over, so {election.me.name} still leads")
        self.holds_back_writes = True
        yield from self._tasks.wait_until(lambda: not self._count_open_writes(), _WRITE_TIMEOUT_S)
        election.stay_out(request.stay_out_s)
        election.invite(standbys[0])
        # Success ends the term, and this task with it.
        yield from self._tasks.wait_until(lambda: False, INVITATION_S)
        self.holds_back_writes = False
        election.stay_out(0.0)
        raise KVClusterError(f"{standbys[0].announcement.name} did not take over, so {election.me.name} still leads")

    def _standbys(self, request: HandOver) -> list[Peer]:
        """The standbys that could take over. Those on a node that is being drained come last, and else cold ones."""
        peers = [peer for peer in self._election.ready_standbys() if request.successor in ("", peer.announcement.name)]
        drains = self._election.store.state.drains
        return sorted(
            peers, key=lambda peer: (peer.announcement.node_id in drains, not self._is_warm(peer.announcement.name))
        )
