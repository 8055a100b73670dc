"""Taking over what disk tiers kept of earlier runs. Each function returns the next state.

Any pool may be the only one that knows of a removal, so the parts of earlier runs are held back until all pools have
reported. Meanwhile the run goes on, and a late pool may bring a state that is newer than the one taken over, or one
from a run that it had without the others. Both sides' removals are then applied to both sides' parts.

Epochs rise only along one line of states. A late pool's generations therefore say nothing about this run's, and
`Member.first_epoch` is what divides a pool's parts into earlier ones and this run's.

A change to what the serving pools may hold or serve raises the epoch, so that a new term reads them again.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.announcements import Announcement
from kvcluster._core.records import GENERATION_EPOCH_SHIFT
from kvcluster._manager.consensus.state import Instance, Member, Removal, Restoration, State, bounded_record

# In a pending removal: any member of an earlier run that this one has yet to hear of.
_UNKNOWN_POOLS = "*"
# Above the number of every state, and above every epoch.
_LAST = 1 << 62


class PoolReport(NamedTuple):
    """`saved` is the state on the pool's disk, and `last_epoch` the newest epoch of that state and of its parts."""

    pool: Announcement
    saved: State | None
    last_epoch: int


def has_unmerged_changes(state: State, saved: State | None) -> bool:
    """Whether a pool's saved state is of an earlier run, and has changes that this run has not taken over."""
    if saved is None or saved.run_id == state.run_id:
        return False
    return _has_only_its_registry(state, saved) or saved.number > _taken_over(state).get(saved.run_id, -1)


def with_reports(state: State, reports: Collection[PoolReport]) -> State:
    """Take over the pools' states, newest first, and stop waiting for these pools."""
    states = [report.saved for report in reports if report.saved is not None]
    # Where the disks have no run in common, most of them decide which are the foreign ones.
    sizes = Counter(map(_first_run, states))
    for saved in sorted(states, key=lambda each: (sizes[_first_run(each)], each.epoch, each.number), reverse=True):
        if has_unmerged_changes(state, saved):
            state = _with_unmerged_changes(state, saved)
    # A pool whose state is damaged can no longer say what was removed.
    state = without_pools(state, {each.pool.name for each in reports if each.saved is None} & state.awaited_pools)
    arrivals = [report for report in reports if report.pool.name in state.awaited_pools]
    if state.restoration is None or not arrivals:
        return state
    epoch = max(state.epoch, *(report.last_epoch + 1 for report in arrivals))
    members = {
        pool.name: Member(pool.node_id, epoch, min(epoch, state.members[pool.name].first_kept_epoch))
        for pool, _, _ in arrivals
    }
    pending = state.restoration.pending_removals
    restoration = replace(
        state.restoration,
        awaited_pools=state.awaited_pools.difference(members),
        pending_removals=[replace(each, pools=each.pools.difference(members)) for each in pending],
    )
    state = replace(state, epoch=epoch, members=state.members | members, restoration=restoration)
    return _with_earlier_parts_removed(state, [replace(each, pools=each.pools & members.keys()) for each in pending])


def with_pending(state: State, removal: Removal) -> State:
    """Record one of this run's removals for the pools that have not reported."""
    if not state.is_holding_back:
        return state
    return _with_earlier_parts_removed(state, [replace(removal, pools=state.awaited_pools | {_UNKNOWN_POOLS})])


def with_written(state: State, uid: int) -> State:
    """Note that this run uses a restored instance, so that it stays even if an earlier run has removed it."""
    if (restoration := state.restoration) is None:
        return state
    return replace(state, restoration=replace(restoration, unwritten_uids=restoration.unwritten_uids - {uid}))


def is_complete(state: State) -> bool:
    """Whether all pools have reported that are worth the wait. Foreign ones know nothing of the others' blocks."""
    return state.restoration is None or state.awaited_pools <= state.restoration.foreign_pools


