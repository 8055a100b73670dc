"""A registry too large to be saved whole at each change."""

from kvcluster._manager.consensus import changes
from tests.tair.files.rig import Cluster


def test_changes_are_appended_and_a_restart_finds_them_all(root, file_system, monkeypatch):
    monkeypatch.setattr(changes, "MAX_WHOLE_BYTES", 0)
    cluster, contents = Cluster(root), []
    cluster.instance("kept").put([1])
    cluster.instance("removed").put([2])
    for number in range(40):
        cluster.instance(f"{number:02}")
        (path,) = root.rglob("*.state")
        contents.append(path.read_bytes())
    assert contents[-1].startswith(contents[0])
    assert len(contents[-1]) - len(contents[-2]) <= len(contents[1]) - len(contents[0]) + 16
    cluster.remove_instance("removed")
    names = set(cluster.leader.manager.state.instances)
    # An addition that was cut short never counted.
    path.write_bytes(path.read_bytes() + contents[1][len(contents[0]) : -5])
    cluster.restart()
    assert set(cluster.leader.manager.state.instances) == names and len(names) == 41
    assert (cluster.instance("kept").read([1]), cluster.instance("removed").read([2])) == ([1], [])
