"""How managers and pools find each other: each announces itself under a key of the store."""

from collections.abc import Collection, Container

import msgspec

from kvcluster._core.run import Store

_MANAGERS = "managers/"
_POOLS = "pools/"
_LIVE_NODES = "live-nodes"


class Announcement(msgspec.Struct, frozen=True):
    """`name` is a manager's name or a pool's id."""

    name: str
    address: str
    node_id: str
    pid: int


def manager_name(index: int) -> str:
    return f"manager-{index}"


def announce_manager(store: Store, manager: Announcement) -> None:
    store.put(_MANAGERS + manager.name, msgspec.json.encode(manager))


def announce_pool(store: Store, pool: Announcement) -> None:
    store.put(_POOLS + pool.name, msgspec.json.encode(pool))


def withdraw_manager(store: Store, name: str) -> None:
    store.delete(_MANAGERS + name)


def withdraw_pool(store: Store, pool_id: str) -> None:
    store.delete(_POOLS + pool_id)


def announced_managers(store: Store) -> list[Announcement]:
    return _read_all(store, _MANAGERS)


def announced_pools(store: Store, except_ids: Container[str] = ()) -> list[Announcement]:
    return _read_all(store, _POOLS, except_ids)


def announce_live_nodes(store: Store, node_ids: Collection[str]) -> None:
    """Say which nodes are alive and are to have a pool, whether or not that has started."""
    store.put(_LIVE_NODES, msgspec.json.encode(sorted(node_ids)))


def announced_live_nodes(store: Store) -> set[str] | None:
    value = store.get(_LIVE_NODES)
    return None if value is None else msgspec.json.decode(value, type=set[str])


def manager_addresses(store: Store) -> list[str]:
    return [manager.address for manager in announced_managers(store)]


def _read_all(store: Store, prefix: str, except_names: Container[str] = ()) -> list[Announcement]:
    values = (store.get(key) for key in sorted(store.keys(prefix)) if key.removeprefix(prefix) not in except_names)
    return [msgspec.json.decode(value, type=Announcement) for value in values if value is not None]