def released(state: State) -> State:
    """Serve the parts that were held back. The state must be complete."""
    if state.restoration is not None and state.awaited_pools:
        doubtful = state.restoration.foreign_pools & state.members.keys()
        state = _with_earlier_parts_discarded(state, dict.fromkeys(doubtful, _LAST)).without_members(
            {*state.awaited_pools}
        )
    if state.restoration is None:
        return state
    ended = replace(
        state.restoration,
        is_holding_back=False,
        foreign_pools=frozenset(),
        pending_removals=[],
        has_every_removal=False,
        unwritten_uids=frozenset(),
        reused_uids=frozenset(),
    )
    return replace(state, epoch=state.epoch + 1, restoration=ended)


def without_pools(state: State, pool_ids: set[str]) -> State:
    """Forget pools. One that never reported may have known of any removal, so all that was held back goes with it."""
    if state.restoration is None or state.awaited_pools.isdisjoint(pool_ids):
        return state.without_members(pool_ids)
    # Without those parts, nothing that a later state of those runs could tell matters.
    restoration = replace(state.restoration, numbers=dict.fromkeys(state.restoration.numbers, _LAST))
    state = replace(state, restoration=restoration).without_members(pool_ids | state.awaited_pools)
    return released(_with_earlier_parts_discarded(state, dict.fromkeys(state.members, _LAST)))


def _first_run(state: State) -> str:
    return [*state.merged_runs, state.run_id][0]


def _taken_over(state: State) -> dict[str, int]:
    """For each earlier run, the number of its newest state that this one includes."""
    restoration = state.restoration
    if restoration is not None and restoration.numbers:
        return restoration.numbers
    # The runs of which only the registry was taken over have left no part that counts.
    restored = {} if restoration is None else {restoration.run_id: restoration.number}
    return dict.fromkeys(state.merged_runs, _LAST) | restored


def _has_only_its_registry(state: State, saved: State) -> bool:
    """Whether that run's registry came from shared files, and no pool has been there to acknowledge a removal."""
    is_untouched = state.restoration is None and not state.members and not state.has_forgotten_members
    return is_untouched and state.merged_runs[-1:] == [saved.run_id]


def _records_all_since(restoration: Restoration | None, numbers: Mapping[str, int]) -> bool:
    """Whether its pending removals are all that were made since a state that `numbers` includes."""
    if restoration is None or not restoration.has_every_removal:
        return False
    return numbers.get(restoration.run_id, -1) >= restoration.number


