import pytest

from tests.compatibility.surface import RECORD, surface


@pytest.fixture(scope="module")
def lines():
    pytest.importorskip("transformers", reason="needs the transformers extra")
    return set(RECORD.read_text().splitlines()), set(surface())


def test_nothing_public_has_gone_or_changed(lines):
    recorded, current = lines
    assert sorted(recorded - current) == [], "programs written against a release must keep working"


def test_nothing_has_become_public_by_accident(lines):
    recorded, current = lines
    assert sorted(current - recorded) == [], "if it is meant to be, run `python -m tests.compatibility.surface`"
