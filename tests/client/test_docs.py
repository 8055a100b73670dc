import re
from pathlib import Path

import pytest


@pytest.mark.parametrize(("page", "outcome"), [("stub", "data == bytes(4096)"), ("cache", "cache.match(keys) == 6")])
def test_the_example_runs(cluster, monkeypatch, page, outcome):
    monkeypatch.setenv("KVCLUSTER_ADDRESS", ",".join(cluster.addresses))
    monkeypatch.setenv("KVCLUSTER_SECRET", cluster.run.secret)
    text, names = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    assert eval(outcome, names)
