"""Which nodes get a pool and of what size, and where the other actors go. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kvcluster._core.errors import KVClusterError
from kvcluster._core.settings.config import Config, load_config

MEMORY_LABEL = "kvcluster/memory-bytes"
# Ray gives this label to the nodes that KubeRay or its cluster launcher starts. It does not say if an autoscaler is on.
NODE_GROUP_LABEL = "ray.io/node-group"


@dataclass(frozen=True)
class RayNode:
    node_id: str
    is_head: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    is_draining: bool = False


def is_selected(node: RayNode, config: Config) -> bool:
    return config.node_selector.items() <= node.labels.items()


def may_autoscale(nodes: Sequence[RayNode]) -> bool:
    return any(NODE_GROUP_LABEL in node.labels for node in nodes)


def check_selector(nodes: Sequence[RayNode], config: Config) -> None:
    if may_autoscale(nodes) and not config.node_selector:
        raise KVClusterError(
            "this Ray may autoscale, and its autoscaler never removes a node that has an actor, so a pool on every "
            "node would keep them all; set node_selector to the nodes that are meant to stay, such as "
            f'{{"{NODE_GROUP_LABEL}" = "cache"}}'
        )


def nodes_unfit_for_managers(nodes: Sequence[RayNode], config: Config) -> set[str]:
    """The nodes that are leaving, and those that a manager would keep an autoscaler from removing."""
    is_confined = may_autoscale(nodes)
    return {
        node.node_id
        for node in nodes
        if node.is_draining or (is_confined and not node.is_head and not is_selected(node, config))
    }


def pool_memory_bytes(labels: Mapping[str, str], config: Config) -> int:
    if MEMORY_LABEL not in labels:
        return config.memory_bytes
    try:
        return load_config(config, memory_bytes=labels[MEMORY_LABEL]).memory_bytes
    except ValueError as error:
        raise KVClusterError(f"the label {MEMORY_LABEL} gives an {error}") from None


def place_manager(
    nodes: Sequence[RayNode], config: Config, taken: Sequence[str], failed: Collection[str], current: str | None = None
) -> str:
    """The best node for one manager, given the nodes that the others have `taken`. A tie keeps it where it is.

    Sharing a node is worse than the head: the first loses both managers at once, and the second only one.
    """

    unfit = nodes_unfit_for_managers(nodes, config)

    def cost(node: RayNode) -> tuple[object, ...]:
        return (
            node.node_id in failed and node.node_id != current,
            node.node_id in unfit,
            taken.count(node.node_id),
            node.is_head,
            not is_selected(node, config),
            node.node_id != current,
            node.node_id,
        )

    return min(nodes, key=cost).node_id


def head_node_id(nodes: Sequence[RayNode]) -> str:
    """Where the publisher and the gateway go: the one node whose address others can be told once and for all."""
    return min(nodes, key=lambda node: (not node.is_head, node.node_id)).node_id
