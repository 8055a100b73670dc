"""The metrics as a scraper without the token sees them."""

from collections.abc import Callable, Iterator
from functools import cache, partial

from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from kvcluster._core.group_secrets import alias_of
from kvcluster._core.settings.config import DEFAULT_GROUP
from kvcluster._metrics.definitions import GROUP, INSTANCE
from kvcluster._publisher.metrics.totals import OTHER_OWNER

_PUBLIC = {(GROUP, DEFAULT_GROUP), (GROUP, OTHER_OWNER), (INSTANCE, OTHER_OWNER)}


class Aliased(Collector):
    """Each series keeps a label of its own. A sum would fall whenever an instance left, and spoil every rate."""

    def __init__(self, metrics: Collector, admin_secret: str, has_teams: Callable[[], bool]) -> None:
        self._metrics, self._admin_secret, self._has_teams = metrics, admin_secret, has_teams

    def collect(self) -> Iterator[Family]:
        families = list(self._metrics.collect())
        # It is asked afterwards, because the first team may arrive during a scrape.
        if self._has_teams():
            alias = cache(partial(alias_of, self._admin_secret))
            for labels in (sample.labels for family in families for sample in family.samples):
                for label in (GROUP, INSTANCE):
                    if label in labels and (label, labels[label]) not in _PUBLIC:
                        labels[label] = alias(labels[label])
        return iter(families)
