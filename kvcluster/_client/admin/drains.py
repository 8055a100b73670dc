"""Draining a node, from the administrator's side."""

from collections.abc import Callable, Collection, Iterator, Sequence
from numbers import Real

import psutil
from pydantic import BaseModel

from kvcluster._client.admin.admin import Admin
from kvcluster._client.instances import check_text
from kvcluster._core.errors import KVClusterError
from kvcluster._core.status import ManagerStatus, Status
from kvcluster._net.sockets import split_address
from kvcluster._protocol import drain_messages as d
from kvcluster._protocol import messages as m

DEFAULT_TIMEOUT_S = 300.0
_POLL_S = 0.1
_POLL_TIMEOUT_S = 5.0
_SHOWN_ID_CHARS = 12


class DrainReport(BaseModel):
    """What a drain did. Each spec of a block counts, except among the evicted blocks."""

    node_id: str
    num_moved: int
    moved_bytes: int
    # Still in the node's pool, and readable for as long as that runs.
    num_left: int
    left_bytes: int
    # The coldest blocks of the whole cluster, which had to make room.
    num_evicted: int
    # Dropped, because they could not be read or failed their checksums.
    num_damaged: int
    # The manager that took over from a leader on the node.
    new_leader: str | None
    # Why the node is not ready to go, if it is not.
    problems: list[str]


def drain(
    admin: Admin, node: str, timeout_s: float, show: Callable[[d.DrainProgress], None] = lambda _: None
) -> DrainReport:
    if isinstance(timeout_s, bool) or not isinstance(timeout_s, Real) or not 0 <= timeout_s <= d.MAX_DRAIN_TIMEOUT_S:
        raise ValueError(f"the timeout must be from 0 to {d.MAX_DRAIN_TIMEOUT_S:g} s, got {timeout_s!r:.80}")
    deadline_s = admin.session.now_s() + timeout_s
    before = admin.status()
    node_id = _find_node(node, before, list_drains(admin).by_node)
    start_drain(admin, node_id, max(0.0, deadline_s - admin.session.now_s()))
    terms, problems, new_leader = _follow(admin, node_id, deadline_s, show), [], None
    last = terms[-1]
    if last.problem or last.num_left:
        problems.append(last.problem or "the time ran out")
    # The leader moves after the blocks, because a new leader does not know which of them are hot.
    try:
        leader = move_leader_off(admin, {node_id}, list_drains(admin).by_node)
        new_leader = leader.name if before.leader.node_id == node_id else None
    except KVClusterError as error:
        problems.append(f"the leader may still be on the node: {error}")
    return DrainReport(
        node_id=node_id,
        num_moved=sum(term.num_moved for term in terms),
        moved_bytes=sum(term.moved_bytes for term in terms),
        num_left=last.num_left,
        left_bytes=last.left_bytes,
        num_evicted=sum(term.num_evicted for term in terms),
        num_damaged=sum(term.num_damaged for term in terms),
        new_leader=new_leader,
        problems=problems,
    )


def drain_together(admin: Admin, node_ids: Sequence[str], timeout_s: float) -> Iterator[DrainReport]:
    """Drain one node after the other. None of them takes blocks meanwhile, which would then move twice."""
    for node_id in node_ids:
        start_drain(admin, node_id, 0)
    for node_id in node_ids:
        yield drain(admin, node_id, timeout_s)


def undrain(admin: Admin, node: str) -> str:
    """Returns the node's id."""
    node_id = _find_node(node, admin.status(), list_drains(admin).by_node)
    admin.call(d.UndoDrain(node_id=node_id, call_id=admin.session.new_call_id()), m.Done)
    return node_id


def start_drain(admin: Admin, node_id: str, timeout_s: float) -> None:
    request = d.StartDrain(node_id=node_id, timeout_s=float(timeout_s), call_id=admin.session.new_call_id())
    admin.call(request, m.Done)


def list_drains(admin: Admin) -> d.DrainList:
    return admin.call(d.ListDrains(), d.DrainList)


def move_leader_off(admin: Admin, node_ids: Collection[str], also_unfit: Collection[str]) -> ManagerStatus:
    """If the leader is on one of these nodes, hand over to a standby that is on none. Returns the leader."""
    status = admin.status()
    if status.leader.node_id not in node_ids:
        return status.leader
    for manager in status.managers:
        if manager.role == "standby" and manager.node_id not in node_ids and manager.node_id not in also_unfit:
            return admin.hand_over(manager.name, away_from=status.leader.name)
    raise KVClusterError("no standby runs on another node")


def own_node(status: Status) -> str | None:
    """The node whose pool or manager listens on one of this machine's addresses, if there is one."""
    hosts = {each.address.partition("%")[0] for addresses in psutil.net_if_addrs().values() for each in addresses}
    node_ids = _nodes_at(hosts, status)
    if len(node_ids) > 1:
        raise ValueError(f"{len(node_ids)} nodes run on this machine ({_shown(node_ids)}); name one")
    return node_ids[0] if node_ids else None


def _shown(node_ids: Collection[str]) -> str:
    return ", ".join(node_id[:_SHOWN_ID_CHARS] for node_id in sorted(node_ids)[:8]) + ", ..." * (len(node_ids) > 8)


def _nodes_at(hosts: Collection[str], status: Status) -> list[str]:
    return sorted({node_id for node_id, address in _actors(status) if address and split_address(address)[0] in hosts})


def _actors(status: Status) -> list[tuple[str, str]]:
    managers = [(each.node_id, each.address) for each in status.managers]
    return managers + [(each.node_id, each.address) for each in status.pools]


def _find_node(node: str, status: Status, drained: Collection[str]) -> str:
    wanted, actors = check_text(node, "a node").strip(), _actors(status)
    known = {*drained, *(node_id for node_id, _ in actors)}
    if not wanted:
        raise ValueError("name a node: its id, a prefix of that, or its address")
    if wanted in known:
        return wanted
    found = {node_id for node_id, address in actors if address == wanted} | {*_nodes_at({wanted.strip("[]")}, status)}
    found = found or {node_id for node_id in known if node_id.startswith(wanted.lower())}
    if len(found) == 1:
        return found.pop()
    shown = _shown(found or known)
    if found:
        raise ValueError(f"{wanted!r:.80} fits {len(found)} nodes ({shown}); give more of a node's id")
    raise ValueError(f"no node with a pool or a manager has the id or address {wanted!r:.80} (the nodes: {shown})")


def _follow(
    admin: Admin, node_id: str, deadline_s: float, show: Callable[[d.DrainProgress], None]
) -> list[d.DrainProgress]:
    """Wait for the end of a drain. Returns the last progress that each leader reported during it."""
    session, by_epoch = admin.session, {}
    while True:
        is_last_poll = session.now_s() >= deadline_s
        try:
            listed = session.call(d.ListDrains(), d.DrainList, session.now_s() + _POLL_TIMEOUT_S)
        except KVClusterError:
            # The next leader carries the drain on, so a time without a leader does not end the wait.
            if is_last_poll:
                raise
        else:
            if node_id not in listed.by_node:
                raise KVClusterError(f"the drain of node {node_id[:_SHOWN_ID_CHARS]} has been undone")
            progress = by_epoch[listed.epoch] = listed.by_node[node_id]
            show(progress)
            if progress.is_over or is_last_poll:
                return list(by_epoch.values())
        session.network.sleep(min(_POLL_S, max(0.0, deadline_s - session.now_s())))
