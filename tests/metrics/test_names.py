"""Who sees the names of teams in the metrics."""

import urllib.error

import pytest

from kvcluster._core.group_secrets import alias_of, metrics_token
from kvcluster._publisher.metrics import endpoint
from tests.events.support import PublishedCluster, fetch, put, total
from tests.teams.support import Team


@pytest.fixture
def cluster():
    with PublishedCluster() as cluster:
        yield cluster


def scrape_from_afar(cluster, token=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(endpoint, "is_loopback", lambda _: False)
        headers = {} if token is None else {"Authorization": f"Bearer {token}"}
        return fetch(cluster.status().publisher.metrics_url, headers)


def test_a_cluster_without_teams_needs_no_token(cluster):
    put(cluster.cache("llama"), [1])
    cluster.wait_for_metric(1, "instance_blocks")
    for token in (None, "a proxy's own"):
        assert total(scrape_from_afar(cluster, token), "instance_blocks", instance_id="llama") == 1


def test_beyond_loopback_only_the_token_shows_names_and_the_figures_are_the_same(cluster):
    team, admin_secret = Team(cluster), cluster.run.secret
    team.put([1, 2])
    cluster.wait_for_metric(2, "instance_blocks", instance_id=team.listed_id)
    named, anonymous = scrape_from_afar(cluster, metrics_token(admin_secret)), scrape_from_afar(cluster)
    assert total(named, "instance_blocks", instance_id=team.listed_id) == 2
    assert total(anonymous, "instance_blocks", instance_id=alias_of(admin_secret, team.listed_id)) == 2
    assert total(anonymous, "group_used_bytes") == total(named, "group_used_bytes")
    assert team.group not in anonymous and "llama" not in anonymous
    for token in ("", "\xfc", team.secret, admin_secret):
        with pytest.raises(urllib.error.HTTPError, match=r"401.*--metrics-token"):
            scrape_from_afar(cluster, token)

    # Its series stay for some minutes.
    cluster.admin.remove_instance(team.listed_id)
    cluster.admin.remove_group(team.group)
    assert cluster.publisher.drain(60)
    assert team.group in cluster.scrape() and team.group not in scrape_from_afar(cluster)
