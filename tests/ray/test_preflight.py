"""What an upgrade makes of the nodes that Ray reports, without Ray."""

from types import SimpleNamespace

import pytest

from kvcluster._ray.actors.placement import RayNode
from kvcluster._ray.upgrade import preflight


@pytest.fixture
def asked(monkeypatch):
    """The nodes that were sent a check. Ray is draining `leaving`, and has finished with `gone`."""
    node_ids = []
    monkeypatch.setattr(preflight, "live_nodes", lambda: [RayNode("staying"), RayNode("leaving")])
    monkeypatch.setattr(preflight, "draining_nodes", lambda: {"leaving": 0, "gone": 0})
    monkeypatch.setattr(preflight, "announced_pools", lambda store: [])
    monkeypatch.setattr(preflight, "run_on", lambda node_id, *arguments: node_ids.append(node_id))
    monkeypatch.setattr(preflight.ray, "get", lambda call, timeout: "")
    return node_ids


def obstacles_on(*node_ids):
    roster = SimpleNamespace(record=SimpleNamespace(run_id="", config=None, release=None), reports=dict, store=None)
    return preflight.node_refusals(roster, {f"pool-{node_id}": node_id for node_id in node_ids})


def test_a_node_that_ray_is_draining_is_named_before_any_is_asked(asked):
    assert obstacles_on("staying", "leaving") == ["Ray is draining node leaving, so try again once it has left"]
    assert asked == []


def test_a_drain_elsewhere_or_one_that_is_over_is_no_obstacle(asked):
    assert obstacles_on("staying", "gone") == []
    assert asked == ["staying"]