def _with_unmerged_changes(state: State, saved: State) -> State:
    known, told = _taken_over(state), _taken_over(saved) | {saved.run_id: saved.number}
    if _has_only_its_registry(state, saved):
        known = {}
    # Runs with no run in common have no instance in common, and cannot have removed each other's blocks.
    is_related = bool(known) and not told.keys().isdisjoint(state.merged_runs)
    is_successor = is_related and all(told.get(run_id, -1) >= number for run_id, number in known.items())
    ours, theirs = state.restoration, saved.restoration if saved.is_holding_back else None
    new_pools = frozenset(saved.members.keys() - state.members.keys())
    only_ours = frozenset(state.members.keys() - saved.members.keys() if is_related else ())
    if ours is not None and ours.run_id == saved.run_id:
        only_ours &= ours.pools  # The others have joined since that run ended.

    # A pool that is a member on one side only has missed the other side's removals, unless those are all pending.
    untrusted = set() if _records_all_since(theirs, known) else set(only_ours)
    if is_related and not _records_all_since(ours, told):
        untrusted |= new_pools
    if not is_related and len(new_pools) < len(saved.members):
        untrusted |= new_pools  # One of that run's pools has joined this one without its state.
    removals = [
        *_naming(ours.pending_removals if ours else [], new_pools),
        *_naming(theirs.pending_removals if theirs else [], only_ours),
    ]

    rivals = _rival_registrations(state, saved) if is_related else []
    # The later registration's run may have removed any key of that id.
    superseded_uids = {own.uid for own, other in rivals if other.registered_s > own.registered_s}
    removed_uids = _removed_by(saved, state, is_successor) if is_related else set()
    unwritten_uids, reused_uids = (ours.unwritten_uids, ours.reused_uids) if ours else (frozenset(), frozenset())
    gone_uids = unwritten_uids & (superseded_uids | (removed_uids - reused_uids))
    for name in [name for name, instance in state.instances.items() if instance.uid in gone_uids]:
        state = replace(state.without_instance(name), removed_ids=state.removed_ids)
    # A removal names an id, so it holds for whichever registration of that id stays.
    heirs = dict((own.uid, other.uid) if own.uid in gone_uids else (other.uid, own.uid) for own, other in rivals)
    every_pool = frozenset([*state.members, *new_pools, _UNKNOWN_POOLS])
    removals = [
        replace(each, uid=heirs[each.uid], pools=every_pool) if each.uid in heirs else each for each in removals
    ]
    removals += [Removal(uid, 0, pools=every_pool) for uid in sorted(removed_uids | superseded_uids)]

    merged = state.merged_with(_without_removed(saved, state, is_successor) if is_related else saved)
    new_uids = merged.uids - state.uids
    reused_uids |= (new_uids - theirs.unwritten_uids) | (new_uids & theirs.reused_uids) if theirs else frozenset()
    if ours is None:
        ours = theirs or Restoration(saved.run_id, saved.number, new_pools, has_every_removal=True)
        # Pools that were foreign to the last run may have served in it.
        ours = replace(ours, has_every_removal=ours.has_every_removal and not is_related, foreign_pools=frozenset())
    else:
        # A further state of the foreign pools may know of both sides, so from then on all are waited for.
        foreign_pools = frozenset() if is_related and ours.foreign_pools & saved.members.keys() else ours.foreign_pools
        foreign_pools |= frozenset() if is_related else new_pools
        ours = replace(ours, pools=ours.pools | new_pools, foreign_pools=foreign_pools)
    newest = {run_id: max(known.get(run_id, -1), told.get(run_id, -1)) for run_id in merged.merged_runs}
    removed_ids = dict.fromkeys([*_inherited_removed_ids(state), *_inherited_removed_ids(saved), *saved.removed_ids])
    restoration = replace(
        ours,
        is_holding_back=True,
        awaited_pools=state.awaited_pools | new_pools,
        numbers={run_id: number for run_id, number in newest.items() if number >= 0},
        pending_removals=[],
        removed_ids=[name for name in removed_ids if name not in merged.instances][-limits.MAX_INSTANCES :],
        unwritten_uids=(unwritten_uids | new_uids) & merged.uids,
        reused_uids=reused_uids & merged.uids,
    )
    members = {name: Member(member.node_id) for name, member in saved.members.items()} | state.members
    if state.restoration is not None and not state.restoration.numbers:
        # 0.1.0 did not note when a pool was restored, so any of its parts may be an earlier run's.
        restored = state.restoration.pools & state.members.keys()
        members |= {name: replace(members[name], first_epoch=merged.epoch) for name in sorted(restored)}
    merged = replace(merged, members=members, restoration=restoration)
    kept_from = {name: member.first_kept_epoch for name, member in saved.members.items()}
    merged = _with_earlier_parts_discarded(merged, kept_from | dict.fromkeys(untrusted, _LAST))
    merged = _with_earlier_parts_removed(_with_missed_by(merged, saved.missed_removals), removals)
    # A later state has forgotten these pools, so it includes whatever they knew.
    return merged.without_members(untrusted & only_ours & merged.awaited_pools) if is_successor else merged


def _naming(pending: list[Removal], pool_ids: frozenset[str]) -> list[Removal]:
    return [replace(each, pools=each.pools | pool_ids) if _UNKNOWN_POOLS in each.pools else each for each in pending]


