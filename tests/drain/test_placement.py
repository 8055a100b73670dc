from dataclasses import replace

import pytest

from kvcluster import Config, KVClusterError
from kvcluster._ray.actors.placement import NODE_GROUP_LABEL, RayNode, check_selector, place_manager

HEAD, CACHE, ENGINE = (RayNode(name, name == "head", {NODE_GROUP_LABEL: name}) for name in ("head", "cache", "engine"))
SELECTING = Config(node_selector={NODE_GROUP_LABEL: "cache"})


def test_only_a_ray_that_may_autoscale_needs_a_selector():
    check_selector([RayNode("head", is_head=True)], Config())
    check_selector([HEAD], SELECTING)
    with pytest.raises(KVClusterError, match="set node_selector"):
        check_selector([HEAD], Config())


def test_managers_share_a_node_before_they_keep_one_from_the_autoscaler():
    assert place_manager([HEAD, CACHE, ENGINE], SELECTING, ["cache"], ()) == "head"
    assert place_manager([HEAD, ENGINE], SELECTING, ["head"], (), current="engine") == "head"


def test_a_manager_leaves_a_draining_node():
    draining = replace(CACHE, is_draining=True)
    assert place_manager([HEAD, draining], SELECTING, ["head"], (), current="cache") == "head"
