"""The leader's view of the cluster, as a `Status`."""

from typing import Literal

from kvcluster._core.announcements import Announcement
from kvcluster._core.settings.sizes import format_size
from kvcluster._core.status import (
    GroupStatus,
    HeldBackStatus,
    InstanceStatus,
    ManagerStatus,
    PoolStatus,
    PublisherStatus,
    Status,
)
from kvcluster._manager.consensus.election import LEADER_SILENCE_S
from kvcluster._manager.context import Context
from kvcluster._manager.pools.links import Phase
from kvcluster._protocol import messages as m


def build_status(
    context: Context, pinned_bytes: dict[str, int], num_open_writes: int, unheard_nodes: set[str]
) -> Status:
    election, index = context.election, context.index
    leader = _manager(election.me, "leader", context.epoch)
    heard_since_s = context.reactor.now_s() - LEADER_SILENCE_S
    standbys = [
        _manager(peer.announcement, "standby" if peer.heard_at_s > heard_since_s else "unreachable", peer.epoch)
        for peer in election.peers.values()
    ]
    greeted = [pool_id for pool_id, link in context.links.by_id.items() if link.info and not link.is_closed]
    pools = [pool_status(context, pool_id) for pool_id in dict.fromkeys([*election.state.members, *greeted])]
    groups = [
        GroupStatus(
            name=group.name,
            quota_bytes=group.quota_bytes,
            key_hash=group.key_hash,
            used_bytes=index.group_bytes(group.queue),
            pinned_bytes=pinned_bytes[group.name],
            num_evicted_blocks=index.catalog.num_evicted[group.queue],
            secret_version=election.state.secret_versions.get(group.name, 0),
        )
        for group in index.catalog.groups.values()
    ]
    instances = [
        InstanceStatus(
            instance_id=instance_id,
            group=instance.group.name,
            model_name=str(instance.definition.model["model_name"]),
            block_size=instance.definition.block_size,
            specs=dict(instance.definition.specs),
            num_blocks=int(index.table.usage["num_blocks"][instance.number]),
            used_bytes=int(index.table.usage["used_bytes"][instance.number]),
        )
        for instance_id, instance in index.catalog.by_id.items()
    ]
    status = Status(
        name=context.config.name,
        policy=context.config.policy,
        leader=leader,
        managers=sorted([leader, *standbys], key=lambda manager: manager.name),
        pools=pools,
        groups=groups,
        instances=instances,
        capacity_bytes=sum(pool.capacity_bytes for pool in pools if pool.state == "serving" and not pool.is_draining),
        used_bytes=sum(pool.used_bytes for pool in pools),
        num_open_writes=num_open_writes,
        warnings=[],
    )
    if election.state.is_holding_back:
        spaces = index.table.pools[[number for number, link in context.links.by_number.items() if not link.is_closed]]
        status.held_back = HeldBackStatus(
            num_blocks=int(spaces["num_held_back_parts"].sum()),
            used_bytes=int(spaces["held_back_bytes"].sum()),
            awaited_pools=sorted(election.state.awaited_pools),
            awaited_nodes=sorted(unheard_nodes),
        )
    status.warnings = _warnings(context, status)
    return status


def seen_by_group(context: Context, status: Status, name: str) -> Status:
    """What a group's secret may know. It is built up, not cut down, so that a new field stays hidden."""
    (group,) = [group for group in status.groups if group.name == name]
    own_ids = {instance_id: instance.own_id for instance_id, instance in context.index.catalog.by_id.items()}
    publisher = status.publisher and PublisherStatus(
        **status.publisher.model_dump(include={"node_id", "address", "pid"}),
        metrics_url=None,
        num_events=0,
        num_subscribers=0,
        sinks=[],
    )
    return Status(
        name=status.name,
        policy=status.policy,
        leader=status.leader,
        managers=status.managers,
        pools=[],
        groups=[group],
        instances=[
            instance.model_copy(update={"instance_id": own_ids[instance.instance_id]})
            for instance in status.instances
            if instance.group == name
        ],
        capacity_bytes=status.capacity_bytes,
        used_bytes=group.used_bytes,
        num_open_writes=0,
        warnings=[],
        publisher=publisher,
    )


def _manager(who: Announcement, role: Literal["leader", "standby", "unreachable"], epoch: int) -> ManagerStatus:
    return ManagerStatus(name=who.name, role=role, node_id=who.node_id, address=who.address, pid=who.pid, epoch=epoch)


def pool_status(context: Context, pool_id: str) -> PoolStatus:
    link = context.links.by_id.get(pool_id)
    state: Literal["serving", "joining", "absent"] = "absent"
    used_bytes = num_blocks = held_back_bytes = 0
    if link is None or link.info is None or link.is_closed:
        who = Announcement(pool_id, "", context.election.state.members[pool_id].node_id, 0)
        info, usage = (
            m.PoolInfo(pool_id=pool_id, memory_bytes=0, capacity_bytes=0, granule_bytes=0, num_slots=0, num_parts=0),
            m.PoolUsage(held_bytes=0, reserved_bytes=0),
        )
    else:
        who, info, usage = link.announcement, link.info, link.usage
        state = "serving" if link.phase is Phase.SERVING else "joining"
        if link.number is not None:
            space = context.index.table.pools[link.number]
            used_bytes, num_blocks = int(space["used_bytes"]), int(space["num_parts"])
            held_back_bytes = int(space["held_back_bytes"])
    return PoolStatus(
        pool_id=pool_id,
        state=state,
        node_id=who.node_id,
        address=who.address,
        pid=who.pid,
        memory_bytes=info.memory_bytes,
        capacity_bytes=info.capacity_bytes,
        used_bytes=used_bytes,
        held_bytes=usage.held_bytes,
        disk_bytes=usage.disk_bytes,
        disk_used_bytes=usage.disk_used_bytes,
        num_blocks=num_blocks,
        is_draining=who.node_id in context.election.state.drains,
        held_back_bytes=held_back_bytes,
    )


def _describe_held_back(held_back: HeldBackStatus, forget_after_s: float) -> str:
    names = [f"pool {pool_id}" for pool_id in held_back.awaited_pools]
    names += [f"the pool on node {node_id[:12]}" for node_id in held_back.awaited_nodes]
    fate = "discarded" if held_back.awaited_pools else "served"
    return (
        f"{held_back.num_blocks} blocks ({format_size(held_back.used_bytes)}) from before the restart are held back "
        f"for {', '.join(names) or 'the last report'}, which may know of removals; "
        f"after {forget_after_s:g} s without a report they are {fate}"
    )


def _warnings(context: Context, status: Status) -> list[str]:
    warnings = []
    quota_bytes = sum(group.quota_bytes or 0 for group in status.groups)
    if quota_bytes > status.capacity_bytes:
        warnings.append(
            f"the quotas add up to {format_size(quota_bytes)}, which is more than the capacity of "
            f"{format_size(status.capacity_bytes)}, so not every group can have its share"
        )
    if not status.capacity_bytes:
        warnings.append("no pool is serving")
    if status.held_back is not None:
        warnings.append(_describe_held_back(status.held_back, context.config.forget_pool_after_s))
    warnings += [f"pool {pool.pool_id} is absent" for pool in status.pools if pool.state == "absent"]
    warnings += [f"{manager.name} is unreachable" for manager in status.managers if manager.role == "unreachable"]
    warnings += [f"pool {link.pool_id}: {link.usage.warning}" for link in context.links.serving() if link.usage.warning]
    if context.election.store_error:
        warnings.append(f"Ray's GCS is unreachable, so the registry cannot change: {context.election.store_error}")
    return warnings