def _inherited_removed_ids(state: State) -> list[str]:
    return [] if state.restoration is None else state.restoration.removed_ids


def _removed_by(saved: State, state: State, is_successor: bool) -> set[int]:
    """The uids of this run's instances that the saved state has removed, or may have."""
    names, kept_uids = {*saved.removed_ids, *_inherited_removed_ids(saved)}, saved.uids
    instances = (instance for name, instance in state.instances.items() if is_successor or name in names)
    return {instance.uid for instance in instances} - kept_uids


def _rival_registrations(state: State, saved: State) -> list[tuple[Instance, Instance]]:
    """This run's instances whose ids have another registration in the saved state, each with that registration."""
    by_name = {instance.name_in_group: instance for instance in saved.instances.values()}
    pairs = (
        (ours, by_name.get(ours.name_in_group) or saved.instances.get(name)) for name, ours in state.instances.items()
    )
    return [(ours, theirs) for ours, theirs in pairs if theirs and theirs.uid != ours.uid]


def _without_removed(saved: State, state: State, is_successor: bool) -> State:
    """The saved state without the groups and instances that were removed where it could not hear of it."""
    names = set() if is_successor else set(_inherited_removed_ids(state))
    groups = {
        name: group
        for name, group in saved.groups.items()
        # Removing a group raises the version of its secret.
        if name in state.groups or state.secret_versions.get(name, 0) <= saved.secret_versions.get(name, 0)
    }
    instances = {name: instance for name, instance in saved.instances.items() if name not in names}
    instances = {name: instance for name, instance in instances.items() if instance.definition.group in groups}
    return replace(saved, groups=groups, instances=instances)


def _with_earlier_parts_discarded(state: State, first_kept_epochs: Mapping[str, int]) -> State:
    members, awaited = dict(state.members), state.awaited_pools
    for name, epoch in first_kept_epochs.items():
        member = members[name]
        epoch = epoch if name in awaited else min(epoch, member.first_epoch)
        members[name] = replace(member, first_kept_epoch=max(member.first_kept_epoch, epoch))
    return replace(state, members=members)


def _with_missed_by(state: State, earlier_removals: list[Removal]) -> State:
    """Take over an earlier run's record, in such a way that it spares what has been written in this run."""
    removals, uids, reported = [], state.uids, state.members.keys() - state.awaited_pools
    for removal in earlier_removals:
        if removal.uid in uids:
            removals.append(replace(removal, pools=removal.pools - reported))
            removals += _for_earlier_parts(state, removal, removal.pools & reported, removal.before_generation)
    return state.with_missed(*removals)


def _with_earlier_parts_removed(state: State, removals: list[Removal]) -> State:
    """Apply these removals to their pools' parts of earlier runs, whatever the generation."""
    assert state.restoration is not None
    uids, unreported = state.uids, state.awaited_pools | {_UNKNOWN_POOLS}
    pending, missed = list(state.restoration.pending_removals), []
    for removal in removals:
        if removal.uid in uids:
            pending.append(replace(removal, before_generation=0, pools=removal.pools & unreported))
            missed += _for_earlier_parts(state, removal, (removal.pools & state.members.keys()) - unreported, _LAST)
    restoration = replace(state.restoration, pending_removals=bounded_record(pending))
    return replace(state, restoration=restoration).with_missed(*missed)


def _for_earlier_parts(
    state: State, removal: Removal, pool_ids: Iterable[str], before_generation: int
) -> list[Removal]:
    by_epoch: dict[int, set[str]] = {}
    for name in sorted(pool_ids):
        by_epoch.setdefault(state.members[name].first_epoch, set()).add(name)
    return [
        replace(
            removal, before_generation=min(before_generation, epoch << GENERATION_EPOCH_SHIFT), pools=frozenset(names)
        )
        for epoch, names in by_epoch.items()
        if epoch
    ]
