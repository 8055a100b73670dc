import time

import pytest

from kvcluster._cli.times import parse_time


def test_a_time_is_a_date_or_so_long_ago(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 10_000.0)
    assert (parse_time("1970-01-02T00:00Z"), parse_time("1H 30min")) == (86_400, 4_600)


@pytest.mark.parametrize("text", ["3600", "-1h", "01/02/2030", "yesterday"])
def test_what_is_not_clearly_a_time_is_refused(text):
    with pytest.raises(ValueError, match="is not a time"):
        parse_time(text)
