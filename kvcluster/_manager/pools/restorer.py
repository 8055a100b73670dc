"""Waiting for the disk tiers of the last run: when their states are taken over, and when their blocks are served."""

import contextlib

from kvcluster._core.announcements import Announcement
from kvcluster._core.errors import KVClusterError
from kvcluster._manager.consensus.state import State, decode_state
from kvcluster._manager.context import Context
from kvcluster._manager.pools.links import Link
from kvcluster._manager.pools.restoration import PoolReport, is_complete, is_news, released, with_reports, with_written
from kvcluster._manager.tasks import Task


class Restorer:
    """Clients wait for at most `cold_start_wait_s`. After that only the earlier runs' blocks do."""

    def __init__(self, context: Context) -> None:
        self._context, self._election, self._now_s = context, context.election, context.reactor.now_s
        # What the pools have told that the state does not include yet.
        self._reports: dict[Link, PoolReport] = {}
        self._uids_being_noted: set[int] = set()
        self._is_releasing = False
        self._started_s = self._now_s()

    @property
    def is_restoring(self) -> bool:
        """Whether an earlier run's registry is about to be taken over, or may be once more pools have reported."""
        state, config = self._election.state, self._context.config
        if config.disk_path is None or _has_registry(state):
            return False
        is_patient = self._now_s() < self._started_s + config.cold_start_wait_s
        return bool(self._reports) or (is_patient and (not state.members or bool(self.unheard_nodes())))

    def unheard_nodes(self) -> set[str]:
        """The live nodes whose pool has not reported. Any of them may have a disk that no other pool knows of."""
        election, state = self._election, self._election.state
        expected = election.live_nodes
        if expected is None:
            linked = (link.announcement for link in self._context.links.by_id.values())
            expected = {pool.node_id for pool in (*election.other_pools, *linked)}
        heard = {member.node_id for name, member in state.members.items() if name not in state.awaited_pools}
        return expected - heard - {pool.node_id for pool in self._heard_pools()}

    def _heard_pools(self) -> list[Announcement]:
        links = self._context.links.by_id.values()
        return [link.announcement for link in links if link.has_reported and not link.is_closed]

    def admits_write(self, uid: int) -> bool:
        """A restored instance takes no write until the state has it that a late pool must not remove the instance."""
        restoration = self._election.state.restoration
        if restoration is None or uid not in restoration.unwritten_uids:
            return True
        if uid not in self._uids_being_noted:
            self._context.tasks.start(self._note_write(uid))
        return False

    def _note_write(self, uid: int) -> Task[None]:
        self._uids_being_noted.add(uid)
        with contextlib.suppress(KVClusterError):
            yield from self._election.change_state(lambda state: with_written(state, uid))
            yield from self._context.save_state_in_pools()
        self._uids_being_noted.remove(uid)

    def on_tick(self) -> None:
        if not self._is_releasing and self._may_release(self._election.state):
            self._context.tasks.start(self._release())

    def _may_release(self, state: State) -> bool:
        if not state.is_holding_back or not is_complete(state):
            return False
        if any(is_news(state, report.saved) for report in self._reports.values()):
            return False
        return not self.unheard_nodes() or self._now_s() > self._started_s + self._context.config.forget_pool_after_s

    def _release(self) -> Task[None]:
        self._is_releasing = True
        with contextlib.suppress(KVClusterError):
            yield from self._election.change_state(self._released_if_complete)
        self._is_releasing = False

    def _released_if_complete(self, state: State) -> State:
        return released(state) if self._may_release(state) else state

    def hear(self, link: Link) -> Task[None]:
        """Bring into the state what a pool has kept of earlier runs. That may begin a new term."""
        info, election = link.info, self._election
        assert info is not None
        saved = decode_state(info.saved_state) if info.saved_state else None
        if saved is not None and saved.run_id == election.state.run_id and saved.epoch > self._context.epoch:
            # A pool's own fence is in its arena, and is lost with its host's memory.
            self._context.links.close(link, "it has followed a newer leader")
            election.learn_of_epoch(saved.epoch)
            return
        link.has_reported = True

        def is_due() -> bool:
            return not link.is_closed and (
                link.pool_id in election.state.awaited_pools or is_news(election.state, saved)
            )

        if not is_due():
            return
        # A pool that restarted may have saved parts without their leader's state. That epoch must not repeat.
        last_epoch = max(info.newest_part_epoch, 0 if saved is None else saved.epoch)
        self._reports[link] = PoolReport(link.announcement, saved, last_epoch)
        give_up_at_s = self._now_s() + self._context.config.cold_start_wait_s
        try:
            # The newest registry is worth a wait, but not once clients are using one.
            yield (
                lambda: (
                    link.is_closed
                    or _has_registry(election.state)
                    or self._now_s() > give_up_at_s
                    or self._has_heard_all()
                )
            )
            if is_due():
                yield from election.change_state(
                    lambda state: self._released_if_complete(with_reports(state, self._reports.values()))
                )
        finally:
            del self._reports[link]

    def _has_heard_all(self) -> bool:
        states = [report.saved for report in self._reports.values() if report.saved is not None]
        members = max(states, key=lambda each: (each.epoch, each.number)).members if states else {}
        return members.keys() <= {pool.name for pool in self._heard_pools()} and not self.unheard_nodes()


def _has_registry(state: State) -> bool:
    return state.restoration is not None or bool(state.instances)
